"""Put scores side by side, and say how far each can be trusted. It only reads files.

Would other test rows have given another figure? Draw the rows again, with replacement, a thousand times, and score each
draw. The middle 95% of those scores is the interval. This is the bootstrap.

Is one method better than another? They share their rows, so a hard row pulls both down. Subtract their scores on each
draw, and that cancels: the interval of the paired difference is much tighter. If it includes 0, nothing was shown.

Would another seed have? Runs that differ only in their seeds make one line. Their mean is uncertain too, by Student's
t times its standard error, so each draw is moved by a sample of that. Three seeds give a wide interval, as they should.

    python report.py scores/*.json --out report.html

Reads scores from metrics.py. Writes one self-contained page, or the tables alone as .csv, .md or .tex.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev

from mindseye.console import Refusal, say
from mindseye.formats.files import ESCAPED
from mindseye.formats.records import Record
from mindseye.formats.runs import Group, Ids, ScoreFile, common_ids, grouped, read_runs
from mindseye.formats.scores import Scores
from mindseye.models.published import paper_line
from mindseye.pages.report import POCKET_WARNING, Section, is_pocket, report_page
from mindseye.pages.tables import EXPORTS, Estimate, Line, Table
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.stage import Stage, staged

from tyro.conf import Positional
lazy import numpy as np

DRAWS = 1000
# iNLG without any pictures, without the right ones, and without its contrastive loss.
CONTROLS = ("text only", "shuffled pictures", "prefix only")


@functools.cache  # every method gets the same draws
def times_drawn(rows: int) -> np.ndarray:
    """(1 + DRAWS, rows): first each row once, and then how often each draw took it."""
    rng, times = np.random.default_rng(0), np.ones((1 + DRAWS, rows), np.uint8)
    for draw in times[1:]:
        draw[:] = np.bincount(rng.integers(rows, size=rows), minlength=rows)
    return times


def bootstrap(values: np.ndarray) -> np.ndarray:
    """(rows, columns) -> (1 + DRAWS, columns): the means of the rows as they are, and then of each draw."""
    times, present = times_drawn(len(values)), ~np.isnan(values)  # a text may be too short for a score
    totals = np.einsum("dr,rc->dc", times, np.where(present, values, 0))
    counts = np.einsum("dr,rc->dc", times, present, dtype=float)
    return totals / np.where(counts, counts, np.nan)


def bleu(counts: np.ndarray) -> np.ndarray:
    """BLEU pools the n-gram counts of all rows before it divides, so it is no mean of the rows' own values."""
    matched, written, length, reference_length = np.split(counts, [4, 8, 9], axis=1)
    precision = ((matched + 1e-15) / (written + 1e-9)).prod(1) ** (1 / 4)
    brevity = np.exp(np.minimum(0, 1 - reference_length / (length + 1e-9)))
    return precision * brevity[:, 0]


@functools.cache  # a run is in many comparisons
def redrawn(run: ScoreFile, key: str, ids: Ids) -> np.ndarray | None:
    """A score on the rows as they are, and then on each draw. None if the rows' values do not give it, as for MAUVE."""
    columns = {"diversity": ["rep_2", "rep_3", "rep_4"], "bleu_4": ["bleu_counts"]}.get(key, [key])
    if run.scores.scores.get(key) is None or any(column not in run.rows[ids[0]] for column in columns):
        return None
    values = np.array([[run.rows[id][column] for column in columns] for id in ids], dtype=float)
    means = bootstrap(values.reshape(len(ids), -1))
    if key == "bleu_4":
        return bleu(means)
    return (1 - means).prod(1) if key == "diversity" else means[:, 0]


def by_seed(group: Group, key: str, ids: Ids) -> np.ndarray | None:
    """(seeds, 1 + DRAWS)."""
    found = np.array([scores for run in group.runs if (scores := redrawn(run, key, ids)) is not None])
    return found if len(found) == len(group.runs) and not np.isnan(found).all() else None


def with_interval(scores: np.ndarray) -> Estimate:
    low, high = np.nanquantile(scores[1:], [0.025, 0.975])
    return Estimate(float(scores[0]), (float(low), float(high)))


def pooled(scores: np.ndarray, stream: int = 0) -> np.ndarray:
    """(seeds, 1 + DRAWS) -> (1 + DRAWS): the mean over the seeds, with each draw moved as other seeds might move it."""
    mean, n = scores.mean(0), len(scores)
    if n > 1:
        standard_error = scores[:, 0].std(ddof=1) / n**0.5
        mean[1:] += standard_error * np.random.default_rng(stream).standard_t(n - 1, DRAWS)
    return mean


def over_seeds(values: list[float | None]) -> Estimate:
    present = [value for value in values if value is not None]
    if len(present) < len(values):
        return Estimate(None)
    return Estimate(fmean(present), deviation=stdev(present) if len(present) > 1 else None)


def estimate(group: Group, key: str, ids: Ids) -> Estimate:
    scores = by_seed(group, key, ids)
    if scores is None:
        return over_seeds([run.scores.scores.get(key) for run in group.runs])
    return replace(with_interval(pooled(scores)), deviation=over_seeds(scores[:, 0].tolist()).deviation)


def paired_difference(group: Group, baseline: Group, key: str, ids: Ids) -> Estimate:
    ours, theirs = by_seed(group, key, ids), by_seed(baseline, key, ids)
    if ours is None or theirs is None:
        return Estimate(None)
    if group.seeds == baseline.seeds:  # a seed picks the same training rows for both, so that cancels too
        return with_interval(pooled(ours - theirs))
    return with_interval(pooled(ours) - pooled(theirs, stream=1))


# ---- The tables


def heading(key: str, scores: Scores) -> str:
    captions = "BLIP-2 similarity" if scores.settings.get("blip2") else "Caption similarity"
    untrained = key == "lpips" and "untrained" in scores.scorers["lpips"].name
    return {
        "clip_sim": "CLIP ↑",
        "lpips": "LPIPS ↓ (untrained)" if untrained else "LPIPS ↓",
        "caption_bertscore": f"{captions}, BERT ↑",
        "caption_sbert": f"{captions}, S-BERT ↑",
        "caption_rouge_l": f"{captions}, ROUGE-L ↑",
    }.get(key, key)


def lines_of(group: Group, keys: list[str], ids: Ids) -> list[Line]:
    """The group's own line, its floor, and the paper's figures if it reproduces them."""
    lines = [Line(group.name, [estimate(group, key, ids) for key in keys], len(group.runs), len(ids))]
    floors = [Estimate(over_seeds([run.scores.floor.get(key) for run in group.runs]).mean) for key in keys]
    if any(floor.mean is not None for floor in floors):
        lines.append(Line(f"{group.name}, shuffled pairs", floors, aside=True))
    if published := paper_line(group.runs[0].scores):
        name, figures = published
        lines.append(Line(f"the paper's {name}", [Estimate(figures.get(key)) for key in keys], aside=True))
    return lines


def rung(group: Group) -> int:
    return next((i for i, name in enumerate(CONTROLS) if group.name.startswith(name)), len(CONTROLS))


def comparisons(groups: list[Group]) -> list[tuple[Group, Group]]:
    """Each run with the first, and with each control that has less than it has."""
    first, *others = groups
    controls = [(group, control) for control in others for group in groups if rung(control) < rung(group)]
    return [(group, first) for group in others] + controls


def differences(groups: list[Group], headings: dict[str, str], ids: Ids, keep: bool) -> Table:
    note, lines = "An interval that includes 0 is no evidence of a difference.", []
    for group, baseline in comparisons(groups):
        name, estimates = f"{group.name} minus {baseline.name}", [Estimate(None) for _ in headings]
        is_same_code = group.runs[0].code == baseline.runs[0].code
        if is_same_code or keep:
            estimates = [paired_difference(group, baseline, key, ids) for key in headings]
        if not is_same_code:
            name += " (scored by different code)"
            say(name if keep else f"{name} is left blank. Run metrics.py again for both, or give --keep")
        lines.append(Line(name, estimates, rows=len(ids)))
    return Table("Paired differences", note, headings, lines, signed=True)


def section_of(runs: list[ScoreFile], keep: bool) -> Section:
    groups, ids, first = grouped(runs), common_ids(runs), runs[0].scores
    headings = {key: heading(key, run.scores) for run in runs for key in run.scores.scores}
    keys = list(headings)
    note = "Each figure has its 95% interval, over the rows and any seeds; ± is the standard deviation over seeds."
    note += " Shuffled pairs give the floor: what an unrelated output scores."
    if first.kind == "pictures":
        title, note = "Long text → picture", f"Over the {len(ids):,} rows that every method has. {note}"
        lines = [line for group in groups for line in lines_of(group, keys, ids)]
    else:
        title, note = "Picture → text", f"For rep, lower is better; for the rest, higher. {note}"
        lines = [line for group in groups for line in lines_of(group, keys, common_ids(group.runs))]
        lines.append(Line("human", [Estimate(first.human.get(key)) for key in keys], aside=True))
    for group in groups:
        if empty := sum(run.scores.empty for run in group.runs):
            note += f" Empty texts in {group.name}: {empty}."
    if any(run.scores.run.retrieved for run in runs):
        note += " A run marked retrieved drew nothing: its pictures were found among photographs."
    tables = [Table(title, note, headings, lines)]
    if len(groups) > 1:
        tables.append(differences(groups, headings, ids, keep))
    return Section(first.kind, groups, ids, tables)


@dataclass(frozen=True)
class Options:
    scores: Positional[list[Path]]
    """Files from metrics.py. Each is compared with the first, and with iNLG's controls. Records are passed over."""
    out: Path
    """The page (.html), or the tables as .csv, .md or .tex."""
    examples: flag.Natural = 8
    """Rows that the page shows in full."""
    keep: bool = False
    """Subtract scores even if different code made them. A report is always written again."""
    again: bool = False
    """It changes nothing here, and is accepted so that every stage has it."""


@staged(writes="file")
def main(options: Options, stage: Stage) -> None:
    suffix = options.out.suffix.lower()
    if suffix not in (".html", ".htm", "", *EXPORTS):
        raise Refusal(f"{options.out}: --out must end in .html, {', '.join(EXPORTS)}")
    runs = read_runs(options.scores)
    kinds = [[run for run in runs if run.scores.kind == kind] for kind in ("texts", "pictures")]
    sections = [section_of(own, options.keep) for own in kinds if own]

    if suffix in EXPORTS:
        tables = [table for section in sections for table in section.tables]
        if any(map(is_pocket, sections)):
            tables[0] = replace(tables[0], note=f"{tables[0].note} {POCKET_WARNING}")
        text = EXPORTS[suffix](tables)
    else:
        text = report_page(sections, options.examples)
    stage.save(Record(), lambda draft: draft.write_bytes(text.encode(errors=ESCAPED)))
    say(f"{options.out}: {len(runs)} runs")


if __name__ == "__main__":
    cli.run(Options, main)

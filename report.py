"""Put scores side by side on one page. It only reads files.

Texts: a line for each kind of run, with the mean and deviation over its seeds; loss curves; examples.
Pictures: the paper's Table 1, over the rows that all methods have; a gallery.

Is a difference real? Draw the rows again, with replacement, a thousand times; the middle 95% of those means is the
interval. Methods share their rows, so the interval of the row-by-row difference is much tighter than either's own.

    python report.py scores/*.json --out report.html

Reads scores from metrics.py. Writes one self-contained page.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from mindseye import cli, page, records, sets
from mindseye.cli import Refusal, say
from mindseye.figures import STYLE, Markup, curves, note, table, tag, thumbnail
from mindseye.files import file_digest

import numpy as np
from tyro.conf import Positional


@dataclass
class Options:
    scores: Positional[list[Path]]
    """Files from metrics.py. Their records (*.json.json) are passed over, so a wildcard works."""
    out: Path
    """The page (.html)."""
    examples: int = 8
    """Rows shown in full."""


@dataclass
class Run:
    path: Path
    name: str
    sheet: dict[str, Any]  # the scores file
    texts: dict[str, str]  # id -> a digest of the row's text
    rows: dict[str, dict[str, Any]]


COLUMNS = {
    "clip_sim": "CLIP ↑",
    "lpips": "LPIPS ↓",
    "caption_bertscore": "{}, BERT ↑",
    "caption_sbert": "{}, S-BERT ↑",
    "caption_rouge_l": "{}, ROUGE-L ↑",
}
TABLE_1 = {  # Mitra et al., in the order of COLUMNS
    "SD caption": (0.6477, 0.7151, 0.7033, 0.4732, 0.3462),
    "SD OPT": (0.5599, 0.7406, 0.6549, 0.3364, 0.2512),
    "SD Vicuna": (0.5998, 0.7314, 0.6669, 0.3750, 0.2692),
    "GILL": (0.5674, 0.7359, 0.6660, 0.3630, 0.2624),
    "FT-GILL OPT": (0.5947, 0.7309, 0.6798, 0.3878, 0.2884),
    "FT-GILL Vicuna": (0.6054, 0.7241, 0.6813, 0.3955, 0.2925),
}


def bootstrap(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% interval of the mean over the first axis, which is the rows."""
    rng, n = np.random.default_rng(0), len(values)
    means = [np.bincount(rng.integers(n, size=n), minlength=n) @ values / n for _ in range(1000)]
    return np.quantile(means, 0.025, axis=0), np.quantile(means, 0.975, axis=0)


def with_intervals(values: np.ndarray, sign: str = "") -> list[Markup]:
    cells = zip(values.mean(0), *bootstrap(values), strict=True)
    return [tag("span", f"{m:{sign}.3f}", note(f"{low:{sign}.3f} to {high:{sign}.3f}")) for m, low, high in cells]


def paper_row(run: Run) -> str | None:
    """Which line of Table 1 a run reproduces: none, unless it was drawn and scored by the paper's own models."""
    made, paper = run.sheet["run"], sets.PAPER
    theirs = {
        "clip": paper.scoring_clip,
        "lpips": paper.lpips,
        "captioner": paper.captioner,
        "bertscore": paper.caption_bertscore,
        "sbert": paper.sbert,
    }
    if any(model["name"] != theirs[role] for role, model in run.sheet["settings"]["models"].items()):
        return None
    sampling = tuple(made["sampling"].get(key) for key in ("num_inference_steps", "guidance_scale"))
    if (made["models"]["renderer"]["name"], sampling, made["best_of"]) != (
        paper.renderer,
        sets.SAMPLING[paper.renderer],
        1,
    ):
        return None
    options, llm = (
        made["options"],
        {paper.llm: "Vicuna", sets.RELEASED_GILL_LLM: "OPT"}.get(made["models"].get("llm", {}).get("name")),
    )
    if options.get("style") or options.get("prompts") or options.get("prompt") != 1:
        return None
    name = {
        "caption": "SD caption",
        "zero-shot": f"SD {llm}",
        "gill": "GILL" if made.get("released") else f"FT-GILL {llm}",
    }.get(options["method"])
    return name if name in TABLE_1 else None


def picture_section(runs: list[Run], examples: int) -> list[Markup]:
    ids = [id for id in runs[0].rows if all(id in run.rows for run in runs)]
    if not ids:
        raise Refusal(f"{runs[0].path}: no row of it is in all the other scores")
    names = [name for name in COLUMNS if all(name in run.sheet["scores"] for run in runs)]
    if not names:
        raise Refusal(f"{runs[0].path}: no score of it is in all the other files; see metrics.py --only")
    settings = runs[0].sheet["settings"]
    header = [
        COLUMNS[name].format("BLIP-2 similarity" if settings.get("blip2") else "Caption similarity") for name in names
    ]
    if "lpips" in names and "untrained" in settings["models"]["lpips"]["name"]:
        header[names.index("lpips")] += " (untrained)"
    values = [np.array([[run.rows[id][name] for name in names] for id in ids]) for run in runs]  # (rows, scores) each

    lines: list[list[Any]] = []
    for run, own in zip(runs, values, strict=True):
        lines.append([run.name, *with_intervals(own)])
        lines.append([note("shuffled pairs"), *(note(number(run.sheet["floor"].get(name))) for name in names)])
        if row := paper_row(run):
            published = dict(zip(COLUMNS, TABLE_1[row], strict=True))
            lines.append([note(f"the paper's {row}"), *(note(f"{published[name]:.4f}") for name in names)])
    differences = [
        [run.name, *with_intervals(own - values[0], "+")] for run, own in zip(runs[1:], values[1:], strict=True)
    ]

    def shown(run: Run, id: str, picture: str, *lines: str) -> Markup:
        row = run.rows[id]
        return tag(
            "div",
            thumbnail(run.path.parent / row[picture]),
            *(note(f"{line.split('_')[-1]}: {row[line][:160]}") for line in lines if line in row),
        )

    gallery = [
        [
            tag("small", runs[0].rows[id]["text"][:400]),
            shown(runs[0], id, "reference", "reference_caption"),
            *(shown(run, id, "picture", "prompt", "caption") for run in runs),
        ]
        for id in ids[:examples]
    ]
    return [
        tag("h2", "Long text → picture"),
        tag("p", f"Means and 95% bootstrap intervals over the {len(ids):,} rows that every method has."),
        table(["Method", *header], lines),
        *(
            [tag("h3", f"Paired differences from {runs[0].name}"), table(["Method", *header], differences)]
            if differences
            else []
        ),
        *loss_curves(runs),
        tag("h3", "Gallery"),
        table(["Paragraph", "Reference", *(run.name for run in runs)], gallery, "gallery"),
    ]


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def over_seeds(values: list[float | None]) -> str:
    present = [value for value in values if value is not None]
    if len(present) < len(values) or len(present) == 1:
        return number(values[0] if len(values) == 1 else None)
    return f"{fmean(present):.3f} ± {stdev(present):.3f}"


def text_section(runs: list[Run], examples: int) -> list[Markup]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.name, []).append(run)
    names = list(dict.fromkeys(name for run in runs for name in run.sheet["scores"]))
    lines = [
        [
            name,
            len(group),
            " / ".join(sorted({str(len(run.rows)) for run in group})),
            *(over_seeds([run.sheet["scores"].get(score) for run in group]) for score in names),
        ]
        for name, group in groups.items()
    ]
    for label, part in (("human", "human"), (f"{runs[0].name}, shuffled pairs", "floor")):
        lines.append([label, "", "", *(number(runs[0].sheet[part].get(name)) for name in names)])

    firsts = [group[0] for group in groups.values()]
    shown: list[list[str]] = []
    for id in [id for id in runs[0].rows if all(id in run.rows for run in firsts)][:examples]:
        pictures = [thumbnail(run.path.parent / run.rows[id]["picture"]) for run in firsts if "picture" in run.rows[id]]
        row = runs[0].rows[id]
        shown.append(
            [
                row["context"][:600],
                pictures[0] if pictures else "",
                row["reference"][:600],
                *(run.rows[id]["text"][:600] for run in firsts),
            ]
        )
    return [
        tag("h2", "Picture → text"),
        tag("p", "Mean ± standard deviation over seeds. For rep, lower is better; for the rest, higher."),
        table(["Run", "Seeds", "Rows", *names], lines),
        *loss_curves(firsts),
        tag("h3", "Examples"),
        table(["Context", "Picture", "Human", *groups], shown, "gallery"),
    ]


def loss_curves(runs: list[Run]) -> list[Markup]:
    drawn = [
        curves(run.name, made["curves"], made.get("switch")) for run in runs if (made := run.sheet["run"]).get("curves")
    ]
    return [tag("h3", "Losses by epoch"), *drawn] if drawn else []


def provenance(runs: list[Run]) -> list[Markup]:
    lines = []
    for run in runs:
        made = [model["name"] for model in run.sheet["run"].get("models", {}).values()] + [
            run.sheet["run"].get("drawn_by")
        ]
        judges = [model["name"] for model in run.sheet["settings"]["models"].values()]
        lines.append(
            [run.name, run.path.name, ", ".join(filter(None, made)), ", ".join(judges), len(run.sheet["left_out"])]
        )
    small = any("pocket:" in str(line) for line in lines)
    warning = [
        tag(
            "p",
            tag(
                "b",
                "Pocket models made these figures. They show the method, and say nothing about the papers' results.",
            ),
        )
    ] * small
    return [
        *warning,
        tag(
            "details",
            tag("summary", "Models and files"),
            table(["Run", "File", "Made by", "Scored by", "Left out"], lines),
        ),
    ]


def read_run(path: Path) -> Run:
    record = records.read(path, "metrics")
    try:
        sheet = json.loads(path.read_bytes())
    except ValueError:
        raise Refusal(f"{path}: cut short; run metrics.py again") from None
    texts = dict(zip(record["ids"], record["text_digests"], strict=True))
    return Run(path, sheet["run"]["name"], sheet, texts, {row["id"]: row for row in sheet["rows"]})


def must_compare(runs: list[Run]) -> None:
    """One table is for one set of rows and one set of judges. Runs share a name only if just their seeds differ."""
    first = runs[0]
    for run in runs[1:]:
        tested = first.texts.keys() | first.sheet["left_out"].keys()
        for id, text in run.texts.items():
            if first.texts.get(id, text) != text or (id not in tested and run.sheet["kind"] == "texts"):
                raise Refusal(f"{run.path}: scored on other rows than {first.path}; the first is id {id!r}")
    judges: dict[str, tuple[Any, Path]] = {}
    for run in runs:
        settings = run.sheet["settings"]
        for role, judge in (
            settings["models"] | {key: settings[key] for key in run.sheet["scores"] if key in settings}
        ).items():
            if judges.setdefault(role, (judge, run.path))[0] != judge:
                raise Refusal(f"{run.path}: scored with another {role} than {judges[role][1]}")
    for name in {run.name for run in runs}:
        alike = [run for run in runs if run.name == name]
        groups = [run.sheet["run"].get("group", run.path) for run in alike]
        if len(set(groups)) > 1:
            for run, group in zip(alike, groups, strict=True):
                run.name = f"{name} ({alike[groups.index(group)].path.with_suffix('')})"


def main(options: Options) -> None:
    paths = list(
        {
            path.resolve(): path for path in options.scores if not path.name.endswith((".json.json", ".html.json"))
        }.values()
    )
    if not paths:
        raise Refusal("report.py needs at least one file of scores")
    runs = [read_run(path) for path in paths]
    records.claim(options.out, "report")
    body = [tag("h1", "mindseye results")]
    for kind, section in (("texts", text_section), ("pictures", picture_section)):
        if own := [run for run in runs if run.sheet["kind"] == kind]:
            must_compare(own)
            body += [*provenance(own), *section(own, options.examples)]
    with records.publish(
        options.out, records.new("report", options, None, {}, [], [*map(file_digest, paths)])
    ) as draft:
        draft.write_text(page.document("mindseye results", "\n".join(body), STYLE), encoding="utf-8")
    say(f"{options.out}: {len(runs)} runs")


if __name__ == "__main__":
    cli.run(Options, main)

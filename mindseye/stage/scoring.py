"""Around metrics.py: pairing outputs with their rows, finding the scorers, and writing the scores down."""

import os
import shutil
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from statistics import fmean
from typing import Any, Literal

from mindseye.console import Refusal, say
from mindseye.formats import records
from mindseye.formats.files import digest, file_digest, relative
from mindseye.formats.folders import named_by_id, read_index
from mindseye.formats.rows import Row, shuffled_order
from mindseye.formats.scores import ScoredRun, Scores, write_scores
from mindseye.stage.stage import Stage
lazy from mindseye.formats.pictures import why_unreadable
lazy from mindseye.models import load
lazy from mindseye.networks.scorers import Scorer, usual_layer

import msgspec

Values = Sequence[float | None]
NEED_REFERENCES = ("bleu_4", "cider", "bertscore", "meteor", "mauve")
ON_REQUEST = ("meteor", "mauve")
MODELS = {  # a score -> the flags that name its models, each with its default's name in the preset
    "clip_sim": {"clip": "scoring_clip"},
    "lpips": {"lpips": "lpips"},
    "caption_bertscore": {"captioner": "captioner", "bertscore": "caption_bertscore"},
    "caption_sbert": {"captioner": "captioner", "sbert": "sbert"},
    "caption_rouge_l": {"captioner": "captioner"},
    "bertscore": {"bertscore": "text_bertscore"},
    "mauve": {"mauve": ""},
}


def mean(values: Values) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


@dataclass(frozen=True)
class Score:
    each: Values = ()  # a value a row
    overall: float | None = None  # if that is not their mean
    floor: float | None = None
    human: float | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Sequence[Any]] = field(default_factory=dict)  # whatever else a row keeps for the report


class Pairs:
    """Outputs and their rows. `rows` are those that can be scored, in a random order, so neighbours are unrelated."""

    kind: Literal["texts", "pictures"]

    def __init__(self, stage: Stage, options: Any) -> None:
        self.stage, self.options, self.source, self.rows_path = stage, options, options.source, options.rows
        self.all_rows = stage.rows(options.rows)
        self.made: records.Generated | records.Pictured | None = None
        self.rows: list[Row] = []
        self.names: list[str] = []  # of the scores that are wanted
        self.left_out: dict[str, str] = {}
        self.columns: dict[str, Sequence[Any]] = {}

    def keep(self, ids: list[str], why_not: dict[str, str]) -> None:
        """`ids` have an output. Of those, the ones in `why_not` are left out all the same."""
        known = {row.id: row for row in self.all_rows}
        if stranger := next((id for id in ids if id not in known), None):
            raise Refusal(f"{self.source}: id {stranger!r} is not in {self.rows_path}")
        if self.made:
            records.places(self.made, [known[id] for id in ids], self.source, self.rows_path)
        usable = {id for id in ids if id not in why_not}
        self.left_out = {id: why_not.get(id, f"not in {self.source.name}") for id in known if id not in usable}
        rows = [row for row in self.all_rows if row.id in usable]
        self.stage.is_about(rows)
        self.rows = [rows[i] for i in shuffled_order([row.id for row in rows])]

    def choose(self, known: Sequence[str], usual: Sequence[str]) -> None:
        only, also = self.options.only, self.options.also
        for flag, names in (("--only", only), ("--also", also)):
            if wrong := [name for name in names if name not in known]:
                raise Refusal(f"{flag} {wrong[0]}: {self.source} can be scored by {', '.join(known)}")
        self.names = [name for name in known if name in (*(only or usual), *also)]

    def find_scorers(self) -> None:
        """Only those that the wanted scores need."""
        stage, options = self.stage, self.options
        preset = stage.preset(options.models)
        stage.runs_on(options.device)
        for role, default in {role: one for name in self.names for role, one in MODELS.get(name, {}).items()}.items():
            stage.model(role, getattr(options, role) or getattr(preset, default))
        if options.bertscore_layer and (encoder := stage.sources.get("bertscore")):
            usual = stage.look_up(f"the usual layer of {encoder.revision}", lambda: usual_layer(encoder))
            stage.resolved(bertscore_layer=None if options.bertscore_layer == usual else options.bertscore_layer)
        stage.resolved(only=self.names, also=None)
        run = self.run()
        stage.note("the run's name", [run.name, run.seed], but_seeds="any")

    @property
    def scorers(self) -> dict[str, Scorer]:
        device, batch_size = self.stage.hardware.device, self.options.batch_size
        return {role: Scorer(source, device, batch_size) for role, source in self.stage.sources.items()}

    def up_to_date(self) -> bool:
        if not (done := self.stage.up_to_date()):
            self.stage.explain(f"{len(self.names)} scores of {len(self.rows)} rows")
        return done

    def run(self) -> ScoredRun:
        name = self.options.name
        run = ScoredRun(name=self.source.resolve().stem)
        if made := self.made:
            run = ScoredRun(**vars(made.run), models=made.models, model_set=made.model_set, options=made.options)
        if isinstance(made, records.Pictured):
            run = replace(run, sampling=made.sampling, best_of=made.best_of)
        label = f"{name}, retrieved" if name and run.retrieved and "retrieved" not in name else name
        return replace(run, name=label or run.name, group=self.stage.experiment)

    def save(self, scores: dict[str, Score]) -> None:
        columns = dict(self.columns)
        for key, score in scores.items():
            columns |= score.columns | ({key: score.each} if score.each else {})
        place = {row.id: i for i, row in enumerate(self.rows)}
        rows = [{"id": id} | {key: own[place[id]] for key, own in columns.items()} for id in self.stage.row_ids]

        filled = self.stage.filled(records.Scored())
        settings = {"model_set": filled.model_set, "models": msgspec.to_builtins(filled.models)}
        if "captioner" in self.scorers:
            config = load.config(self.scorers["captioner"].source)  # the published BLIP-2s see through ViT-g, 1408 wide
            settings["blip2"] = config.model_type == "blip-2" and config.vision_config.hidden_size == 1408
        has_floor = len(rows) > 1
        written = Scores(
            kind=self.kind,
            scores={key: mean(score.each) if score.overall is None else score.overall for key, score in scores.items()},
            floor={key: score.floor for key, score in scores.items() if score.floor is not None and has_floor},
            human={key: score.human for key, score in scores.items() if score.human is not None},
            settings=settings | {key: score.settings for key, score in scores.items() if score.settings},
            undefined={key: list(score.each).count(None) for key, score in scores.items() if None in score.each},
            left_out=self.left_out,
            run=self.run(),
            rows=rows,
            code=digest(self.stage.code),
            empty=sum(not row["text"].strip() for row in rows) if self.kind == "texts" else 0,
        )
        self.stage.save(records.Scored(), lambda draft: write_scores(draft, written))

        empty = f"; {written.empty} of the texts are empty" if written.empty else ""
        say(f"{self.stage.out}: {len(rows)} rows scored, {len(self.left_out)} left out{empty}")
        for key, value in written.scores.items():
            beside = [("floor", written.floor), ("human", written.human)]
            others = "".join(f"   {label} {values[key]:.4f}" for label, values in beside if key in values)
            say(f"  {key:18}{'none' if value is None else f'{value:7.4f}'}{others}")


class TextPairs(Pairs):
    kind = "texts"

    def __init__(self, stage: Stage, options: Any, known: list[str]) -> None:
        super().__init__(stage, options)
        source, rows_path = self.source, self.rows_path
        written = stage.texts(source, self.all_rows, rows_path)
        made = self.made = records.read_if_any(source, records.Generated) if source != rows_path else None

        unusual, prepared = list(ON_REQUEST), records.peek(rows_path)
        if "commongen" not in (made and made.run.task, prepared and prepared.options.get("set")):
            unusual.append("coverage")
        if not any(row.references for row in self.all_rows if row.id in written):
            unusual += NEED_REFERENCES
        self.choose(known, [name for name in known if name not in unusual])
        if "mauve" in self.names and not find_spec("mauve"):
            raise Refusal('mauve needs its library, which is GPL-3: pip install ".[mauve]"')
        if "meteor" in self.names and not shutil.which("java"):
            raise Refusal("meteor needs Java, and no `java` is on the PATH")

        why_not = dict(made.left_out) if made else {}
        if set(self.names) & set(NEED_REFERENCES):
            why_not |= {row.id: "no references" for row in self.all_rows if not row.references}
        self.keep(list(written), why_not)
        if not self.rows:
            raise Refusal(f"{rows_path}: no row has references, which {', '.join(NEED_REFERENCES)} need")
        nfc = partial(unicodedata.normalize, "NFC")  # é may be saved as one character, or as e and an accent
        self.rows = [replace(row, text=nfc(row.text), references=[*map(nfc, row.references)]) for row in self.rows]
        self.texts = [nfc(written[row.id]) for row in self.rows]
        self.columns = {
            "text": self.texts,
            "context": [row.text for row in self.rows],
            "reference": ["".join(row.references[:1]) for row in self.rows],
        }

        # For the report's examples: the pictures that the model saw, if their folder still holds those.
        if made and made.folder and (drawn := records.peek(folder := source.parent / made.folder)):
            index = folder / "index.jsonl"
            if index.exists() and made.folder_digest in (file_digest(index), drawn.digest):  # 0.2.0 noted the latter
                files, start = (
                    {entry.id: entry.file for entry in read_index(folder)},
                    relative(folder, stage.out.parent),
                )
                self.columns["picture"] = [f"{start}/{files.get(row.id)}" for row in self.rows]
        stage.note("where the pictures lie", self.columns.get("picture"), but_seeds="any")
        self.find_scorers()


class PicturePairs(Pairs):
    kind = "pictures"

    def __init__(self, stage: Stage, options: Any, known: list[str]) -> None:
        super().__init__(stage, options)
        source, rows_path = self.source, self.rows_path
        self.choose(known, known)
        why_not = {row.id: "the row has no image" for row in self.all_rows if not row.image}
        if (source / "record.json").exists():
            self.made, index = stage.pictures(source)
            files = {entry.id: source / (entry.file or "") for entry in index}
            prompts = {entry.id: entry.prompt for entry in index}
            why_not |= {entry.id: entry.status for entry in index if not entry.file}
        else:  # another system's
            files, prompts = named_by_id(source, [row.id for row in self.all_rows]), {}
            if not files:
                raise Refusal(
                    f"{source}: no picture in it is named for an id of {rows_path}, as {self.all_rows[0].id}.png"
                )
            stage.note_input(source, list(files.items()), None)

        real = {row.id: row.image for row in self.all_rows if row.image and row.id in files and row.id not in why_not}
        stage.note("a row's picture", list(real.values()))
        with ThreadPoolExecutor(os.process_cpu_count()) as workers:
            faults = workers.map(lambda id: why_unreadable(files[id]) or why_unreadable(real[id]), real)
            why_not |= {id: fault for id, fault in zip(real, faults, strict=True) if fault}
        self.keep(list(files), why_not)
        if not self.rows:
            raise Refusal(f"{rows_path}: no row has both pictures; the first: {next(iter(self.left_out.values()))}")

        self.drawn, self.real = [files[row.id] for row in self.rows], [real[row.id] for row in self.rows]
        self.columns = {
            "text": [row.text[:600] for row in self.rows],
            "text_digest": [records.text_digest(row) for row in self.rows],
            "prompt": [prompts.get(row.id, "")[:300] for row in self.rows],
            "picture": [relative(path, stage.out.parent) for path in self.drawn],
            "reference": [relative(path, stage.out.parent) for path in self.real],
        }
        stage.note("where the pictures lie", [self.columns["picture"], self.columns["reference"]], but_seeds="any")
        self.find_scorers()

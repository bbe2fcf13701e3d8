"""The bookkeeping of metrics.py: pairing outputs with their rows, and writing the scores down."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from mindseye import judges, load, records, sets, sources
from mindseye.cli import Refusal, say
from mindseye.files import relative
from mindseye.journal import Journal, batches
from mindseye.pictures import Unreadable, open_picture, picture_digest, read_folder
from mindseye.rows import Row, read_rows, shuffled_order
from mindseye.sources import Source

Values = Sequence[float | None]
NEED_REFERENCES = ("bleu_4", "cider", "bertscore", "mauve")


def mean(values: Values) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


class Sheet:
    """`rows` are those that can be scored, in a shuffled order: a row's partner for the floor is simply the next."""

    def __init__(self, options: Any, names: list[str], made: records.Record, ids: list[str], kind: str) -> None:
        self.options, self.names, self.made, self.batch_size = options, names, made, options.batch_size
        self.all_rows = read_rows(options.rows)
        records.claim(options.out, "metrics")
        known = {row.id: row for row in self.all_rows}
        if unknown := next((id for id in ids if id not in known), None):
            raise Refusal(f"{options.source}: id {unknown!r} is not in {options.rows}")
        if made:
            records.places(made, [known[id] for id in ids], options.source, options.rows)
        self.set = sets.choose(options.models, made, records.read(options.rows, "prepare", optional=True))
        self.rows = [known[ids[i]] for i in shuffled_order(ids)]
        absent = known.keys() - set(ids)
        self.left_out = {
            id: made.get("left_out", {}).get(id, f"not in {options.source.name}") for id in known if id in absent
        }
        self.models: dict[str, Source] = {}
        self.kind, self.inputs = kind, list[Any]()
        self.each: dict[str, dict[str, Any]] = {row.id: {"id": row.id} for row in self.rows}
        self.summary: dict[str, dict[str, Any]] = {
            part: {} for part in ("scores", "floor", "human", "settings", "undefined")
        }

    def next(self, i: int) -> int:
        return (i + 1) % len(self.rows)

    def shuffled(self, values: list[Any]) -> list[Any]:
        return values[1:] + values[:1]

    def note(self, **columns: Sequence[Any]) -> None:
        for name, values in columns.items():
            for row, value in zip(self.rows, values, strict=True):
                self.each[row.id][name] = value

    def add(self, name: str, each: Values = (), floor: Values = (), **given: Any) -> None:
        """The score is the mean of `each`, unless a `score` is given. `human` and `settings` may be given too."""
        self.summary["scores"][name] = given.pop("score", mean(each))
        if each:
            self.note(**{name: each})
        given |= {
            "floor": mean(floor) if len(self.rows) > 1 else None,
            "undefined": sum(v is None for v in each) or None,
        }
        for part, value in given.items():
            if value is not None:
                self.summary[part][name] = value

    def up_to_date(self) -> bool:
        used = {role: source.noted for role, source in self.models.items()}
        rows = [row for row in self.all_rows if row.id not in self.left_out]
        inputs = self.inputs, self.left_out, self.made.get("digest"), self.made.get("run"), self.folder
        self.record = records.new("metrics", self.options, self.set.name, used, rows, inputs)
        return records.up_to_date(self.options.out, self.record)

    @property
    def folder(self) -> str:
        return relative(self.options.source, self.options.out.parent)

    def write(self) -> None:
        run = {"name": self.options.source.stem} | self.made.get("run", {})
        run |= {
            key: self.made[key] for key in ("models", "model_set", "sampling", "best_of", "options") if key in self.made
        }
        run["name"] = self.options.name or run["name"]
        self.summary["settings"] |= {"model_set": self.set.name, "models": self.record["models"]}
        rows = [self.each[id] for id in self.record["ids"]]
        sheet = {"kind": self.kind, **self.summary, "left_out": self.left_out, "run": run, "rows": rows}
        with records.publish(self.options.out, self.record) as draft, draft.open("w", encoding="utf-8") as file:
            json.dump(sheet, file, indent=1, ensure_ascii=False, allow_nan=False)
        say(f"{self.options.out}: {len(rows)} rows scored, {len(self.left_out)} left out")
        for name, score in self.summary["scores"].items():
            beside = "".join(
                f"   {part} {self.summary[part][name]:.4f}" for part in ("floor", "human") if name in self.summary[part]
            )
            say(f"  {name:18}{'none' if score is None else f'{score:7.4f}'}{beside}")


class TextSheet(Sheet):
    def __init__(self, options: Any, names: list[str]) -> None:
        written = {row.id: row.text for row in read_rows(options.source)}
        super().__init__(
            options, names, records.read(options.source, "generate", optional=True), list(written), "texts"
        )
        if not options.only:
            concepts = (
                self.made.get("run", {}).get("task") == "commongen"
                or records.peek(options.rows).get("options", {}).get("set") == "commongen"
            )
            unwanted = [
                "mauve",
                *["coverage"] * (not concepts),
                *NEED_REFERENCES * (not any(row.references for row in self.rows)),
            ]
            self.names = [name for name in names if name not in unwanted]
        if set(self.names) & set(NEED_REFERENCES):
            self.left_out |= {row.id: "no references" for row in self.rows if not row.references}
            self.rows = [row for row in self.rows if row.references]
            if not self.rows:
                raise Refusal(f"{options.rows}: no row has references, which {', '.join(NEED_REFERENCES)} need")
        if "bertscore" in self.names:
            self.models["bertscore"] = sources.find(options.bertscore or self.set.text_bertscore, "--bertscore")
        if "mauve" in self.names:
            judges.require_mauve()
            self.models["mauve"] = sources.find(options.mauve, "--mauve")
        self.texts = [written[row.id] for row in self.rows]
        self.inputs = [self.texts, [row.references for row in self.rows]]
        self.note(
            text=self.texts,
            context=[r.text for r in self.rows],
            reference=["".join(r.references[:1]) for r in self.rows],
        )
        self.note_pictures()

    def note_pictures(self) -> None:
        """For the report's examples: the pictures that the writer saw, if their folder still holds those."""
        folder = self.options.source.parent / self.made.get("folder", ".")
        if "folder" in self.made and records.peek(folder).get("digest") == self.made["folder_digest"]:
            files = {entry["id"]: entry["file"] for entry in read_folder(folder)[1]}
            start = relative(folder, self.options.out.parent)
            self.note(picture=[f"{start}/{files[row.id]}" for row in self.rows])


class PictureSheet(Sheet):
    def __init__(self, options: Any, names: list[str]) -> None:
        made, index = read_folder(options.source)
        super().__init__(options, names, made, made["ids"], "pictures")
        entries = {entry["id"]: entry for entry in index}
        for batch in batches(self.rows, 64, "checking"):
            self.left_out |= {row.id: why for row in batch if (why := self.unusable(row, entries[row.id]))}
        self.rows = [row for row in self.rows if row.id not in self.left_out]
        if not self.rows:
            raise Refusal(f"{options.rows}: no row has both pictures; the first: {next(iter(self.left_out.values()))}")
        self.drawn: list[Path] = [options.source / entries[row.id]["file"] for row in self.rows]
        self.real: list[Path] = [row.image for row in self.rows if row.image]
        self.inputs = [[picture_digest(path) for path in side] for side in (self.drawn, self.real)]
        self.note(
            text=[row.text[:600] for row in self.rows], prompt=[entries[row.id]["prompt"][:300] for row in self.rows]
        )
        start = options.out.parent
        self.note(picture=[relative(p, start) for p in self.drawn], reference=[relative(p, start) for p in self.real])

        if "clip_sim" in names:
            self.models["clip"] = sources.find_clip(options.clip or self.set.scoring_clip)
        if "lpips" in names:
            self.models["lpips"] = judges.find_alexnet(options.lpips or self.set.lpips)
        if any(name.startswith("caption") for name in names):
            self.models["captioner"] = sources.find(options.captioner or self.set.captioner, "--captioner")
        if "caption_bertscore" in names:
            self.models["bertscore"] = sources.find(options.bertscore or self.set.caption_bertscore, "--bertscore")
        if "caption_sbert" in names:
            self.models["sbert"] = sources.find(options.sbert or self.set.sbert, "--sbert")

    def unusable(self, row: Row, entry: dict[str, Any]) -> str | None:
        if entry["status"] != "ok" or not row.image:
            return entry["status"] if row.image else "the row has no image"
        try:
            open_picture(self.options.source / entry["file"])
            open_picture(row.image)
        except Unreadable as error:
            return str(error)
        return None

    def look(self, role: str, opener: Callable[[Source], Any], keep_drawn: bool) -> tuple[list[Any], list[Any]]:
        """What a model makes of the drawn pictures and of the real ones: a caption or a vector each."""
        source = self.models[role]
        kept = Journal(self.options.out.parent / ".seen" / f"{role}-{source.revision.removeprefix('files:')}")
        paths = dict(zip(self.inputs[0] + self.inputs[1], self.drawn + self.real, strict=True))
        seen, worth_keeping = dict(kept), set(paths if keep_drawn else self.inputs[1])
        if todo := [key for key in paths if key not in seen]:
            model = opener(source)
            for batch in batches(todo, self.batch_size, role):
                results = model([open_picture(paths[key]) for key in batch])
                seen |= {key: r if isinstance(r, str) else r.tolist() for key, r in zip(batch, results, strict=True)}
                kept.add({key: seen[key] for key in batch if key in worth_keeping})
        return [seen[key] for key in self.inputs[0]], [seen[key] for key in self.inputs[1]]

    def write(self) -> None:
        if "captioner" in self.models:
            config = load.config(self.models["captioner"])  # the published BLIP-2s see through ViT-g, 1408 wide
            self.summary["settings"]["blip2"] = (
                config.model_type == "blip-2" and config.vision_config.hidden_size == 1408
            )
        super().write()

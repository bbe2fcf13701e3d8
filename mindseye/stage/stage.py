"""What one run of one script reads and writes. It owns no loop, no model and no optimiser.

An output is made again when its inputs' content, its models, its options, or a file that its script imports has
changed. The Stage notes a digest of each, and compares them with the last run's record. --keep overlooks the files.

--again does all the work anyway. So does a call from Python, where a function can change without any file changing.
"""

import functools
import glob
import inspect
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mindseye.console import Refusal, from_python, listed, processes, rank, say, wait_for_everyone
from mindseye.formats import records
from mindseye.formats.files import digest, hidden, locked
from mindseye.formats.folders import Entry, read_folder
from mindseye.formats.records import Record
from mindseye.formats.rows import Row, read_rows, read_texts
from mindseye.models import sources
from mindseye.models.presets import PRESETS, Preset
from mindseye.models.sources import Source
from mindseye.stage import code
from mindseye.stage.cache import WAY_OUT, Cache, for_caller, plain
from mindseye.stage.options import SEED, check_ranges, declared
lazy from mindseye.formats.arrays import Features, read_features
lazy from mindseye.models.hardware import CPU, Hardware, choose

type Main = Callable[[Any, Stage], None]
BY_MACHINE = ("the precision", "--precision")  # the notes that only PyTorch can fill in
RETIRED = ("--look-again", "retrieve.py's vectors")  # notes in records of version 0.3.0 that no longer count
NOTHING_LOST = "Ctrl-C leaves it as it is."


def staged(writes: Literal["file", "folder"]) -> Callable[[Main], Callable[[Any], None]]:
    """Turns main(options, stage) into main(options): the flags are checked, and --out is locked and claimed."""

    def decorate(main: Main) -> Callable[[Any], None]:
        @functools.wraps(main)
        def with_stage(options: Any) -> None:
            check_ranges(options)
            with locked(options.out):
                main(options, Stage(options, main, options.out, folder=writes == "folder"))

        return with_stage

    return decorate


class Stage:
    def __init__(self, options: object, main: Callable[..., None], out: Path, folder: bool) -> None:
        self.script = Path(inspect.getfile(main))
        self.caller = {"the caller (shell or Python)": "Python"} if from_python() else {}  # it counts as code does
        self.name, self.code = self.script.stem, code.imported_by(self.script) | self.caller
        self.out, self.folder = out, folder
        self.options = {option.name: option for option in declared(options)}
        self.keep: bool = getattr(options, "keep", False)
        self.again: bool = getattr(options, "again", False) or (from_python() and not self.keep)
        self.previous = records.claim(out, self.name, folder)
        self.finished = self.previous if self.previous and self.previous.complete else None
        self.model_set: str | None = None
        self.presets_named: list[str] = []  # by the inputs' records
        self.sources: dict[str, Source] = {}  # the models, by role
        self.row_ids: list[str] = []
        self.text_digests: list[str] = []
        self.explained = False
        self.device: str | None = None  # if it runs a model
        self.precision: Literal["auto", "float32"] = "float32"
        self.draws = False  # a renderer's weights may be rounded, and that counts too
        self.looked_up: dict[str, Any] = {}
        # What decides the output, each under the name that a person knows it by. `but_seeds` is the same with the
        # seeds left out, this stage's and the earlier ones', so that report.py can tell repeats of one experiment.
        self.decided_by: dict[str, str] = {}
        self.but_seeds = dict.fromkeys(self.caller, uuid.uuid4().hex)  # two calls from Python may differ in any way
        self.resolved(**{name: option.value for name, option in self.options.items() if option.counts})

        own, with_neighbours = out / ".work" if folder else hidden(out, "work"), out.parent / ".seen" / self.name
        self.cache = Cache(for_caller(own), digest(self.code), self.explain, self.again)
        self.shared = Cache(for_caller(with_neighbours), digest(self.code), self.explain, self.again)
        self.each = self.cache.each
        if self.finished and not out.exists() and rank() == 0:  # it was deleted, in order to start afresh
            made_at = records.record_path(out).stat().st_mtime_ns
            for file in [file for file in self.cache.files() if file.stat().st_mtime_ns <= made_at]:
                file.unlink()
        for cache in (self.cache, self.shared) if self.keep else ():
            cache.keep(digest(self.finished.code) if self.finished else "")

    # ---- What decides the output

    def note(self, what: str, value: Any, but_seeds: str | None = None) -> None:
        self.decided_by[what] = digest(plain(value))
        self.but_seeds[what] = but_seeds or self.decided_by[what]

    def resolved(self, **values: Any) -> None:
        """Each counts in place of the flag of its name, so spelling out a default changes nothing."""
        for name, value in values.items():
            option = self.options.get(name)
            what = option.flag if option else f"the setting {name}"
            self.note(what, value, but_seeds="any" if option and SEED in option.marks else None)
            if value is None:
                del self.decided_by[what], self.but_seeds[what]

    def setting[T](self, name: str, default: T) -> T:
        """The flag of that name if there is one and it was given, and else the default. Either way it counts."""
        flag = self.options[name].value if name in self.options else None
        self.resolved(**{name: default if flag is None else flag})
        return default if flag is None else flag

    def settings[T](self, kind: Callable[..., T], defaults: dict[str, Any]) -> T:
        return kind(**{name: self.setting(name, default) for name, default in defaults.items()})

    def note_input(self, path: Path, content: Any, record: Record | None) -> None:
        """An input is known by its flag and not by its path, so moving it costs nothing."""
        flags = [name.replace("_", "-") for name, option in self.options.items() if option.value is path]
        untouched = record and records.intact(path, record)
        what = f"the content of the {flags[0] if flags else path.name} input"
        self.note(what, content, but_seeds=record.experiment if record and untouched else None)
        if record and record.model_set:  # the rows' preset is the furthest upstream, so any other comes first
            self.presets_named.insert(len(self.presets_named) if record.stage == "prepare" else 0, record.model_set)

    def rows(self, path: Path, need: Iterable[str] = ()) -> list[Row]:
        """The first rows read are the ones that the output is about."""
        rows = read_rows(path, need)
        is_prepared = (record := records.peek(path)) and record.stage != "generate"  # texts may serve as rows too
        words = [(row.id, row.text, row.title, row.heading, row.references) for row in rows]
        self.note_input(path, words, records.read(path, records.Prepared) if is_prepared else None)
        if not self.row_ids:
            self.is_about(rows)
        return rows

    def note_pictures(self, rows_path: Path, pictures: Sequence[Path | str | None]) -> None:
        """The rows' own pictures. Another seed's sample of the same source has others, and is the same experiment."""
        record = records.peek(rows_path)
        sampled = record and records.intact(rows_path, record) and record.options.get("fraction") != 1
        self.note("a row's picture", pictures, but_seeds="any" if sampled else None)

    def is_about(self, rows: Sequence[Row]) -> None:
        self.row_ids, self.text_digests = [row.id for row in rows], [records.text_digest(row) for row in rows]

    def texts(self, path: Path | None, rows: list[Row], rows_path: Path) -> dict[str, str]:
        """Texts by row id. No path gives none."""
        if path is None:
            return {}
        texts = read_texts(path, rows, rows_path)
        self.note_input(path, list(texts.items()), records.peek(path))
        return texts

    def features(self, path: Path, rows: list[Row], rows_path: Path, kind: str = "pictures") -> Features:
        """The output is then about the rows that have a line, if it was about these rows."""
        features = read_features(path, rows, rows_path, kind)
        self.note_input(path, [path, features.places], features.record)
        if self.row_ids == [row.id for row in rows]:
            self.is_about(features.rows)
        return features

    def pictures(self, folder: Path) -> tuple[records.Pictured, list[Entry]]:
        record, index = read_folder(folder)
        self.note_input(folder, [(entry, folder / entry.file if entry.file else "") for entry in index], record)
        if not self.row_ids:  # a folder knows its rows only through its record
            self.row_ids, self.text_digests = record.ids, record.text_digests
        return record, index

    def record[R: Record](self, path: Path, kind: type[R]) -> R:
        """Of a checkpoint or a model that the script goes on to open."""
        record = records.read(path, kind)
        self.note_input(path, records.content(path, record.files), record)
        return record

    def preset(self, flag: str | None) -> Preset:
        """--models, else the preset that the inputs were made with, else paper. Only the values used will count."""
        self.model_set = flag or self.inputs_preset
        return PRESETS[self.model_set]

    @property
    def inputs_preset(self) -> str:
        return next(iter(self.presets_named), "paper")

    def model(self, role: str, name: str) -> Source:
        """Finds a model and notes its revision. Loads nothing. `role` is its flag's name."""
        self.sources[role] = sources.find_for(role, name)
        self.note(f"--{role}", self.sources[role].revision)
        return self.sources[role]

    def look_up[T](self, question: str, answer: Callable[[], T]) -> T:
        """For what only a library can tell. The record keeps the answer, so that an unchanged run imports none.

        The question must name the model's revision, and the answer be a plain value.
        """
        known = self.reusable.looked_up if self.reusable else {}
        self.looked_up[question] = known[question] if question in known else answer()
        return self.looked_up[question]

    # ---- The hardware. Choosing it imports PyTorch, so that waits until there is work to do.

    def runs_on(self, device: str, precision: Literal["auto", "float32"] = "float32") -> None:
        """Once `up_to_date` has said no, `hardware` is what these flags give."""
        self.device, self.precision = device, precision
        if processes() > 1:
            choose(device, precision)  # joins the other processes

    def asked_for(self, precision: str) -> str:
        is_fixed = precision == "auto" and PRESETS[self.model_set or self.inputs_preset].float32
        return "the preset's float32" if is_fixed else precision

    def asks_as(self, record: Record) -> bool:
        """Was that output asked for in the same precision? Up to version 0.3.0, only its options tell."""
        before = record.precision or self.asked_for(record.options.get("precision", "float32"))
        return before == self.asked_for(self.precision)

    def choose_hardware(self) -> None:
        if not self.device or hasattr(self, "hardware"):
            return
        chosen = choose(self.device, self.precision)
        in_float32 = self.asked_for(self.precision) != "auto"
        if (last := self.reusable) and (self.keep or last.kept) and last.options.get("precision", "auto") == "auto":
            in_float32 |= last.decided_by.get("the precision") == digest("torch.float32")  # while it is kept
        self.hardware: Hardware = replace(chosen, dtype=CPU.dtype) if in_float32 else chosen
        self.note("the precision", str(self.hardware.dtype))
        self.resolved(precision=self.hardware.rounds if self.draws else None)
        say(f"{self.name}: on {self.hardware}" + (f", in {processes()} processes" if processes() > 1 else ""))

        self.code = code.import_all(self.script) | self.caller
        self.cache.code = self.shared.code = digest(self.code)

    # ---- What is done already

    def changed(self) -> list[str]:
        """The inputs, models and options that are not the last run's."""
        before = self.previous.decided_by if self.previous else {}
        return [what for what in differing(self.decided_by, before) if what not in RETIRED]

    def edited(self) -> list[str]:
        """The files that are not the last run's, unless --keep overlooks them."""
        return differing(self.code, self.previous.code) if self.previous and not self.keep else []

    @property
    def reusable(self) -> Record | None:
        """The last run's record, if its work may stand for today's code's."""
        return None if self.again or self.edited() else self.finished

    @property
    def is_kept(self) -> bool:
        """Did other code make some of the finished output?"""
        return bool(self.finished and (self.finished.kept or self.finished.code != self.code))

    def up_to_date(self, remark: str = "", also: Callable[[], bool] = lambda: True) -> bool:
        last = self.finished
        if last and not last.code and self.keep and not self.again:
            raise Refusal(
                f"{self.out}: made before version 0.3.0, so --keep cannot tell whether it is up to date. "
                "Later stages read it as it is. To make it anew, give --again"
            )
        if last and self.asks_as(last):
            # `auto` accepts what it gave this output, on whatever machine. So PyTorch need not look at this one.
            notes = {what: last.decided_by[what] for what in BY_MACHINE if what in last.decided_by}
            self.decided_by, self.but_seeds = notes | self.decided_by, notes | self.but_seeds
        elif last:
            self.choose_hardware()
        done = last and self.reusable and not self.changed() and records.intact(self.out, last) and also()
        wait_for_everyone()  # all decide before any writes
        if not done:
            self.choose_hardware()  # for new work this machine's precision counts, so that no output mixes two
        if last and done and rank() == 0:
            now, kept = self.filled(Record()), self.is_kept
            moved = {role: replace(last.models[role], name=model.name) for role, model in now.models.items()}
            same = {key: getattr(now, key) for key in ("decided_by", "code", "experiment", "precision", "looked_up")}
            model_set = now.model_set or last.model_set
            if not from_python():  # or the shell would no longer know its own work
                records.amend(self.out, **same, kept=kept, models=last.models | moved, model_set=model_set)
            say(f"{self.out} is up to date{remark}" + (" (kept from other code)" if kept else ""))
        return bool(done)

    def explain(self, amount: str, is_stale: bool = False) -> None:
        """One line before work is done again. `is_stale` says that other code has done some of it."""
        if self.explained or not (self.finished or is_stale):
            return
        self.explained = True
        changes = (self.changed() if self.finished else []) + (self.edited() or (["the code"] if is_stale else []))
        why, way_out = f"{listed(changes)} changed" if changes else "part of it is missing or altered", WAY_OUT
        if self.again:
            why, way_out = "it was called from Python" if from_python() else "--again was given", NOTHING_LOST
        elif self.finished and not self.finished.code:
            why, way_out = "it was made before version 0.3.0", NOTHING_LOST
        say(f"{self.out}: working again, since {why}. To do: {amount}. {way_out}")

    # ---- The output

    @property
    def experiment(self) -> str:
        return digest(self.but_seeds, self.code)

    def filled[R: Record](self, record: R) -> R:
        return replace(
            record,
            stage=self.name,
            options={name: option.recorded for name, option in self.options.items()},
            model_set=record.model_set or self.model_set,
            models={role: source.noted for role, source in self.sources.items()} | record.models,
            decided_by=self.decided_by,
            code=self.code,
            digest=digest(self.decided_by, self.code),
            precision=self.asked_for(self.precision),
            looked_up=self.looked_up,
            kept=self.cache.used_kept or self.shared.used_kept,
            experiment=self.experiment,
            ids=self.row_ids,
            text_digests=self.text_digests,
        )

    def save(self, record: Record, write: Callable[[Path], object]) -> None:
        """`write` is given a path to write the file or fill the folder at. It becomes --out, whole or not at all."""
        if rank() == 0:
            with records.drafted(self.out) as draft:
                if self.folder:
                    draft.mkdir()
                write(draft)
                records.publish(draft, self.out, self.filled(record))
            for file in self.resume_files():
                file.unlink()

    def resume_files(self) -> list[Path]:
        """A trainer's, each RESUME.STEP.CODE. Other inputs, options or models have another name, so none is lost."""
        return list(self.resume.parent.glob(f"{glob.escape(self.resume.name)}.*"))

    @property
    def resume(self) -> Path:
        return hidden(self.out, f"resume-{digest(self.decided_by)}")


def differing(now: dict[str, str], before: dict[str, str]) -> list[str]:
    return [what for what in now | before if now.get(what) != before.get(what)]

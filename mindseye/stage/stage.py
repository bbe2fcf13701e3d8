"""The books of one run of one script. Whatever the script reads through its Stage decides its output.

That is the content of its inputs, its models, its options, and the code that computes the result. The Stage notes a
digest of each, and compares them with the last run's record. It owns no loop, no model and no optimiser.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from mindseye.console import Refusal, listed, processes, rank, say
from mindseye.formats import records
from mindseye.formats.arrays import Features, read_features
from mindseye.formats.files import digest, hidden, locked
from mindseye.formats.folders import Entry, read_folder
from mindseye.formats.records import Model, R, Record
from mindseye.formats.rows import Row, read_rows, read_texts
from mindseye.formats.store import Store
from mindseye.models import sources
from mindseye.models.presets import PRESETS, Preset
from mindseye.models.sources import Source
from mindseye.stage.cache import Cache, Item, Result, plain, wait_for_everyone
from mindseye.stage.code import behind
from mindseye.stage.options import SEED, check_ranges, declared

if TYPE_CHECKING:
    from mindseye.models.hardware import Hardware


class HasOut(Protocol):
    @property
    def out(self) -> Path: ...


Options = TypeVar("Options", bound=HasOut)


def staged(
    writes: Literal["file", "folder"],
) -> Callable[[Callable[[Options, "Stage"], None]], Callable[[Options], None]]:
    """Turns main(options, stage) into main(options): the flags are checked, and --out is locked and claimed."""

    def decorate(main: Callable[[Options, "Stage"], None]) -> Callable[[Options], None]:
        @functools.wraps(main)
        def with_stage(options: Options) -> None:
            check_ranges(options)
            with locked(options.out):
                main(options, Stage(options, main, options.out, folder=writes == "folder"))

        return with_stage

    return decorate


class Stage:
    def __init__(self, options: object, main: Callable[..., None], out: Path, folder: bool) -> None:
        self.name = Path(inspect.getfile(main)).stem
        self.main, self.out, self.folder = main, out, folder
        self.options = declared(options)
        self.previous = records.claim(out, self.name, folder)
        self.preset_chosen: Preset | None = None
        self.presets_named: list[str] = []  # by the inputs' records
        self.models: dict[str, Model] = {}
        self.row_ids: list[str] = []
        self.text_digests: list[str] = []
        self.explained = False
        # What decides the output, each under the name that a person knows it by. `but_seeds` is the same with the
        # seeds left out, this stage's and the earlier ones', so that report.py can tell repeats of one experiment.
        self.decided_by: dict[str, str] = {}
        self.but_seeds: dict[str, str] = {}
        for option in self.options:
            if option.counts:
                self.note(option.flag, option.value, but_seeds="any" if SEED in option.marks else None)
        self.note_code(main)

    # ---- What decides the output

    def note(self, what: str, value: Any, but_seeds: str | None = None) -> None:
        self.decided_by[what] = digest(plain(value))
        self.but_seeds[what] = but_seeds or self.decided_by[what]

    def note_code(self, *roots: Any) -> None:
        for what, value in behind(*roots).digests.items():
            self.note(what, value)

    def note_input(self, path: Path, content: Any, record: Record | None) -> None:
        """An input is known by its flag and not by its path, so moving it costs nothing."""
        flags = [option.name.replace("_", "-") for option in self.options if option.value is path]
        untouched = record and records.intact(path, record)
        what = f"the content of the {flags[0] if flags else path.name} input"
        self.note(what, content, but_seeds=record.experiment if record and untouched else None)
        if record and record.model_set:  # the rows' preset is the furthest upstream, so any other comes first
            self.presets_named.insert(
                len(self.presets_named) if isinstance(record, records.Prepared) else 0, record.model_set
            )

    def rows(self, path: Path, need: Iterable[str] = ()) -> list[Row]:
        """The first rows read are the ones that the output is about."""
        rows = read_rows(path, need)
        self.note_input(path, rows, records.read_if_any(path, records.Prepared) if is_prepared(path) else None)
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
        self.note_input(folder, [(entry, folder / (entry.file or "")) for entry in index], record)
        if not self.row_ids:  # a folder knows its rows only through its record
            self.row_ids, self.text_digests = record.ids, record.text_digests
        return record, index

    def record(self, path: Path, kind: type[R]) -> R:
        """Of a checkpoint or a model that the script goes on to open."""
        record = records.read(path, kind)
        self.note_input(path, records.content(path, record.files), record)
        return record

    def preset(self, flag: str | None) -> Preset:
        """--models, else the preset that the inputs were made with, else paper."""
        self.preset_chosen = PRESETS[flag or next(iter(self.presets_named), "paper")]
        self.note("--models", self.preset_chosen.name)
        for what, value in self.read_by(self.main).items():
            if what not in self.decided_by:
                self.note(what, value)
        return self.preset_chosen

    def model(self, role: str, name: str) -> Source:
        """Finds a model and notes its revision. Loads nothing. `role` is its flag's name."""
        source = sources.find_for(role, name)
        self.models[role] = source.noted
        self.note(f"--{role}", [source.name, source.revision], but_seeds=source.revision)
        return source

    def hardware(self, device: str, precision: Literal["auto", "float32"] = "float32") -> "Hardware":
        from mindseye.models import hardware  # it imports PyTorch, which prepare.py and report.py do without

        chosen = hardware.choose(device, precision)
        self.note("the precision", str(chosen.dtype))
        say(f"{self.name}: on {chosen}" + (f", in {processes()} processes" if processes() > 1 else ""))
        return chosen

    def read_by(self, *roots: Any) -> dict[str, Any]:
        """Some functions' code, and the options and the preset's settings that this code reads."""
        code = behind(*roots)
        found: dict[str, Any] = dict(code.digests)
        found |= {one.flag: one.value for one in self.options if one.counts and ("Options", one.name) in code.fields}
        for name, value in vars(self.preset_chosen).items() if self.preset_chosen else ():
            # A model counts by its revision, and the preset's batch size is a matter of speed.
            if ("Preset", name) in code.fields and not isinstance(value, str) and name != "batch_size":
                found[f"the preset's {name}"] = plain(value)
        return found

    def settings(self, code: Sequence[Any], uses: Sequence[Any]) -> str:
        """All that decides a row's result, apart from the row."""
        return digest(self.read_by(*code), plain(uses))

    @property
    def digest(self) -> str:
        return digest(self.decided_by)

    @property
    def experiment(self) -> str:
        return digest(self.but_seeds)

    # ---- What is done already

    def up_to_date(self) -> bool:
        done = self.previous and self.previous.digest == self.digest and records.intact(self.out, self.previous)
        wait_for_everyone()  # all decide before any writes
        if done:
            say(f"{self.out} is up to date")
        else:
            self.explain()
        return bool(done)

    def explain(self) -> None:
        """One line on why finished work is being done again."""
        if self.explained or not (self.previous and self.previous.complete):
            return
        self.explained, before = True, self.previous.decided_by
        changed = [what for what, value in self.decided_by.items() if before.get(what) != value]
        options = {option.flag for option in self.options if not option.counts and option.value is None}
        changed += [what for what in before if what in options and what not in self.decided_by]
        if not before:
            why = "an earlier version of mindseye made it"
        elif changed:
            why = f"{listed(changed)} changed"
        else:
            why = (
                "it has one input fewer" if self.previous.digest != self.digest else "part of it is missing or altered"
            )
        say(f"{self.out}: working again, since {why}")

    def store(self, name: str) -> Store:
        store = Store(self.out / f".{name}" if self.folder else hidden(self.out, name))
        if self.previous and self.previous.complete and not self.out.exists():  # deleted, in order to start afresh
            wait_for_everyone()
            store.delete() if rank() == 0 else store.clear()
        return store

    def cache(
        self,
        name: str,
        items: Sequence[Item],
        kind: type[Result],
        code: Callable[..., Any],
        uses: Sequence[Any],
        batch_size: int,
        length: Callable[[Item], int] | None = None,
        for_neighbours: bool = False,
    ) -> Cache[Item, Result]:
        """A result of `kind` for each item, kept from run to run and shared out among processes.

        A result depends on its item, on the function `code` with the options that it reads, and on what else it `uses`.
        With `for_neighbours`, the other outputs in the same folder get the results too.
        """
        settings = self.settings([code], uses)
        store = Store(self.out.parent / ".seen" / f"{name}-{settings}") if for_neighbours else self.store(name)
        cache = Cache(name, store, settings, items, kind, batch_size, length)
        if cache.missing:
            self.explain()
        return cache

    # ---- The output

    def filled(self, record: R) -> R:
        return replace(
            record,
            stage=self.name,
            options={option.name: option.recorded for option in self.options},
            model_set=record.model_set or (self.preset_chosen.name if self.preset_chosen else None),
            models=self.models | record.models,
            digest=self.digest,
            decided_by=self.decided_by,
            experiment=self.experiment,
            ids=self.row_ids,
            text_digests=self.text_digests,
        )

    def claim_folder(self) -> None:
        """Before the first picture goes into it. An earlier run's record stays valid until this run finishes."""
        if not self.previous:
            self.out.mkdir(parents=True, exist_ok=True)
            self.previous = self.filled(Record())
            records.write(self.out, self.previous)

    def save(self, record: Record, write: Callable[[Path], object]) -> None:
        """`write` is given a path to write the file or fill the folder at. It becomes --out, whole or not at all."""
        if rank() == 0:
            with self.draft() as draft:
                write(draft)
                records.publish(draft, self.out, self.filled(record))
            hidden(self.out, "resume").unlink(missing_ok=True)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        with records.drafted(self.out) as draft:
            if self.folder:
                draft.mkdir()
            yield draft

    def refuse_as_input(self, *paths: Path | None) -> None:
        if any(path and path.resolve() == self.out.resolve() for path in paths):
            raise Refusal(f"{self.out}: is the source too; choose another --out")


def is_prepared(path: Path) -> bool:
    """Texts from generate.py may serve as rows too."""
    record = records.peek(path)
    return bool(record and record.stage != "generate")

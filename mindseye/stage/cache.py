"""Work that goes row by row. Each run appends its results to a file of its own, WORK-GIVEN.TIME.CODE.

A result's key is its item. The rest of what decides it is in the file's name, so --keep has only to rename files.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol, get_args

from mindseye.console import from_python, processes, progress, rank, wait_for_everyone
from mindseye.formats import store
from mindseye.formats.files import digest, file_digest

import msgspec

KEPT = "-kept"  # in the name of a file that other code wrote
WAY_OUT = "Ctrl-C loses nothing; --keep overlooks changes to the code, and no others."


def plain(value: Any) -> Any:
    """What counts of a value: a file's content, an array's numbers, the fields that a dataclass compares."""
    if isinstance(value, Path):
        return file_digest(value) if value.is_file() else ""
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, dict):
        return [plain(pair) for pair in sorted(value.items())]
    if is_dataclass(value):
        return [plain(getattr(value, one.name)) for one in fields(value) if one.compare]
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str | int | float | None) or type(value).__name__ == "dtype":
        return value
    raise TypeError(f"a {type(value).__name__} cannot be compared with the last run's; give plain values or an array")


def adopt(file: Path, code: str, behind: bool = True) -> None:
    """Make a file count as that code's.

    Files are read in name order and later ones win, so with `behind`, a leading 0 gives this one the lowest priority.
    """
    name, _, when = file.stem.removesuffix(KEPT).rpartition(".")
    if file.suffix != f".{code}" and rank() == 0:
        file.replace(file.with_name(f"{name}.{'0' if behind else ''}{when}{KEPT}.{code}"))


def for_caller(folder: Path) -> Path:
    """What a call from Python stores is kept apart, since it may be the work of a patched function."""
    return folder / "python" if from_python() else folder


def name_of(work: Callable[..., Any], given: Sequence[Any]) -> str:
    if work.__qualname__ != work.__name__:
        raise TypeError(f"{work.__qualname__} could read more than it is given; define it at the top of its file")
    if folders := [value for value in given if isinstance(value, Path) and value.is_dir()]:
        raise TypeError(f"{folders[0]}: a folder has no content to compare; give its files, or a model's Source")
    return f"{work.__name__}-{digest(plain(given))}"


class ResultFiles(Protocol):
    """For results that have files of their own, such as pictures. The cache keeps only a note of each."""

    def put(self, item: Any, result: Any) -> Any: ...
    def has(self, note: Any) -> bool: ...


@dataclass
class Cache:
    folder: Path
    code: str  # its digest
    explain: Callable[[str, bool], None]  # is told how much there is to do, and whether other code has done some
    again: bool = False  # no stored result is used
    done_now: int = 0  # by the last call of `each`, in all processes
    used_kept: bool = False

    def files(self, name: str = "*", code: str = "*") -> list[Path]:
        return sorted(self.folder.glob(f"{name}.*.{code}"))

    def read(self, name: str, code: str) -> dict[str, tuple[Any, bool]]:
        """By key: the result, and whether it was kept."""
        files = self.files(name, code)
        return {key: (one, file.stem.endswith(KEPT)) for file in files for key, one in store.appended(file).items()}

    def keep(self, finished_by: str = "") -> None:
        """Where two versions of the code did the same row, the one that made the finished output counts."""
        for file in self.files():
            adopt(file, self.code, behind=file.suffix != f".{finished_by}")

    def offer(self, name: str, results: Sequence[tuple[Any, Any]], is_kept: bool) -> None:
        """Items and their results, from a finished output. They count where no other result is stored."""
        done = self.read(name, self.code)
        new = {key: result for item, result in results if (key := digest(plain(item))) not in done}
        if new and rank() == 0:
            store.append(self.folder / f"{name}.0{KEPT if is_kept else ''}.{self.code}", msgspec.to_builtins(new))

    def each[Item, Result](
        self,
        work: Callable[..., Iterator[list[Result]]],
        items: Sequence[Item],
        *given: Any,
        batch_size: int = 16,
        length: Callable[[Item], int] | None = None,
        result_files: ResultFiles | None = None,
    ) -> list[Result]:
        """A result for each item, in order. `work(batches, *given)` yields the results of each batch that has none yet.

        With a `length` the longest go first: like lengths waste little on padding, and memory fails at once or never.
        """
        name, keys = name_of(work, given), [digest(plain(item)) for item in items]
        wait_for_everyone()  # --keep has renamed its files
        done = self.read(name, self.code)
        by_key = dict(zip(keys, items, strict=True))
        missing = [
            key
            for key in by_key
            if self.again or key not in done or (result_files and not result_files.has(done[key][0]))
        ]
        if length:
            missing.sort(key=lambda key: -length(by_key[key]))
        self.done_now = len(missing)
        wait_for_everyone()  # nobody saves until all have seen what is missing

        if missing:
            is_stale = not (self.read(name, "*").keys() - done.keys()).isdisjoint(missing)
            self.explain(f"{len(missing)} of {len(by_key)} {work.__name__.replace('_', ' ')}", is_stale)
            file = self.folder / f"{name}.{time.time_ns()}-{rank()}.{self.code}"
            # The batches are the same with any number of processes, and so are their results.
            batches = list(batched(missing, batch_size))[rank() :: processes()]
            answers = work([[by_key[key] for key in batch] for batch in batches], *given) if batches else iter([])
            for batch, results in zip(progress(batches, work.__name__), answers, strict=True):
                pairs = zip(batch, results, strict=True)
                notes = {
                    key: result_files.put(by_key[key], result) if result_files else result for key, result in pairs
                }
                store.append(file, msgspec.to_builtins(notes))
            wait_for_everyone()
            done = self.read(name, self.code)

        self.used_kept |= any(done[key][1] for key in keys)
        kind = get_args(work.__annotations__.get("return"))  # Iterator[list[Result]]
        return msgspec.convert([done[key][0] for key in keys], kind[0] if kind and not result_files else list)

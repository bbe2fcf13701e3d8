"""Work that goes row by row. A result is filed under a digest of all that decides it, so it is never stale."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from mindseye.console import chunks, processes, progress, rank
from mindseye.formats.files import digest, file_digest
from mindseye.formats.rows import Row
from mindseye.formats.store import Store

import msgspec

Item = TypeVar("Item")
Result = TypeVar("Result")


def plain(value: Any) -> Any:
    """What counts of a value: a file's content, a model's revision, an array's numbers."""
    if isinstance(value, Row):  # its picture counts only where that is read
        return value.id, value.text, value.title, value.heading, value.references
    if isinstance(value, Path):
        return file_digest(value) if value.is_file() else ""
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if hasattr(value, "revision"):
        return value.revision
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if is_dataclass(value):
        return [plain(getattr(value, one.name)) for one in fields(value)]
    return value


def wait_for_everyone() -> None:
    if processes() > 1:
        from mindseye.models import hardware

        hardware.gather([])


def share(items: Sequence[Item], batch_size: int) -> list[list[Item]]:
    """This process's batches. They are the batches that one process would make, so the results are the same too."""
    wait_for_everyone()  # nobody saves anything until all have seen what is missing
    return chunks(items, batch_size)[rank() :: processes()]


class Cache(Generic[Item, Result]):
    """`todo` has this process's share of the items that have no result yet."""

    def __init__(
        self,
        name: str,
        store: Store,
        settings: str,
        items: Sequence[Item],
        kind: type[Result],
        batch_size: int,
        length: Callable[[Item], int] | None = None,
        usable: Callable[[Result], bool] | None = None,
    ) -> None:
        self.name, self.store, self.settings, self.kind = name, store, settings, kind
        self.keys = [self.key(item) for item in items]
        missing = [
            item
            for key, item in dict(zip(self.keys, items, strict=True)).items()
            if key not in store or (usable and not usable(self.result(key)))
        ]
        if length:  # like lengths waste little on padding, and the longest show at once whether memory suffices
            missing.sort(key=length, reverse=True)
        self.missing = len(missing)  # over all processes
        self.own_batches = share(missing, batch_size)
        self.todo = [item for batch in self.own_batches for item in batch]

    def key(self, item: Item) -> str:
        return digest(self.settings, plain(item))

    def result(self, key: str) -> Result:
        return msgspec.convert(self.store[key], self.kind)

    def batches(self) -> Iterator[list[Item]]:
        return progress(self.own_batches, self.name)

    def save(self, batch: Sequence[Item], results: Sequence[Result]) -> None:
        self.store.add({self.key(item): msgspec.to_builtins(one) for item, one in zip(batch, results, strict=True)})

    def results(self) -> list[Result]:
        """One for each item, in order. It waits for the other processes."""
        if processes() > 1:
            wait_for_everyone()
            self.store.reload()
        return [self.result(key) for key in self.keys]

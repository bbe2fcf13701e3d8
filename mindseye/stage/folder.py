"""A folder of pictures as a stage's output. A picture is named by its content, and none is ever deleted."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from mindseye.console import rank
from mindseye.formats import records, store
from mindseye.formats.files import whole
from mindseye.formats.folders import BLACK, NAN, REPLACED, Entry, bring_back, index_if_any, set_aside, write_index
from mindseye.pages import contact_sheet
from mindseye.stage.stage import Stage
lazy from mindseye.formats.pictures import is_whole

lazy import numpy as np


class Folder(ABC):
    """ResultFiles for Stage.each. The cache notes each picture's line of the index."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.path = stage, stage.out

    def is_done(self, entry: Entry) -> bool:
        """A NaN or a black picture is the hardware's fault, so the next run tries again."""
        return is_whole(self.path / entry.file) if entry.file else entry.status not in (NAN, BLACK)

    def up_to_date(self, remark: str = "") -> bool:
        return self.stage.up_to_date(remark, also=lambda: all(map(self.is_done, index_if_any(self.path))))

    def has(self, note: dict[str, Any]) -> bool:
        return self.is_done(Entry(**note)) or bool(note["file"] and is_whole(self.path / REPLACED / note["file"]))

    @abstractmethod
    def put(self, item: Any, result: Any) -> Entry: ...

    def each(self, work: Callable[..., Any], items: list[Any], *given: Any, batch_size: int = 16) -> list[Entry]:
        return [
            Entry(**note) for note in self.stage.each(work, items, *given, batch_size=batch_size, result_files=self)
        ]

    def add(self, png: bytes) -> str:
        """An earlier run's record stays valid until this run finishes, since none of its pictures is replaced."""
        if not (self.path / "record.json").exists():
            self.path.mkdir(exist_ok=True)
            records.write(self.path, self.stage.filled(records.Record()))
        name = f"{hashlib.sha256(png).hexdigest()[:16]}.png"
        with whole(self.path / name) as draft:
            draft.write_bytes(png)
        return name

    def save(self, record: records.Pictured, index: list[Entry], vectors: np.ndarray | None = None) -> None:
        """What these rows had before is set aside. Other rows' pictures stay where they are."""
        if rank():
            return
        notes = [note for file in self.stage.cache.files() for note in store.appended(file).values()]
        before = index_if_any(self.path) + [
            Entry(**note) for note in notes if isinstance(note, dict) and "file" in note
        ]
        ids, files = {entry.id for entry in index}, {entry.file for entry in index}
        bring_back(self.path, files)
        self.stage.save(record, lambda draft: write_index(draft, index, contact_sheet(index), vectors))
        set_aside(self.path, {entry.file for entry in before if entry.id in ids} - files)

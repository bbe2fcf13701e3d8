"""Arrays with a line a row, read by memory map and matched to their rows."""

from dataclasses import dataclass, replace
from pathlib import Path

from mindseye.console import Refusal, batches, say
from mindseye.formats import records
from mindseye.formats.files import digest
from mindseye.formats.rows import Row, shuffled_partners

import numpy as np


def mapped(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise Refusal(f"{path}: cut short, or not an array") from None


@dataclass(frozen=True)
class Features:
    """An array from features.py. `features[[i, j]]` has the lines of `rows[i]` and `rows[j]`."""

    path: Path
    record: records.Encoded
    array: np.ndarray
    rows: list[Row]  # those that have a line
    places: list[int]  # of their lines
    left_out: dict[str, str]  # the others' ids, and why

    def __getitem__(self, rows: list[int]) -> np.ndarray:
        return self.array[[self.places[i] for i in rows]].astype(np.float32)

    @property
    def width(self) -> int:
        return self.array.shape[-1]

    def mean(self) -> np.ndarray:
        """A few lines at a time: the array may be larger than memory."""
        total = np.zeros(self.array.shape[1:])
        for batch in batches(range(len(self.rows)), 256, "mean"):
            total += self[batch].sum(0)
        return (total / len(self.rows)).astype(np.float32)

    def shuffled(self) -> "Features":
        """Each row with another row's line."""
        partners = shuffled_partners([row.id for row in self.rows])
        return replace(self, places=[self.places[i] for i in partners])


def read_features(path: Path, rows: list[Row], rows_path: Path, kind: str = "pictures") -> Features:
    record = records.read(path, records.Encoded)
    if record.kind != kind:
        raise Refusal(f"{path}: encodes {record.kind}, and this needs {kind} (see features.py --captions)")
    array, places = mapped(path), records.places(record, rows, path, rows_path)
    if list(array.shape) != record.shape:
        raise Refusal(f"{path}: its shape is not the one in its record; run features.py again")
    if kind == "captions":
        for row, place in zip(rows, places, strict=True):
            if record.keys[place] != digest(record.models["renderer"].revision, row.references[0]):
                raise Refusal(f"{path}: made from another caption than id {row.id!r} has in {rows_path}")
    left_out = {row.id: record.left_out[row.id] for row in rows if row.id in record.left_out}
    if len(left_out) == len(rows):
        raise Refusal(f"{path}: has no picture for any row of {rows_path}")
    if left_out:
        say(f"{len(left_out)} rows of {rows_path} have no picture and are left out")
    kept = [i for i, row in enumerate(rows) if row.id not in left_out]
    return Features(path, record, array, [rows[i] for i in kept], [places[i] for i in kept], left_out)


def stacked(vectors: list[bytes]) -> np.ndarray:
    """A cache keeps a float32 vector as its bytes. Here they are again, as (vectors, width)."""
    return np.stack([np.frombuffer(vector, np.float32) for vector in vectors])

"""Arrays with a line a row: written a batch at a time, and read by memory map."""

from dataclasses import dataclass, replace
from pathlib import Path

from mindseye import records
from mindseye.cli import Refusal, say
from mindseye.files import digest, hidden
from mindseye.journal import batches
from mindseye.rows import Row, shuffled_partners

import numpy as np
import torch
from torch import Tensor

HEADER_BYTES = 128  # of an .npy file whose shape has a few axes


def mapped(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise Refusal(f"{path}: cut short, or not an array") from None


class GrowingArray:
    """An .npy file that is appended to. Its size says how far it got, so a killed run goes on from there.

    Writing through a memory map would be shorter, but a full disk then kills the process without a word.
    """

    def __init__(self, out: Path, contents: str, shape: tuple[int, ...], dtype: str) -> None:
        self.path, self.dtype = hidden(out, f"{contents}.part"), np.dtype(dtype)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for other in list(self.path.parent.glob("*.part")):  # the unfinished work of a run with other inputs
            if other != self.path and other.name.rsplit(".", 2)[0] == f".{out.name}":
                other.unlink()
        line = int(np.prod(shape[1:])) * self.dtype.itemsize
        self.done = max(0, self.path.stat().st_size - HEADER_BYTES) // line if self.path.exists() else 0
        with self.path.open("r+b" if self.done else "wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": self.dtype.str, "fortran_order": False, "shape": shape}
            )
            assert file.tell() == HEADER_BYTES
            file.truncate(HEADER_BYTES + self.done * line)

    def append(self, lines: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.write(lines.astype(self.dtype).tobytes())


@dataclass
class Features:
    """An array from features.py, matched to rows."""

    record: records.Record
    array: np.ndarray
    rows: list[Row]  # those that have a line
    places: list[int]  # of their lines
    left_out: dict[str, str]

    def __getitem__(self, rows: list[int]) -> Tensor:
        return torch.from_numpy(self.array[[self.places[i] for i in rows]]).float()

    def mean(self) -> Tensor:
        """A few lines at a time: the array may be larger than memory."""
        parts = batches(list(range(len(self.rows))), 256, "mean")
        return (sum((self[part].sum(0).double() for part in parts), torch.zeros(())) / len(self.rows)).float()

    def shuffled(self) -> "Features":
        """Each row with another row's line."""
        return replace(self, places=[self.places[i] for i in shuffled_partners([row.id for row in self.rows])])


def read_features(path: Path, rows: list[Row], rows_path: Path, kind: str = "pictures") -> Features:
    record = records.read(path, "features")
    if record["kind"] != kind:
        raise Refusal(f"{path}: encodes {record['kind']}, and this needs {kind} (see features.py --captions)")
    array, places = mapped(path), records.places(record, rows, path, rows_path)
    if list(array.shape) != record["shape"]:
        raise Refusal(f"{path}: its shape is not the one in its record; run features.py again")
    for row, place in zip(rows, places, strict=True) if kind == "captions" else ():
        if record["keys"][place] != digest(record["models"]["renderer"]["revision"], row.references[0]):
            raise Refusal(f"{path}: made from another caption than id {row.id!r} has in {rows_path}")
    left_out = {row.id: record["left_out"][row.id] for row in rows if row.id in record["left_out"]}
    if len(left_out) == len(rows):
        raise Refusal(f"{path}: has no picture for any row of {rows_path}")
    if left_out:
        say(f"{len(left_out)} rows of {rows_path} have no picture and are left out")
    kept = [i for i, row in enumerate(rows) if row.id not in left_out]
    return Features(record, array, [rows[i] for i in kept], [places[i] for i in kept], left_out)

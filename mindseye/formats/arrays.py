"""Arrays with a line a row, read by memory map and matched to their rows."""

import io
from dataclasses import dataclass, replace
from pathlib import Path

from mindseye.console import Refusal, batches, say
from mindseye.formats import records, revisions
from mindseye.formats.files import digest
from mindseye.formats.rows import Row, shuffled_partners

import numpy as np


def mapped(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError, EOFError:
        raise Refusal(f"{path}: cut short, or not an array of numbers from np.save") from None


def write_line(path: Path, lines: int, place: int, line: np.ndarray) -> None:
    """Into an array of that many lines. A memory map would be shorter, but a full disk then kills the process."""
    layout = {"descr": line.dtype.str, "fortran_order": False, "shape": (lines, *line.shape)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), layout)
    path.touch()
    with path.open("r+b") as file:
        file.write(header.getvalue())
        file.truncate(header.tell() + lines * line.nbytes)  # a line that is never written is zeros
        file.seek(header.tell() + place * line.nbytes)
        file.write(line.tobytes())


@dataclass(frozen=True)
class Features:
    """An array with a line a row. `features[[i, j]]` has the lines of `rows[i]` and `rows[j]`."""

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

    def must_be(self, shape: tuple[int, ...], because: str) -> None:
        """`shape` is a line's."""
        if (own := self.array.shape[1:]) != tuple(shape):
            ours, theirs = (" x ".join(map(str, sizes)) for sizes in (own, shape))
            raise Refusal(f"{self.path}: its lines are {ours} wide, and {because} {theirs}")

    def must_be_like(self, training: Features) -> None:
        revisions.must_match(self.path, "CLIP", self.record.models["clip"], training.record.models["clip"])
        self.must_be((training.width,), f"those of {training.path} are")

    def mean(self) -> np.ndarray:
        """A few lines at a time: the array may be larger than memory."""
        total = np.zeros(self.array.shape[1:])
        for batch in batches(range(len(self.rows)), 256, "mean"):
            total += self[batch].sum(0)
        return (total / len(self.rows)).astype(np.float32)

    def shuffled(self) -> Features:
        """Each row with another row's line."""
        partners = shuffled_partners([row.id for row in self.rows])
        return replace(self, places=[self.places[i] for i in partners])


def recorded(path: Path, rows: list[Row], rows_path: Path, kind: str) -> tuple[records.Encoded, np.ndarray]:
    record, array = records.read(path, records.Encoded), mapped(path)
    if record.kind != kind:
        raise Refusal(f"{path}: encodes {record.kind}, and this needs {kind} (see features.py --captions)")
    if list(array.shape) != record.shape:
        advice = f"run features.py again, or delete {records.record_path(path).name} if the array is your own"
        raise Refusal(f"{path}: its shape is not the one in its record; {advice}")
    if kind == "captions":
        for row, place in zip(rows, records.places(record, rows, path, rows_path), strict=True):
            if record.keys[place] != digest(record.models["renderer"].revision, row.references[0]):
                raise Refusal(f"{path}: made from another caption than id {row.id!r} has in {rows_path}")
    return record, array


def unrecorded(path: Path, rows: list[Row], rows_path: Path, kind: str) -> tuple[records.Encoded, np.ndarray]:
    """An array of the user's own, and the record that it would have. Its lines go by the order of the rows."""
    array = mapped(path)
    role, axes = ("clip", ["rows", "width"]) if kind == "pictures" else ("renderer", ["rows", "tokens", "width"])
    if array.ndim == len(axes) + 1 and array.shape[1] == 1:  # batches of one, stacked
        array = array[:, 0]
    if array.ndim != len(axes) or array.dtype.kind not in "fiu" or 0 in array.shape[1:]:
        raise Refusal(f"{path}: holds {array.dtype} of shape {array.shape}; expected numbers as ({', '.join(axes)})")
    if len(array) != len(rows):
        raise Refusal(f"{path}: has {len(array)} lines, and {rows_path} has {len(rows)} rows")
    zeros = {}
    for row, line in zip(rows, array, strict=True):
        if not float(np.abs(line).max()) <= float(np.finfo(np.float32).max):
            raise Refusal(f"{path}: the line of id {row.id!r} has NaN, or a number too large for float32")
        if not line.any():  # as features.py marks a row without a picture
            zeros[row.id] = "its line is all zeros"
    return records.Encoded(
        kind=kind,
        shape=list(array.shape),
        models={role: records.UNKNOWN},
        ids=[row.id for row in rows],
        text_digests=[records.text_digest(row) for row in rows],
        left_out=zeros if len(zeros) < len(rows) else {},
    ), array


def read_features(path: Path, rows: list[Row], rows_path: Path, kind: str = "pictures") -> Features:
    record, array = (recorded if records.peek(path) else unrecorded)(path, rows, rows_path, kind)
    places = records.places(record, rows, path, rows_path)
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

"""An .npy file with a line a row, filled a batch at a time by any number of processes, and resumed after a kill."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, rank, say
from mindseye.formats import records
from mindseye.formats.files import digest, file_digest, relative, require_room
from mindseye.formats.records import Encoded
from mindseye.models.sources import Source
from mindseye.stage.cache import name_of, plain
from mindseye.stage.stage import Stage
lazy from mindseye.formats.arrays import mapped, write_line
lazy from mindseye.models.hardware import Hardware

lazy import numpy as np


class ArrayFile:
    """The cache notes each line's checksum. By that it is found again, in the last array or in an unfinished one."""

    def __init__(self, stage: Stage, items: Sequence[Path | str], source: Source) -> None:
        self.stage, self.items, self.source = stage, items, source
        self.keys = [digest(source.revision, plain(item)) for item in items]
        first = {key: place for place, key in reversed(list(enumerate(self.keys)))}
        self.place = {item: first[key] for item, key in zip(items, self.keys, strict=True)}
        self.prefix = f"lines-{digest(source.revision)}"
        self.path = stage.cache.folder / f"{self.prefix}-{digest(self.keys, stage.code)}"
        self.found: dict[str, tuple[Path, int]] = {}  # a checksum -> an array that has the line, and its place there
        self.checksums: dict[Path, list[str]] = {}
        for array in [stage.out, *stage.cache.folder.glob(f"{self.prefix}-*")]:
            with suppress(Refusal, FileNotFoundError):
                self.checksums[array] = [plain(line) for line in mapped(array)]
                self.found |= {one: (array, place) for place, one in enumerate(self.checksums[array])}

    def finished(self) -> list[tuple[Path | str, dict[str, str]]]:
        """The notes of the last array, by its record. An array that was moved has no others."""
        stage = self.stage
        if not stage.reusable or not records.intact(stage.out, stage.reusable):
            return []
        if {"the precision", "--precision"} & set(stage.changed()):
            return []
        last = records.read(stage.out, Encoded)
        lines = zip(last.ids, last.keys, self.checksums[stage.out], strict=True)
        notes = {key: {"checksum": one} for id, key, one in lines if id not in last.left_out}
        return [(item, notes[key]) for item, key in zip(self.items, self.keys, strict=True) if key in notes]

    def has(self, note: dict[str, str]) -> bool:
        return "why_not" in note or note["checksum"] in self.found

    def put(self, item: Path | str, line: np.ndarray | str) -> dict[str, str]:
        if isinstance(line, str):
            return {"why_not": line.removeprefix(f"{item}: ")}
        if not np.isfinite(line).all():
            raise Refusal(f"id {self.stage.row_ids[self.place[item]]!r}: its features are NaN, or too large to store")
        self.write(self.place[item], line)
        return {"checksum": plain(line)}

    def write(self, place: int, line: np.ndarray) -> None:
        if not self.path.exists():
            require_room(self.stage.out, len(self.items) * line.nbytes)
            self.path.parent.mkdir(exist_ok=True)
        write_line(self.path, len(self.items), place, line)

    def fill(self, work: Callable[..., Iterator[Any]], hardware: Hardware, batch_size: int, record: Encoded) -> None:
        """`work` is as for Stage.each. It gives each item its line, or a string that says why it has none."""
        stage, left_out, opened = self.stage, {}, functools.cache(mapped)
        stage.cache.offer(name_of(work, [self.source, hardware]), self.finished(), stage.is_kept)
        notes = stage.each(work, self.items, self.source, hardware, batch_size=batch_size, result_files=self)
        if rank():
            return
        for place, (id, item, note) in enumerate(zip(stage.row_ids, self.items, notes, strict=True)):
            if "why_not" in note:
                left_out[id] = f"{item}: {note['why_not']}" if isinstance(item, Path) else item
                continue
            array, place_there = self.found.get(note["checksum"], (self.path, self.place[item]))
            if (array, place_there) != (self.path, place):
                self.write(place, opened(array)[place_there])
        opened.cache_clear()
        if len(left_out) == len(self.items):
            raise Refusal(f"{stage.out}: no picture can be read; the first: {next(iter(left_out.values()))}")
        for id, why in list(left_out.items())[:10]:
            say(f"id {id!r} is left out: {why}")

        record = replace(record, keys=self.keys, shape=list(mapped(self.path).shape), left_out=left_out)
        records.publish(self.path, stage.out, stage.filled(record))  # if this fails, the lines stay where they are
        for unfinished in stage.cache.folder.glob(f"{self.prefix}-*"):
            unfinished.unlink()
        say(f"{stage.out}: {tuple(record.shape)}, {len(left_out)} rows left out")


def pictures_of(stage: Stage, source: Path) -> tuple[list[Path | str], Encoded]:
    """For each row its picture or why it has none; and what the array's record will say of them."""
    pictures: list[Path | str]
    record = Encoded(kind="pictures")
    if source.is_dir():  # the record names it, so that a report can show the pictures that a model saw
        drawn, index = stage.pictures(source)
        pictures = [source / entry.file if entry.file else entry.status for entry in index]
        drawn_by, folder = drawn.models.get("renderer", records.RETRIEVED), relative(source, stage.out.parent)
        record = replace(record, drawn_by=drawn_by, folder=folder, folder_digest=file_digest(source / "index.jsonl"))
    else:
        pictures = [row.image or "the row has no image" for row in stage.rows(source)]
        stage.note_pictures(source, pictures)
    if not any(isinstance(picture, Path) for picture in pictures):
        raise Refusal(f"{source}: no row has an image; draw them with render.py, and give its folder")
    return pictures, record

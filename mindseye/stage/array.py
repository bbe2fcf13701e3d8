"""An .npy file with a line a row, filled a batch at a time by any number of processes, and resumed after a kill."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic

from mindseye.console import Refusal, progress, rank, say
from mindseye.formats import records
from mindseye.formats.arrays import mapped
from mindseye.formats.files import digest, hidden, relative, require_room
from mindseye.formats.store import Store
from mindseye.models.sources import Source
from mindseye.stage.cache import Item, plain, share, wait_for_everyone
from mindseye.stage.stage import Stage

import numpy as np


class ArrayFile(Generic[Item]):
    """Lines are written in place. A memory map would be shorter, but a full disk then kills the process unannounced."""

    def __init__(
        self, stage: Stage, items: Sequence[Item], model: Source, code: Callable[..., Any], line: np.ndarray
    ) -> None:
        """`line` is any line, for its shape and type."""
        self.stage, self.items, self.line = stage, items, line
        self.keys = [digest(model.revision, plain(item) or "") for item in items]
        self.settings = stage.settings([code], [])
        self.shape = (len(items), *line.shape)
        layout = {"descr": line.dtype.str, "fortran_order": False, "shape": self.shape}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), layout)
        self.start = header.tell()

        prefix = f".{stage.out.name}.part-"
        self.path = hidden(stage.out, f"part-{digest(self.settings, self.keys)}")
        if rank() == 0 and not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            for unfinished in [file for file in self.path.parent.iterdir() if file.name.startswith(prefix)]:
                unfinished.unlink()
            require_room(stage.out, len(items) * line.nbytes)
            self.path.write_bytes(header.getvalue())
        wait_for_everyone()
        self.done = Store(self.path)  # the place of each line that is written -> why it is empty, if it is
        self.batch: list[int] = []

    def earlier_lines(self) -> dict[str, np.ndarray]:
        """Those of the last run's array that still hold, by key."""
        out, previous = self.stage.out, self.stage.previous
        if previous and records.intact(out, previous):
            last = records.read(out, records.Encoded)
            if last.encoded_by == self.settings:
                lines = zip(last.ids, last.keys, mapped(out), strict=True)
                return {key: line for id, key, line in lines if id not in last.left_out}
        return {}

    def batches(self, size: int) -> Iterator[list[Item]]:
        """This process's share of the items that no run has encoded yet. Answer each batch with `save`."""
        earlier = self.earlier_lines()
        missing = [place for place in range(len(self.items)) if str(place) not in self.done]
        for places in progress(share(missing, size), "encoding"):
            self.write({place: earlier[self.keys[place]] for place in places if self.keys[place] in earlier})
            self.batch = [place for place in places if self.keys[place] not in earlier]
            if self.batch:
                yield [self.items[place] for place in self.batch]

    def save(self, lines: Sequence[np.ndarray | str]) -> None:
        """For each item of the batch, its line or why it has none."""
        self.write(dict(zip(self.batch, lines, strict=True)))

    def write(self, lines: dict[int, np.ndarray | str]) -> None:
        with self.path.open("r+b") as file:
            for place, line in lines.items():
                values = np.zeros_like(self.line) if isinstance(line, str) else line.astype(self.line.dtype)
                if not np.isfinite(values).all():
                    raise Refusal(f"id {self.stage.row_ids[place]!r}: its features are NaN, or too large for the array")
                file.seek(self.start + place * self.line.nbytes)
                file.write(values.tobytes())
        self.done.add({str(place): line if isinstance(line, str) else "" for place, line in lines.items()})

    def finish(self, kind: str, text_encoder: str = "", folder: Path | None = None) -> None:
        wait_for_everyone()
        if rank():
            return
        self.done.reload()
        left_out = {id: self.done[str(place)] for place, id in enumerate(self.stage.row_ids) if self.done[str(place)]}
        if len(left_out) == len(self.items):
            self.done.delete()
            raise Refusal(f"{self.stage.out}: no picture can be read; the first: {next(iter(left_out.values()))}")
        for id, why in list(left_out.items())[:10]:
            say(f"id {id!r} is left out: {why}")
        record = records.Encoded(kind=kind, keys=self.keys, shape=list(self.shape), left_out=left_out)
        if folder:  # so that a report can show the pictures that a model saw
            drawn, place = records.read(folder, records.Pictured), relative(folder, self.stage.out.parent)
            drawn_by = drawn.models.get("renderer", records.RETRIEVED)
            record = replace(record, drawn_by=drawn_by, folder=place, folder_digest=drawn.digest)
        self.stage.save(replace(record, encoded_by=self.settings, text_encoder=text_encoder), self.path.replace)
        self.done.delete()
        say(f"{self.stage.out}: {self.shape}, {len(left_out)} rows left out")


def pictures_of(stage: Stage, source: Path) -> tuple[list[Path | str], Path | None]:
    """For each row its picture or why it has none; and the folder, if the source is one."""
    pictures: list[Path | str]
    if source.is_dir():
        pictures = [source / entry.file if entry.file else entry.status for entry in stage.pictures(source)[1]]
    else:
        pictures = [row.image or "the row has no image" for row in stage.rows(source)]
        stage.note_pictures(source, pictures)
    if not any(isinstance(picture, Path) for picture in pictures):
        raise Refusal(f"{source}: no row has an image; draw them with render.py, and give its folder")
    return pictures, source if source.is_dir() else None

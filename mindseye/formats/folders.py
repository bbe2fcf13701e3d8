"""Folders of pictures: ours, which have an index, and other people's."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindseye.console import Refusal
from mindseye.formats import records
from mindseye.formats.files import write_lines, write_text
from mindseye.formats.rows import read_objects
lazy from mindseye.formats.pictures import SUFFIXES, is_whole

import msgspec
lazy import numpy as np

NAN, BLANKED, BLACK = "NaN in the picture", "blanked by the safety checker", "all black"
VECTORS = "vectors.npy"  # from retrieve.py: what CLIP saw in each row's photograph
REPLACED = ".replaced"  # the folder, inside one of ours, of the pictures that its rows had before


class NoPicture(Refusal):
    """Every try at every row came out blank."""


@dataclass(frozen=True)
class Entry:
    """A line of index.jsonl."""

    id: str
    prompt: str
    file: str | None
    seed: int | None = None
    status: str = "ok"  # or why there is no file
    cut: bool = False  # the prompt was longer than the renderer reads
    photo: str | None = None  # from retrieve.py: the original's path from --photos

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "photo" or self.seed is None}


def read_index(folder: Path) -> list[Entry]:
    try:
        return [msgspec.convert(line, Entry) for _, line in read_objects(folder / "index.jsonl")]
    except msgspec.ValidationError as error:
        raise Refusal(f"{folder / 'index.jsonl'}: not an index of pictures ({error})") from None


def index_if_any(folder: Path) -> list[Entry]:
    with suppress(Refusal, FileNotFoundError):
        return read_index(folder)
    return []


def set_aside(folder: Path, names: Iterable[str | None]) -> None:
    for name in filter(None, names):
        if re.fullmatch(r"[0-9a-f]{16}\.png", name) and (folder / name).exists():
            (folder / REPLACED).mkdir(exist_ok=True)
            (folder / name).replace(folder / REPLACED / name)


def bring_back(folder: Path, names: Iterable[str | None]) -> None:
    for name in filter(None, names):
        if (folder / REPLACED / name).exists() and not is_whole(folder / name):
            (folder / REPLACED / name).replace(folder / name)


def write_index(folder: Path, index: list[Entry], page: str, vectors: np.ndarray | None = None) -> None:
    write_lines(folder / "index.jsonl", (entry.stored() for entry in index))
    write_text(folder / "index.html", page)
    if vectors is not None:
        np.save(folder / VECTORS, vectors)


def read_folder(folder: Path) -> tuple[records.Pictured, list[Entry]]:
    record = records.read(folder, records.Pictured)
    if "index.jsonl" not in record.files:
        raise Refusal(f"{folder}: has prompts and no pictures; run its command again without --no-draw")
    index = read_index(folder)
    if [entry.id for entry in index] != record.ids:
        raise Refusal(f"{folder / 'index.jsonl'}: its ids are not those of record.json")
    return record, index


def visible_files(folder: Path) -> list[Path]:
    """At any depth, and behind links. Hidden files, thumbnails and our own folders of pictures are passed over."""
    found, visited = list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited or (visited and "index.jsonl" in names):  # a link may lead in a circle
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "@eaDir", "__MACOSX")))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return found


@dataclass(frozen=True)
class Photo:
    content: str  # its digest
    path: Path = field(compare=False)


def picture_files(folder: Path) -> list[Path]:
    """Videos and sidecars are passed over."""
    if not folder.is_dir():
        raise Refusal(f"{folder}: no such folder")
    return [path for path in visible_files(folder) if path.suffix.lower() in SUFFIXES]


def named_by_id(folder: Path, ids: list[str]) -> dict[str, Path]:
    """The picture whose name, without its ending, is the id."""
    by_name = defaultdict(list)
    for path in picture_files(folder):
        for name in {path.stem, path.relative_to(folder).with_suffix("").as_posix()}:
            by_name[name].append(path)
    for id in ids:
        if len(by_name.get(id, [])) > 1:
            raise Refusal(f"{folder}: both {by_name[id][0]} and {by_name[id][1]} are named for id {id!r}")
    return {id: by_name[id][0] for id in ids if id in by_name}

"""Reading text, digests, and writing so that a file appears whole or not at all."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindseye.cli import Refusal, rank

from bs4.dammit import UnicodeDammit
from filelock import FileLock, Timeout

logging.getLogger("bs4.dammit").disabled = True  # read_text says it in its own line


def cache_folder() -> Path:
    return Path(os.environ.get("MINDSEYE_CACHE") or Path.home() / ".cache" / "mindseye")


def read_text(path: Path, max_megabytes: int) -> str:
    """UTF-8, UTF-16 or Windows text, with its line ends as they are."""
    if path.stat().st_size > max_megabytes * 10**6:
        raise Refusal(f"{path}: larger than the limit of {max_megabytes} MB")
    # A byte-order mark decides, else the first of these that fits. A statistical guess can misread valid UTF-8.
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if not (text := decoded.unicode_markup or "").strip():
        raise Refusal(f"{path}: empty")
    if "\0" in text or decoded.contains_replacement_characters:
        raise Refusal(f"{path}: binary, not text")
    return text


def read_lines(path: Path, max_megabytes: int) -> list[str]:
    return re.split(r"\r\n?|\n", read_text(path, max_megabytes))  # splitlines() would also cut at U+2028


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def folder_digest(folder: Path) -> str:
    files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    visible = sorted(file for file in files if not any(part.startswith(".") for part in file.parts))
    return digest([(file.as_posix(), file_digest(folder / file)) for file in visible])


def hidden(path: Path, suffix: str) -> Path:
    """Where unfinished work on `path` is kept."""
    path = path.resolve()
    return path.with_name(f".{path.name}.{suffix}")


def relative(path: Path, start: Path) -> str:
    return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Write to the path yielded. It takes the name `path` only if the block ends well."""
    draft = hidden(path, "draft")
    draft.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        draft.replace(path.resolve())
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with whole(path) as draft:
        draft.write_bytes(text.encode())


def write_lines(path: Path, objects: Iterable[dict[str, Any]]) -> None:
    with whole(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(value, ensure_ascii=False) + "\n" for value in objects)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """One run to an output. The system frees the lock when its holder dies."""
    lock = FileLock(cache_folder() / "locks" / digest(out.resolve(), rank()), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise Refusal(f"{out}: another run is writing it") from None
    try:
        yield
    finally:
        lock.release()

"""Digests of files, and writing so that a file appears whole or not at all."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, rank

from filelock import FileLock, Timeout

WORTH_REMEMBERING = 200_000  # bytes; a smaller file is read as quickly as a note of its digest
SETTLED = 2 * 10**9  # nanoseconds; a file written again within one tick of a coarse clock keeps its times
# A byte of a file's name that is not UTF-8 is written as \udce9 or the like. From JSON, that reads back as the byte.
ESCAPED = "backslashreplace"


def cache_folder() -> Path:
    return Path(os.environ.get("MINDSEYE_CACHE") or Path.home() / ".cache" / "mindseye")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def remembered[T](key: str, work: Callable[[], T]) -> T:
    """What `work` gives, from a note in the cache if there is one. A note that is lost or cut short costs only time."""
    note = cache_folder() / "notes" / key[:2] / key
    with suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    found = work()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(found))
    return found


def file_digest(path: Path) -> str:
    """Of the content. Arrays, models and photographs run to gigabytes, so it is remembered until the file changes."""

    def read() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    stat = path.stat()
    if stat.st_size > WORTH_REMEMBERING and time.time_ns() - max(stat.st_mtime_ns, stat.st_ctime_ns) > SETTLED:
        # Not the path, so a renamed folder costs nothing. No program can set st_ctime back.
        identity = digest(stat.st_dev, stat.st_ino, path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return remembered(identity, read)
    return read()


def hidden(path: Path, suffix: str) -> Path:
    """Where unfinished work on `path` is kept."""
    path = path.resolve()
    return path.with_name(f".{path.name}.{suffix}")


def relative(path: Path, start: Path) -> str:
    return path.resolve().relative_to(start.resolve(), walk_up=True).as_posix()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def require_room(path: Path, needed: int) -> None:
    """Before hours of work, and not after them."""
    existing = next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise Refusal(f"{path}: needs {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free")


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Write to the path yielded. It takes the name `path` only if the block ends well."""
    draft = hidden(path, f"draft{rank() or ''}")
    draft.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        if path.is_file():
            shutil.copymode(path, draft)
        draft.replace(path.resolve())
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with whole(path) as draft:
        draft.write_bytes(text.encode(errors=ESCAPED))


def write_lines(path: Path, objects: Iterable[dict[str, Any]]) -> None:
    with whole(path) as draft, draft.open("w", encoding="utf-8", errors=ESCAPED, newline="\n") as file:
        file.writelines(json.dumps(value, ensure_ascii=False) + "\n" for value in objects)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """One run to an output. The lock lies beside it, and the system frees it when its holder dies."""
    path = hidden(out, f"lock{rank() or ''}")
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise Refusal(f"{out}: another run is writing it") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file
            path.unlink()
        lock.release()

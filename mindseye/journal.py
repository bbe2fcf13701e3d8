"""Resuming row by row. A result is filed under a digest of all that decides it, so it can never be stale."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindseye.cli import processes, rank

from tqdm import tqdm


class Journal(dict[str, Any]):
    """A dictionary that outlives a kill. Each process appends to a file of its own, and reads everyone's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reload()

    def reload(self) -> None:
        files = self.path.parent.iterdir() if self.path.parent.is_dir() else []
        for file in sorted((f for f in files if f.stem == self.path.name), key=lambda f: f.stat().st_mtime_ns):
            with file.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError):  # a line that a kill or a full disk cut short
                        self.update(json.loads(line))

    def add(self, results: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{self.path}.{rank()}", "ab") as file:
            file.write(b"\n" + json.dumps(results).encode())
        self.update(results)

    def missing(self, keys: list[str], shared_out: bool = False) -> list[int]:
        """The places of the keys that have no result yet; only this process's share of them if `shared_out`."""
        places = {key: i for i, key in enumerate(keys)}.values()
        return [i for i in places if keys[i] not in self and (not shared_out or i % processes() == rank())]


def batches(items: list[Any], size: int, doing: str) -> Iterator[list[Any]]:
    """`items` a few at a time, under a progress bar when there is a terminal to show it."""
    with tqdm(total=len(items), desc=doing, leave=False, disable=True if rank() else None) as bar:
        for start in range(0, len(items), size):
            yield (batch := items[start : start + size])
            bar.update(len(batch))

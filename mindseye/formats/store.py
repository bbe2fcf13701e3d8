"""A dictionary on disk that outlives a kill."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindseye.console import rank


class Store(dict[str, Any]):
    """Each process appends to a file of its own, PATH.0, PATH.1 and so on, and reads everyone's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reload()

    def files(self) -> list[Path]:
        siblings = self.path.parent.iterdir() if self.path.parent.is_dir() else []
        own = [file for file in siblings if file.stem == self.path.name and file.suffix[1:].isdigit()]
        return sorted(own, key=lambda file: file.stat().st_mtime_ns)

    def reload(self) -> None:
        for file in self.files():
            with file.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError):  # a line that a kill or a full disk cut short
                        self.update(json.loads(line))

    def add(self, results: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{self.path}.{rank()}", "ab") as file:
            file.write(b"\n" + json.dumps(results).encode())
        self.update(results)

    def delete(self) -> None:
        for file in self.files():
            file.unlink()
        self.clear()

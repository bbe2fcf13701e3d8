"""A dictionary on disk that outlives a kill."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindseye.formats.text import parse_json


def append(file: Path, results: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as lines:
        lines.write(b"\n" + json.dumps(results).encode())


def appended(file: Path) -> dict[str, Any]:
    results = {}
    with file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # a line that a kill or a full disk cut short
                results.update(parse_json(line))
    return results


class Store(dict[str, Any]):
    def __init__(self, path: Path) -> None:
        self.file = path.with_name(f"{path.name}.0")
        self.update(appended(self.file) if self.file.exists() else {})

    def add(self, results: dict[str, Any]) -> None:
        append(self.file, results)
        self.update(results)

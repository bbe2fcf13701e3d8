"""The file that metrics.py writes and report.py reads."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mindseye.console import Refusal
from mindseye.formats.files import ESCAPED
from mindseye.formats.records import Model, Run
from mindseye.formats.text import parse_json

import msgspec


@dataclass(frozen=True, kw_only=True)
class ScoredRun(Run):
    """A run, with what its record said of how it was made."""

    models: dict[str, Model] = field(default_factory=dict)
    model_set: str | None = None
    sampling: dict[str, float | int] = field(default_factory=dict)
    best_of: int = 1
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Scores:
    kind: Literal["texts", "pictures"]
    scores: dict[str, float | None]
    floor: dict[str, float]
    human: dict[str, float]
    settings: dict[str, Any]  # the preset, the models, and under a score's name its own settings
    undefined: dict[str, int]  # how many rows were too short for a score
    left_out: dict[str, str]
    run: ScoredRun
    rows: list[dict[str, Any]]  # each row's id, texts and own scores
    code: str = ""  # a digest of metrics.py and the files that it imports
    empty: int = 0  # texts; they are scored like any other

    @property
    def scorers(self) -> dict[str, Model]:
        return msgspec.convert(self.settings["models"], dict[str, Model])


def read_scores(path: Path) -> Scores:
    try:
        return msgspec.convert(parse_json(path.read_bytes()), Scores)
    except ValueError, msgspec.ValidationError:
        raise Refusal(f"{path}: not a file of scores, or a damaged one; run metrics.py again") from None


def write_scores(path: Path, scores: Scores) -> None:
    with path.open("w", encoding="utf-8", errors=ESCAPED) as file:
        json.dump(msgspec.to_builtins(scores), file, indent=1, ensure_ascii=False, allow_nan=False)

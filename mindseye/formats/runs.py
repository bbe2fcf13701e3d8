"""Files of scores side by side: which may be compared at all, and which are repeats of one experiment."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, say
from mindseye.formats import records, revisions
from mindseye.formats.files import digest
from mindseye.formats.scores import Scores, read_scores

Ids = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ScoreFile:
    path: Path
    scores: Scores
    experiment: str  # the same for runs that differ only in their seeds
    code: str  # a digest of the code that scored it
    rows: dict[str, dict[str, Any]]  # id -> the row's own values


@dataclass(frozen=True)
class Group:
    """Runs that differ in nothing but their seeds."""

    name: str
    runs: list[ScoreFile]  # in the order of their seeds

    @property
    def seeds(self) -> list[int | None]:
        return [run.scores.run.seed for run in self.runs]


def read_run(path: Path) -> ScoreFile:
    """The file says all that is needed. If its record is beside it, that also knows what --keep has accepted since."""
    record, scores = records.read_if_any(path, records.Scored), read_scores(path)
    experiment, code = scores.run.group or str(path), scores.code
    if record and records.intact(path, record):
        version = "0.2.0" if record.decided_by else "0.1.0"  # their records list no files of code
        experiment = record.experiment or experiment
        code = digest(record.code) if record.code else version
    return ScoreFile(path, scores, experiment, code, {row["id"]: row for row in scores.rows})


def read_runs(paths: list[Path]) -> list[ScoreFile]:
    """A wildcard may have caught the records beside the scores. Those are passed over."""
    records_caught = (".json.json", ".html.json", ".csv.json", ".md.json", ".tex.json")
    distinct = {path.resolve(): path for path in paths if not path.name.endswith(records_caught)}
    runs = [read_run(path) for path in distinct.values()]
    if not runs:
        raise Refusal("report.py needs at least one file of scores")
    return runs


def common_ids(runs: list[ScoreFile]) -> Ids:
    ids = tuple(id for id in runs[0].rows if all(id in run.rows for run in runs))
    if not ids:
        raise Refusal(f"{runs[0].path}: no row of it is in all the other scores")
    return ids


def must_compare(runs: list[ScoreFile]) -> None:
    """One table is for one set of rows and one set of scorers."""
    first = runs[0]
    tested = first.rows.keys() | first.scores.left_out.keys()
    signs = ("text_digest", "context" if first.scores.kind == "texts" else "text")  # not every file has both
    scorers: dict[str, tuple[records.Model, Path]] = {}  # the first of each, and the file that has it
    settings: dict[str, tuple[Any, Path]] = {}
    for run in runs:
        for id, row in run.rows.items():
            firsts = first.rows.get(id, {})
            differs = any(row[sign] != firsts[sign] for sign in signs if sign in row and sign in firsts)
            if differs or (id not in tested and run.scores.kind == "texts"):
                raise Refusal(f"{run.path}: scored on other rows than {first.path}; the first is id {id!r}")
        for role, scorer in run.scores.scorers.items():
            earlier, path = scorers.setdefault(role, (scorer, run.path))
            if not revisions.same(earlier, scorer):
                raise Refusal(f"{run.path}: scored with another {role} than {path}")
        for name in run.scores.scores.keys() & run.scores.settings.keys():
            setting, path = settings.setdefault(name, (run.scores.settings[name], run.path))
            if setting != run.scores.settings[name]:
                raise Refusal(f"{run.path}: scored with another {name} setting than {path}")


def grouped(runs: list[ScoreFile]) -> list[Group]:
    must_compare(runs)
    groups: dict[tuple[str, str], list[ScoreFile]] = {}
    for run in runs:
        repeats = groups.setdefault((run.scores.run.name, run.experiment), [])
        if twin := next((other for other in repeats if is_same_run(other, run)), None):
            say(f"{run.path} is the same run as {twin.path}, and counts once")
        else:
            repeats.append(run)

    # Groups that share a name are told apart by their files, named from the folder that holds them all.
    root = os.path.commonpath([run.path.resolve().parent for run in runs])
    named, found = Counter(name for name, _ in groups), []
    for (name, _), repeats in groups.items():
        file = Path(*repeats[0].path.resolve().relative_to(root).parts[-2:]).as_posix().removesuffix(".json")
        by_seed = sorted(repeats, key=lambda run: run.scores.run.seed or 0)
        found.append(Group(name if named[name] == 1 else f"{name} ({file})", by_seed))
    return found


def is_same_run(one: ScoreFile, other: ScoreFile) -> bool:
    return (one.scores.run.seed, one.scores.scores) == (other.scores.run.seed, other.scores.scores)

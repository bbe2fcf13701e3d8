"""Each output has a record of what it was made from. The fields of these classes are the keys of its JSON file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from mindseye.console import Refusal
from mindseye.formats.files import digest, file_digest, hidden, remove, write_text
from mindseye.formats.rows import Row
from mindseye.formats.text import parse_json

import msgspec

FORMAT = 1
Curves = dict[str, list[list[float]]]  # for each loss by name, [epochs done, mean value]


@dataclass(frozen=True)
class Model:
    name: str
    revision: str = ""  # the hub's commit, or a digest of the files


RETRIEVED = Model("retrieved photographs")  # in place of a renderer
UNKNOWN = Model("an encoder of your own")  # behind an array that has no record


@dataclass(frozen=True, kw_only=True)
class Record:
    """What every record has. The Stage fills these in; a script gives only the fields of its own subclass."""

    STAGES: ClassVar[tuple[str, ...]] = ()

    format: int = FORMAT
    stage: str = ""
    complete: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    model_set: str | None = None  # the preset
    models: dict[str, Model] = field(default_factory=dict)
    decided_by: dict[str, str] = field(default_factory=dict)  # each input, model and option -> its digest
    code: dict[str, str] = field(default_factory=dict)  # each file that the script imports -> its digest
    digest: str = ""  # of those two, as they were when it was made
    precision: str = ""  # as it was asked for; `decided_by` has what that gave on the machine
    looked_up: dict[str, Any] = field(default_factory=dict)  # what the libraries said about its models
    kept: bool = False  # other code made some of it, and --keep has counted that as `code`
    experiment: str = ""  # as `digest`, but the same for runs that differ only in a seed, here or in an earlier stage
    ids: list[str] = field(default_factory=list)
    text_digests: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # of a folder
    bytes: int | None = None
    content: str = ""  # a digest of the output as it was written


@dataclass(frozen=True, kw_only=True)
class Run:
    """How a report names and groups an output. It is handed on from stage to stage."""

    name: str = ""
    seed: int | None = None
    group: str = ""  # runs of one group differ only in their seeds
    task: str | None = None
    curves: Curves | None = None
    switch: int | None = None
    drawn_by: str | None = None
    released: bool = False  # drawn with GILL's released checkpoint
    retrieved: bool = False  # its pictures were found among photographs, not drawn

    def with_pictures_by(self, renderer: Model | None) -> Run:
        is_found = renderer == RETRIEVED
        return replace(self, drawn_by=renderer.name if renderer and not is_found else None, retrieved=is_found)


@dataclass(frozen=True, kw_only=True)
class Prepared(Record):
    STAGES = ("prepare",)
    dropped: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Pictured(Record):
    STAGES = ("render", "wit_images", "retrieve")
    run: Run = Run()
    sampling: dict[str, float | int] = field(default_factory=dict)
    best_of: int = 1
    failed: int = 0
    cut: int = 0


@dataclass(frozen=True, kw_only=True)
class Encoded(Record):
    STAGES = ("features",)
    kind: str  # pictures or captions
    keys: list[str] = field(default_factory=list)  # for each line, a digest of the model's revision and its input
    shape: list[int] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    text_encoder: str = ""  # a digest of its weights
    drawn_by: Model | None = None
    folder: str | None = None  # of the pictures, from the array's folder
    folder_digest: str = ""  # of its index


@dataclass(frozen=True, kw_only=True)
class Pretrained(Record):
    STAGES = ("pretrain_mapper",)
    val_loss: float
    val_loss_shuffled: float
    curves: Curves


@dataclass(frozen=True, kw_only=True)
class Finetuned(Record):
    STAGES = ("finetune",)
    task: str
    contrastive: float
    switch: int
    shuffled: bool
    run: Run
    tokens_in: int | None = None  # None is the task's
    tokens_out: int | None = None
    val_loss: float | None = None  # after the last epoch; the run's curves have every epoch's
    val_loss_shuffled: float | None = None


@dataclass(frozen=True, kw_only=True)
class Generated(Record):
    STAGES = ("generate",)
    run: Run
    left_out: dict[str, str] = field(default_factory=dict)
    folder: str | None = None  # of the pictures that the model saw, from the texts' folder
    folder_digest: str = ""


@dataclass(frozen=True, kw_only=True)
class TrainedGill(Record):
    STAGES = ("wit_finetune",)
    text_encoder: str
    reads_title: bool
    max_tokens: int
    cut: int
    val_l2: float
    val_l2_of_mean: float
    val_recall_at_10: float
    best_epoch: int
    curves: Curves


@dataclass(frozen=True, kw_only=True)
class Scored(Record):
    STAGES = ("metrics",)


def record_path(output: Path) -> Path:
    return output / "record.json" if output.is_dir() else output.with_name(output.name + ".json")


def parse[R: Record](path: Path, kind: type[R]) -> R:
    try:
        fields = parse_json(path.read_bytes())
        if fields["format"] > FORMAT:
            raise Refusal(f"{path}: format {fields['format']} needs a newer mindseye")
        return msgspec.convert(fields | {"stage": fields["stage"]}, kind)
    except ValueError, TypeError, KeyError, msgspec.ValidationError:
        raise Refusal(f"{path}: damaged, or not a mindseye record") from None


def peek(output: Path) -> Record | None:
    """The common fields of the record of `output`, finished or not."""
    path = record_path(output)
    return parse(path, Record) if path.is_file() else None


def read[R: Record](output: Path, kind: type[R]) -> R:
    """The record of a finished output of the right stage."""
    output.stat()
    record = peek(output)
    if not record or record.stage not in kind.STAGES:
        expected = " or ".join(f"{stage}.py" for stage in kind.STAGES)
        found = f"it comes from {record.stage}.py" if record else f"{record_path(output).name} is missing"
        raise Refusal(f"{output}: expected an output of {expected}, but {found}")
    if not record.complete:
        raise Refusal(f"{output}: unfinished; run its {record.stage}.py command again")
    return parse(record_path(output), kind)


def read_if_any[R: Record](output: Path, kind: type[R]) -> R | None:
    """For a file that a user may have written, and that then has no record."""
    output.stat()
    return read(output, kind) if peek(output) else None


def text_digest(row: Row) -> str:
    return digest(row.text)[:8]


def places(record: Record, rows: list[Row], output: Path, rows_path: Path) -> list[int]:
    """Where each row is in an output. It must be there with the same id and the same text."""
    place = {id: i for i, id in enumerate(record.ids)}
    for row in rows:
        if row.id not in place:
            raise Refusal(f"{output}: made from other rows; it lacks id {row.id!r} of {rows_path}")
        if record.text_digests[place[row.id]] != text_digest(row):
            raise Refusal(f"{output}: made from other rows; id {row.id!r} has another text in {rows_path}")
    return [place[row.id] for row in rows]


def claim(out: Path, stage: str, folder: bool = False) -> Record | None:
    """Refuse an output that would replace what this stage did not make. Returns the record of the last run."""
    if out.exists() and out.is_dir() != folder:
        raise Refusal(f"{out}: --out must be a {'folder' if folder else 'file'} here")
    occupied = any(not file.name.startswith(".") for file in out.iterdir()) if out.is_dir() else size(out, []) > 0
    old = peek(out)
    if old.stage != stage if old else occupied:
        raise Refusal(f"{out}: holds something that {stage}.py did not make; choose another --out")
    return old


def parts(out: Path, files: list[str]) -> list[Path]:
    return [path for path in ([out / name for name in files] or [out]) if path.is_file()]


def size(out: Path, files: list[str]) -> int:
    return sum(path.stat().st_size for path in parts(out, files))


def content(out: Path, files: list[str]) -> str:
    return digest([file_digest(path) for path in parts(out, files)])


def intact(out: Path, record: Record) -> bool:
    """Finished, and neither deleted nor changed since. A record without `content` can vouch only for the size."""
    same_size = record.complete and size(out, record.files) == record.bytes
    return same_size and (not record.content or record.content == content(out, record.files))


def as_json(record: Any) -> str:
    return json.dumps(msgspec.to_builtins(record), allow_nan=False) + "\n"


def write(out: Path, record: Record) -> None:
    write_text(record_path(out), as_json(record))


def amend(out: Path, **fields: Any) -> None:
    stored = parse_json(record_path(out).read_bytes())
    if (amended := stored | msgspec.to_builtins(fields)) != stored:
        write_text(record_path(out), as_json(amended))


@contextmanager
def drafted(out: Path) -> Iterator[Path]:
    """Where to write a file, or a folder of files, that `publish` will make into `out`."""
    draft = hidden(out, "new")
    draft.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
    finally:
        remove(draft)


def publish(draft: Path, out: Path, record: Record) -> None:
    """An output and its record cannot change in one step. So the record says "unfinished" while they do."""
    names = sorted(file.name for file in draft.iterdir()) if draft.is_dir() else []
    finished = replace(record, complete=True, files=names, bytes=size(draft, names), content=content(draft, names))
    if draft.is_dir():
        out.mkdir(exist_ok=True)
    old = set(last.files if (last := peek(out)) else [])
    with drafted(record_path(out)) as next_record:
        next_record.write_bytes(as_json(finished).encode())  # first, so that a full disk finds nothing changed yet
        write(out, replace(record, complete=False, files=sorted(old.union(names))))
        if draft.is_dir():
            for name in names:
                (draft / name).replace(out / name)
            outdated = old.difference(names)
            for file in [file for file in out.iterdir() if file.name in outdated]:
                file.unlink()
        else:
            draft.replace(out.resolve())
        next_record.replace(record_path(out).resolve())

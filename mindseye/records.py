"""Each output has a record of what it was made from. Records keep files from going stale, or being mixed up."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindseye.cli import Refusal, say
from mindseye.files import digest, hidden, remove, write_text
from mindseye.rows import Row

FORMAT = 1
HOW_NOT_WHAT = {"device", "workers", "save_every", "cache_gb"}  # options that leave the result as it is

Record = dict[str, Any]


def record_path(output: Path) -> Path:
    return output / "record.json" if output.is_dir() else output.with_name(output.name + ".json")


def peek(output: Path) -> Record:
    """The record of `output`, finished or not. Empty if it has none."""
    path = record_path(output)
    if not path.is_file():
        return {}
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        raise Refusal(f"{path}: damaged, or not a mindseye record") from None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int) or "stage" not in record:
        raise Refusal(f"{path}: not a mindseye record")
    if record["format"] > FORMAT:
        raise Refusal(f"{path}: format {record['format']} needs a newer mindseye")
    return record


def read(output: Path, *stages: str, optional: bool = False) -> Record:
    """The record of a finished output of one of `stages`. It is `optional` for files that a user may write."""
    output.stat()
    record = peek(output)
    if not record and optional:
        return {}
    if record.get("stage") not in stages:
        found = f"it comes from {record['stage']}.py" if record else f"{record_path(output).name} is missing"
        raise Refusal(f"{output}: expected an output of {' or '.join(f'{s}.py' for s in stages)}, but {found}")
    if not record["complete"]:
        raise Refusal(f"{output}: unfinished; run its {record['stage']}.py command again")
    return record


def text_digest(row: Row) -> str:
    return digest(row.text)[:8]


def new(stage: str, options: Any, model_set: str | None, models: Record, rows: Iterable[Row], *inputs: Any) -> Record:
    """`inputs` is whatever decides the result besides the options, the models and the rows' ids and texts."""
    given = json.loads(json.dumps(vars(options), default=str))
    deciding = {k: v for k, v in vars(options).items() if k not in HOW_NOT_WHAT and not isinstance(v, Path)}
    texts = {row.id: text_digest(row) for row in rows}
    return {
        "format": FORMAT,
        "stage": stage,
        "complete": False,
        "options": given,
        "model_set": model_set,
        "models": models,
        "digest": digest(stage, deciding, model_set, models, list(texts.items()), inputs),
        "ids": list(texts),
        "text_digests": list(texts.values()),
    }


def places(record: Record, rows: list[Row], output: Path, rows_path: Path) -> list[int]:
    """Where each row is in an output. It must be there with the same id and the same text."""
    place = {id: i for i, id in enumerate(record["ids"])}
    for row in rows:
        if row.id not in place:
            raise Refusal(f"{output}: made from other rows; it lacks id {row.id!r} of {rows_path}")
        if record["text_digests"][place[row.id]] != text_digest(row):
            raise Refusal(f"{output}: made from other rows; id {row.id!r} has another text in {rows_path}")
    return [place[row.id] for row in rows]


def claim(out: Path, stage: str, folder: bool = False) -> Record:
    """Refuse an output that would replace what this stage did not make. Returns the record of the last run."""
    if out.exists() and out.is_dir() != folder:
        raise Refusal(f"{out}: --out must be a {'folder' if folder else 'file'} here")
    old = peek(out)
    visible = out.is_dir() and any(not file.name.startswith(".") for file in out.iterdir())
    if (old or visible or (out.is_file() and out.stat().st_size)) and old.get("stage") != stage:
        raise Refusal(f"{out}: holds something that {stage}.py did not make; choose another --out")
    return old


def size(out: Path, record: Record) -> int:
    return sum(path.stat().st_size for path in (out / name for name in record.get("files", [""])) if path.is_file())


def intact(out: Path, record: Record) -> bool:
    """Finished, and neither deleted nor cut short since."""
    return bool(record.get("complete")) and size(out, record) == record.get("bytes")


def up_to_date(out: Path, record: Record, folder: bool = False) -> bool:
    old = claim(out, record["stage"], folder)
    if intact(out, old) and old["digest"] == record["digest"]:
        say(f"{out} is up to date")
        return True
    return False


def write(out: Path, record: Record, complete: bool) -> None:
    write_text(record_path(out), json.dumps(record | {"complete": complete}, allow_nan=False) + "\n")


@contextmanager
def publish(out: Path, record: Record) -> Iterator[Path]:
    """Write a file, or a folder of files, at the path yielded; it then becomes `out`.

    An output and its record cannot change in one step. So the record says "unfinished" while they do.
    """
    draft = hidden(out, "new")
    draft.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        if draft.is_dir():
            out.mkdir(exist_ok=True)
            old, names = peek(out).get("files", []), sorted(file.name for file in draft.iterdir())
            write(out, record | {"files": sorted({*old, *names})}, complete=False)
            for name in names:
                (draft / name).replace(out / name)
            for file in list(out.iterdir()):
                if file.name in old and file.name not in names:
                    file.unlink()
            record = record | {"files": names}
        else:
            write(out, record, complete=False)
            draft.replace(out.resolve())
        write(out, record | {"bytes": size(out, record)}, complete=True)
    finally:
        remove(draft)

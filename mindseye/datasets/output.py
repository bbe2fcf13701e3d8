"""Writing prepared rows, so that corrections made by hand survive and held-out rows never lie beside their twins."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mindseye.console import Refusal, say
from mindseye.formats import records
from mindseye.formats.files import ESCAPED, digest, file_digest
from mindseye.formats.rows import Row
from mindseye.stage.stage import Stage


def held_path(out: Path) -> Path:
    return out.with_suffix(".held.jsonl")


def corrected_by_hand(stage: Stage) -> bool:
    """If so, and nothing else has changed, there is nothing to do. If something has, the user must choose."""
    for path in (stage.out, held_path(stage.out)):
        record = records.peek(path) if path.exists() else None
        is_whole = record and record.complete and all((path / name).exists() for name in record.files)
        if record and record.stage == "prepare" and is_whole and not records.intact(path, record):
            if stage.changed() or not stage.out.exists():
                raise Refusal(f"{path}: edited since prepare.py wrote it; move it away, or choose another --out")
            say(f"{path} was edited since prepare.py wrote it, and is kept as it is")
            return True
    return False


def is_kept(stage: Stage) -> bool:
    """Rows are otherwise always read again: that is quick, and a picture that could not be fetched gets another try."""
    is_whole = held_path(stage.out).exists() or not stage.options["hold_out"].value
    if is_whole and (stage.keep or (stage.finished and stage.finished.kept)) and stage.up_to_date():
        return True
    if stage.changed() or stage.edited():
        stage.explain("all rows")
    return False


def write_rows(
    draft: Path, out: Path, rows: Iterable[Row], stage: Stage, preset: str | None, part: str
) -> tuple[records.Prepared, int]:
    """A row at a time, since WIT's are never all in memory. Returns their record, and their number of words."""
    ids, text_digests, words = [], [], 0
    with draft.open("w", encoding="utf-8", errors=ESCAPED, newline="\n") as file:
        for row in rows:
            file.write(json.dumps(row.stored(out.parent), ensure_ascii=False) + "\n")
            ids.append(row.id)
            text_digests.append(records.text_digest(row))
            words += len(row.text.split())
    record = stage.filled(records.Prepared(model_set=preset))
    experiment = digest(record.experiment, part) if part else record.experiment
    return replace(record, ids=ids, text_digests=text_digests, experiment=experiment), words


def save_rows(
    stage: Stage, rows: Iterable[Row], held: Iterable[Row] | None, dropped: Counter[str], preset: str | None
) -> None:
    """Both files are written in full before either takes its name."""
    held_out = held_path(stage.out)
    parts = {stage.out: rows} if held is None else {stage.out: rows, held_out: held}
    if held is not None:
        records.claim(held_out, "prepare")
    with ExitStack() as stack:
        written: list[tuple[Path, Path, records.Prepared, int]] = []
        for out, own in parts.items():
            draft = stack.enter_context(records.drafted(out))
            written.append((draft, out, *write_rows(draft, out, own, stage, preset, "held" if written else "")))
        reasons = [f"{count:,} dropped: {why}" for why, count in (+dropped).items()]
        if not all(record.ids for _, _, record, _ in written):
            source = stage.options["source"].value[0]
            raise Refusal(f"{source}: no row is left ({'; '.join(reasons) or 'it has none'})")

        earlier = records.peek(held_out)
        if earlier and earlier.stage == "prepare":  # from here on, the rows beside it may include its own
            keep_if_unsure(held_out, written[-1][0])
            records.write(held_out, replace(earlier, complete=False))
            if held is None:
                held_out.unlink(missing_ok=True)
                records.record_path(held_out).unlink()
                say(f"{held_out} is removed: without --hold-out, its rows are among those of {stage.out.name}")
        keep_if_unsure(stage.out, written[0][0])
        for draft, out, record, words in written:
            records.publish(draft, out, replace(record, dropped=dict(+dropped)) if out == stage.out else record)
            summary = (
                f"{out}: {len(record.ids):,} rows kept, with {words / len(record.ids):.1f} words of text on average"
            )
            say("\n  ".join([summary, *reasons]) if out == stage.out else summary)


def keep_if_unsure(out: Path, draft: Path) -> None:
    """A record without `content` cannot tell whether its file was corrected by hand."""
    record = records.peek(out)
    if record and record.complete and not record.content and out.is_file() and file_digest(out) != file_digest(draft):
        copy = out.copy(out.with_suffix(f".{file_digest(out)[:6]}.old"), preserve_metadata=True)
        say(f"{out} changes; in case you corrected it, its earlier rows are in {copy}")

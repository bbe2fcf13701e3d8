"""What has changed since version 0.2.0 or earlier made an output, as far as its record can tell. For --keep."""

from pathlib import Path

from mindseye.formats import records, revisions
from mindseye.formats.files import digest
from mindseye.formats.records import Model, Record
from mindseye.stage.cache import plain
from mindseye.stage.options import Option


def changed(out: Path, old: Record, new: Record, options: dict[str, Option], inputs: dict[Path, str]) -> list[str]:
    found = ["--models"] if new.model_set not in (None, old.model_set) else []
    for role, model in new.models.items():
        if not revisions.same(old.models.get(role, Model("")), model):
            found.append(f"--{role}")
    for name, option in options.items():
        was = old.options.get(name, option.default)  # as it was typed
        is_same = plain(was) == plain(option.recorded) or digest(plain(was)) == new.decided_by.get(option.flag)
        if option.is_path:
            is_same = bool(was) == bool(option.value)
        if not is_same and (option.is_path or option.counts or (name == "precision" and name in old.options)):
            found.append(option.flag)

    if old.decided_by:
        both = [what for what in new.decided_by if what in old.decided_by and not what.startswith("--")]
        return found + [what for what in both if old.decided_by[what] != new.decided_by[what]]
    if new.ids and (old.ids, old.text_digests) != (new.ids, new.text_digests):
        found.append("the content of the rows input")
    return list(dict.fromkeys(found + [what for path, what in inputs.items() if saved_since(path, out)]))


def chose_float32(old: Record) -> bool:
    """Did `auto` mean float32 for it? It goes on meaning the same while the output is kept."""
    had_no_flag = "precision" not in old.options
    return had_no_flag or old.decided_by.get("the precision") == digest("torch.float32")


def saved_since(path: Path, out: Path) -> bool:
    """Version 0.1.0 noted no input's content. One that is still as that version wrote it has not changed."""
    record = records.peek(path)
    if not path.exists() or (record and records.intact(path, record) and not record.content):
        return False
    return path.stat().st_mtime_ns > records.record_path(out).stat().st_mtime_ns

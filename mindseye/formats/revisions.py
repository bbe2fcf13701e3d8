"""Which model a folder holds: its weights, configuration and tokenizer count, and where it lies does not."""

import re
from pathlib import Path

from mindseye.console import Refusal
from mindseye.formats.files import digest, file_digest
from mindseye.formats.folders import visible_files
from mindseye.formats.records import UNKNOWN, Model

# Weights and tokenizers in their own formats; then settings and vocabularies, which share theirs with notes and logs.
PART_OF_A_MODEL = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|model|spm|codes|tiktoken|jinja)$"
    r"|(config|index|template|token|tekken|vocab|merges|dict|normalizer).*\.(json|txt)$"
)


def folder_digest(folder: Path, files: list[Path]) -> str:
    names = sorted(file.relative_to(folder) for file in files if file.is_file())
    return digest([(name.as_posix(), file_digest(folder / name)) for name in names])


def revision(path: Path) -> str:
    if not path.is_dir():
        return "files:" + file_digest(path)
    parts = [file for file in visible_files(path) if PART_OF_A_MODEL.search(file.name)]
    return "files:" + folder_digest(path, parts)


def same(one: Model, other: Model) -> bool:
    """In a record of version 0.2.0 or earlier, a folder's revision is a digest of every file, its README too."""
    if one.revision == other.revision:
        return True
    folders = [Path(model.name) for model in (one, other) if model.revision.startswith("files:")]
    for folder in filter(Path.is_dir, folders):
        of_every_file = "files:" + folder_digest(folder, visible_files(folder))
        if {one.revision, other.revision} == {revision(folder), of_every_file}:
            return True
    return False


def must_match(path: Path, role: str, made_with: Model, given: Model) -> None:
    """Refuse a file made with another model, even of equal width. A hub model may have moved on by a commit."""
    if UNKNOWN in (made_with, given):
        return
    on_hub = not given.revision.startswith("files:")
    if not same(made_with, given) and not (on_hub and made_with.name == given.name):
        other = given.name if given.name != made_with.name else "what that name holds now"
        raise Refusal(f"{path}: made with the {role} {made_with.name}, not with {other}")

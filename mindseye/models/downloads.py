"""Which of a model's files of weights are read, and how much of that must be downloaded."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindseye.console import in_bytes, say
from mindseye.formats.files import cache_folder, require_room
from mindseye.formats.store import Store

lazy import huggingface_hub

WORTH_ANNOUNCING = 10**9  # bytes of a download
# model.safetensors, model.fp16.safetensors, pytorch_model-00001-of-00002.bin. The middle part is the variant.
WEIGHTS = re.compile(r"[^.]+(?:\.(fp16|bf16))?(?:-\d+-of-\d+)?\.(safetensors|bin)")
CONVERTER = "SFconvertbot"  # the hub's own account. Anyone else could offer other weights


def hub() -> Any:
    """The library, told to keep quiet."""
    if "HF_HUB_VERBOSITY" not in os.environ:
        huggingface_hub.logging.set_verbosity_error()
    return huggingface_hub


def snapshots(name: str) -> Path:
    """Where the hub's cache keeps a model, in a folder for each commit."""
    return Path(hub().constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")


class Files:
    """Of a folder, or of a hub model at a commit. Only those in `parts` count: a pipeline has a folder for each."""

    def __init__(self, name: str, commit: str | None, parts: Collection[str] = ("",)) -> None:
        self.name, self.cache = name, Path(hub().constants.HF_HUB_CACHE)
        self.folder = snapshots(name) / commit if commit else Path(name)
        sizes = published(name, commit) if commit else {}
        if not sizes:
            sizes = {file.relative_to(self.folder): 0 for part in parts for file in (self.folder / part).glob("*")}
        folders = [Path(part) for part in parts]
        self.sizes = {file: size for file, size in sizes.items() if file.parent in folders and kind_of(file)}

    def read_for(self, variant: str | None) -> list[Path]:
        """As the libraries choose: a part without the variant has its plain files read. Empty if that cannot be."""
        chosen = []
        liked = [(one, ending) for ending in ("safetensors", "bin") for one in (variant, None)]
        for part in {file.parent for file in self.sizes}:
            kinds = {file: kind_of(file) for file in self.sizes if file.parent == part}
            best = next((kind for kind in liked if kind in kinds.values()), None)
            if not best:
                return []
            chosen += [file for file in kinds if kinds[file] == best]
        return chosen if not variant or any(f".{variant}" in file.name for file in chosen) else []

    def missing(self, variant: str | None) -> list[Path]:
        return [file for file in self.read_for(variant) if not (self.folder / file).exists()]

    def variant(self, welcome: Sequence[str] = ()) -> str | None:
        """A `welcome` variant, unless the plain files are downloaded already. Any other only if there are none."""
        possible = [one for one in (*welcome, None) if self.read_for(one)]
        last_resort = next(filter(self.read_for, ("fp16", "bf16")), None)
        return min(possible, key=lambda one: bool(self.missing(one)), default=last_resort)

    def announce(self, variant: str | None = None) -> None:
        """Say the size of a large download, and see that it fits."""
        if (needed := sum(self.sizes[file] for file in self.missing(variant))) >= WORTH_ANNOUNCING:
            require_room(self.cache, needed)
            say(f"{self.name}: its first use downloads {in_bytes(needed)} into {self.cache}")


def kind_of(file: Path) -> tuple[str | None, ...]:
    """Its variant and its ending, if it holds weights."""
    return found.groups() if (found := WEIGHTS.fullmatch(file.name)) else ()


def published(name: str, commit: str) -> dict[Path, int]:
    """Each file's size. Empty if the hub cannot be asked: a download will then say what is wrong."""
    with suppress(Exception):
        return {Path(file.path): file.size for file in hub().get_cached_repo_tree(name, revision=commit)}
    with suppress(Exception):
        listed = hub().model_info(name, revision=commit, files_metadata=True).siblings
        return {Path(file.rfilename): file.size or 0 for file in listed}
    return {}


def announce(name: str, commit: str) -> None:
    """For a model that is not a pipeline. The hub is not asked about one whose weights are here."""
    if not any(map(kind_of, snapshots(name).glob("*/*"))):
        Files(name, commit).announce()


def conversion(name: str, commit: str) -> str | None:
    """The commit at which the hub offers that commit's .bin weights as safetensors, if it does. It only reads."""
    known = Store(cache_folder() / "conversions")  # so that the model opens without a network, too
    if commit not in known:
        for request in hub().get_repo_discussions(name, author=CONVERTER, discussion_type="pull_request"):
            history = [one.commit_id for one in hub().list_repo_commits(name, revision=request.git_reference)]
            if request.author == CONVERTER and history[1:2] == [commit]:
                say(f"{name}: PyTorch refuses its .bin weights, so the hub's conversion to safetensors is downloaded")
                known.add({commit: history[0]})
                break
    return known.get(commit)

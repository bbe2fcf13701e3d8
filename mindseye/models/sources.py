"""Where a model comes from, and which revision of it that is. Nothing here loads weights."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindseye import pocket
from mindseye.console import Refusal, causes, needing_memory, out_of_memory
from mindseye.formats import revisions
from mindseye.formats.files import cache_folder, digest, remembered
from mindseye.formats.records import Model
from mindseye.formats.text import parse_json
from mindseye.models.downloads import announce, hub
from mindseye.models.presets import OPENAI_CLIPS
lazy from mindseye.pocket.assemble import assemble

lazy import transformers as hf_transformers

OLD_FORMAT = (
    "in the format from before PyTorch 1.6, which cannot be read without running its code. If you trust it, "
    "open it with torch.load(FILE, weights_only=False) and write it again with torch.save"
)


class NotZipped(Refusal):
    """A model's .bin file is of the old format, or is no checkpoint at all. PyTorch does not say which."""


@dataclass(frozen=True)
class Source:
    name: str = field(compare=False)  # a hub name, a folder, or pocket:NAME
    flag: str = field(compare=False)  # the option that chooses another
    revision: str  # the hub's commit, or a digest of the files

    @property
    def noted(self) -> Model:
        return Model(self.name, self.revision)

    @property
    def commit(self) -> str | None:
        """None unless the model is on the hub."""
        return None if self.name.startswith("pocket:") or Path(self.name).exists() else self.revision

    @property
    def short_name(self) -> str:
        return Path(self.name).name

    def loading(self) -> AbstractContextManager[None]:
        ways = {self.flag: f"give {self.flag} a smaller model", "--models": "give --models a smaller preset"}
        return needing_memory(f"loading {self.name}", ways)

    @contextmanager
    def opened(self) -> Iterator[str]:
        """What to hand to the library's loader. Whatever goes wrong inside becomes one line."""
        transformers()
        with self.loading(), explained(self.name, self.flag):
            if self.name.startswith("pocket:"):
                yield str(assemble(self.name.removeprefix("pocket:"), self.revision))
            else:
                yield self.name


def transformers() -> Any:
    """The library, told to keep quiet and to fetch no code. It reads each of these variables at the moment of use."""
    os.environ["USE_HUB_KERNELS"] = "0"  # else training on CUDA downloads compiled code
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # else loading .bin weights writes to the hub
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        hf_transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        hf_transformers.logging.disable_progress_bar()
    return hf_transformers


@contextmanager
def explained(name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Refusal) or out_of_memory(error):
            raise
        if any("not in the zipfile format" in str(one) for one in causes(error)):
            raise NotZipped(f"{name}: a file of its weights is damaged, or is {OLD_FORMAT}") from error
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].split(". ")[0][:200]
        statuses = {getattr(getattr(one, "response", None), "status_code", None) for one in causes(error)}
        if statuses & {401, 403}:  # the hub answers a gated model and a misspelt name alike
            cause = "no such name, or it is gated: then accept its terms on its page, and run `hf auth login`"
        advice = f"Give {flag} another hub name or folder, or try --models pocket."
        raise Refusal(f"{name}: cannot load this model ({cause}). {advice}") from error


def is_cached(source: Source, *files: str) -> bool:
    """Has each of these files of a hub model been downloaded, or been found not to exist?"""
    return bool(source.commit) and all(
        hub().try_to_load_from_cache(source.name, file, revision=source.commit) for file in files
    )


def newest_commit(name: str, marker: str) -> str:
    """A recipe names its run in MINDSEYE_RUN. The hub is then asked once, and all the stages get the same model."""

    def ask() -> str:
        if marker.endswith(".safetensors"):  # this marker is the large download itself
            announce(name, "main")
        commit = Path(hub().hf_hub_download(name, marker)).parent.name
        if marker != "model_index.json":  # what a pipeline downloads depends on the precision, so loading says it
            announce(name, commit)
        return commit

    run = os.environ.get("MINDSEYE_RUN")
    return remembered(digest(run, name), ask) if run else ask()


def find(name: str | Path | Source, flag: str = "the call", marker: str = "config.json") -> Source:
    """`marker` is a small file that such a model has on the hub."""
    if isinstance(name, Source):
        return name
    name = str(name)
    with explained(name, flag):
        if name.startswith("pocket:"):
            folder = pocket.FOLDER / name.removeprefix("pocket:")
            next(folder.iterdir())
            return Source(name, flag, revisions.revision(folder))
        if (path := Path(name).expanduser()).exists():
            return Source(str(path.resolve()), flag, revisions.revision(path))
        if path.is_absolute() or name.startswith("."):
            raise FileNotFoundError("no such folder")
        return Source(name, flag, newest_commit(name, marker))


def find_renderer(name: str | Source) -> Source:
    if name == "ofa":
        name = str(cache_folder() / "ofa")
        if not is_ofa(name):
            raise Refusal(
                f"ofa: not found. Unpack OFA's image_gen_large_best.zip into {name} (see docs/models.md), "
                "give --renderer its folder, or try --models pocket."
            )
    return find(name, "--renderer", "model_index.json")


def is_ofa(name: str) -> bool:
    return (Path(name) / "vqgan").is_dir()


def is_vicuna(source: Source) -> bool:
    name = source.short_name
    if (config := Path(source.name) / "config.json").is_file():
        with explained(source.name, source.flag):
            name += parse_json(config.read_bytes()).get("_name_or_path", "")
    return "vicuna" in name.lower()


def find_clip(name: str | Source) -> Source:
    """Besides hub names and folders, an open_clip architecture stands for OpenAI's weights."""
    if isinstance(name, Source) or "/" in name or ":" in name or Path(name).exists():
        return find(name, "--clip", "open_clip_config.json")
    with explained(name, "--clip"):
        if not (published := OPENAI_CLIPS.get(name := name.removesuffix("-quickgelu"))):
            raise ValueError("open_clip has no OpenAI weights of that name")
        revision = newest_commit(published, "open_clip_model.safetensors")
    # OpenAI trained with QuickGELU. The plain names take the same weights and silently compute something else.
    return Source(f"{name}-quickgelu", "--clip", revision)


def find_alexnet(name: str | Source) -> Source:
    return Source("alexnet", "--lpips", "IMAGENET1K_V1") if name == "alexnet" else find(name, "--lpips")


def find_for(role: str, name: str) -> Source:
    """The model that the flag of that name gives."""
    special = {"renderer": find_renderer, "clip": find_clip, "lpips": find_alexnet}
    return special[role](name) if role in special else find(name, f"--{role}")

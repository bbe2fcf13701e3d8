"""Where a model comes from, and which revision of it that is. Nothing here loads weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mindseye import pocket
from mindseye.cli import Refusal, out_of_memory
from mindseye.files import cache_folder, file_digest, folder_digest


@dataclass(frozen=True)
class Source:
    name: str  # a hub name, a folder, or pocket:NAME
    flag: str  # the option that chooses another
    revision: str  # the hub's commit, or a digest of the files

    @property
    def noted(self) -> dict[str, str]:
        """For a record."""
        return {"name": self.name, "revision": self.revision}

    @contextmanager
    def opened(self) -> Iterator[str]:
        """What to hand to the library's loader. Whatever goes wrong inside becomes one line."""
        with explained(self.name, self.flag):
            if self.name.startswith("pocket:"):
                from mindseye.pocket.assemble import assemble

                yield str(assemble(self.name.removeprefix("pocket:"), self.revision))
            else:
                yield self.name


@contextmanager
def explained(name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Refusal) or out_of_memory(error):
            raise
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].split(". ")[0][:200]
        raise Refusal(
            f"{name}: cannot load this model ({cause}). Give {flag} another hub name or folder, or try --models pocket."
        ) from error


def find(name: str, flag: str, marker: str = "config.json") -> Source:
    """`marker` is a small file that such a model has on the hub."""
    with explained(name, flag):
        if name.startswith("pocket:"):
            next((folder := pocket.FOLDER / name.removeprefix("pocket:")).iterdir())
            return Source(name, flag, "files:" + folder_digest(folder))
        if (path := Path(name).expanduser()).exists():
            files = folder_digest(path) if path.is_dir() else file_digest(path)
            return Source(str(path.resolve()), flag, "files:" + files)
        if path.is_absolute() or name.startswith("."):
            raise FileNotFoundError("no such folder")
        from huggingface_hub import hf_hub_download

        return Source(name, flag, Path(hf_hub_download(name, marker)).parent.name)


def find_renderer(name: str) -> Source:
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


def find_clip(name: str) -> Source:
    """Besides hub names and folders, an open_clip architecture stands for OpenAI's weights."""
    if "/" in name or ":" in name or Path(name).exists():
        return find(name, "--clip", "open_clip_config.json")
    import open_clip

    with explained(name, "--clip"):
        # OpenAI trained with QuickGELU. The plain names take the same weights and silently compute something else.
        name = name.removesuffix("-quickgelu") + "-quickgelu"
        if not (published := open_clip.get_pretrained_cfg(name, "openai")):
            raise ValueError("open_clip has no OpenAI weights of that name")
        return Source(name, "--clip", Path(open_clip.download_pretrained(published)).parent.name)


def must_match(path: Path, role: str, made_with: dict[str, str], given: dict[str, str]) -> None:
    """Refuse a file made with another model, even of equal width. A hub model may have moved on by a commit."""
    on_hub = not given["revision"].startswith("files:")
    if made_with["revision"] != given["revision"] and not (on_hub and made_with["name"] == given["name"]):
        other = given["name"] if given["name"] != made_with["name"] else "what that name holds now"
        raise Refusal(f"{path}: made with the {role} {made_with['name']}, not with {other}")

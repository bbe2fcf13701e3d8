"""The flags that are remembered with an article. A folder elsewhere on the machine is named without its path."""

import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from mindseye.console import Refusal
from mindseye.formats.files import cache_folder, digest, relative, write_text
from mindseye.stage.options import Count, Natural, NonNegative, check_ranges, width_and_height

import msgspec


@dataclass(frozen=True)
class Settings:
    """illustrate.py's Options explain each."""

    models: Literal["paper", "laptop", "pocket"] = "laptop"
    pictures: Count | None = None
    photos: str | None = None
    style: str = ""
    method: Literal["scene", "zero-shot", "truncate"] = "scene"
    llm: str | None = None
    sbert: str | None = None
    renderer: str | None = None
    size: str | None = None
    steps: Count | None = None
    guidance: NonNegative | None = None
    best_of: Count | None = None
    clip: str | None = None
    seed: Natural = 0
    precision: Literal["auto", "float32"] = "auto"
    images: str | None = None
    link: str | None = None

    def of(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def chosen(self) -> dict[str, Any]:
        """The preset, and whatever is not the default."""
        return {
            one.name: getattr(self, one.name)
            for one in fields(self)
            if getattr(self, one.name) != one.default or one.name == "models"
        }


NAMES = tuple(one.name for one in fields(Settings))
FOLDERS, MODELS = ("photos", "images"), ("llm", "sbert", "renderer", "clip")
DECIDE_A_PROMPT = ("models", "method", "llm", "sbert")
DECIDE_A_PICTURE = ("models", "style", "renderer", "size", "steps", "guidance", "best_of", "clip", "seed", "precision")
ONLY_FOR_DRAWING = ("style", "method", "llm", "sbert", "renderer", "size", "steps", "guidance", "best_of", "seed")
ELSEWHERE = re.compile(r".* \(elsewhere on this machine, ([0-9a-f]{8})\)")


def note_of(token: str) -> Path:
    return cache_folder() / "places" / token


def token_for(path: Path) -> str:
    """The path itself is noted in MINDSEYE_CACHE, which nobody publishes."""
    token = digest(str(path.resolve()))[:8]
    if not note_of(token).exists():
        write_text(note_of(token), str(path.resolve()))
    return token


def path_for(token: str) -> Path | None:
    return Path(note_of(token).read_text("utf-8")) if note_of(token).is_file() else None


def written(name: str, value: Any, root: Path) -> Any:
    """A flag's value as the prompts file shows it. `root` is the article's folder, or its site's."""
    if name in FOLDERS or (name in MODELS and Path(value).expanduser().exists()):
        path = Path(value).expanduser().resolve()
        if path.is_relative_to(root.resolve()):
            return f"./{relative(path, root)}"
        return f"{path.name} (elsewhere on this machine, {token_for(path)})"
    if name in MODELS and (Path(value).is_absolute() or value.startswith((".", "~"))):
        raise Refusal(f"{value}: no such folder; give --{name} a hub name or a folder, or try --models pocket")
    return " ".join(value.split()) if isinstance(value, str) else value


def meant(name: str, value: Any, root: Path) -> Any:
    """The other way round."""
    if name not in (*FOLDERS, *MODELS) or value is None:
        return value
    if elsewhere := ELSEWHERE.fullmatch(value):
        if not (path := path_for(elsewhere[1])):
            raise Refusal(f"--{name} was {value}, and where that is has been forgotten; give --{name} again")
        return str(path)
    return str(root.absolute() / Path(value).expanduser()) if name in FOLDERS or value.startswith(".") else value


def checked(values: dict[str, Any], where: Path) -> Settings:
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        name = str(error).rpartition("$.")[2].strip("`")
        raise Refusal(f"{where}: {name} cannot be {values.get(name)}; see illustrate.py --help") from None
    check_ranges(settings)
    if settings.size:
        width_and_height(settings.size)
    return settings


def with_flags(settings: Settings, flags: dict[str, Any], root: Path, prompts: Path) -> Settings:
    """A flag that was left out is None, and keeps what was remembered."""
    given = {name: written(name, flags[name], root) for name in NAMES if flags.get(name) is not None}
    # A path that was typed into the file is written back as any other.
    typed = {
        name: value
        for name, value in settings.of((*FOLDERS, *MODELS)).items()
        if value and not ELSEWHERE.fullmatch(value)
    }
    paths = {name: meant(name, value, root) for name, value in typed.items() if name not in given}
    tidied = {name: written(name, path, root) for name, path in paths.items() if Path(path).expanduser().is_absolute()}
    settings = replace(settings, **tidied | given)
    if settings.photos and (ignored := [name for name in ONLY_FOR_DRAWING if name in given]):
        advice = "" if "photos" in given else f"; to draw again, delete the photos line of {prompts}"
        raise Refusal(f"--{ignored[0].replace('_', '-')} is for drawing, and --photos draws nothing{advice}")
    return checked(vars(settings), prompts)

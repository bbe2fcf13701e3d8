"""The file that a writer edits: the settings, and then each picture's lines under the start of its passage."""

import re
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mindseye.articles.settings import NAMES
from mindseye.console import Refusal
from mindseye.formats.text import read_text, split_lines

HEADER = """\
# Edit this file and run the same command. Only what you changed is done again.
#   ID: words        what the picture shows; with photos, which file. Delete the line to get the suggestion back
#   ID: none         no picture here
#   ID take: 2       another try at this picture. take: 1 brings the first one back
#   ID alt: words    its alt text
# For one more picture, put <!-- picture --> or <!-- picture: words --> in the article.
# Lines that begin with # are written anew by each run. The settings are the flags that were given.
"""
LINE = re.compile(r"\s*([0-9a-f]{8})\s*(take|alt)?\s*:(.*)", re.IGNORECASE)
SETTING = re.compile(r"\s*(?:--)?([a-z_ -]+?)\s*=(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Wish:
    """What the file says of one picture."""

    prompt: str = ""
    take: int = 1
    alt: str = ""

    @property
    def is_none(self) -> bool:
        return self.prompt.lower().strip(".\"'") == "none"


@dataclass
class PromptFile:
    settings: dict[str, Any] = field(default_factory=dict)
    wishes: dict[str, Wish] = field(default_factory=dict)


def read(path: Path) -> PromptFile:
    found, values = PromptFile(), dict[tuple[str, str], str]()
    if not path.exists() or not path.read_bytes().strip():
        return found
    last = None
    for number, line in enumerate(split_lines(read_text(path, max_megabytes=50)), 1):
        where, setting = f"{path}, line {number}", SETTING.fullmatch(line)
        name = re.sub("[ -]", "_", setting[1].lower()) if setting else ""
        if not line.strip() or line.lstrip().startswith("#"):
            last = None
        elif parts := LINE.fullmatch(line):
            if (last := (parts[1].lower(), (parts[2] or "prompt").lower())) in values:
                raise Refusal(f"{where}: the {last[1]} of id {last[0]} is repeated")
            if last[1] == "take" and not re.fullmatch(r"[1-9][0-9]{0,5}|", parts[3].strip()):
                raise Refusal(f"{where}: a take is a number, from 1")
            values[last] = parts[3]
        elif setting and name in NAMES:
            if name in found.settings:
                raise Refusal(f"{where}: the setting {name} is repeated")
            if (value := setting[2].replace("\xa0", " ").strip()) or name == "link":
                found.settings[name] = re.sub(r'^"(.*)"$', r"\1", value)
        elif last and last[1] != "take" and not re.match(r"\s*[0-9a-f]{8}\b", line):  # an editor wrapped the line
            values[last] += " " + line
        elif setting:
            raise Refusal(f"{where}: there is no setting {name}; choose from {', '.join(NAMES)}")
        else:
            raise Refusal(f"{where}: expected an id, a colon and a prompt; or a setting, such as style = ink")
    for (id, part), value in values.items():
        if words := " ".join(value.split()):
            change: dict[str, Any] = {part: int(words) if part == "take" else words}
            found.wishes[id] = replace(found.wishes.get(id, Wish()), **change)
    return found


def settings_text(settings: dict[str, Any]) -> str:
    return HEADER + "\n" + "".join(f"{name.replace('_', '-')} = {value}\n" for name, value in settings.items())


def picture_text(id: str, passage: str | None, wish: Wish, runners_up: list[str]) -> str:
    """With no passage, it is an edit that is kept in case its passage comes back."""
    lines = [
        "",
        "# " + ("(not in use)" if passage is None else textwrap.shorten(passage[:300], 110, placeholder=" ...")),
    ]
    lines.append(f"{id}: {wish.prompt}")
    if wish.take != 1:
        lines.append(f"{id} take: {wish.take}")
    if wish.alt:
        lines.append(f"{id} alt: {wish.alt}")
    return "\n".join([*lines, *(f"#       or: {other}" for other in runners_up)]) + "\n"

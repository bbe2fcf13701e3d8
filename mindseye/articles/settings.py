"""The top-level keys of a site's configuration, or of an article's front matter."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindseye.console import Refusal
from mindseye.formats.text import parse_json

import yaml

PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": parse_json,
    # The base loader keeps every value as text, and acts on no tag. Like the generators, we read the first document.
    ".yaml": lambda text: next(yaml.load_all(text.expandtabs(2), yaml.BaseLoader), None),
}


def parse_settings(text: str, suffix: str) -> dict[str, str]:
    """Keys are in lower case. A list gives its first item, and a table gives no text. A bad text is a ValueError."""
    try:
        parsed = PARSERS.get(suffix, PARSERS[".yaml"])(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())[:200]) from None
    settings = {}
    for key, value in parsed.items() if isinstance(parsed, dict) else []:
        first = value[0] if value and isinstance(value, list) else value
        settings[key.lower()] = first if isinstance(first, str) else ""
    return settings


def read_settings(files: list[Path]) -> dict[str, str]:
    """Where two files have a key, the first one counts."""
    settings: dict[str, str] = {}
    for file in files:
        try:
            settings = parse_settings(file.read_text("utf-8-sig", "replace"), file.suffix) | settings
        except ValueError as error:
            raise Refusal(f"{file}: cannot be read ({error}); correct it, so that pictures find their folder") from None
    return settings

"""Bytes to text, for every file that a person may have saved."""

import json
import re
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, say

# Python's "surrogateescape" sets aside each byte that is not UTF-8 as one of these characters.
STRAY_BYTE = re.compile("[\udc80-\udcff]")
AS_WINDOWS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
LONE_CR = "a lone carriage return (CR), which may or may not end the line; delete it, or make it a line break"


def read_text(path: Path, max_megabytes: int) -> str:
    """UTF-8 or UTF-16, with its line ends as they are. A byte that is neither is read, alone, as Windows-1252."""
    if path.stat().st_size > max_megabytes * 10**6:
        raise Refusal(f"{path}: larger than the limit of {max_megabytes} MB")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content), "surrogateescape")
    except UnicodeDecodeError:
        raise Refusal(f"{path}: binary or cut short, not text") from None
    if "\0" in text:
        raise Refusal(f"{path}: binary, not text")
    if not text.strip():
        raise Refusal(f"{path}: empty")
    if stray := STRAY_BYTE.search(text):
        line = len(split_lines(text[: stray.start()]))
        text = text.translate(AS_WINDOWS)
        if "\ufffd" in text:
            raise Refusal(f"{path}, line {line}: neither UTF-8 nor Windows-1252; save the file as UTF-8")
        sample = " ".join(text[max(0, stray.start() - 15) : stray.end() + 15].split())
        say(f'{path}, line {line}: not UTF-8, so Windows-1252 is assumed: "{sample}". If that is wrong, save as UTF-8.')
    return text


def parse_json(content: str | bytes, **settings: Any) -> Any:
    """Whatever is wrong with it is a ValueError."""
    try:
        return json.loads(content, **settings)
    except RecursionError:
        raise json.JSONDecodeError("nested too deeply", "", 0) from None


def split_lines(text: str) -> list[str]:
    return re.split(r"\r\n?|\n", text)  # splitlines() would also cut at U+2028

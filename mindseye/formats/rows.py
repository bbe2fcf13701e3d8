"""Rows: the one schema that every data set is brought to, as JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindseye.console import Refusal
from mindseye.formats.files import digest, relative
from mindseye.formats.text import LONE_CR, parse_json, read_text, split_lines

MAX_FILE_MEGABYTES = 4000  # WIT's training rows take about 500
MAX_ROW_CHARACTERS = 1_000_000
FILE_NAMES = ("image", "photo")  # keys whose values need not be UTF-8


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    text: str
    title: str = ""
    heading: str = ""
    references: list[str] = field(default_factory=list)
    image: Path | None = None

    def paragraph(self, with_title: bool) -> str:
        return f"{self.title}. {self.text}".strip() if with_title and self.title else self.text.strip()

    def stored(self, folder: Path) -> dict[str, Any]:
        """The row as a line of a file in `folder`."""
        optional = {"title": self.title, "heading": self.heading, "references": self.references}
        optional["image"] = relative(self.image, folder) if self.image else ""
        return {"id": self.id, "text": self.text} | {key: value for key, value in optional.items() if value}


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its keys in lower case, after the place to name in a message."""
    for number, line in enumerate(split_lines(read_text(path, MAX_FILE_MEGABYTES)), 1):
        where = f"{path}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            raise Refusal(f"{where}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
        if not line.strip():
            continue
        try:
            value = parse_json(line, parse_constant=lambda _: None)  # NaN is how pandas writes an absent value
            if "\\ud" in line.lower() and isinstance(value, dict):
                texts = {key: item for key, item in value.items() if key not in FILE_NAMES}
                json.dumps(texts, ensure_ascii=False).encode()  # half a surrogate pair is not text
        except ValueError as error:
            raise Refusal(f"{where}: not valid JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(value, dict):
            raise Refusal(f'{where}: expected one object a line, such as {{"text": "..."}}')
        fields = {key.strip().lower(): item for key, item in value.items()}
        if len(fields) < len(value):
            raise Refusal(f"{where}: two of its keys differ only in case or spaces")
        yield where, fields


def to_rows(objects: Iterable[tuple[str, dict[str, Any]]], folder: Path, need: Iterable[str] = ()) -> list[Row]:
    """Check each object against the schema. The fields in `need` may not be empty."""
    rows: dict[str, Row] = {}
    for where, value in objects:
        if value.get("text") is None:
            found = ", ".join(key for key in value if value[key] is not None)
            raise Refusal(f"{where}: no text field (found {found or 'none'})")
        id, text, title, heading, image = (
            string(where, key, value.get(key)) for key in ("id", "text", "title", "heading", "image")
        )
        listed = value.get("references") or []
        references = [string(where, "references", one) for one in (listed if isinstance(listed, list) else [listed])]
        references = [one for one in references if one.strip()]
        picture = folder / image.replace("\\", "/") if image else None
        row = Row(id.strip() or str(len(rows) + 1), text, title, heading, references, picture)
        if row.id in rows:
            raise Refusal(f"{where}: id {row.id!r} is repeated")
        for key in need:
            if not getattr(row, key) or not str(getattr(row, key)).strip():
                raise Refusal(f"{where}: no {key}, which this command needs")
        rows[row.id] = row
    return list(rows.values())


def string(where: str, key: str, value: Any) -> str:
    if isinstance(value, list | dict | bool):
        raise Refusal(f"{where}: {key} must be text, not {json.dumps(value)[:40]}")
    if isinstance(value, float) and value.is_integer():  # spreadsheets write the id 7 as 7.0
        value = int(value)
    return "" if value is None else str(value)


def read_rows(path: Path, need: Iterable[str] = ()) -> list[Row]:
    return to_rows(read_objects(path), path.parent, need)


def plain_texts(path: Path, count: int) -> list[str]:
    """A text a line. A lone CR among other line ends is part of its text, if that gives the `count` expected."""
    content = read_text(path, MAX_FILE_MEGABYTES)
    lines = re.split(r"\r*\n", content) if "\n" in content.rstrip() else split_lines(content)
    if not lines[-1]:  # the last line's end does not begin another
        lines.pop()
    while len(lines) > count and not lines[-1].strip():  # a blank line before these is an empty text
        lines.pop()
    doubtful = [number for number, line in enumerate(lines, 1) if "\r" in line.strip()]
    if doubtful and len(lines) != count:
        raise Refusal(f"{path}, line {doubtful[0]}: {LONE_CR}")
    return [line.replace("\r", " ").strip() for line in lines]


def read_texts(path: Path, rows: list[Row], rows_path: Path) -> dict[str, str]:
    """Texts by row id, from JSON Lines or from a plain file with a text a line. Without ids they go by their order."""
    if path.suffix.lower() in (".txt", ".text", ""):
        objects = [(str(path), {"text": text}) for text in plain_texts(path, len(rows))]
    else:
        objects = list(read_objects(path))
    texts = to_rows(objects, path.parent)
    without_id = [where for where, value in objects if not string(where, "id", value.get("id")).strip()]
    if len(without_id) == len(texts):
        if len(texts) != len(rows):
            raise Refusal(f"{path}: has {len(texts)} texts without ids, and {rows_path} has {len(rows)} rows")
        return {row.id: text.text for row, text in zip(rows, texts, strict=True)}
    if without_id:
        raise Refusal(f"{without_id[0]}: no id, though other lines have one")
    known = {row.id for row in rows}
    if stranger := next((text.id for text in texts if text.id not in known), None):
        raise Refusal(f"{path}: id {stranger!r} is not in {rows_path}")
    return {text.id: text.text for text in texts}


def row_seed(seed: int, id: str) -> int:
    """A row's random draws depend on nothing else, so neither batches nor processes change them."""
    return int(digest(seed, id), 16) % 2**31


def shuffled_order(ids: list[str]) -> list[int]:
    return sorted(range(len(ids)), key=lambda i: digest("shuffle", ids[i]))


def shuffled_partners(ids: list[str]) -> list[int]:
    """For each row another row, each used once: the one before it around a random circle.

    A metric's floor takes the one after. So a text is not scored there against the row whose picture it was shown.
    """
    circle = shuffled_order(ids)
    partner = dict(zip(circle, circle[-1:] + circle[:-1], strict=True))
    return [partner[i] for i in range(len(ids))]

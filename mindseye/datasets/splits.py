"""Setting rows aside for testing, and drawing the few that a few-shot run trains on."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from mindseye.console import Refusal
from mindseye.formats.files import digest, file_digest
from mindseye.formats.rows import Row


def ties(row: Row, family: str) -> Iterator[tuple[str, str]]:
    """What a row may not share with one on the other side. Case, spacing and punctuation make no difference."""
    named = [("title", row.title), ("family", family), *(("words", text) for text in (row.text, *row.references))]
    for kind, text in named:
        plain = unicodedata.normalize("NFKC", text).casefold()
        if words := " ".join(re.findall(r"\w+", plain)) or plain.strip():
            yield kind, digest(words)
    if row.image:
        yield "picture", file_digest(row.image) if row.image.is_file() else os.path.abspath(row.image)


def linked(rows: list[Row], families: list[str]) -> list[list[Row]]:
    """Groups of rows that share something, directly or through other rows."""
    leader = list(range(len(rows)))

    def lead(i: int) -> int:
        while leader[i] != i:
            leader[i] = leader[leader[i]]
            i = leader[i]
        return i

    first_with: dict[tuple[str, str], int] = {}
    for i, (row, family) in enumerate(zip(rows, families, strict=True)):
        for tie in ties(row, family):
            leader[lead(i)] = lead(first_with.setdefault(tie, i))
    groups = defaultdict(list)
    for i, row in enumerate(rows):
        groups[lead(i)].append(row)
    return list(groups.values())


def held_out(rows: list[Row], families: list[str], count: int) -> set[str]:
    """The ids of up to `count` rows, in whole groups. No seed has a say."""
    groups, held = linked(rows, families), set[str]()
    for group in sorted(groups, key=lambda group: min(digest(row.title or row.id) for row in group)):
        if len(held) + len(group) <= count:
            held |= {row.id for row in group}
    if not 0 < len(held) < len(rows):
        raise Refusal(
            f"--hold-out {count}: cannot be set aside from {len(rows)} rows in {len(groups)} groups; "
            "rows that share a title, text, picture or reference stay together"
        )
    return held


def few_shot(rows: list[Row], fraction: float, seed: int) -> list[Row]:
    by_lot = sorted((row.id for row in rows), key=lambda id: digest(seed, id))
    drawn = set(by_lot[: max(1, round(fraction * len(rows)))])
    return [row for row in rows if row.id in drawn]

"""WIT's shards, filtered as in Mitra et al., section 4.1. Each step is a generator, so the 25 GB are never held."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from mindseye.console import Refusal, say
from mindseye.datasets.wikimedia import EXCLUDED_TYPES, Wikimedia
from mindseye.formats.files import digest
from mindseye.formats.rows import Row, row_seed
from mindseye.formats.tables import column

from tqdm import tqdm

COLUMNS = [
    "language", "image_url", "page_title", "section_title", "caption_reference_description",
    "context_page_description", "context_section_description",
]  # fmt: skip


LANGUAGE = re.compile(r'"?[A-Za-z]{2,6}(-[A-Za-z]+)*"?')


@dataclass(frozen=True)
class Entry:
    row: Row
    page: str  # as Wikipedia's address has it
    image_url: str
    width: int  # of the original; 0 if unknown


def row_lines(lines: Iterable[str], header: list[str]) -> Iterator[list[str]]:
    """The lines of each row. A cell with line breaks is in quotes, but no one can mend a stray quote in a shard.

    So quotes are not trusted to say where a row ends: it ends where it is full and the next line begins like a row.
    """
    language, own, tabs, quotes = header.index("language"), list[str](), 0, 0
    for line in lines:
        cells = line.split("\t", language + 4)
        begins_row = len(cells) > language + 3 and LANGUAGE.fullmatch(cells[language])
        if own and begins_row and (tabs >= len(header) - 1 or quotes % 2 == 0):
            yield own
            own, tabs, quotes = [], 0, 0
        own.append(line)
        tabs, quotes = tabs + line.count("\t"), quotes + line.count('"')
    yield own


def cells_of(lines: list[str], columns: int) -> list[list[str]]:
    """One row, unless lines that belong to no row have got in."""
    as_typed = "".join(lines).split("\t")
    try:
        unquoted = [cells for cells in csv.reader(lines, delimiter="\t", strict=True) if "".join(cells).strip()]
    except csv.Error:
        return [as_typed]
    is_broken = len(unquoted) > 1 and (len(unquoted[0]) < columns or lines[0].endswith("\r"))  # by a bare line break
    return [as_typed] if len(as_typed) == columns and is_broken else unquoted


def shard(path: Path, dropped: Counter[str]) -> Iterator[dict[str, str]]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            header = [column(name.strip('"\r\n')) for name in file.readline().rstrip().split("\t")]
            if any(column(name) not in header for name in COLUMNS):
                raise Refusal(
                    f"{path}: expected WIT's columns {', '.join(COLUMNS)}, but found {', '.join(header)[:200]}"
                )
            for lines in tqdm(row_lines(file, header), path.name, leave=False, disable=None, unit=" rows"):
                for cells in cells_of(lines, len(header)):
                    cells = [re.sub(r"\r\n?", "\n", cell).strip() for cell in cells]
                    if any(cells[len(header) :]) or len(cells) < 4:
                        dropped["too few or too many fields"] += 1
                    else:
                        yield dict(zip(header, cells + [""] * len(header), strict=False))
    except EOFError, zlib.error, gzip.BadGzipFile:
        raise Refusal(f"{path}: cut short, or not a gzip file; download it again") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path}: not UTF-8, as WIT's shards are") from None


def only_english_letters(caption: str) -> bool:
    """Dashes, curly quotes and no-break spaces are not letters, so they pass."""
    return all(c.isascii() or not c.isalpha() for c in unicodedata.normalize("NFC", caption))


def entries(paths: list[Path], dropped: Counter[str]) -> Iterator[Entry]:
    seen: set[str] = set()
    names = [column(name) for name in COLUMNS]
    for path in paths:
        for cells in shard(path, dropped):
            language, url, title, heading, caption, page_text, section_text = (cells[name] for name in names)
            if language.lower() != "en":
                dropped["not English"] += 1
            elif not caption:
                dropped["no reference description"] += 1
            elif not only_english_letters(caption):
                dropped["a letter outside A-Z in the caption"] += 1
            elif not (text := section_text or page_text):
                dropped["no section or page description"] += 1
            elif (id := digest(title, heading, url, caption)) in seen:
                dropped["repeated"] += 1
            else:
                seen.add(id)
                page = unquote(cells.get("pageurl", "").partition("/wiki/")[2]).replace("_", " ") or title
                width = cells.get("originalwidth", "")
                yield Entry(Row(id, text, title, heading, [caption]), page, url, int(width) if width.isdigit() else 0)


def sampled(entries: Iterable[Entry], fraction: float, seed: int, dropped: Counter[str]) -> Iterator[Entry]:
    """About that share: a stream has no length to take an exact share of."""
    for entry in entries:
        if row_seed(seed, entry.row.id) < fraction * 2**31:
            yield entry
        else:
            dropped["outside --fraction"] += 1


def first(entries: Iterable[Entry], count: int | None) -> Iterator[Entry]:
    for number, entry in enumerate(entries, 1):
        yield entry
        if number == count:
            say(f"--limit is reached at {count:,} rows, so the rest of the shards is not read")
            return


def of_drawable_types(entries: Iterable[Entry], wikimedia: Wikimedia, dropped: Counter[str]) -> Iterator[Entry]:
    stream = iter(entries)
    while chunk := list(islice(stream, 2000)):
        wikimedia.look_up([entry.page for entry in chunk])
        for entry in chunk:
            if (types := wikimedia.types[entry.page]) is None:
                dropped["page gone, or without a Wikidata item"] += 1
            elif EXCLUDED_TYPES.keys() & types:
                dropped["an instance of an excluded type"] += 1
            else:
                yield entry


def with_pictures(entries: Iterable[Entry], wikimedia: Wikimedia, folder: Path, dropped: Counter[str]) -> Iterator[Row]:
    for entry in entries:
        picture = wikimedia.download(entry.image_url, entry.width, folder)
        if isinstance(picture, Path):
            yield replace(entry.row, image=picture)
        else:
            dropped[picture] += 1

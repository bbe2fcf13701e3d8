"""WIT's shards, filtered as in Mitra et al., section 4.1. Each step is a generator, so the 25 GB are never held."""

import gzip
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from mindseye.cli import Refusal
from mindseye.files import digest
from mindseye.rows import Row
from mindseye.tables import cells_by_name, column
from mindseye.wikimedia import EXCLUDED_TYPES, Wikimedia

from tqdm import tqdm

COLUMNS = [
    "language", "image_url", "page_title", "section_title", "caption_reference_description",
    "context_page_description", "context_section_description",
]  # fmt: skip


@dataclass
class Entry:
    row: Row
    page: str  # as Wikipedia's address has it
    image_url: str
    width: int  # of the original; 0 if unknown


def shard(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
            lines = cells_by_name(path, iter(file), "\t", strict=False)  # no one can mend a stray quote in a shard
            yield from tqdm(lines, path.name, leave=False, disable=None, unit=" rows")
    except (EOFError, zlib.error, gzip.BadGzipFile):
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
        for _, cells in shard(path):
            if any(name not in cells for name in names):
                raise Refusal(f"{path}: expected WIT's columns {', '.join(COLUMNS)}, but found {', '.join(cells)}")
            language, url, title, heading, caption, page_text, section_text = (cells[name] for name in names)
            if language != "en":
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


def with_pictures(
    entries: Iterable[Entry], wikimedia: Wikimedia, folder: Path, dropped: Counter[str]
) -> Iterator[Entry]:
    for entry in entries:
        entry.row.image = wikimedia.download(entry.image_url, entry.width, folder)
        if entry.row.image:
            yield entry
        else:
            dropped["dead picture link"] += 1

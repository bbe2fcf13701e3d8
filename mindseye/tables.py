"""CSV and TSV files, as people save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from mindseye.cli import Refusal
from mindseye.files import read_text
from mindseye.rows import MAX_FILE_MEGABYTES, MAX_ROW_CHARACTERS

csv.field_size_limit(MAX_ROW_CHARACTERS)


def column(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def read_table(path: Path, expected: list[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row by column name, after the place to name in a message. The header is the first line with `expected`."""
    lines = io.StringIO(read_text(path, MAX_FILE_MEGABYTES), newline="").readlines()
    top = [{column(cell) for cell in re.split(r"[,;\t|]", line.replace('"', ""))} for line in lines[:20]]
    headers = [i for i, cells in enumerate(top) if cells >= set(expected)]
    if not headers:
        found = next(line for line in lines if line.strip()).strip()[:200]
        raise Refusal(f"{path}: expected the columns {', '.join(expected)}, but found: {found}")
    start = max(headers, key=lambda i: len(top[i]))  # a title above the header may be the word "Text"
    # Only the header is sniffed: in prose, commas outnumber any separator. A lone column has none.
    separator = csv.Sniffer().sniff(lines[start].replace('"', ""), ",;\t|").delimiter if len(top[start]) > 1 else "\t"
    yield from cells_by_name(path, islice(lines, start, None), separator, start)


def cells_by_name(
    path: Path, lines: Iterator[str], separator: str, skipped: int = 0, strict: bool = True
) -> Iterator[tuple[str, dict[str, str]]]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=strict), 0
    try:
        header = [column(name) for name in next(reader, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise Refusal(f"{path}, line {skipped + 1}: the column {repeated[0]} is repeated")
        line = reader.line_num
        for cells in reader:
            where, line = f"{path}, line {skipped + line + 1}", reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise Refusal(f"{where}: {len(cells)} fields under {len(header)} columns; put text in double quotes")
            # Where tables were pasted together, the header comes again.
            is_header = all(column(cell[:80]) == name for cell, name in zip(cells, header, strict=False))
            if any(cell.strip() for cell in cells) and not is_header:
                cells += [""] * len(header)
                yield (
                    where,
                    {name: cell.replace("\r\n", "\n").strip() for name, cell in zip(header, cells, strict=False)},
                )
    except csv.Error as error:
        raise Refusal(f"{path}, line {skipped + line + 1}: a broken quote or an overlong field ({error})") from None

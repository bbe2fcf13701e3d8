"""CSV and TSV files, as people save them. What could be read in two ways is refused with its line."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mindseye.console import Refusal, say
from mindseye.formats.rows import MAX_FILE_MEGABYTES, MAX_ROW_CHARACTERS
from mindseye.formats.text import LONE_CR, read_text

SEPARATORS = "\t,;|"  # a lone column counts as tab-separated, so its commas stay
ABSENT = ("NaN", "nan")

csv.field_size_limit(MAX_ROW_CHARACTERS)


def column(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=separator != "\t"), [])


def filled(line: str, separator: str) -> list[str]:
    return [column(cell) for cell in split(line, separator) if cell.strip()]


def has_a_layout(columns: Collection[str], layouts: list[list[str]]) -> bool:
    return any(set(needed) <= set(columns) for needed in layouts)


def find_header(path: Path, lines: list[str], layouts: list[list[str]], optional: Sequence[str]) -> tuple[int, str]:
    """The header's place and its separator. It is the first line with the needed names, and only titles are above."""
    found = []
    for i, line in enumerate(lines[:20]):
        fitting = [separator for separator in SEPARATORS if has_a_layout(filled(line, separator), layouts)]
        if fitting:
            found.append((i, max(fitting, key=lambda separator: len(split(line, separator)))))

    def known(i: int, separator: str) -> int:
        return len(set(optional).union(*layouts).intersection(filled(lines[i], separator)))

    if len(found) > 1 and len(filled(lines[found[0][0]], found[0][1])) == 1 and known(*found[1]) > 1:
        del found[0]  # a title that is just the word "Text"
    if found:
        i, separator = found[0]
        above = filled(lines[i - 1], separator) if i else []
        if known(i, separator) > 1 or len(above) < len(filled(lines[i], separator)):  # else it is a row among rows
            return i, separator
    first = next(line for line in lines if line.strip()).strip()[:200]
    raise Refusal(f"{path}: expected the columns {', '.join(layouts[0])}, but found: {first}")


def quotes_are_text(lines: list[str]) -> bool:
    """Is this TSV unquoted? A program that quotes cells closes each quote, and quotes only for a reason."""
    if lines[0].startswith('"'):
        return False
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return True
    text = "".join(lines)
    needless = re.search(r'(?m)(?:^|\t)"[^",;\t\r\n]*[.!?]"(?:\t|\r?$)', text)
    return bool(needless) and '""' not in text


def looks_like_a_row(line: str, separator: str, columns: int) -> bool:
    in_prose = r",(?= )|(?<=\d),(?=\d{3}\b)|;(?= )"
    return columns > 1 and re.sub(in_prose, "", line).count(separator) >= columns - 1


def records(path: Path, lines: list[str], separator: str, skipped: int) -> Iterator[tuple[str, list[str]]]:
    """The cells of each row, the header first, after the place to name in a message."""
    as_typed = separator == "\t" and quotes_are_text(lines)
    quoting = csv.QUOTE_NONE if as_typed else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=separator != "\t", strict=True)  # type: ignore[arg-type]
    columns, start, unclosed = len(filled(lines[0], separator)), 0, None
    last_filled = max(i for i, line in enumerate(lines) if line.strip())
    try:
        for cells in reader:
            where, (first, *rest) = f"{path}, line {skipped + start + 1}", lines[start : reader.line_num]
            start = reader.line_num
            is_last = start > last_filled
            if cells and not is_last and lines[start - 1].endswith("\r") != lines[0].endswith("\r"):
                raise Refusal(f"{where}: ends unlike the header, so one of the two has {LONE_CR}")
            if looks_like_a_row(first, separator, columns) and any(
                looks_like_a_row(x, separator, columns) for x in rest
            ):
                raise Refusal(f"{where}: a quote opens here and takes in the rows below it; close or double it")
            if rest and columns == 1:
                say(f"{where}: these {len(rest) + 1} lines are in one pair of quotes, and are read as one text")
            if as_typed and unclosed and 0 < len(cells) < columns:  # more likely the rest of a quoted cell than a row
                raise Refusal(f"{unclosed}: a broken quote")
            if any(cell.startswith('"') and cell.count('"') % 2 for cell in cells):
                unclosed = where
            yield where, cells
    except csv.Error as error:
        raise Refusal(f"{path}, line {skipped + start + 1}: a broken quote or an overlong field ({error})") from None


def without_fence(path: Path, lines: list[str], start: int) -> list[str]:
    """A table may be pasted with the Markdown fence around it. The closing line is no row."""
    opened = any(line.startswith("```") for line in lines[:start])
    ends = [i for i in range(start, len(lines)) if lines[i].strip() == "```"] if opened else []
    if ends and "".join(lines[ends[-1] + 1 :]).strip():
        raise Refusal(f"{path}, line {ends[-1] + 1}: text follows the table's closing ```; delete what is no row")
    return lines[: ends[-1]] if ends else lines


def read_table(
    path: Path, layouts: list[list[str]], optional: Sequence[str], dropped: Counter[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row by column name, after the place to name in a message. It must have all the columns of one layout."""
    text = read_text(path, MAX_FILE_MEGABYTES).replace("\r\r\n", "\r\n")  # as Python's csv writes them on Windows
    lines = io.StringIO(text, newline="").readlines()
    start, separator = find_header(path, lines, layouts, optional)
    rows = records(path, without_fence(path, lines, start)[start:], separator, start)
    where, names = next(rows)
    header = [column(name) for name in names]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise Refusal(f"{where}: the column {repeated[0]} is repeated")

    for where, cells in rows:
        cells = [re.sub(r"\r\n?", "\n", cell).strip() for cell in cells]
        if any(cells[len(header) :]):
            raise Refusal(f"{where}: {len(cells)} fields under {len(header)} columns; put text in double quotes")
        for place, (name, cell) in enumerate(zip(header, cells, strict=False)):
            is_index = place == 0 and cell.isdigit()  # pandas and R number their rows in a first, nameless column
            if cell and not name and not is_index:
                raise Refusal(f"{where}: {cell[:40]!r} is under a column with no name; name it, or put text in quotes")
        if not any(cells):
            dropped["an empty row"] += len(cells) > 1
        elif [column(cell[:80]) for cell in cells if cell] == [name for name in header if name]:
            dropped["the header again"] += 1  # where tables were pasted together
        else:
            cells = ["" if cell in ABSENT else cell for cell in cells] + [""] * len(header)
            yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}

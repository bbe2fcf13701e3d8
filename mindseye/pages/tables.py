"""A table of results, and the same as CSV, Markdown and LaTeX. A run's name is text in each."""

import csv
import io
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    mean: float | None
    interval: tuple[float, float] | None = None  # 95%, over the rows and the seeds
    deviation: float | None = None  # over the seeds


@dataclass(frozen=True)
class Line:
    name: str
    estimates: list[Estimate]
    seeds: int | None = None
    rows: int | None = None
    aside: bool = False  # not a run, but something to read the runs against


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    headings: dict[str, str]  # by each score's key
    lines: list[Line]
    signed: bool = False

    def number(self, value: float | None) -> str:
        if value is None:
            return "–"
        return f"{value:+.3f}" if self.signed else f"{value:.3f}"

    def value(self, estimate: Estimate) -> str:
        return self.number(estimate.mean) + ("" if estimate.deviation is None else f" ± {estimate.deviation:.3f}")

    def interval(self, estimate: Estimate) -> str:
        return " to ".join(map(self.number, estimate.interval or ()))

    def cells(self) -> list[list[str]]:
        """The headings, and then each line."""
        found = [["Run", "Seeds", "Rows", *self.headings.values()]]
        for line in self.lines:
            values = [self.value(one) + (f" ({self.interval(one)})" if one.interval else "") for one in line.estimates]
            found.append([" ".join(line.name.split()), str(line.seeds or ""), str(line.rows or ""), *values])
        return found


def as_csv(tables: list[Table]) -> str:
    """One table of numbers. Each score has four columns: KEY, KEY_sd, KEY_low and KEY_high."""
    lines = []
    for table in tables:
        for line in table.lines:
            is_formula = line.name.lstrip().startswith(("=", "+", "-", "@"))  # to a spreadsheet
            cells = {"run": "'" + line.name if is_formula else line.name, "seeds": line.seeds, "rows": line.rows}
            for key, estimate in zip(table.headings, line.estimates, strict=True):
                values = estimate.mean, estimate.deviation, *(estimate.interval or (None, None))
                for ending, value in zip(("", "_sd", "_low", "_high"), values, strict=True):
                    cells[key + ending] = None if value is None else f"{value:.6f}"
            lines.append(cells)
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(key for cells in lines for key in cells)))
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def as_markdown(tables: list[Table]) -> str:
    parts = []
    for table in tables:
        escaped = [[re.sub(r"([][\\|*_`<>&~$])", r"\\\1", cell) for cell in line] for line in table.cells()]
        lines = ["| " + " | ".join(cells) + " |" for cells in escaped]
        lines.insert(1, "|---" * len(escaped[0]) + "|")
        parts += [f"**{table.title}.** {table.note}", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "↑": r"$\uparrow$",
    "↓": r"$\downarrow$", "→": r"$\to$", "–": "--",
}  # fmt: skip


def as_latex(tables: list[Table]) -> str:
    """It needs no package."""
    escapes, parts = str.maketrans(LATEX), []
    for table in tables:
        header, *lines = (" & ".join(cell.translate(escapes) for cell in cells) + r" \\" for cells in table.cells())
        begin = r"\begin{tabular}{lrr" + "r" * len(table.headings) + "}"
        comment = f"% {table.title}. {table.note}"
        parts.append("\n".join([comment, begin, r"\hline", header, r"\hline", *lines, r"\hline", r"\end{tabular}"]))
    return "\n\n".join(parts) + "\n"


EXPORTS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}

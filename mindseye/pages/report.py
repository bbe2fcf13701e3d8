"""What the report shows besides its tables: loss curves, examples, and the models behind each run."""

from dataclasses import dataclass
from pathlib import PureWindowsPath

from mindseye.formats.runs import Group, Ids
from mindseye.pages import page, thumbnail
from mindseye.pages.tables import Table

POCKET_WARNING = "Pocket models made these figures. They show the method, and say nothing about the papers' results."


@dataclass(frozen=True)
class Section:
    kind: str  # texts or pictures
    groups: list[Group]
    ids: Ids  # of the rows that all of them have
    tables: list[Table]


def model_name(name: str) -> str:
    """Of a folder only the last part, since a report gets passed around."""
    path = PureWindowsPath(name)  # it understands both kinds of slash
    return path.name if path.anchor or name.count("/") > 1 else name


def models_used(section: Section) -> list[list[object]]:
    lines: list[list[object]] = []
    for group in section.groups:
        for run in group.runs:
            made_by = [model.name for model in run.scores.run.models.values()] + [run.scores.run.drawn_by or ""]
            scored_by = [model.name for model in run.scores.scorers.values()]
            names = (", ".join(model_name(name) for name in part if name) for part in (made_by, scored_by))
            lines.append([group.name, run.path.name, *names, len(run.scores.left_out)])
    return lines


def is_pocket(section: Section) -> bool:
    return "pocket:" in str(models_used(section))


def axes(section: Section) -> tuple[float, float]:
    """The most epochs and the highest loss of any run: curves that are compared share their axes."""
    curves = [curve for group in section.groups for curve in (group.runs[0].scores.run.curves or {}).values()]
    epochs, loss = (max((point[axis] for curve in curves for point in curve), default=0) or 1 for axis in (0, 1))
    return epochs, loss


def report_page(sections: list[Section], examples: int) -> str:
    helpers = {"thumbnail": thumbnail, "models_used": models_used, "axes": axes, "is_pocket": is_pocket}
    return page(
        "report.html", title="mindseye results", sections=sections, examples=examples, warning=POCKET_WARNING, **helpers
    )

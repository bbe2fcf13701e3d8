"""The parts of the report's page: tables, thumbnails and curves. A plain string is always shown as text."""

import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

from mindseye.page import data_uri
from mindseye.pictures import Unreadable, open_picture

STYLE = """
body { max-width: 90rem; font: 15px/1.5 system-ui, sans-serif }
.wide { overflow-x: auto }
td, th { font-variant-numeric: tabular-nums }
.note { display: block; color: #666; font-size: 12px; font-weight: normal }
.gallery td, .gallery th { min-width: 7rem; font-size: 13px; padding: .35rem }
.gallery td:first-child { min-width: 14rem }
.gallery img { width: 7rem }
figure { display: inline-block; width: 306px; margin: 0 1rem 1rem 0; font-size: 12px }
"""
COLOURS = ("#1f6fb2", "#c8501e", "#2b8a3e")


class Markup(str):
    """Already escaped."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    inside = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    listed = "".join(f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>" + ("" if name == "img" else f"{inside}</{name}>"))


def note(text: str) -> Markup:
    return tag("span", text, class_="note")


def table(header: Sequence[object], lines: Sequence[Sequence[object]], kind: str = "") -> Markup:
    rows = [tag("tr", *(tag("td", cell) for cell in line)) for line in lines]
    return tag("div", tag("table", tag("tr", *(tag("th", cell) for cell in header)), *rows, class_=kind), class_="wide")


def thumbnail(path: Path) -> Markup:
    try:
        picture = open_picture(path)
    except Unreadable:
        return note("moved or redrawn since it was scored")
    picture.thumbnail((192, 192))
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=88)
    return tag("img", src=data_uri(jpeg.getvalue()), alt="")


def curves(title: str, losses: dict[str, list[list[float]]], switch: int | None) -> Markup:
    left, top, width, height = 36, 22, 250, 130
    epochs, most = (max(point[axis] for points in losses.values() for point in points) or 1 for axis in (0, 1))

    def at(epoch: float, value: float) -> tuple[float, float]:
        return round(left + width * epoch / epochs, 1), round(top + height * (1 - value / most), 1)

    parts = [
        tag("path", d=f"M{left} {top}v{height}h{width}", stroke="#999", fill="none"),
    ]
    parts += [
        tag("text", f"{value:.1f}", x=left - 4, y=at(0, value)[1] + 4, text_anchor="end")
        for value in (0, most / 2, most)
    ]
    parts += [
        tag("text", f"{epoch:.0f}", x=at(epoch, 0)[0], y=top + height + 14, text_anchor="middle")
        for epoch in (0, epochs)
    ]
    for i, ((name, points), colour) in enumerate(zip(losses.items(), COLOURS, strict=False)):
        line = " ".join("{},{}".format(*at(*point)) for point in points)
        parts += [
            tag("polyline", points=line, stroke=colour, fill="none"),
            tag("text", name, x=left + 85 * i, y=12, fill=colour),
        ]
    if switch is not None:
        x = at(switch, 0)[0]
        parts.append(tag("path", d=f"M{x} {top}v{height}", stroke="#666", stroke_dasharray=3))
        parts.append(tag("text", f"switch, {switch}", x=x, y=top + height + 26, text_anchor="middle"))
    plot = tag("svg", *parts, width=left + width + 20, height=top + height + 30, role="img")
    return tag("figure", tag("figcaption", title), plot)

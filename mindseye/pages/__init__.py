"""Web pages, from the templates in this folder. Every value is escaped, so what a user or a model wrote stays text."""

import base64
import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindseye.formats.folders import Entry
lazy from mindseye.formats.pictures import Unreadable, reduced

lazy import jinja2
lazy from PIL import Image


@functools.cache
def templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def page(template: str, **values: Any) -> str:
    return templates().get_template(template).render(**values) + "\n"


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def embedded(picture: Image.Image, format: str) -> str:
    """The pixels alone, encoded afresh."""
    picture.save(content := io.BytesIO(), format, quality=88)
    return data_uri(content.getvalue(), f"image/{format.lower()}")


def thumbnail(path: Path) -> str | None:
    try:
        return embedded(reduced(path, 192), "JPEG")
    except Unreadable:
        return None


def contact_sheet(index: Sequence[Entry]) -> str:
    """The index.html of a folder of pictures."""
    return page("contact_sheet.html", title="Pictures and their prompts", index=index)

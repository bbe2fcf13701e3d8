"""Reading pictures, and folders of them."""

import warnings
from pathlib import Path
from typing import Any

from mindseye import records
from mindseye.cli import Refusal
from mindseye.files import file_digest
from mindseye.rows import read_objects

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 150_000_000
FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF"]  # not EPS, which Pillow hands to Ghostscript


class Unreadable(Refusal):
    """A stage that can leave one picture out catches this."""


def open_picture(path: Path) -> Image.Image:
    """In RGB, as a viewer shows it: upright, and on white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            picture = ImageOps.exif_transpose(stored)
    except Image.DecompressionBombError:
        raise Unreadable(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise Unreadable(f"{path}: {getattr(error, 'strerror', None) or 'not a picture, or cut short'}") from None
    if picture.mode.startswith("I;16"):  # convert() would clip 16-bit grey to white
        picture = Image.fromarray((np.array(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def picture_digest(path: Path | None) -> str:
    return file_digest(path) if path and path.is_file() else ""


def read_folder(folder: Path) -> tuple[records.Record, list[dict[str, Any]]]:
    """The record and the index of a folder that a stage drew."""
    record = records.read(folder, "render", "wit_images")
    index = [entry for _, entry in read_objects(folder / "index.jsonl")]
    if [entry.get("id") for entry in index] != record["ids"]:
        raise Refusal(f"{folder / 'index.jsonl'}: its ids are not those of record.json")
    return record, index

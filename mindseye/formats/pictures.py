"""Reading a picture as a browser shows it, and copying it without what it says about its owner."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from mindseye.console import Refusal, out_of_memory

import pillow_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError
lazy import numpy as np

MAX_PIXELS = 150_000_000
FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIF"]  # not EPS, which Pillow hands to Ghostscript
SUFFIXES = {*".jpg .jpeg .jpe .jfif .png .gif .webp .tif .tiff .bmp .avif .heic .heif .hif".split(" ")}  # noqa: SIM905
UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # at 1 MB, it would refuse a large colour profile
warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata and large pictures, which are dealt with here


class Unreadable(Refusal):
    """A stage that can leave one picture out catches this."""


@contextmanager
def opened(path: Path | io.BytesIO) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield stored
    except Image.DecompressionBombError:
        raise Unreadable(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable(f"{path}: not a picture in {', '.join(FORMATS)}, or its start is damaged") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        if out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or f"cut short or damaged ({' '.join(str(error).split())})"
        raise Unreadable(f"{path}: {cause}") from None


def open_picture(path: Path | io.BytesIO, at_least: int | None = None, transparent: bool = False) -> Image.Image:
    """Upright, in sRGB, on white unless `transparent`, and with no metadata.

    With `at_least`, a JPEG may be decoded smaller, down to that many pixels a side. That is several times quicker.
    """
    with opened(path) as stored:
        if at_least:
            stored.draft(None, (at_least, at_least))
        stored.load()
        picture, turn = eight_bits(stored), None
        with suppress(Exception):  # a browser passes over EXIF that it cannot read
            turn = UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        picture = in_srgb(picture, stored.info.get("icc_profile"))
    if alpha and transparent:
        picture.putalpha(alpha)
    elif alpha:
        picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
    picture.info.clear()
    return picture if turn is None else picture.transpose(turn)


def eight_bits(picture: Image.Image) -> Image.Image:
    """convert() would clip deep grey to white, and floats from 0 to 1 to black."""
    if picture.mode.startswith("I;16"):
        return Image.fromarray((np.array(picture) >> 8).astype(np.uint8))
    if picture.mode not in ("I", "F"):
        return picture
    values = np.nan_to_num(np.array(picture).astype(np.float64), posinf=0, neginf=0)
    # Such a file does not say what white is. Take the least of the usual scales that holds it, else its own range.
    black, white = min(float(values.min()), 0), float(values.max())
    if black == 0:
        white = next((scale for scale in (1, 255, 65535) if scale / 32 < white <= scale), white)
    return Image.fromarray((255 * (values - black) / (white - black or 1)).round().astype(np.uint8))


def in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(ImageCms.PyCMSError, OSError, TypeError):  # a browser passes over a profile that it cannot use
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "srgb" not in ImageCms.getProfileDescription(own).lower():
                colours = picture if picture.mode in ("L", "CMYK") else picture.convert("RGB")
                return (
                    ImageCms.profileToProfile(colours, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or picture
                )
    return picture.convert("RGB")


def reduced(path: Path | io.BytesIO, longest: int, transparent: bool = False) -> Image.Image:
    picture = open_picture(path, longest, transparent)
    picture.thumbnail((longest, longest))
    return picture


def time_taken(path: Path) -> str | None:
    """When the camera says that it took the photograph, in ISO's order."""
    with suppress(Unreadable), opened(path) as stored:
        exif = stored.getexif()
        time = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal) or exif[ExifTags.Base.DateTime]
        return datetime.strptime(time[:19], "%Y:%m:%d %H:%M:%S").isoformat()
    return None


def is_whole(png: Path) -> bool:
    """By its checksums, which is much quicker than decoding it."""
    with suppress(Unreadable), opened(png) as stored:
        stored.verify()
        return True
    return False


def why_unreadable(path: Path) -> str | None:
    try:
        open_picture(path, at_least=8)
    except Unreadable as error:
        return str(error)
    return None

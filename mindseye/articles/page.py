"""The article as one self-contained page. A sanitiser decides what HTML stays, and a picture brings only its pixels."""

import io
import mimetypes
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote
from urllib.request import urlopen
from xml.etree import ElementTree

from mindseye import pages
from mindseye.articles.article import Article
from mindseye.articles.layout import Layout
from mindseye.articles.pictures import is_ours
from mindseye.formats.files import cache_folder, file_digest, write_text
from mindseye.formats.pictures import Unreadable, opened, reduced

import nh3

LONGEST = 1600  # pixels
MAX_EMBEDDED_BYTES = 100_000_000
SVG, XLINK = "{http://www.w3.org/2000/svg}", "{http://www.w3.org/1999/xlink}"


def for_the_web(file: Path | io.BytesIO) -> tuple[bytes, str]:
    """Upright, at most LONGEST pixels, and nothing but pixels. Returns the content and its suffix."""
    picture = reduced(file, LONGEST, transparent=True)
    with opened(file) as stored:
        is_drawing = picture.mode == "RGBA" or stored.format in ("PNG", "GIF")
    picture.save(content := io.BytesIO(), "PNG" if is_drawing else "JPEG", quality=88)
    return content.getvalue(), ".png" if is_drawing else ".jpg"


def pixels_only(content: bytes) -> str | None:
    with suppress(Unreadable):
        content, suffix = for_the_web(io.BytesIO(content))
        return pages.data_uri(content, mimetypes.types_map[suffix])
    return None


def drawing_only(content: bytes) -> str | None:
    """An SVG without what its editor noted in it, such as the author and the folder that it was saved in."""
    try:
        root = ElementTree.fromstring(content)
    except ElementTree.ParseError, ValueError, LookupError:
        return None
    unwanted = {SVG + name for name in ("metadata", "title", "desc", "script")}
    for element in root.iter():
        element[:] = [child for child in element if child.tag.startswith(SVG) and child.tag not in unwanted]
        for name, value in list(element.attrib.items()):
            if name in ("href", XLINK + "href") and not value.startswith("#"):
                element.set(name, pixels_only(decoded(value)) or "")
            elif name.startswith(("{", "on", "content")) and not name.startswith(XLINK):
                del element.attrib[name]
    return pages.data_uri(ElementTree.tostring(root), "image/svg+xml") if root.tag == SVG + "svg" else None


def decoded(address: str) -> bytes:
    """What a data: address holds. No other kind is opened."""
    with suppress(ValueError):
        return urlopen(address).read() if address.lower().startswith("data:") else b""
    return b""


def embedded(address: str, layout: Layout, pending: Mapping[str, bytes | Path]) -> str | None:
    """A picture of the article's site, vault or folder goes into the page. No other file can leak."""
    if address.strip().lower().startswith("data:"):
        return pixels_only(decoded(address)) or drawing_only(decoded(address))
    with suppress(OSError, ValueError):
        file = layout.find(unquote(address)) or pending.get(address.rpartition("/")[2])
        if isinstance(file, bytes):
            return pixels_only(file)
        if file and file.stat().st_size < MAX_EMBEDDED_BYTES:
            return pixels_only(content := file.read_bytes()) or drawing_only(content) or address
    return address


def thumbnail(file: Path) -> str:
    """Each is made once, since a folder may hold thousands."""
    if not (note := cache_folder() / "thumbnails" / file_digest(file)).exists():
        write_text(note, pages.thumbnail(file) or "")
    return note.read_text()


def article_page(
    article: Article,
    layout: Layout,
    pending: Mapping[str, bytes | Path] = frozendict(),
    unused: Mapping[str, Path] = frozendict(),
) -> str:
    """`pending` has, by their names, the pictures that are not in the article's folder yet."""

    def checked(tag: str, attribute: str, value: str) -> str | None:
        if (tag, attribute) == ("img", "src"):
            return embedded(value, layout, pending)
        return None if attribute in ("href", "cite") and "data:" in "".join(value.lower().split())[:20] else value

    for image in [child for token in article.tokens for child in token.children or [] if child.type == "image"]:
        if is_ours(str(image.attrs["src"])):
            image.attrs |= {"class": "placed", "title": image.content}
    sanitised = nh3.clean(
        article.markdown.renderer.render(article.tokens, article.markdown.options, article.env),  # type: ignore[attr-defined]
        attributes=nh3.ALLOWED_ATTRIBUTES | {"*": {"id", "title"}},
        attribute_filter=checked,
        allowed_classes={"img": {"placed"}},
        url_schemes=nh3.ALLOWED_URL_SCHEMES | {"data"},
    )
    spare = {name: thumbnail(file) for name, file in unused.items()}
    return pages.page(
        "article.html", title=article.title, article=article, sanitised=sanitised, spare=spare, pending=pending
    )

"""The article as one self-contained page. A sanitiser decides what HTML stays, and a picture brings only its pixels."""

import base64
import io
from collections import deque
from dataclasses import dataclass
from html import escape
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit
from xml.etree import ElementTree

from mindseye import pages
from mindseye.articles.article import Article
from mindseye.formats.pictures import Unreadable, reduced

import nh3
from markdown_it.token import Token

LONGEST = 1600  # pixels
MAX_EMBEDDED_BYTES = 100_000_000
SVG, XLINK = "{http://www.w3.org/2000/svg}", "{http://www.w3.org/1999/xlink}"


@dataclass(frozen=True)
class Shown:
    line: int  # of the source, which it follows
    alt: str
    file: Path


def pixels_only(content: bytes) -> str | None:
    try:
        picture = reduced(io.BytesIO(content), LONGEST, transparent=True)
    except Unreadable:
        return None
    is_drawing = picture.mode == "RGBA" or content.startswith((b"\x89PNG", b"GIF"))
    return pages.embedded(picture, "PNG" if is_drawing else "JPEG")


def drawing_only(content: bytes) -> str | None:
    """An SVG without what its editor noted in it, such as the author and the folder that it was saved in."""
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError):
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
    """What a data: address holds."""
    kind, _, content = address.partition(",")
    try:
        return base64.b64decode(unquote(content)) if kind.endswith("base64") else unquote_to_bytes(content)
    except ValueError:
        return b""


def embedded(address: str, folders: list[Path]) -> str | None:
    """A picture in or below one of `folders` goes into the page. Any other address stays, so no other file can leak."""
    if address.strip().lower().startswith("data:"):
        return pixels_only(decoded(address)) or drawing_only(decoded(address))
    try:
        url = urlsplit(address)
        for folder in [] if url.scheme or url.netloc else folders:
            path = (folder / unquote(url.path).lstrip("/")).resolve()
            if path.is_relative_to(folder.resolve()) and path.is_file() and path.stat().st_size < MAX_EMBEDDED_BYTES:
                content = path.read_bytes()
                return pixels_only(content) or drawing_only(content) or address
    except (OSError, ValueError):
        pass
    return address


def article_page(article: Article, pictures: list[Shown], folders: list[Path]) -> str:
    """The writer's own pictures are looked for in `folders`."""
    files = {f"placed-picture-{i}": picture.file for i, picture in enumerate(pictures)}
    waiting = deque(sorted(zip(files, pictures, strict=True), key=lambda pair: pair[1].line))
    tokens: list[Token] = []

    def show_up_to(line: float) -> None:
        while waiting and waiting[0][1].line <= line:
            name, picture = waiting.popleft()
            tag = f'<img class="placed" src="{name}" alt="{escape(picture.alt)}" title="{escape(picture.alt)}">\n'
            tokens.append(Token("html_block", "", 0, content=tag))

    paragraph_ends = 0
    for token in article.tokens:
        if token.type == "footnote_block_open":
            show_up_to(float("inf"))
        if token.map and token.level == 0:
            show_up_to(article.origin[token.map[0]] - 1)
        if token.map and token.type == "paragraph_open":
            paragraph_ends = article.origin[token.map[1] - 1]
        tokens.append(token)
        if token.type == "paragraph_close":
            show_up_to(paragraph_ends + (token.level > 0))
    show_up_to(float("inf"))

    def checked(tag: str, attribute: str, value: str) -> str | None:
        if (tag, attribute) == ("img", "src"):
            return pixels_only(files[value].read_bytes()) if value in files else embedded(value, folders)
        return None if attribute in ("href", "cite") and "data:" in "".join(value.lower().split())[:20] else value

    attributes = nh3.ALLOWED_ATTRIBUTES | {"*": {"id", "title"}}
    sanitised = nh3.clean(
        article.markdown.renderer.render(tokens, article.markdown.options, article.env),  # type: ignore[attr-defined]
        attributes=attributes,
        attribute_filter=checked,
        allowed_classes={"img": {"placed"}},
        url_schemes=nh3.ALLOWED_URL_SCHEMES | {"data"},
    )
    heading = "" if article.titled else article.own_title
    return pages.page("article.html", title=article.title, heading=heading, sanitised=sanitised)

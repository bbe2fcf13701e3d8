"""Self-contained web pages. Whatever an article or a model wrote is shown as text and never runs."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mindseye.article import Article

from markdown_it.token import Token
from PIL import Image

STYLE = """
body { font: 18px/1.6 Georgia, serif; color: #222; background: #fff; overflow-wrap: break-word }
body { max-width: 42rem; margin: 3rem auto; padding: 0 1rem }
h1, h2, h3, h4, table { font-family: system-ui, sans-serif; line-height: 1.3 }
img { max-width: 100% }
img.drawn { display: block; min-width: 160px; margin: 1.5rem auto }
pre { background: #f5f5f5; padding: .8rem; overflow-x: auto; font-size: 14px; line-height: 1.4 }
blockquote { margin-left: 0; padding-left: 1rem; border-left: 3px solid #ddd }
table { border-collapse: collapse; font-size: 15px }
th, td { padding: .35rem .7rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
"""
MAX_EMBEDDED_BYTES = 20_000_000


def document(title: str, body: str, style: str = "") -> str:
    # The policy is a second fence: a browser would run no script even if one got through.
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src * data: file:"
    return (
        '<!doctype html>\n<html>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{STYLE}{style}</style>\n{body}</html>\n"
    )


def data_uri(content: bytes) -> str:
    with Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "GIF", "WEBP"]) as picture:
        return f"data:{picture.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"


def embedded(address: str, folder: Path) -> str:
    """A picture in or below `folder` goes into the page. Any other address stays, so that no other file can leak."""
    try:
        path = (folder / unquote(address)).resolve()
        if path.is_relative_to(folder.resolve()) and path.is_file() and path.stat().st_size < MAX_EMBEDDED_BYTES:
            return data_uri(path.read_bytes())
    except (OSError, ValueError, Image.DecompressionBombError):
        pass
    return address


def article_page(article: Article, markdown: str, folder: Path, drawn: dict[str, Path]) -> str:
    """`drawn` has the file behind each of our pictures' addresses. The article's own are looked for in `folder`."""

    def image(renderer: Any, tokens: Sequence[Token], i: int, *_: Any) -> str:
        address = str(tokens[i].attrs["src"])
        alt = escape("".join(child.content for child in tokens[i].children or []))
        if address in drawn:
            return f'<img class="drawn" src="{data_uri(drawn[address].read_bytes())}" alt="{alt}" title="{alt}">'
        return f'<img src="{escape(embedded(address, folder))}" alt="{alt}">'

    def raw_html(renderer: Any, tokens: Sequence[Token], i: int, *_: Any) -> str:
        raw = tokens[i].content.strip()
        if raw.startswith("<!--") and raw.find("-->") == len(raw) - 3:  # the author hid it
            return ""
        return f"<pre>{escape(raw)}</pre>\n" if tokens[i].block else escape(raw)

    for kind, rule in (("image", image), ("html_block", raw_html), ("html_inline", raw_html)):
        article.markdown.add_render_rule(kind, rule)
    heading = f"<h1>{escape(article.own_title)}</h1>\n" if article.own_title and not article.titled else ""
    return document(article.title, heading + article.markdown.render(markdown))  # it refuses javascript: links itself

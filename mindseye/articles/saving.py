"""Writing the article or its copy, without ever replacing what the writer has typed."""

import codecs
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindseye.articles.article import Article, read_source
from mindseye.articles.layout import Layout
from mindseye.articles.page import article_page
from mindseye.console import Refusal
from mindseye.formats.files import ESCAPED, digest, file_digest, relative, whole, write_text
from mindseye.formats.text import parse_json

import msgspec


class SavedMeanwhile(Refusal):
    """The writer saved the article after it was read."""


class Original:
    """The article itself, as it was read."""

    def __init__(self, layout: Layout) -> None:
        self.path = layout.article
        source, self.content = read_source(self.path), self.path.read_bytes()
        if source.encode() != self.content.removeprefix(codecs.BOM_UTF8):
            raise Refusal(f"{self.path}: --in-place needs UTF-8, so that nothing else in it changes; save it as that")
        self.article = Article(source, self.path)

    def must_be_unchanged(self) -> None:
        if self.path.read_bytes() != self.content:
            raise SavedMeanwhile(f"{self.path}: was saved during this run; run the command again")

    def write(self, text: str) -> None:
        if text != self.article.source:
            byte_order_mark = self.content.removesuffix(self.article.source.encode())
            with whole(self.path) as draft:
                draft.write_bytes(byte_order_mark + text.encode(errors=ESCAPED))
                self.must_be_unchanged()  # last of all: the draft takes the article's name as this block ends


def text_digest(content: bytes) -> str:
    return digest(content.decode(errors="replace").splitlines())  # git may change the line ends


class Copy:
    """A receipt beside its pictures tells what we wrote from what the writer has edited."""

    def __init__(self, layout: Layout, made_from: str, vouched: Collection[str] = ()) -> None:
        self.layout, self.made_from = layout, made_from
        self.files = (layout.illustrated, layout.file("illustrated.html"))
        self.receipt = layout.file("pictures/written.json")
        self.owner = digest(relative(layout.article, layout.illustrated.parent))  # two articles may have one name
        noted: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):  # a damaged receipt vouches for nothing, like a lost one
            noted = msgspec.convert(parse_json(self.receipt.read_bytes()), dict[str, str | list[str]])
        self.written = noted.get(self.owner, [])
        self.vouched = [*vouched, text_digest(layout.article.read_bytes())]  # it may have been put over the source
        has_pictures = all((layout.images / name).exists() for name in noted.get("pictures", []))
        self.is_current = noted.get("made_from") == made_from and self.files[0].exists() and has_pictures
        if noted:  # without a receipt, a copy may still turn out to be just what this run makes
            self.must_be_ours([])

    def must_be_ours(self, new: list[str]) -> None:
        for file in self.files:
            ours = {*self.written, *self.vouched, *new}
            if file.exists() and not {text_digest(file.read_bytes()), file_digest(file)} & ours:
                advice = "move it away, or choose another --out"
                raise Refusal(f"{file}: edited by hand, or made from another article; {advice}")

    def write(self, article: Article) -> Path:
        """The receipt goes first and vouches for both the old files and the new, so that a kill strands neither."""
        layout, texts = self.layout, (article.source, article_page(article, self.layout))
        self.must_be_ours(new := [text_digest(text.encode()) for text in texts])
        write_text(self.receipt, json.dumps({self.owner: self.written + new}))
        for file, text in zip(self.files, texts, strict=True):
            write_text(file, text)
        shown = [name for name in layout.our_pictures() if name in article.text]
        write_text(self.receipt, json.dumps({self.owner: new, "made_from": self.made_from, "pictures": shown}))
        return self.files[1]

"""An article in Markdown or plain text: finding its prose, and adding lines to it without touching the rest."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from mindseye.files import read_text

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.footnote import footnote_plugin

MAX_MEGABYTES = 5  # more than War and Peace

FRONT_MATTER = re.compile(
    r"(---|\+\+\+)[ \t]*\n(?=(?:(?:#.*)?\n)*[\w\"'-][\w\"' .-]*[:=])(?s:.*?)\n(?:\1|\.\.\.)[ \t]*(?=\n|$)"
)
WIKI_HEADING = re.compile(r"^(={2,6}) *(.+?) *\1 *$")
REFERENCES = re.compile(
    r"(\d+\.? )?(references|bibliography|works cited|further reading|external links|see also|footnotes|citations):?",
    re.I,
)
MAYBE_REFERENCES = re.compile(r"notes|sources|links|literature", re.I)  # a recipe has notes, and a river sources
CITATION = re.compile(r"\(\d{4}\w?\)|\bISBN\b|\bdoi\b|https?://|\bpp?\. ?\d|, \d{4}\.")
SENTENCE_END = re.compile(r"[.!?:…。][\"'”’)\]*_]*$")


@dataclass
class Passage:
    text: str
    heading: str
    line: int  # the source's line that it ends on, from 0
    indent: str  # inside a list or a quotation, what a line that continues it begins with
    position: int  # words of prose before it
    plain: float  # the share of it that is neither code, links nor numbers
    pictured: bool = False  # the author's own picture is next to it


def parser(plain_text: bool) -> MarkdownIt:
    markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(footnote_plugin)
    # In plain text an indent begins a paragraph, and "<" is only a character.
    return markdown.disable(["code", "html_block", "html_inline"]) if plain_text else markdown


def words(inline: Token, kinds: tuple[str, ...] = ("text", "code_inline")) -> str:
    pieces = (c.content if c.type in kinds else " " * c.type.endswith("break") for c in inline.children or [])
    return " ".join(unicodedata.normalize("NFC", "".join(pieces)).split())


class Article:
    def __init__(self, source: str, plain_text: bool, name: str = "") -> None:
        self.lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", source)  # with their ends
        self.markdown = parser(plain_text)
        text = "\n".join(line.rstrip("\r\n") for line in self.lines)
        text = re.sub(r"(?m)^(#+)\xa0", r"\1 ", text)  # a no-break space, pasted or mistyped, would unmake a heading
        front = found.group() if (found := FRONT_MATTER.match(text)) else ""
        lines = ("\n" * front.count("\n") + text[len(front) :]).split("\n")
        # `body` is what is parsed and shown. `origin` has the source's line number for each of its lines.
        self.origin = list(range(len(lines)))
        self.body = self.as_markdown(lines) if plain_text else lines
        self.tokens = self.markdown.parse("\n".join(self.body))

        self.titled = len(self.tokens) > 0 and self.tokens[0].tag == "h1"
        declared = re.search(r"(?m)^title *[:=] *[\"']?(.+?)[\"']? *$", front)
        self.own_title = words(self.tokens[1]) if self.titled else declared[1] if declared else ""
        self.title = self.own_title or re.sub(r"[-_]+", " ", name)

    @classmethod
    def read(cls, path: Path) -> "Article":
        return cls(read_text(path, MAX_MEGABYTES), path.suffix.lower() in ("", ".txt", ".text"), path.stem)

    def as_markdown(self, lines: list[str]) -> list[str]:
        """Plain text has a title line, == headings ==, and paragraphs that are either wrapped or a line each."""
        lines = [WIKI_HEADING.sub(lambda found: f"{'#' * len(found[1])} {found[2]}", line) for line in lines]
        ends_paragraph = set()
        for token in self.markdown.parse("\n".join(lines)):
            if token.type == "paragraph_open" and token.map and token.level == 0:
                block = range(*token.map)
                ended = [bool(SENTENCE_END.search(lines[i].rstrip())) for i in block]
                if all(ended) or max(len(lines[i]) for i in block) > 120:
                    ends_paragraph |= {i for i, end in zip(block, ended, strict=True) if end or len(lines[i]) < 60}
                    block = block[:1]
                alone = lines[block[0]].strip() if len(block) == 1 else ""
                if REFERENCES.fullmatch(alone):
                    lines[block[0]] = f"## {alone}"
                elif 0 < len(alone) < 80 and not SENTENCE_END.search(alone) and not any(lines[: block[0]]):
                    lines[block[0]] = f"# {alone}"
        self.origin = [i for i in self.origin for _ in range(1 + (i in ends_paragraph))]
        return [part for i, line in enumerate(lines) for part in ([line, ""] if i in ends_paragraph else [line])]

    def passages(self) -> list[Passage]:
        """The paragraphs of prose. Code, tables and raw HTML are other kinds of token, and never get here."""
        found: list[Passage] = []
        headings: list[tuple[str, str]] = []  # (tag, text), outermost first
        position, after_picture = 0, False
        for token, inline in zip(self.tokens, self.tokens[1:], strict=False):
            if token.type == "footnote_block_open":
                break
            if token.type == "heading_open":
                headings = [*(h for h in headings if h[0] < token.tag), (token.tag, words(inline))]
            if token.type != "paragraph_open" or not token.map:
                continue
            text, heading = words(inline), headings[-1][1] if headings else ""
            has_picture = any(child.type == "image" for child in inline.children or [])
            if has_picture and found:
                found[-1].pictured = True
            cited = MAYBE_REFERENCES.fullmatch(heading) and (token.level or CITATION.search(inline.content))
            listed = cited or re.match(r"\[\d+\]", text) or any(REFERENCES.fullmatch(h) for _, h in headings)
            if not listed and (plain := prose_share(inline, nested=token.level > 0)):
                marks = re.match(r"(?:[ \t>]|[-+*](?=\s)|\d+[.)](?=\s))*", self.body[token.map[0]])
                indent = re.sub(r"[^\t>]", " ", marks.group()) if marks and token.level else ""
                line, heading = self.origin[token.map[1] - 1], heading * (heading != self.title)
                found.append(Passage(text, heading, line, indent, position, plain, has_picture or after_picture))
                position += len(text.split())
            after_picture = has_picture
        return found

    def with_pictures(self, pictures: list[tuple[Passage, str]]) -> str:
        """The source, with each picture's line after its passage."""
        lines = list(self.lines)
        usual_end = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
        for passage, picture in pictures:
            text = lines[passage.line].rstrip("\r\n")
            end = lines[passage.line][len(text) :]
            lines[passage.line] = text + picture_lines(passage, picture, end or usual_end) + end
        return "".join(lines)

    def body_with_pictures(self, pictures: list[tuple[Passage, str]]) -> str:
        lines = list(self.body)
        for passage, picture in pictures:
            lines[self.origin.index(passage.line)] += picture_lines(passage, picture, "\n")
        return "\n".join(lines)


def prose_share(inline: Token, nested: bool) -> float:
    """How much of a paragraph is ordinary words; 0 if it is not prose at all."""
    text, children = words(inline), inline.children or []
    linked = sum(len(b.content) for a, b in zip(children, children[1:], strict=False) if a.type == "link_open")
    letters = sum(c.isalpha() or c == " " for c in words(inline, ("text",)))
    share = (letters - linked) / max(len(text), 1)
    long_enough = len(text.split()) >= 12 or (SENTENCE_END.search(text) and not nested)
    return share if long_enough and share > 0.3 and not text.startswith(("$$", "{{", "{%", "|")) else 0


def picture_lines(passage: Passage, picture: str, end: str) -> str:
    """A blank line makes the picture a paragraph of its own. In a list it would space out every item."""
    return end + (passage.indent or end) + picture

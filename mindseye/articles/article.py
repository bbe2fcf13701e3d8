"""An article in Markdown or plain text: finding its prose, and adding lines to it without touching the rest."""

import re
import shlex
import unicodedata
from bisect import bisect_right
from dataclasses import dataclass, replace
from pathlib import Path

from mindseye.articles.masking import ENDINGS, Marker, Scanner
from mindseye.articles.sites import vault_of
from mindseye.console import Refusal
from mindseye.formats.text import read_text

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

MAX_MEGABYTES = 5  # more than War and Peace
MAX_NESTING = 200  # a level of a list takes two
MAX_WORDS = 1000  # of a passage that the models are shown
PLAIN = ("", ".txt", ".text")
CONVERTIBLE = (".pdf", ".docx", ".odt", ".rtf", ".epub", ".html", ".htm", ".xhtml", ".rst", ".ipynb", ".tex", ".org")

WIKI_HEADING = re.compile(r"^(={2,6}) *(.+?) *\1 *$")
REFERENCES = re.compile(
    r"(\d+\.? )?(references|bibliography|works cited|further reading|external links|see also|footnotes|citations):?",
    re.I,
)
MAYBE_REFERENCES = re.compile(r"notes|sources|links|literature", re.I)  # a recipe has notes, and a river sources
CITATION = re.compile(r"\(\d{4}\w?\)|\bISBN\b|\bdoi\b|https?://|\bpp?\. ?\d|, \d{4}\.")
SENTENCE_END = re.compile(r"[.!?:…。][\"'”’)\]*_]{0,4}$")
HTML_PICTURE = re.compile(r"<(?:img|figure|picture|video|svg)\b", re.I)
BOOK_STARTS = re.compile(r"\*+ ?START OF (?:THE|THIS) PROJECT GUTENBERG", re.I)
BOOK_ENDS = re.compile(r"(?:\*+ ?)?END OF (?:THE |THIS )?PROJECT GUTENBERG", re.I)
BRACKETS = re.compile(r"[!^]?\[(?P<closed>(?:[^][]++|\[(?:[^][]++|\[[^][]*+\])*+\])*+\])?")  # up to three deep
# What a marker means as a file's name, even a mistyped one: boat.jpg, boat.jgp, DSC_0142, img0142.
FILE_NAME = re.compile(rf"\.({ENDINGS})\b|\w\.[a-z]\w\w\w?$|^\S{{0,99}}(_|[a-z]-?\d\d\d)\S*$", re.I)
NESTING = re.compile(r"(?:[ \t>]|[-+*](?=\s)|\d+[.)](?=\s))*")  # the marks of lists and quotations


@dataclass(frozen=True)
class Passage:
    text: str
    heading: str
    line: int  # the source's line that it ends on, from 0
    indent: str = ""  # inside a list or a quotation, what a line that continues it begins with
    position: int = 0  # words of prose before it
    plain: float = 1  # the share of it that is neither code, links nor numbers
    has_picture: bool = False  # in it, or directly below it
    follows_picture: bool = False
    marker: Marker | None = None

    @property
    def pictured(self) -> bool:
        return self.has_picture or self.follows_picture

    @property
    def wish(self) -> str:
        return self.marker.words if self.marker else ""

    @property
    def names_a_file(self) -> bool:
        return bool(FILE_NAME.search(self.wish))


def stray_bracket(state: StateInline, silent: bool) -> bool:
    """It is text. The parser would look for its partner again from every later one."""
    found = BRACKETS.match(state.src, state.pos)
    if not found or found["closed"]:
        return False
    if not silent:
        state.push("text", "", 0).content = found.group()
    state.pos = found.end()
    return True


def parser(plain_text: bool) -> MarkdownIt:
    markdown = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING}).enable(["table", "strikethrough"])
    markdown.use(footnote_plugin).use(dollarmath_plugin, allow_space=False, allow_digits=False).disable("math_block")
    markdown.inline.ruler.before("link", "stray_bracket", stray_bracket)
    # In plain text an indent begins a paragraph, and "<" is only a character.
    return markdown.disable(["code", "html_block", "html_inline", "math_inline"]) if plain_text else markdown


def words(inline: Token, with_code: bool = True) -> str:
    pieces = []
    for child in inline.children or []:
        is_code = child.type == "code_inline" and not child.content.startswith(("{", "$$", "\\", "![[", "<"))
        if child.type == "text" or (is_code and with_code):
            pieces.append(child.content)
        elif child.type.endswith("break"):
            pieces.append(" ")
    return " ".join(unicodedata.normalize("NFC", "".join(pieces)).split())


def inert(text: str) -> str:
    """Words that end no comment. No escape keeps braces from Liquid, or %% from Obsidian."""
    plain = re.sub(r"%(?=%)|-(?=-*-!?>)|\*+(?=/)", "", text.replace("{", "(").replace("}", ")"))
    return " ".join(plain.split())


def escaped(text: str) -> str:
    return re.sub(r"([][\\<>*_`&~|$^])", r"\\\1", inert(text))


def picture_line(alt: str, address: str) -> str:
    return f"![{escaped(alt)}]({address})"


def marker_line(words: str, path: Path) -> str:
    return ("{{/* picture: {} */}}" if path.suffix.lower() == ".mdx" else "<!-- picture: {} -->").format(inert(words))


def read_source(path: Path) -> str:
    suffix, name, converted = path.suffix.lower(), shlex.quote(str(path)), shlex.quote(str(path.with_suffix(".md")))
    if suffix in CONVERTIBLE:
        command = f"pdftotext {name}" if suffix == ".pdf" else f"pandoc {name} -t gfm -o {converted}"
        raise Refusal(f"{path}: not Markdown or plain text; convert it with: {command}")
    return read_text(path, MAX_MEGABYTES)


class Article:
    def __init__(self, source: str, path: Path) -> None:
        self.source, self.path, plain_text = source, path, path.suffix.lower() in PLAIN
        self.lines = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", source)  # with their ends
        bare = "\n".join(line.rstrip("\r\n") for line in self.lines)
        self.text = re.sub(r"(?m)^(#+)\xa0", r"\1 ", bare)  # a no-break space would unmake a heading

        masked = Scanner(self.text, in_vault=bool(vault_of(path.parent) or vault_of(path.resolve().parent))).scan()
        self.markdown, self.markers = parser(plain_text), masked.markers
        self.front_matter, self.unclosed = masked.front_matter, masked.unclosed
        # `body` is what is parsed and shown. `origin` has the source's line number for each of its lines.
        self.body, self.origin = masked.lines, masked.origin
        if plain_text:
            self.read_as_plain_text()
        self.env: dict[str, object] = {}
        self.tokens = self.markdown.parse("\n".join(self.body), self.env)
        if deep := next((token.map for token in self.tokens if token.level >= MAX_NESTING - 1 and token.map), None):
            where = f"{path}, line {self.origin[deep[0]] + 1}"
            raise Refusal(f"{where}: nested deeper than the limit of {MAX_NESTING // 2 - 1}")

        self.titled = len(self.tokens) > 0 and self.tokens[0].tag == "h1"
        self.own_title = words(self.tokens[1]) if self.titled else masked.title
        self.title = self.own_title or re.sub(r"[-_]+", " ", path.stem)

    def read_as_plain_text(self) -> None:
        """It has a title line, == headings ==, and paragraphs that are either wrapped or a line each."""
        lines = [WIKI_HEADING.sub(lambda found: f"{'#' * len(found[1])} {found[2]}", line) for line in self.body]
        first = next((i for i, line in enumerate(lines) if line), 0)
        ends_paragraph, tokens = set[int](), list[Token]()
        self.markdown.block.parse("\n".join(lines), self.markdown, {}, tokens)
        for token in tokens:
            if token.type == "paragraph_open" and token.map and token.level == 0:
                block = range(*token.map)
                ended = [bool(SENTENCE_END.search(lines[i].rstrip()[-5:])) for i in block]
                if all(ended) or max(len(lines[i]) for i in block) > 120:
                    ends_paragraph |= {i for i, end in zip(block, ended, strict=True) if end or len(lines[i]) < 60}
                    block = block[:1]
                alone = lines[block[0]].strip() if len(block) == 1 else ""
                if REFERENCES.fullmatch(alone):
                    lines[block[0]] = f"## {alone}"
                elif block[0] == first and 0 < len(alone) < 80 and not ended[0] and not BOOK_STARTS.match(alone):
                    lines[block[0]] = f"# {alone}"
        self.origin = [line for i, line in enumerate(self.origin) for _ in range(1 + (i in ends_paragraph))]
        self.body = [part for i, line in enumerate(lines) for part in ([line, ""] if i in ends_paragraph else [line])]

    def passages(self) -> list[Passage]:
        """The paragraphs of prose. Code, tables and raw HTML are other kinds of token, and never get here."""
        start = next((i for i, line in enumerate(self.body) if BOOK_STARTS.match(line)), -1)
        end = next((i for i, line in enumerate(self.body) if i > start and BOOK_ENDS.match(line)), len(self.body))
        found: list[Passage] = []
        headings: list[tuple[str, str]] = []  # (tag, text), outermost first
        position, after_picture, after_passage = 0, False, False
        for token, inline in zip(self.tokens, [*self.tokens[1:], Token("", "", 0)], strict=False):
            if token.type == "footnote_block_open":
                break
            if token.type == "heading_open":
                headings = [*(h for h in headings if h[0] < token.tag), (token.tag, words(inline))]
            if token.type in ("heading_open", "table_open", "fence", "code_block", "hr"):  # it comes between neighbours
                after_picture = after_passage = False
            if token.type not in ("paragraph_open", "html_block") or not token.map or not start < token.map[0] < end:
                continue
            parts = [token] if token.type == "html_block" else inline.children or []
            has_picture = any(p.type == "image" or ("html" in p.type and HTML_PICTURE.search(p.content)) for p in parts)
            text, heading = ("" if token.type == "html_block" else words(inline)), headings[-1][1] if headings else ""
            if has_picture and after_passage:
                found[-1] = replace(found[-1], has_picture=True)
            cited = MAYBE_REFERENCES.fullmatch(heading) and (token.level or CITATION.search(inline.content))
            listed = cited or re.match(r"\[\d+\]", text) or any(REFERENCES.fullmatch(h) for _, h in headings)
            if text and not listed and (plain := prose_share(inline, text, nested=token.level > 0)):
                marks = NESTING.match(self.body[token.map[0]])
                indent = re.sub(r"[^\t>]", " ", marks.group()) if marks and token.level else ""
                line, heading = self.origin[token.map[1] - 1], "" if heading == self.title else heading
                shown = " ".join(text.split()[:MAX_WORDS])[: 20 * MAX_WORDS]
                found.append(Passage(shown, heading, line, indent, position, plain, has_picture, after_picture))
                position, after_passage = position + len(text.split()), True
            else:
                after_passage = False
            after_picture = has_picture
        return found

    def marked(self, passages: list[Passage]) -> list[Passage]:
        """The places that the writer marked. Each is about the passage that it is in or follows, else the first."""
        blocks = [(token.map, token.type) for token in self.tokens if token.map and not token.level]
        starts, ends, found = [self.origin[span[0]] for span, _ in blocks], [one.line for one in passages], []
        for marker in self.markers:
            line, marks = marker.end[0], NESTING.match(self.lines[marker.start[0]])
            (_, end), kind = blocks[i - 1] if (i := bisect_right(starts, line)) else ([0, 1], "")
            indent = re.sub(r"[^\t>]", " ", marks.group() if marks else "")
            if not kind.endswith("list_open") and ">" not in indent:
                if len(indent.expandtabs(4)) >= 4 and self.path.suffix.lower() not in (*PLAIN, ".mdx"):
                    continue  # in an indented block of code
                indent = ""
            if not indent and not self.is_alone(marker):  # a picture does not break into a paragraph or a table
                line = max(line, self.origin[end - 1])
            about = passages[max(0, bisect_right(ends, line) - 1)] if passages else Passage("", "", 0)
            if about.text or marker.words:
                found.append(replace(about, line=line, indent=indent, marker=marker))
        return found

    def is_alone(self, marker: Marker) -> bool:
        (first, left), (last, right) = marker.start, marker.end
        return bool(NESTING.fullmatch(self.lines[first][:left])) and not self.lines[last][right:].strip()

    def with_lines(self, added: list[tuple[Passage, str]]) -> str:
        """The source, with each line in its marker's place or after its passage. An empty one only ends a marker."""
        lines, end = list(self.lines), self.lines[0][len(self.lines[0].rstrip("\r\n")) :] or "\n"
        # A blank line makes the picture a paragraph of its own. In a list it would space out every item.
        for place, new in added:
            if new and not (place.marker and self.is_alone(place.marker)):
                text = lines[place.line].rstrip("\r\n")
                lines[place.line] = text + end + (place.indent or end) + new + lines[place.line][len(text) :]
        marked = [(place.marker, place.indent, new) for place, new in added if place.marker]
        for marker, indent, new in sorted(marked, reverse=True):  # from the end, so that the columns hold good
            (first, left), (last, right) = marker.start, marker.end
            if new and not indent:
                new = end + new if first and self.lines[first - 1].strip() else new
                new = new + end if "".join(self.lines[last + 1 : last + 2]).strip() else new
            joined = lines[first][:left] + (new if self.is_alone(marker) else "") + lines[last][right:]
            lines[first : last + 1] = [joined, *[""] * (last - first)]
        return "".join(lines)


def prose_share(inline: Token, text: str, nested: bool) -> float:
    """How much of a paragraph is ordinary words; 0 if it is not prose at all."""
    children = inline.children or []
    linked = sum(len(b.content) for a, b in zip(children, children[1:], strict=False) if a.type == "link_open")
    letters = len(re.sub(r"[^\w ]|[\d_]", "", words(inline, with_code=False)))
    share = (letters - linked) / len(text)
    long_enough = len(text.split()) >= 12 or (SENTENCE_END.search(text[-5:]) and not nested)
    return share if long_enough and share > 0.3 and not text.startswith(("$$", "{{", "{%", "|")) else 0

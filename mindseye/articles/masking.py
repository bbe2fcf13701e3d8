"""From Markdown as people write it to Markdown that a parser understands, in one pass.

Front matter and comments are taken out. What belongs to a site generator, and display maths, becomes a block of code,
so that it is never a passage or a heading. Each line of the result knows the line of the source on which it ends.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from mindseye.articles.settings import parse_settings
from mindseye.formats.pictures import SUFFIXES

FRONT_MATTER = re.compile(
    r"""(?:\s|<!--(?s:.*?)-->)*+(?:
      (?P<fence>---|\+\+\+)[ \t]*\n                                 # YAML or TOML, and not two rules with prose between
      (?P<keys>(?=(?:[ \t]*(?:\#.*)?\n)*+[ \t]*[\w"'\[{-][\w"' .\]\n-]{0,200}[:=])(?s:.*?)\n)?
      (?:(?P=fence)|\.\.\.)[ \t]*(?=\n|\Z)
    | (?P<json>\{\s*"(?s:.*?)\n\})[ \t]*(?=\n|\Z)                   # Hugo's
    | (?i:title):\ (?P<pelican>.*)(?:\n\w+:.*)+
    )""",
    re.VERBOSE,
)
TAG = r"""
      \{%-?\s*(?P<liquid>\w+)(?:(?!\{%)[\s\S]){0,5000}?%\}
    | \{\{[<%]\s*(?P<hugo>/?\s*[\w./-]+)(?:(?!\{\{)[\s\S]){0,5000}?[>%]\}\}
    | <(?P<html>/?[A-Za-z][\w.-]*+)(?=[\s/>])(?:"[^"<]*+"|[^<>{]|\{(?:[^{}]|\{[^{}]*+\})*+\}){0,5000}+>
    | ^[ \t]*(?P<colons>:{3,}.*)
"""
TOKEN = re.compile(
    r"""
      (?P<fence>^[ \t>]*+(?:[-+*]\ +|\d+[.)]\ +)?(?P<ticks>`{3,}+(?=[^`\n]*$)|~{3,}+))
    | (?P<comment><!--|%%(?!\})|\{\s?/\*|\{\{-?\s?/\*|\{%-?\s*\#|\{\#\s|\{::comment\})
    | (?P<maths>\$\$|^[ \t]*\\\[[ \t]*$|\\begin\{\w+\*?\})
    | (?P<kept>\\.)
    | (?P<code>`++)
    | (?P<module>^(?:import\ (?:.*\ from\ )?["'{]|export\ (?:const|default|function|let)\ ))
    | !\[\[(?P<embed>[^][\n|]++)[^][\n]*+\]\]
    | (?P<attributes>(?:^|[ \t])\{[\#.:][^{}\n]*+\}[ \t]*$|(?<=\))\{[\#.:]?[^{}\n%]*+%?["']?\})
    |"""
    + TAG
    + r"| (?P<value>\{\{(?:(?!\{\{).){0,500}?\}\})",
    re.VERBOSE | re.MULTILINE,
)
COMMENT_ENDS = {
    "<!": r"-->",
    "%%": r"%%",
    "{/": r"\*/\s?\}",
    "{{": r"\*/\s?-?\}\}",
    "{%": r"%\}",
    "{#": r"#\}",
    "{:": r"\{:/\w*\}",
}
HIDDEN = re.compile(
    r"""^\{[{%][<%-]?\s*(?:comment|hidden|private|todo)\b | ^<template\b | ^\s*:::.*\.(?:content-)?hidden\b
    | ^<(?:[^"]|"[^"]*")*?\shidden[\s=>] | ^<[^>]*display:\s*none""",
    re.VERBOSE | re.IGNORECASE,
)
MARKER = re.compile(r"\s*picture\s*(?::(.*))?", re.IGNORECASE | re.DOTALL)
ENDINGS = "|".join(sorted(suffix[1:] for suffix in SUFFIXES | {".svg"}))
PICTURE_FILE = re.compile(
    rf"""(?<=["'])[^"'\n]{{1,300}}\.(?:{ENDINGS})(?=["'?])|(?<=[\s=])[^\s"'=]{{1,300}}\.(?:{ENDINGS})\b""", re.I
)
FENCE = "~" * 12


@dataclass(frozen=True, order=True)
class Marker:
    """<!-- picture --> or <!-- picture: words -->."""

    start: tuple[int, int]  # the source's line and column
    end: tuple[int, int]
    words: str


def title_in(front: re.Match[str]) -> str:
    """Front matter that does not parse has none."""
    suffix = {"---": ".yaml", "+++": ".toml", None: ".json"}[front["fence"]]
    with suppress(ValueError):
        return front["pelican"] or parse_settings(front["keys"] or front["json"] or "", suffix).get("title", "")
    return ""


def closers(text: str) -> dict[int, int]:
    """Where each tag that is closed ends, with all that it holds, by where it starts."""
    ends, waiting = {}, defaultdict[str, list[int]](list)
    for tag in re.finditer(TAG, text, re.VERBOSE | re.MULTILINE):
        kind = str(tag.lastgroup)
        name = "".join(tag[kind].split())
        if kind == "colons":
            name = "div" if name.strip(":") else "/div"
        elif kind == "liquid":
            name = re.sub("^end", "/", name)
        if not name.startswith("/") and not re.search(r"/\s*[>%](\}\})?$", tag.group()):
            waiting[kind + name].append(tag.start())
        elif name.startswith("/") and (opened := waiting[kind + name[1:]]):
            ends[opened.pop()] = tag.end()
    return ends


class Scanner:
    def __init__(self, text: str, in_vault: bool, inside_block: bool = False) -> None:
        self.text, self.in_vault, self.inside_block = text, in_vault, inside_block
        self.ends, self.never = closers(text), set[str]()
        self.at, self.line, self.front_matter, self.title = 0, 0, "", ""
        self.lines, self.origin, self.markers = list[str](), list[int](), list[Marker]()
        self.pieces: list[str] = []  # of the line in the making
        self.unclosed: int | None = None  # the line of a comment that hides all the rest

    def keep(self, end: int) -> None:
        *ended, rest = self.text[self.at : end].split("\n")
        for part in ended:
            self.end_line(part)
        self.pieces.append(rest)
        self.at = end

    def end_line(self, last_piece: str) -> None:
        # A replacement may hold line breaks of its own. A picture must not come between those.
        lines = ("".join(self.pieces) + last_piece).split("\n")
        self.lines += lines
        self.origin += [self.line] * len(lines)
        self.pieces, self.line = [], self.line + 1

    def replace(self, end: int, replacement: str = "") -> None:
        self.line += self.text.count("\n", self.at, end)
        self.pieces.append(replacement)
        self.at = end

    def find(self, pattern: str, start: int) -> re.Match[str] | None:
        """What is not found once is not sought again, which keeps the time linear."""
        found = None if pattern in self.never else re.compile(pattern, re.MULTILINE).search(self.text, start)
        if not found:
            self.never.add(pattern)
        return found

    def before(self) -> str:
        """The start of the source's line, as far as it matters."""
        return self.text[max(0, self.at - 200) : self.at].rpartition("\n")[2]

    def comment(self, token: re.Match[str]) -> None:
        opener = token.group().replace(" ", "")
        if opener == "%%" and not self.in_vault:  # it is Obsidian's alone. Elsewhere it is text, such as %%time
            return self.keep(token.end())
        closer = self.find(COMMENT_ENDS[opener[:2]], token.end() - 2 * (opener == "<!--"))
        inside = self.text[token.end() : closer.start()] if closer else "\n"
        is_indented = re.match(r"(?: {4}|\t)\s*(?![-+*\s]|\d+[.)])", self.before() + "%")
        in_code = opener == "%%" and "\n" in inside and is_indented
        if in_code or (not closer and (self.inside_block or opener not in ("<!--", "%%"))):
            return self.keep(token.end())
        if not closer:
            self.unclosed = self.line
        first = self.line
        self.replace(closer.end() if closer else len(self.text))
        if marker := MARKER.fullmatch(inside):
            left, right = (at - self.text.rfind("\n", 0, at) - 1 for at in (token.start(), self.at))
            self.markers.append(Marker((first, left), (self.line, right), " ".join((marker[1] or "").split())))

    def opaque(self, end: int, is_inline: bool) -> None:
        before, source = self.before(), self.text[self.at : end]
        if self.inside_block:
            return self.keep(self.at + 1)
        source = "\n".join(Scanner(source, self.in_vault, inside_block=True).scan().lines)  # it may hold comments
        indent = re.sub(r"[^\t>]", " ", re.split(r"[^ \t>*+\d.-]", before)[0]) if before[:1] in " \t>" else ""
        may_show = len(source) < 5000 and "\n\n" not in source and not re.match(r"\$|\\|\W*(highlight|raw)", source)
        if may_show and (files := PICTURE_FILE.findall(source)):  # such as {{< figure src="boat.jpg" >}}
            return self.replace(end, " ".join(f"![]({quote(file, ':/?%')})" for file in files))
        if is_inline:
            return self.replace(end, f"`` {' '.join(source.split())} ``")
        lines = [FENCE, *(line.removeprefix(indent) for line in source.split("\n")), FENCE, ""]
        self.replace(end, "".join(f"\n{indent}{line}" for line in lines))

    def tag(self, token: re.Match[str]) -> None:
        end, before = self.ends.get(token.start(), token.end()), self.before()
        begins_line = not before.strip(" \t>")
        is_component = token["html"] and re.match(r"[A-Z].*[a-z]", token["html"]) and begins_line
        if HIDDEN.search(token.group()):
            never_closed = token["liquid"] == "comment" and token.start() not in self.ends
            self.replace(len(self.text) if never_closed else end)
        elif token["html"] and not is_component:
            self.keep(token.start() + 1)  # the parser's and the sanitiser's business
        elif before.endswith(("](", '="', "='")):  # an address such as {{ "/boat.jpg" | relative_url }}
            self.replace(token.end(), "".join(re.findall(r"""["']([^"'\s]+)["']""", token.group())[:1]))
        else:
            ends_line = not self.text[end : end + 200].partition("\n")[0].strip()
            self.opaque(end, is_inline=not (begins_line and ends_line) and self.text.find("\n\n", self.at, end) < 0)

    def maths(self, token: re.Match[str]) -> None:
        opener = token.group().strip()
        ending = {"$$": "$$", "\\[": "\\]"}.get(opener, opener.replace("begin", "end", 1))
        closer = self.find(re.escape(ending), token.end())
        begins_line = not self.before().strip(" \t>")
        in_paragraph = closer and closer.end() - self.at < 2000 and "\n\n" not in self.text[self.at : closer.end()]
        if closer and (begins_line or in_paragraph) and not self.text.startswith("$$$", self.at):
            self.opaque(closer.end(), is_inline=not begins_line)
        else:  # a price
            self.keep(token.end())

    def scan(self) -> Scanner:
        text = self.text
        if not self.inside_block and (front := FRONT_MATTER.match(text)):
            self.front_matter, self.title = front.group(), title_in(front).strip()
            self.replace(front.end())
        while token := TOKEN.search(text, self.at):
            self.keep(token.start())
            if token["fence"]:
                closer = self.find(rf"^[ \t>]*{token['ticks']}{token['ticks'][0]}*[ \t]*$", token.end())
                self.keep(closer.end() if closer else token.end())
            elif token["code"]:
                paragraph = text[token.end() : token.end() + 1000].partition("\n\n")[0]
                closer = re.search(rf"(?<!`){token['code']}(?!`)", paragraph)
                is_code = closer and not re.search(r"\n\s*(?:<!--|%%|[-+*#] )", paragraph[: closer.end()])
                self.keep(token.end() + (closer.end() if closer and is_code else 0))
            elif token["comment"]:
                self.comment(token)
            elif token["maths"]:
                self.maths(token)
            elif token["kept"] or (self.inside_block and (token["module"] or token["attributes"] or token["embed"])):
                self.keep(token.end())
            elif token["module"]:  # MDX's, up to the next blank line
                self.replace(blank.start() if (blank := self.find(r"\n[ \t]*\n", self.at)) else len(text))
            elif name := token["embed"]:
                is_picture = re.search(rf"\.({ENDINGS})$", name.strip(), re.IGNORECASE)
                self.replace(token.end(), f"![]({quote(name.strip())})" if is_picture else f"`{token.group()}`")
            elif token["attributes"]:
                self.replace(token.end())
            else:
                self.tag(token)
        self.keep(len(text))
        self.end_line("")
        return self

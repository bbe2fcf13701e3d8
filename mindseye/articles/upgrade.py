"""Versions 0.1 and 0.2 kept an article's pictures in STEM.prompts.txt and a record. Those are read once, and stay.

STEM.upgraded says that they were. It lists a copy's pictures, until --in-place has put them into the article itself.
"""

import json
import re
import shlex
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from mindseye.articles.article import Article, Passage, marker_line, picture_line, read_source
from mindseye.articles.layout import Layout
from mindseye.articles.pictures import put, stem_of
from mindseye.articles.saving import Copy, Original
from mindseye.console import Refusal, say
from mindseye.formats.files import cache_folder, digest, locked, relative, write_text
from mindseye.formats.text import parse_json, read_text

EDIT = re.compile(r"(?im)^[ \t]*([0-9a-f]{8})[ \t]*(take|alt|)[ \t]*:(.*(?:\n(?!\s*(?:#|[0-9a-f]{8}\b|$)).*)*)")
SETTING = re.compile(r'(?im)^[ \t]*(?:--)?([a-z_-]+)[ \t]*=[ \t]*"?(.*?)"?[ \t\r]*$')
DRAWN_BY = ("models", "style", "renderer", "size", "steps", "guidance", "best_of", "clip", "seed", "precision")


def flag(name: str, value: str, root: Path) -> str:
    if token := re.search(r"\(elsewhere on this machine, (\w{8})\)$", value):
        value = note.read_text() if (note := cache_folder() / "places" / token[1]).exists() else value
    elif value.startswith("./") and name != "link":
        value = "./" + relative(root / value, Path())
    return "" if name in ("article", "out", "device") else f" --{name.replace('_', '-')} {shlex.quote(value)}"


class Earlier:
    def __init__(self, layout: Layout) -> None:
        placed = replace(layout, out=None).private
        self.was_in_place = layout.out in (None, layout.article.parent) and placed("prompts.txt.json").exists()
        self.file = placed if self.was_in_place else layout.file
        path = next(filter(Path.exists, map(self.file, ("prompts.txt.json", "illustrated.md.json"))), None)
        self.is_due = bool(path) and not self.file("upgraded").exists()
        try:
            self.record = parse_json(path.read_bytes()) if path else {}
            self.places: list[dict[str, Any]] = (
                self.read(layout.root) if self.is_due else parse_json(self.text_of("upgraded") or "[]")
            )
        except ValueError, TypeError, KeyError, AttributeError:
            raise Refusal(f"{path}: damaged, or not an earlier mindseye's record; move it away") from None
        files = [one.get("file") for one in [*self.record.get("made", {}).values(), *self.places]]
        self.stems = frozenset(stem_of(file) for file in files if file)

    def text_of(self, ending: str) -> str:
        return read_text(file, 50) if (file := self.file(ending)).exists() and file.read_bytes().strip() else ""

    def read(self, root: Path) -> list[dict[str, Any]]:
        """Each place's line of the index, with its passage. An edit that was not yet drawn is its `wish`."""
        record, prompts = self.record, self.text_of("prompts.txt")
        settings = record.get("settings") or record["options"]
        flags = [flag(name, str(value), root) for name, value in SETTING.findall(prompts) or settings.items() if value]
        say(f"{self.file('prompts.txt')} is read for the last time. Its settings, as flags: {''.join(flags).strip()}")
        edits = {(id.lower(), part.lower()): " ".join(words.split()) for id, part, words in EDIT.findall(prompts)}
        index = [parse_json(line) for line in self.text_of("pictures/index.jsonl").split("\n") if line]
        drawn = {entry["id"]: entry for entry in index if entry["file"]}
        places = record.get("places") or {id: {"passage": record["passages"][id]} for id in record.get("ids", [])}
        found = []
        for id in [id for id in drawn | places if places[id].get("in_use", True)]:
            place, entry, take = places[id], drawn.get(id, {}), int(edits.get((id, "take")) or 1)
            was = " ".join(entry.get("prompt", "").removeprefix(f"{settings['style']}, ").split())
            offered = place.get("suggested") or [was]
            wish, alt = edits.get((id, "")) or offered[0], edits.get((id, "alt"))
            key = digest(id, wish, take, {name: settings.get(name) for name in DRAWN_BY})
            is_retaken = take > 1 and not place.get("is_photo") and key not in record.get("made", {})
            if place.get("is_photo") and wish == offered[0]:  # a photograph's takes were its runners-up
                wish = offered[(take - 1) % len(offered)]
            is_none = wish.lower().strip(".\"'") == "none"
            if entry and (is_none or (alt and alt != entry.get("alt"))):  # no marker can say these
                say(f"To finish an edit, {'delete' if is_none else f'put {alt!r} in'} the line of {entry['file']}")
            wish = wish if not is_none and (wish != was or is_retaken) else ""
            found.append({"alt": was, **entry, "passage": place["passage"], "twin": place.get("twin", 0), "wish": wish})
        return found

    def carried(self, article: Article, layout: Layout) -> Article:
        """With a copy's picture lines and a marker for each wish, and without the markers that have their pictures."""
        passages, added = article.passages() or [Passage("", "", len(article.lines) - 1)], []
        markers = article.marked(passages)
        has_lines = self.was_in_place or any(stem in article.text for stem in self.stems)
        for one in self.places:
            *marker, text = re.split(r"^\[picture: (.*?)\] ", one["passage"])  # "", the marker's words, the passage
            among = [place for place in markers if [place.wish] == marker[1:]] or passages
            same = [place for place in among if place.text == text][: one["twin"] + 1]
            place = max(same[-1:] or among, key=lambda p: SequenceMatcher(None, text.split(), p.text.split()).ratio())
            markers = [other for other in markers if other is not place]
            file = one.get("file")
            line = picture_line(one["alt"], layout.address(layout.picture(file))) if file and not has_lines else ""
            last = next((i for i, own in enumerate(article.lines) if file and file in own), place.line)
            wish = marker_line(one["wish"], article.path) if one["wish"] else ""
            added += [(place, line), (Passage("", "", last, place.indent), wish)]
        return Article(article.with_lines(added), article.path)

    def bring_pictures(self, layout: Layout) -> None:
        for one in self.places:
            if "file" in one and not self.was_in_place and (file := self.file("pictures") / one["file"]).exists():
                put(layout.picture(file.name), file.read_bytes())


def migrate(layout: Layout) -> Layout | None:
    """The layout to go on with. None if the old files were read just now: that run draws nothing."""
    earlier = Earlier(layout)
    layout = replace(layout, earlier=earlier.stems, out=None if earlier.is_due and earlier.was_in_place else layout.out)
    if not earlier.is_due and not earlier.places:
        return layout
    layout.check()
    with locked(layout.illustrated):
        original = None if layout.out else Original(layout)
        source = original.article if original else Article(read_source(layout.article), layout.article)
        article = earlier.carried(source, layout) if earlier.places else source
        earlier.bring_pictures(layout)
        if original:
            original.write(article.source)
        elif earlier.is_due:
            Copy(layout, made_from="", vouched=earlier.record.get("written", [])).write(article)
        write_text(earlier.file("upgraded"), json.dumps(earlier.places if layout.out else []))
    if earlier.is_due:
        say(f"{layout.illustrated}: upgraded, with its pictures as they were")
        return None
    return replace(layout, carried=article.source) if layout.out else layout

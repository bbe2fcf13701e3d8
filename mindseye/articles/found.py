"""The writer's own photographs for an article: planning which go where, and copying them without their metadata."""

import difflib
import os
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mindseye.articles import captions, choosing
from mindseye.articles.article import Article, Passage, escaped, inert, picture_line
from mindseye.articles.layout import Layout
from mindseye.articles.page import for_the_web
from mindseye.articles.pictures import Picture, is_ours, stem_for
from mindseye.articles.sites import Site
from mindseye.console import Refusal, say
from mindseye.formats.files import file_digest
from mindseye.formats.folders import picture_files
from mindseye.models.presets import PRESETS
lazy from mindseye.articles import matching
lazy from mindseye.models import hardware, sources
lazy from mindseye.networks.photos import LazyClip
lazy from mindseye.stage.library import Library, distinct

lazy import numpy as np

MOST_PASSAGES = 500  # that CLIP reads; of a longer article, an even spread


def tidy(name: str) -> str:
    """A file's name as a marker has it."""
    text = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return inert(text).replace("\\", "/").strip("\"'`“”‘’")


def must_be_outside(site: Site, folder: Path) -> None:
    if site.may_publish(folder):
        advice = f"Move them out of {site.root}, or into .originals at its top, and give --photos their new place"
        raise Refusal(f"{folder}: {site.generator} may publish originals here, with their GPS positions. {advice}")
    if site.root.resolve().is_relative_to(folder.resolve()):
        raise Refusal(f"{folder}: holds the whole site; give --photos a folder of photographs")


class Folder:
    def __init__(self, options: Any, layout: Layout) -> None:
        self.options, self.path = options, options.photos
        if layout.site:
            must_be_outside(layout.site, self.path)
        readable = [file for file in picture_files(self.path) if os.access(file, os.R_OK)]
        files = [file for file in readable if not is_ours(file.name, layout.earlier)]
        if layout.site:  # a link among them may lead into it
            for folder in sorted({file.resolve().parent for file in files}):
                must_be_outside(layout.site, folder)
        self.files = {tidy(file.relative_to(self.path).as_posix()): file for file in files}
        self.marks = {name: stem_for(file_digest(file))[:8] for name, file in self.files.items()}

    def named(self, place: Passage) -> str:
        """By its path from the folder, or by its name alone."""
        where, wanted = f"{self.options.article}, line {place.line + 1}", tidy(place.wish)
        if wanted in self.files:
            return wanted
        top = tidy(os.path.abspath(self.path))
        fitting = [name for name in self.files if f"/{top}/{name}".lower().endswith(f"/{wanted}".lower())]
        if len(fitting) > 1:
            raise Refusal(f"{where}: {wanted} could be {fitting[0]} or {fitting[1]}; give its folder too")
        if not fitting:
            nearest = ", ".join(difflib.get_close_matches(wanted, self.files, cutoff=0)) or "none"
            raise Refusal(f"{where}: there is no photograph {wanted} in {self.path}. The nearest names: {nearest}")
        return fitting[0]

    def unused(self, article: Article, others: Collection[str] = ()) -> dict[str, Path]:
        """Those that neither it nor the `others` name: by our copy, or as the writer's own picture."""
        text = "\n".join([unquote(article.text), *others])
        named = {*re.split(r"""[][()<>"'/|?=\n]""", text), *re.findall(r"\b[0-9a-f]{8}(?=(?:[0-9a-f]{4})?\.)", text)}
        return {name: file for name, file in self.files.items() if not named & {self.marks[name], file.name}}

    def plan(self, article: Article, marked: list[Passage], more: int, there: list[Path]) -> list[tuple[Passage, str]]:
        """A photograph's name for each marker, and `more`. One whose copy is `there` comes again only by name."""
        planned = [(place, self.named(place)) for place in marked if place.names_a_file]
        if len(planned) == len(marked) and not more:
            return planned
        options, name_of = self.options, {file: name for name, file in self.files.items()}
        clip = sources.find_clip(options.clip or PRESETS[options.models].clip)
        say(f"illustrate: on {(chosen_hardware := hardware.choose(options.device, options.precision))}")
        library = Library(LazyClip(clip, chosen_hardware), options.batch_size or 32, options.keep)
        photos = library.folder(self.path, distinct(list(name_of)))
        names = [name_of[path] for path in photos.paths]
        free = self.unused(article, [f"{self.marks[name]}." for _, name in planned])
        spent = {i for i, name in enumerate(names) if name not in free}
        # An original that was saved again, with a caption perhaps, has another digest. It is known by its looks.
        orphans = [file for file in there if not any(mark in file.name for mark in self.marks.values())]
        spent |= {int(i) for alike in library.own_pictures(photos, list(orphans)) for i in alike}

        passages = choosing.spread(article.passages(), MOST_PASSAGES)
        merit = matching.fit(library.lazy_clip.clip, photos, [*passages, *marked])
        for column, place in enumerate(marked, len(passages)):
            if not place.names_a_file and (left := len(names) - len(spent)):
                best = matching.select(merit[:, [column]], photos, options.seed % left + 1, spent, np.zeros(1))[-1]
                planned.append((place, names[best]))
                spent.add(best)
        if count := min(more, left := len(names) - len(spent)) if passages else 0:
            positions, merit = [place.position for place in marked], merit[:, : len(passages)]
            crowd = np.array([positions.count(passage.position) + passage.pictured for passage in passages])
            chosen = matching.select(merit, photos, count, spent, crowd, must=bool(options.pictures))
            times = [photos.taken[i] for i in chosen]
            columns = matching.place(merit[chosen], times, passages, crowd, apart=count < left)
            in_order = sorted(range(len(chosen)), key=lambda i: times[i] or "")
            planned += [(passages[columns[i]], names[chosen[i]]) for i in in_order]
        return planned

    def in_their_places(self, article: Article) -> tuple[Article, dict[str, Path]]:
        """For a preview: the article with each photograph that a marker names, and the originals by their addresses."""
        lines, originals = [], {}
        for place in article.marked(article.passages()) if article.markers else []:
            if place.names_a_file:
                name = self.named(place)
                originals[address := f"{stem_for(file_digest(self.files[name]))}.jpg"] = self.files[name]
                lines.append((place, f"{picture_line(name, address)} *Proposed: {escaped(name)}*"))
        return Article(article.with_lines(lines), article.path) if lines else article, originals

    def make(self, planned: list[tuple[Passage, str]]) -> list[Picture]:
        files, pictures = [self.files[name] for _, name in planned], []
        copies = [for_the_web(file) for file in files]  # first, so that a damaged one is refused before a model loads
        alts = captions.alt_texts(files, self.options)
        for (place, name), alt, (content, suffix) in zip(planned, alts, copies, strict=True):
            pictures.append(Picture(place, name, alt, stem_for(file_digest(self.files[name])) + suffix, content))
        return pictures

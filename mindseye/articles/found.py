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
from mindseye.articles.article import Article, Passage, inert
from mindseye.articles.page import for_the_web
from mindseye.articles.shelf import Picture, Shelf, stem_for
from mindseye.console import Refusal, say
from mindseye.formats.files import file_digest
from mindseye.formats.folders import picture_files
from mindseye.models.presets import PRESETS
lazy from mindseye.articles import matching
lazy from mindseye.models import hardware, sources
lazy from mindseye.networks.photos import Eye
lazy from mindseye.stage.library import Library, distinct

lazy import numpy as np

MOST_PASSAGES = 500  # that CLIP reads; of a longer article, an even spread


def tidy(name: str) -> str:
    """A file's name as a marker has it."""
    text = unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
    return inert(text).replace("\\", "/").strip("\"'`“”‘’")


class Folder:
    def __init__(self, options: Any, shelf: Shelf) -> None:
        self.options, self.path, site = options, options.photos, shelf.layout.site
        files = [file for file in picture_files(self.path) if not shelf.is_ours(file) and os.access(file, os.R_OK)]
        self.files = {tidy(file.relative_to(self.path).as_posix()): file for file in files}
        for folder in sorted({file.parent for file in files}):
            if site and (site.publishes(folder.resolve()) or site.publishes(Path(os.path.abspath(folder)))):
                advice = "with any GPS position in them. Move them out of the site, and give --photos their new place"
                raise Refusal(f"{folder}: {site.generator} publishes these originals, {advice}")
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
        """Those that neither it nor the `others` name: by our copy, or as the writer's own picture, or in a marker."""
        text = "\n".join([unquote(article.uncommented), *others, *(marker.words for marker in article.markers)])
        named = {*re.split(r"""[][()<>"'/|?=\n]""", text), *re.findall(r"\b[0-9a-f]{8}(?=(?:[0-9a-f]{4})?\.)", text)}
        return {name: file for name, file in self.files.items() if not named & {self.marks[name], file.name}}

    def plan(self, article: Article, marked: list[Passage], more: int, had: list[Path]) -> list[tuple[Passage, str]]:
        """A photograph's name for each marker, and `more`. Those that the article has `had` come only by name."""
        planned = [(place, self.named(place)) for place in marked if place.names_a_file]
        if len(planned) == len(marked) and not more:
            return planned
        options, name_of = self.options, {file: name for name, file in self.files.items()}
        clip = sources.find_clip(options.clip or PRESETS[options.models].clip)
        say(f"illustrate: on {(chosen_hardware := hardware.choose(options.device, options.precision))}")
        library = Library(Eye(clip, chosen_hardware), options.batch_size or 32, options.keep)
        photos = library.folder(self.path, distinct(list(name_of)))
        names = [name_of[path] for path in photos.paths]
        free = self.unused(article, [*(file.name for file in had), *(f"{self.marks[name]}." for _, name in planned)])
        spent = {i for i, name in enumerate(names) if name not in free}
        # An original that was saved again, with a caption perhaps, has another digest. It is known by its looks.
        orphans = [file for file in had if not any(mark in file.name for mark in self.marks.values())]
        spent |= {int(i) for alike in library.own_pictures(photos, list(orphans)) for i in alike}

        passages = choosing.spread(article.passages(), MOST_PASSAGES)
        merit = matching.fit(library.eye.clip, photos, [*passages, *marked])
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

    def make(self, planned: list[tuple[Passage, str]]) -> list[Picture]:
        files, pictures = [self.files[name] for _, name in planned], []
        copies = [for_the_web(file) for file in files]  # first, so that a damaged one is refused before a model loads
        alts = captions.alt_texts(files, self.options)
        for (place, name), alt, (content, suffix) in zip(planned, alts, copies, strict=True):
            pictures.append(Picture(place, name, alt, stem_for(file_digest(self.files[name])) + suffix, content))
        return pictures

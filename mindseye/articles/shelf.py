"""Our pictures' files: known by their names, and published only while a published article shows them.

Each has a home, where its line points. A draft's picture waits, and one that nothing names is withdrawn, at the same
path below another folder. So the article alone says where each file belongs.
"""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from mindseye.articles.article import Article, Passage
from mindseye.articles.layout import PRIVATE, Layout
from mindseye.formats.files import digest, relative, whole
from mindseye.formats.folders import visible_files
from mindseye.formats.pictures import SUFFIXES

NOT_READ = (*SUFFIXES, "~", ".bak", ".orig", "index.jsonl", "written.json", "db.json", ".txt.json", ".upgraded")


@dataclass(frozen=True)
class Picture:
    place: Passage
    prompt: str  # or the photograph's name
    alt: str
    name: str
    content: bytes


def stem_for(content_digest: str) -> str:
    """Eight digits of the content's digest. Four more check those, so that no file of the writer's passes for ours."""
    mark = digest(content_digest)[:8]
    return mark + digest(mark)[:4]


def stem_of(file: Path) -> str:
    return file.name.partition(".")[0]


def stems_in(text: str) -> list[str]:
    return [stem for stem in re.findall(r"\b[0-9a-f]{12}(?=\.)", text) if stem[8:] == digest(stem[:8])[:4]]


class Shelf:
    def __init__(self, layout: Layout, article: Article, earlier: Collection[str] = ()) -> None:
        """`earlier` has the stems that an earlier version gave its pictures."""
        self.layout, self.earlier, self.text = layout, earlier, unquote(article.uncommented)
        self.named = {*stems_in(self.text), *(stem for stem in earlier if stem in self.text)}
        self.waiting, self.withdrawn = layout.root / "_draft_pictures", layout.root / PRIVATE / "withdrawn"
        self.is_draft = bool(layout.site and layout.site.withholds(layout.article, article.front_matter))
        self.lying = self.look_around()
        self.shown = [home for home in self.lying if home.name in self.text]

    def is_ours(self, file: Path) -> bool:
        return file.suffix in SUFFIXES and (stem_of(file) in self.earlier or stems_in(file.name) == [stem_of(file)])

    def below(self, shelf: Path, home: Path) -> Path:
        return shelf / relative(home, self.layout.root).replace("../", "up/")

    def place(self, home: Path) -> Path:
        """Where a picture that the article shows must lie. A Hugo bundle of one page is withheld with its pictures."""
        is_withheld = self.layout.in_bundle(home) and len(list(self.layout.article.parent.glob("index.*"))) == 1
        is_published = self.layout.site and self.layout.site.publishes(home) and not is_withheld
        return self.below(self.waiting, home) if self.is_draft and is_published else home

    @functools.cached_property
    def site_files(self) -> list[Path]:
        """Without what the generator has built, which still names the pictures that the last build showed."""
        root, site = self.layout.root, self.layout.site
        skipped = (root / "node_modules", site and site.built)
        entries = [entry for entry in sorted(root.glob("[!.]*")) if entry not in skipped]
        return [file for entry in entries for file in (visible_files(entry) if entry.is_dir() else [entry])]

    def look_around(self) -> dict[Path, Path]:
        """Each picture's file by its home: in this article's folder, and in any other that its lines lead to."""
        found: dict[Path, Path] = {}

        def look_in(folder: Path) -> None:
            for now in (self.below(self.withdrawn, folder), self.below(self.waiting, folder), folder):
                found.update({folder / file.name: file for file in sorted(now.glob("*")) if self.is_ours(file)})

        look_in(self.layout.images)
        strays = self.named - set(map(stem_of, found))  # the article was renamed, say
        for file in [*visible_files(self.withdrawn), *self.site_files] if strays else []:
            shelf = next(filter(file.is_relative_to, (self.withdrawn, self.waiting, self.layout.root)))
            if stem_of(file) in strays and f"{file.parent.name}/{file.name}" in self.text:
                look_in(self.layout.root / file.parent.relative_to(shelf))
            elif shelf != self.layout.root and f"/{file.name}" not in self.text and file.name in self.text:
                found[self.layout.images / file.name] = file
        return found

    def named_elsewhere(self, homes: list[Path]) -> set[Path]:
        """Another post that has its own copy of a picture does not need this one."""
        found = set()
        for other in self.site_files if homes else []:
            is_read = not other.name.lower().endswith(NOT_READ) and other.is_file() and other.stat().st_size < 10**7
            content = other.read_bytes() if is_read and not other.samefile(self.layout.article) else b""
            for home in [home for home in homes if home.name.encode() in content]:
                own = Layout(other, self.layout.site).images / home.name
                if own == home or not (own.exists() or self.below(self.waiting, own).exists()):
                    found.add(home)
        return found

    def find(self, address: str) -> Path | None:
        """The file that an address leads to. Obsidian finds ![[name]] anywhere in the vault."""
        layout, path = self.layout, re.split("[?#]", address)[0].lstrip("/")
        if ours := [file for home, file in self.lying.items() if home.name == Path(path).name]:
            return ours[0]
        files = [layout.article.parent / path, (layout.site.static if layout.site else layout.root) / path]
        if (layout.root / ".obsidian").is_dir():
            files += [file for file in self.site_files if file.as_posix().endswith(f"/{path}")]
        return next((file for file in files if file.is_file() and file.resolve().is_relative_to(layout.root)), None)

    def had(self) -> list[Path]:
        """The pictures that the article shows or has lost, and all that the site has lost. None is chosen again."""
        if self.layout.out:  # a copy has no past
            return [self.lying[home] for home in self.shown]
        others = set() if self.named else self.named_elsewhere(list(self.lying))  # such as a trial copy's
        return [*(file for home, file in self.lying.items() if home not in others), *visible_files(self.withdrawn)]

    def put(self, home: Path, content: bytes) -> None:
        """A file that is there, or withdrawn, is never replaced: the writer may have cropped it."""
        if not self.place(home).exists() and (self.layout.out or home not in self.lying):
            with whole(self.place(home)) as draft:
                draft.write_bytes(content)

    def settle(self) -> dict[Path, Path]:
        """Move each file to where it belongs. Returns, by where each was, where it is now."""
        wanted = {home: self.below(self.withdrawn, home) for home in self.lying}
        wanted |= {home: self.place(home) for home in self.shown}
        due = [home for home, file in self.lying.items() if file != wanted[home]]
        leaving = [home for home in due if wanted[home] != home and self.withdrawn not in self.lying[home].parents]
        needed = self.named_elsewhere(leaving)
        moves = {self.lying[home]: wanted[home] for home in due if home not in needed}
        for file, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            file.move(target)
        self.lying |= {home: wanted[home] for home in due if home not in needed}
        # Hugo never clears its output, so what it copied or resized there would be uploaded with every later build.
        if leaving and (site := self.layout.site) and site.built.parent == site.root:
            gone = set(map(stem_of, leaving)) - {stem_of(file) for file in self.site_files if file not in moves}
            for file in [file for file in visible_files(site.built) if file.name.startswith(tuple(gone))]:
                file.unlink()
        return moves

"""Where an article's files go, and how its pictures are addressed. A site generator must see only the pictures."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from mindseye.articles.article import PLAIN
from mindseye.console import Refusal
from mindseye.formats.files import relative

WORKING_FOLDER = ".mindseye"  # Hugo, Jekyll and Obsidian all pass over a name that begins with a dot
HUGO_READS = ("content", "static", "assets", "data", "layouts", "themes", "public")


@dataclass(frozen=True)
class Site:
    generator: str
    root: Path

    @property
    def published(self) -> Path:
        """The folder that the address / stands for."""
        return self.root / "static" if self.generator == "Hugo" else self.root

    def reads(self, folder: Path) -> bool:
        parts = folder.resolve().relative_to(self.root).parts
        if self.generator == "Obsidian" or any(part.startswith(".") for part in parts):
            return False
        return self.generator == "Jekyll" or bool(parts and parts[0] in HUGO_READS)


def site_of(folder: Path) -> Site | None:
    without_config = None
    for root in (folder.resolve(), *folder.resolve().parents):
        configs = [f"{name}.{end}" for name in ("hugo", "config") for end in ("toml", "yaml", "yml", "json")]
        if (root / "content").is_dir() and any((root / name).exists() for name in (*configs, "config/_default")):
            return Site("Hugo", root)
        if any((root / name).exists() for name in ("_config.yml", "_config.yaml", "_config.toml")):
            return Site("Jekyll", root)
        if (root / ".obsidian").is_dir():
            without_config = without_config or Site("Obsidian", root)
        if (root / "_posts").is_dir():
            without_config = Site("Jekyll", root)  # it needs no config
    return without_config


@dataclass(frozen=True)
class Layout:
    article: Path
    work: Path  # the folder of all that is written, apart from the article and --images
    in_place: bool
    site: Site | None

    def file(self, ending: str) -> Path:
        return self.work / f"{self.article.stem}.{ending}"

    @property
    def root(self) -> Path:
        return self.site.root if self.site else self.article.parent

    @property
    def prompts(self) -> Path:
        return self.file("prompts.txt")

    @property
    def plan(self) -> Path:
        return self.file("prompts.txt.json")

    @property
    def page(self) -> Path:
        return self.file("illustrated.html")

    @property
    def originals(self) -> Path:
        """Every picture that was ever made for the article."""
        return self.file("pictures")

    @property
    def illustrated(self) -> Path:
        suffix = ".md" if self.article.suffix.lower() in PLAIN else self.article.suffix
        return self.article if self.in_place else self.file(f"illustrated{suffix}")

    @property
    def is_bundle(self) -> bool:
        """Hugo publishes the files beside such a page with it."""
        is_index = self.article.stem.partition(".")[0] in ("index", "_index")
        return self.site is not None and self.site.generator == "Hugo" and is_index

    def images(self, given: Path | None) -> Path:
        if given or not self.in_place:
            return given or self.originals
        site, stem = self.site, self.article.stem
        if not site or site.generator == "Obsidian":
            return self.article.with_name(f"{stem}.pictures")
        if self.is_bundle:
            return self.article.parent
        return site.published / ("images" if site.generator == "Hugo" else "assets/images") / stem

    def address(self, file: Path, link: str | None) -> str:
        if link is not None:
            prefix = link if "{{" in link else quote(link, "/:%@~+=&?")  # Liquid's {{ site.baseurl }} stays as it is
            return (prefix if not prefix or prefix.endswith("/") else prefix + "/") + quote(file.name)
        site = self.site if self.in_place and self.site and self.site.generator != "Obsidian" else None
        if site and file.resolve().is_relative_to(site.published):
            return quote("/" + relative(file, site.published))
        return quote(relative(file, self.illustrated.parent))

    def must_be_served(self, images: Path, link: str | None) -> None:
        """Without --link, a folder that the site does not publish would give pictures that never show."""
        site, folder = self.site, images.resolve()
        if link is not None or not self.in_place or not site or site.generator == "Obsidian":
            return
        in_bundle = self.is_bundle and folder.is_relative_to(self.article.parent.resolve())
        is_served = folder.is_relative_to(site.published) and not re.search(
            r"(^|/)(_|\.\w)", relative(folder, site.published)
        )
        if not in_bundle and not is_served:
            raise Refusal(
                f"--images {images}: {site.generator} does not publish that folder; choose another, or give --link"
            )


def beside(article: Path) -> Layout:
    return Layout(article, article.parent, False, site_of(article.parent))


def layout_of(article: Path, out: Path | None, in_place: bool) -> Layout:
    """An article that was illustrated in place goes on so, unless --out says otherwise."""
    if out and in_place:
        raise Refusal("--in-place writes into the article, and --out a copy of it; give one of them")
    site = site_of(article.parent)
    root = site.root if site else article.parent.resolve()
    work = root / WORKING_FOLDER / article.parent.resolve().relative_to(root)
    placed = Layout(article, work if article.is_absolute() else Path(relative(work, Path())), True, site)
    if in_place or (not out and placed.plan.exists()):
        return placed
    work = out or article.parent
    if (around := site_of(work)) and around.reads(work):
        command = shlex.join(["illustrate.py", str(article), "--in-place"])
        advice = f"Use {command}, or an --out outside the site"
        raise Refusal(f"{work}: {around.generator} would publish the working files here. {advice}")
    return Layout(article, work, False, site)

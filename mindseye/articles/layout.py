"""Where an article's files go, and how its pictures are addressed. A site generator must see only the pictures."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from mindseye.articles.article import PLAIN
from mindseye.articles.sites import Site, site_of
from mindseye.console import Refusal
from mindseye.formats.files import relative

PRIVATE = ".mindseye"  # generators and Obsidian pass over a name that begins with a dot


@dataclass(frozen=True)
class Layout:
    article: Path
    site: Site | None
    out: Path | None = None  # the copy's folder. None means in place
    given_images: Path | None = None
    link: str | None = None

    @property
    def root(self) -> Path:
        """The site, else the Obsidian vault, else the article's folder."""
        folder = self.article.parent.resolve()
        vaults = [one for one in (folder, *folder.parents) if (one / ".obsidian").is_dir()]
        return self.site.root if self.site else [*vaults, folder][0]

    def file(self, ending: str) -> Path:
        return (self.out or self.article.parent) / f"{self.article.stem}.{ending}"

    def private(self, ending: str) -> Path:
        folder = self.out / PRIVATE if self.out else self.root / PRIVATE / relative(self.article.parent, self.root)
        return folder / f"{self.article.stem}.{ending}"

    @property
    def illustrated(self) -> Path:
        suffix = ".md" if self.article.suffix.lower() in PLAIN else self.article.suffix
        return self.file(f"illustrated{suffix}") if self.out else self.article

    def in_bundle(self, path: Path) -> bool:
        """Hugo publishes the files beside an index page with it."""
        is_index = not self.out and self.article.stem.partition(".")[0] in ("index", "_index")
        is_hugo = self.site is not None and self.site.generator == "Hugo"
        return is_index and is_hugo and path.is_relative_to(self.article.parent.resolve())

    @property
    def images(self) -> Path:
        if self.given_images or self.out or not self.site:
            return (self.given_images or self.file("pictures")).resolve()
        own = ("assets/images/" if self.site.generator == "Jekyll" else "images/") + self.article.stem.lstrip("_.")
        return beside if self.in_bundle(beside := self.article.parent.resolve()) else self.site.static / own

    def picture(self, name: str) -> Path:
        """Beside index.en.md it is NAME.en.jpg, or Hugo would give it to the site's first language alone."""
        language = Path(self.article.stem).suffix if self.in_bundle(self.images) else ""
        return (self.images / name).with_stem(Path(name).stem + language)

    def address(self, file: Path) -> str:
        if (link := self.link) is not None:
            prefix = link if "{{" in link else quote(link, "/:%@~+=&?")  # Liquid's {{ site.baseurl }} stays as it is
            return (prefix if not prefix or prefix.endswith("/") else prefix + "/") + quote(file.name)
        if self.site and not self.out and self.site.serves(file):
            return quote("/" + relative(file, self.site.static))
        return quote(relative(file, self.illustrated.parent))

    def check(self) -> None:
        site = site_of(self.out) if self.out else self.site
        if site and self.out and site.publishes(self.out.resolve()):
            advice = f"Use illustrate.py {shlex.quote(str(self.article))} --in-place, or an --out outside the site"
            raise Refusal(f"{self.out}: {site.generator} would publish the copy and its page here. {advice}")
        is_unseen = site and not self.out and not self.in_bundle(self.images) and not site.serves(self.images)
        if site and is_unseen and self.link is None:
            raise Refusal(f"{self.images}: {site.generator} does not publish it; give another --images, or --link")

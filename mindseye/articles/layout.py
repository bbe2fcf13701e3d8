"""Where an article's files go, and how its pictures are addressed. A site generator must see only the pictures."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from mindseye.articles.article import PLAIN
from mindseye.articles.pictures import is_ours
from mindseye.articles.settings import read_settings
from mindseye.articles.sites import Site, site_of, upwards, vault_of
from mindseye.console import Refusal
from mindseye.formats.files import relative

PRIVATE = ".mindseye"  # generators and Obsidian pass over a name that begins with a dot


def followed(article: Path) -> Path:
    """A link that leads into a site or a vault from outside stands for the file that is in there."""
    for where in (site_of, vault_of):
        if where(article.parent):
            return article
        if where(article.resolve().parent):
            return article.resolve()
    return article


@dataclass(frozen=True)
class Layout:
    article: Path
    out: Path | None = None  # the copy's folder. None means in place
    given_images: Path | None = None
    link: str | None = None
    earlier: frozenset[str] = frozenset()  # from upgrade.py: the stems of the pictures that 0.1 or 0.2 made for it
    carried: str | None = None  # from upgrade.py: the source with the lines of such a version's copy

    @cached_property
    def site(self) -> Site | None:
        return site_of(self.article.parent)

    @cached_property
    def vault(self) -> Path | None:
        return vault_of(self.article.parent)

    @property
    def root(self) -> Path:
        """The site, else the Obsidian vault, else the article's folder."""
        return self.site.root if self.site else self.vault or upwards(self.article.parent)[0]

    def file(self, ending: str) -> Path:
        return (self.out or self.article.parent) / f"{self.article.stem}.{ending}"

    def private(self, ending: str) -> Path:
        below_root = upwards(self.article.parent)[0].relative_to(self.root)
        folder = self.out / PRIVATE if self.out else self.root / PRIVATE / below_root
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

    @cached_property
    def images(self) -> Path:
        if self.given_images or self.out or not self.site:
            return (self.given_images or self.file("pictures")).resolve()
        own = ("assets/images/" if self.site.generator == "Jekyll" else "images/") + self.article.stem.lstrip("_.")
        return beside if self.in_bundle(beside := self.article.parent.resolve()) else self.site.static / own

    def picture(self, name: str) -> Path:
        """Beside index.en.md it is NAME.en.jpg, or Hugo would give it to the site's first language alone."""
        language = Path(self.article.stem).suffix if self.in_bundle(self.images) else ""
        return (self.images / name).with_stem(Path(name).stem + language)

    def our_pictures(self) -> list[str]:
        """The names of those in its folder."""
        return sorted(file.name for file in self.images.glob("*") if is_ours(file.name, self.earlier))

    def address(self, file: Path) -> str:
        if (link := self.link) is not None:
            prefix = link if "{{" in link else quote(link, "/:%@~+=&?")  # Liquid's {{ site.baseurl }} stays as it is
            return (prefix if not prefix or prefix.endswith("/") else prefix + "/") + quote(file.name)
        if self.site and not self.out and self.site.serves(file):
            return quote("/" + file.relative_to(self.site.static).as_posix())
        return quote(relative(file, self.illustrated.parent))

    @cached_property
    def bases(self) -> list[Path]:
        """The folders that an address may start from. Nothing is searched."""
        bases = [self.article.parent, self.illustrated.parent, self.site.static if self.site else self.root]
        if self.vault:
            attachments = ""
            with suppress(OSError, Refusal):  # only the page needs it
                attachments = read_settings([self.vault / ".obsidian/app.json"]).get("attachmentfolderpath", "")
            start = self.article.parent if attachments.startswith("./") else self.vault
            bases += [start / attachments.lstrip("/"), self.images]
        return bases

    def find(self, address: str) -> Path | None:
        """The file that an address leads to. One of the writer's must lie in the article's folder, site or vault."""
        path = re.split("[?#]", address)[0].lstrip("/")
        files = [base / path for base in self.bases]
        if not is_ours(path, self.earlier):
            allowed = (self.root.resolve(), self.article.parent.resolve())
            files = [file for file in files if any(map(file.resolve().is_relative_to, allowed))]
        elif self.link is not None or Path(path).parent.name == self.images.name:  # after a prefix from --link
            files.append(self.images / Path(path).name)
        return next(filter(Path.is_file, files), None)

    def check(self) -> None:
        if self.out:
            self.must_be_outside_sites("--out", self.out)
            self.must_be_outside_sites("--images", self.images)
        elif self.site and self.link is None and not (self.in_bundle(self.images) or self.site.serves(self.images)):
            raise Refusal(f"{self.images}: {self.site.generator} does not publish it; give another --images, or --link")

    def must_be_outside_sites(self, flag: str, folder: Path) -> None:
        for site in (self.site, site_of(folder), site_of(folder.resolve())):
            if site and site.may_publish(folder):
                advice = f"Use illustrate.py {shlex.quote(str(self.article))} --in-place, or an {flag} outside the site"
                raise Refusal(f"{folder}: {site.generator} may publish a copy that lies here. {advice}")

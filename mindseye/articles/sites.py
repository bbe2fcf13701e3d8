"""Which site or Obsidian vault a folder belongs to. Only the folders above it are looked at."""

import os
from dataclasses import dataclass
from pathlib import Path

from mindseye.articles.settings import read_settings

CONFIGS = [f"{name}.{end}" for name in ("hugo", "config") for end in ("toml", "yaml", "yml", "json")]
HUGO = [*CONFIGS, *(f"config/_default/{name}" for name in CONFIGS)]
JEKYLL = ["_config.yml", "_config.yaml", "_config.toml"]  # and Hexo


def upwards(path: Path) -> list[Path]:
    """A path and the folders above it, as it was typed. No link is followed."""
    typed = Path(os.path.abspath(path))
    return [typed, *typed.parents]


@dataclass(frozen=True)
class Site:
    generator: str
    root: Path
    static: Path  # the folder that the address / stands for

    def serves(self, path: Path) -> bool:
        """Is it copied to the site as it is? Jekyll and Hexo pass over a name that begins with _ or a dot."""
        if not path.is_relative_to(self.static):
            return False
        return self.generator == "Hugo" or not any(part[0] in "_." for part in path.relative_to(self.static).parts)

    def may_publish(self, path: Path) -> bool:
        """All of the site's folder may be, apart from hidden folders at its top. A link counts at both of its ends."""
        for one in [*upwards(path), *upwards(path.resolve())]:
            if one.parent.resolve() == self.root.resolve() and not one.name.startswith("."):
                return True
        return path.resolve() == self.root.resolve() or self.serves(path.resolve())


def site_of(folder: Path) -> Site | None:
    for root in upwards(folder):
        hugo, jekyll = ([root / name for name in names if (root / name).is_file()] for names in (HUGO, JEKYLL))
        has_content = (root / "content").is_dir() and (hugo or (root / "config/_default").is_dir())
        if has_content or any(file.stem == "hugo" for file in hugo):  # many programs have a config.toml
            return Site("Hugo", root, (root / (read_settings(hugo).get("staticdir") or "static")).resolve())
        if jekyll:
            settings = read_settings([*jekyll, *root.glob("package.json")])
            if "hexo" in settings or "source_dir" in settings:
                return Site("Hexo", root, (root / (settings.get("source_dir") or "source")).resolve())
            return Site("Jekyll", root, (root / read_settings(jekyll).get("source", "")).resolve())
    plain = [root for root in upwards(folder) if (root / "_posts").is_dir()]  # Jekyll needs no config
    return Site("Jekyll", plain[0], plain[0].resolve()) if plain else None


def vault_of(folder: Path) -> Path | None:
    return next((root for root in upwards(folder) if (root / ".obsidian").is_dir()), None)

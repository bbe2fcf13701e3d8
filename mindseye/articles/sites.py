"""Which site an article belongs to, and what its generator publishes."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

CONFIGS = [f"{name}.{end}" for name in ("hugo", "config") for end in ("toml", "yaml", "yml", "json")]
HUGO = [*CONFIGS, *(f"config/_default/{name}" for name in CONFIGS)]
JEKYLL = ["_config.yml", "_config.yaml", "_config.toml"]  # and Hexo
FOLDERS = {  # the settings that name what is served as it is, and what is built
    "Hugo": {"staticDir": "static", "publishDir": "public"},
    "Hexo": {"source_dir": "source", "public_dir": "public"},
    "Jekyll": {"source": ".", "destination": "_site"},
}


def setting(text: str, name: str) -> str:
    """A value from front matter or a site's configuration, in YAML, TOML or JSON. The least indented counts."""
    found = re.findall(rf"""(?im)^([ \t{{]*)"?{name}"? *[:=] *(?:\[?"([^"\n]+)"|\[?'([^'\n]+)'|([^#\n|>]+))""", text)
    return "".join(min(found, key=lambda parts: len(parts[0]))[1:]).strip(" \t\r,") if found else ""


@dataclass(frozen=True)
class Site:
    generator: str
    root: Path
    static: Path  # the folder that the address / stands for
    built: Path
    config: str

    def serves(self, path: Path) -> bool:
        """Is it copied to the site as it is? Jekyll and Hexo pass over a name that begins with _ or a dot."""
        if not path.is_relative_to(self.static):
            return False
        return self.generator == "Hugo" or not any(part[0] in "_." for part in path.relative_to(self.static).parts)

    def publishes(self, path: Path) -> bool:
        """What it serves, what it has built, and what lies among the posts or in another collection."""
        kinds = ["posts", "drafts", *re.findall(r"(?m)^[ -]+(\w+):? *$", self.config)]
        among = [self.root / "content"] if self.generator == "Hugo" else [self.static / f"_{one}" for one in kinds]
        return self.serves(path) or any(map(path.is_relative_to, [self.built, *among]))

    def withholds(self, article: Path, front_matter: str) -> bool:
        """Is the article a draft, or dated after today?"""
        is_marked = setting(front_matter, "draft").lower() in ("true", "yes")
        is_unpublished = setting(front_matter, "published").lower() in ("false", "no")
        dated = setting(front_matter, "publishDate") or setting(front_matter, "date") or article.name
        day = re.match(r"\d{4}-\d\d-\d\d", dated)
        is_early = bool(day and day.group() > date.today().isoformat()) and self.generator != "Hexo"
        return is_marked or is_unpublished or is_early or "_drafts" in article.resolve().relative_to(self.root).parts


def site_of(folder: Path) -> Site | None:
    roots = (folder.resolve(), *folder.resolve().parents)
    for root in roots:
        files = [name for name in (*HUGO, *JEKYLL, "package.json") if (root / name).is_file()]
        config = "\n".join((root / name).read_text("utf-8-sig", "replace") for name in files)
        is_hugo = (root / "content").is_dir() and (set(files) & set(HUGO) or (root / "config/_default").is_dir())
        if is_hugo or set(files) & set(JEKYLL):
            generator = "Hugo" if is_hugo else "Hexo" if '"hexo"' in config or "\nsource_dir:" in config else "Jekyll"
            static, built = (root / (setting(config, key) or usual) for key, usual in FOLDERS[generator].items())
            return Site(generator, root, static.resolve(), built.resolve(), config)
    plain = [root for root in roots if (root / "_posts").is_dir()]  # Jekyll needs no config
    return Site("Jekyll", plain[0], plain[0], plain[0] / "_site", "") if plain else None

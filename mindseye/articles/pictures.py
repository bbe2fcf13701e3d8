"""Our pictures, which are known by their names. Once a file is written it is the writer's, and is never touched."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from mindseye.articles.article import Article, Passage
from mindseye.articles.masking import ENDINGS
from mindseye.formats.files import digest, whole

ADDRESS = re.compile(r"""[^\s()[\]<>"'=|?#,}]+""")
NAME = re.compile(rf"([^.]+)(?:\.[\w-]+)?\.(?:{ENDINGS})")  # in a Hugo bundle, a language may follow the stem
# Versions 0.1 and 0.2 wrote words-1a2b3c4d.jpg and STEM.pictures/0123456789abcdef.png.
EARLIER = re.compile(
    r"(?:^|/)(?:(?:[a-z0-9]+-){0,6}(?=\d*[a-f])[0-9a-f]{8}|(?<=pictures/)[0-9a-f]{16})(?:\.[\w-]+)?\.(?:png|jpg)$"
)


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


def stem_of(address: str) -> str:
    """Empty unless it ends in a picture's name."""
    found = NAME.fullmatch(address.rpartition("/")[2])
    return found[1] if found else ""


def is_ours(address: str, earlier: frozenset[str] = frozenset()) -> bool:
    """`earlier` has the stems that an earlier version noted for the article."""
    stem = stem_of(address)
    return stem in earlier or (len(stem) == 12 and stem[8:] == digest(stem[:8])[:4])


def addresses_in(article: Article, earlier: frozenset[str]) -> dict[str, int]:
    """The address of each picture of ours, with its line. Hidden text counts like any other."""
    found: dict[str, int] = {}
    for number, line in enumerate(article.lines):
        for address in ADDRESS.findall(line):
            if is_ours(address, earlier) or ("![" in line and EARLIER.search(address)):
                found.setdefault(unquote(address), number)
    return found


def put(file: Path, content: bytes) -> None:
    """A file that is there is never replaced: the writer may have cropped it."""
    if not file.exists():
        with whole(file) as draft:
            draft.write_bytes(content)

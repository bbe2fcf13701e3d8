"""Illustrate an article, with pictures that are drawn for it or with your own photographs.

    python illustrate.py article.md
    python illustrate.py article.md --photos holiday/
    python illustrate.py content/posts/boat/index.md --in-place

Reads Markdown or plain text. Writes beside it, or in --out:

    STEM.illustrated.md     a copy of the article with picture lines added
    STEM.illustrated.html   the same as one self-contained page
    STEM.pictures/          the pictures

With --in-place the lines go into the article itself, and are yours from then on: edit, move or delete them. A marker,
<!-- picture: words, or a photograph's name -->, becomes a picture on the next run. No flag is remembered.
"""

import codecs
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from mindseye.articles import choosing, drawn, found, upgrade
from mindseye.articles.article import Article, Passage, marker_line, picture_line, read_source
from mindseye.articles.layout import PRIVATE, Layout
from mindseye.articles.page import article_page
from mindseye.articles.shelf import Picture, Shelf
from mindseye.articles.sites import site_of
from mindseye.console import Refusal, say
from mindseye.formats.files import digest, file_digest, locked, relative, write_lines, write_text
from mindseye.formats.text import parse_json
from mindseye.stage import cli
from mindseye.stage.options import (
    BatchSize,
    Count,
    Device,
    Keep,
    Natural,
    NonNegative,
    Precision,
    PresetName,
    check_ranges,
    declared,
    width_and_height,
)  # fmt: skip

import msgspec
from tyro.conf import Positional


@dataclass(frozen=True)
class Options:
    article: Positional[Path]
    """Markdown (.md, .mdx, .qmd and the like), or plain text (.txt)."""
    out: Path | None = None
    """The folder to write in. Default: the article's."""
    pictures: Natural | None = None
    """Add pictures until there are this many. Default: 3 for 1,000 words, if the article has none and no marker."""
    photos: Path | None = None
    """Choose among the photographs in this folder, and draw nothing. They are only read."""
    draw: bool = True
    """--no-draw writes markers instead of pictures, so that you can read and edit the plan."""
    in_place: bool = False
    """Write into the article itself. Use it inside a Hugo, Jekyll or Hexo site."""
    images: Path | None = None
    """The folder that the pictures go in. Default: STEM.pictures; in a site, one that is published."""
    link: str | None = None
    """What comes before a picture's name in its address, such as /images/boat. Default: what reaches --images."""
    style: str = ""
    """One look for all the pictures, such as "pencil sketch"."""
    size: str | None = None
    """WIDTHxHEIGHT in pixels, such as 768x512. Default: 512x512; 64x64 for pocket; any other --renderer's own."""
    models: PresetName = "laptop"
    """laptop and paper use Stable Diffusion. pocket draws pictograms, in seconds."""
    method: Literal["scene", "zero-shot", "truncate"] = "scene"
    """How a passage becomes a prompt: see wit_images.py."""
    llm: str | None = None
    """A causal language model by hub name or folder, instead of the preset's."""
    sbert: str | None = None
    """The sentence encoder that chooses among passages and prompts, instead of the preset's."""
    renderer: str | None = None
    """A diffusers pipeline by hub name or folder, or ofa, instead of the preset's."""
    steps: Count | None = None
    """Denoising steps. Default: the renderer's own, which is printed: 4 for laptop, 50 for paper, 8 for pocket."""
    guidance: NonNegative | None = None
    """How closely a picture follows its prompt. Default: the renderer's own: 8 for laptop, 7.5 for paper."""
    best_of: Count | None = None
    """Draw this many for each passage, and keep the one that CLIP finds nearest to its prompt."""
    clip: str | None = None
    """The CLIP that chooses pictures and photographs, instead of the preset's."""
    captioner: str | None = None
    """The model that writes alt text for a photograph with no caption of its own, instead of the preset's."""
    seed: Natural = 0
    """Another seed gives a marker another take; with --photos, the next best photograph."""
    precision: Precision = "auto"
    """auto is half precision where the hardware gains from it. Try float32 if pictures come out black."""
    batch_size: BatchSize | None = None
    """Pictures at a time. Default: 2 for laptop, 4 for paper, 8 for pocket; 32 photographs."""
    device: Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    keep: Keep = False

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.size:
            width_and_height(self.size)
        for option in declared(self):
            if self.photos and option.name in drawn.FOR_PROMPTS + drawn.FOR_PICTURES and option.value != option.default:
                raise Refusal(f"{option.flag} is for drawing, and --photos draws nothing")


# ---- What is added

Plan = list[tuple[Passage, str]]  # places, each with a prompt or a photograph's name
NO_MATTER = ("article", "out", "photos", "batch_size", "device", "keep")  # to what a copy holds


def plan(options: Options, article: Article, shelf: Shelf, photos: found.Folder | None) -> Plan:
    """Every marker gets a picture, and then passages until there are enough. If none does, no model is loaded."""
    passages = article.passages()
    marked = article.marked(passages)
    there = len(marked) + len({*shelf.named, *upgrade.STEM.findall(shelf.text)})
    if not passages and not there:
        raise Refusal(f"{article.path}: has no paragraph of prose to illustrate")
    usual = 0 if there else choosing.usual_count(passages)  # so a line or a marker that was deleted stays deleted
    more = max(0, (usual if options.pictures is None else options.pictures) - there)
    if not marked and not more:
        return []
    if not photos and (named := [place for place in marked if place.names_a_file]):
        raise Refusal(f"{article.path}, line {named[0].line + 1}: give --photos the folder that has {named[0].wish}")
    planned = photos.plan(article, marked, more, shelf.had()) if photos else drawn.plan(options, article, marked, more)
    if len(planned) < len(marked) + (more if options.pictures else 0):
        say(f"{photos.path} has too few photographs left" if photos else f"{article.path} has too few paragraphs left")
    return sorted(planned, key=lambda one: one[0].line)


def make(options: Options, planned: Plan, shelf: Shelf, photos: found.Folder | None) -> tuple[Plan, list[Picture]]:
    """The line for each place, and the pictures that they show. Nothing is written yet."""
    layout = shelf.layout
    if not planned or not options.draw:
        return [(place, marker_line(words, layout.article)) for place, words in planned if words != place.wish], []
    pictures = photos.make(planned) if photos else drawn.make(options, planned, shelf.had())
    return [(one.place, picture_line(one.alt, layout.address(layout.picture(one.name)))) for one in pictures], pictures


# ---- What is written


def text_digest(content: bytes) -> str:
    return digest(content.decode(errors="replace").splitlines())  # git may change the line ends


class Copy:
    """A receipt beside its pictures tells what we wrote from what the writer has edited."""

    def __init__(self, shelf: Shelf, made_from: str, vouched: list[str]) -> None:
        layout, self.made_from = shelf.layout, made_from
        self.files = (layout.illustrated, layout.file("illustrated.html"))
        self.receipt = layout.file("pictures/written.json")
        self.owner = digest(relative(layout.article, layout.illustrated.parent))  # two articles may have one name
        noted: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):  # a damaged receipt vouches for nothing, like a lost one
            noted = msgspec.convert(parse_json(self.receipt.read_bytes()), dict[str, str | list[str]])
        self.written = noted.get(self.owner, [])
        self.vouched = [*vouched, text_digest(layout.article.read_bytes())]  # it may have been put over the source
        is_whole = self.files[0].exists() and {*noted.get("pictures", [])} <= {home.name for home in shelf.lying}
        self.is_current = noted.get("made_from") == made_from and is_whole
        if noted:  # without a receipt, a copy may still turn out to be just what this run makes
            self.must_be_ours([])

    def must_be_ours(self, new: list[str]) -> None:
        for file in filter(Path.exists, self.files):
            if not {text_digest(file.read_bytes()), file_digest(file)} & {*self.written, *self.vouched, *new}:
                advice = "move it away, or choose another --out"
                raise Refusal(f"{file}: edited by hand, or made from another article; {advice}")

    def write(self, texts: tuple[str, str], pictures: list[str]) -> None:
        """The receipt goes first and vouches for both the old files and the new, so that a kill strands neither."""
        self.must_be_ours(new := [text_digest(text.encode()) for text in texts])
        write_text(self.receipt, json.dumps({self.owner: self.written + new}))
        for file, text in zip(self.files, texts, strict=True):
            write_text(file, text)
        write_text(self.receipt, json.dumps({self.owner: new, "made_from": self.made_from, "pictures": pictures}))


def report(shelf: Shelf, lines: Plan, pictures: list[Picture], moves: dict[Path, Path]) -> None:
    for one in pictures:
        origin = "" if one.prompt.endswith(one.alt) else f" from {one.prompt}"
        say(f"Added {shelf.layout.picture(one.name).name}{origin}: {one.alt}")
    for file, target in moves.items():
        say(f"Moved {relative(file, Path())} to {relative(target.parent, Path())}")
    if shelf.named and shelf.place(shelf.layout.images) != shelf.layout.images:
        say(f"The article is not published yet, so its pictures wait in {shelf.waiting}. When it is, run this again.")
    added = f"{len(pictures)} pictures" if pictures or not lines else f"{len(lines)} markers"
    withdrawn = sum(target.is_relative_to(shelf.withdrawn) for target in moves.values())
    say(f"{shelf.layout.illustrated}: added {added}, withdrew {withdrawn}")


def illustrate(options: Options, layout: Layout, earlier: upgrade.Earlier) -> bool:
    """False, with nothing written, if the writer saved the article in the meantime."""
    source, saved = read_source(layout.article), layout.article.read_bytes()
    if not layout.out and source.encode() != saved.removeprefix(codecs.BOM_UTF8):
        raise Refusal(f"{layout.article}: --in-place needs UTF-8, so that nothing else in it changes; save it as that")
    article = Article(source, layout.article)
    if earlier.places:
        article = earlier.carried(article, layout)
    if article.unclosed is not None:
        say(f"{article.path}, line {article.unclosed + 1}: a comment opens and never closes, so the rest is left out")
    shelf = Shelf(layout, article, earlier.stems)
    photos = found.Folder(options, shelf) if options.photos else None
    flags = {name: value for name, value in vars(options).items() if name not in NO_MATTER}
    made_from = digest(article.text, flags, photos and photos.marks, earlier.is_due)
    copy = Copy(shelf, made_from, earlier.record.get("written", [])) if layout.out else None
    if is_current := bool(copy and copy.is_current):
        article = Article(read_source(layout.illustrated), layout.article)

    planned = [] if is_current or earlier.is_due else plan(options, article, shelf, photos)
    lines, pictures = make(options, planned, shelf, photos)
    if layout.article.read_bytes() != saved:
        return False

    for one in pictures:
        shelf.put(layout.picture(one.name), one.content)
    earlier.bring_pictures(shelf)
    article = Article(article.with_lines(lines), layout.article) if lines else article
    shelf, moves = Shelf(layout, article, earlier.stems), {}
    if copy:
        index = [{"id": one.name[:8], "prompt": one.prompt, "file": one.name, "alt": one.alt} for one in pictures]
        copy.write((article.source, article_page(article, shelf)), [home.name for home in shelf.shown])
        if not is_current:
            write_lines(layout.file("pictures/index.jsonl"), [one for one in earlier.places if "file" in one] + index)
    else:
        if article.source != source:
            write_text(layout.article, saved.decode().removesuffix(source) + article.source)  # with its byte-order mark
        moves = shelf.settle()
    earlier.finish(layout)
    page = copy.files[1] if copy and not photos else layout.private("preview.html")
    if photos or not copy:
        unused = photos.unused(article) if photos else {}
        write_text(page, article_page(article, shelf, unused))
        write_text((layout.out or layout.root) / PRIVATE / ".gitignore", "withdrawn/\n*.preview.html\n")
    say(f"To see it, open {relative(page, Path())}")
    report(shelf, lines, pictures, moves)
    return True


def main(options: Options) -> None:
    options.article.stat()  # a missing file is the first thing to say
    folder = options.article.parent
    layout = Layout(options.article, site_of(folder), options.out or folder, options.images, options.link)
    if options.out and options.in_place:
        raise Refusal("--in-place writes into the article, and --out a copy of it; give one of them")
    earlier = upgrade.Earlier(layout)
    if options.in_place or (earlier.is_due and earlier.was_in_place):
        layout = replace(layout, out=None)
    layout.check()
    with locked(layout.illustrated):
        while not illustrate(options, layout, earlier):
            say("The article was saved during this run, so it is read again.")


if __name__ == "__main__":
    cli.run(Options, main)

"""Illustrate an article, with pictures that are drawn for it or with your own photographs.

    python illustrate.py article.md
    python illustrate.py article.md --photos holiday/
    python illustrate.py content/posts/boat/index.md --in-place

Reads Markdown or plain text. Writes beside it, or in --out:

    STEM.illustrated.md     a copy of the article with picture lines added
    STEM.illustrated.html   the same as one self-contained page
    STEM.pictures/          the pictures

With --in-place the lines go into the article itself, and are yours from then on: edit, move or delete them. A marker,
<!-- picture: words, or a photograph's name -->, becomes a picture on the next run. With --photos as well, a run
proposes photographs as such markers, and the next run puts them in. No file is moved or deleted, and no flag is
remembered.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mindseye.articles import choosing, drawn, found, upgrade
from mindseye.articles.article import Article, Passage, marker_line, picture_line, read_source
from mindseye.articles.layout import PRIVATE, Layout, followed
from mindseye.articles.page import article_page
from mindseye.articles.pictures import Picture, addresses_in, is_ours, put, stem_of
from mindseye.articles.saving import Copy, Original, SavedMeanwhile
from mindseye.console import Refusal, say
from mindseye.formats.files import digest, locked, relative, write_lines, write_text
from mindseye.stage import cli
from mindseye.stage import options as flag

from tyro.conf import Positional

# ---- What is added

Plan = list[tuple[Passage, str]]  # places, each with a prompt or a photograph's name
NO_MATTER = ("article", "out", "photos", "batch_size", "device", "keep")  # to what a copy holds


def plan(options: Options, layout: Layout, article: Article, photos: found.Folder | None) -> Plan:
    """Every marker gets a picture, and then passages until there are enough. If none does, no model is loaded."""
    if article.unclosed is not None:
        say(f"{article.path}, line {article.unclosed + 1}: a comment opens and never closes, so the rest is left out")
    passages, ours = article.passages(), addresses_in(article, layout.earlier)
    marked = article.marked(passages)
    there = len(marked) + len({stem_of(address) for address in ours})
    if not passages and not there:
        raise Refusal(f"{article.path}: has no paragraph of prose to illustrate")
    usual = 0 if there else choosing.usual_count(passages)  # so a line or a marker that was deleted stays deleted
    more = max(0, (usual if options.pictures is None else options.pictures) - there)
    if not marked and not more:
        return []
    if photos:
        planned = photos.plan(article, marked, more, [*filter(None, map(layout.find, ours))])
    elif named := [place for place in marked if place.names_a_file]:
        raise Refusal(f"{article.path}, line {named[0].line + 1}: give --photos the folder that has {named[0].wish}")
    else:
        planned = drawn.plan(options, article, marked, more)
    if len(planned) < len(marked) + (more if options.pictures else 0):
        say(f"{photos.path} has too few photographs left" if photos else f"{article.path} has too few paragraphs left")
    return sorted(planned, key=lambda one: one[0].line)


def becomes_picture(options: Options, place: Passage) -> bool:
    """A photograph enters the article itself only when a marker names it, so the writer could see it first."""
    if options.in_place and options.photos:
        return options.draw and place.names_a_file
    return options.draw


def illustrated(
    options: Options, layout: Layout, article: Article, photos: found.Folder | None
) -> tuple[Article, list[Picture]]:
    """The article with its new lines and markers, and the new pictures. Nothing is written yet."""
    planned = plan(options, layout, article, photos)
    due = [(place, words) for place, words in planned if becomes_picture(options, place)]
    pictures = photos.make(due) if photos else drawn.make(options, due, addresses_in(article, layout.earlier))
    lines = [(one.place, picture_line(one.alt, layout.address(layout.picture(one.name)))) for one in pictures]
    for place, words in planned:
        if not becomes_picture(options, place) and words != place.wish:
            lines.append((place, marker_line(words, article.path)))
    return Article(article.with_lines(lines), article.path) if lines else article, pictures


# ---- What is written


def write_preview(layout: Layout, article: Article, pictures: list[Picture], photos: found.Folder | None) -> Path:
    """It shows each photograph that a marker names in that marker's place, and ends with the unused ones."""
    pending: dict[str, bytes | Path] = {layout.picture(one.name).name: one.content for one in pictures}
    unused = {}
    if photos:
        article, proposed = photos.in_their_places(article)
        pending, unused = pending | proposed, photos.unused(article)
    if not (ignored := (layout.out or layout.root) / PRIVATE / ".gitignore").exists():
        write_text(ignored, "*.preview.html\n")
    write_text(preview := layout.private("preview.html"), article_page(article, layout, pending, unused))
    return preview


def add_in_place(options: Options, layout: Layout, photos: found.Folder | None) -> None:
    """The article is written last. So after a full disk or a kill, the next run makes the same choices."""
    original = Original(layout)
    article, pictures = illustrated(options, layout, original.article, photos)
    preview = write_preview(layout, article, pictures, photos)
    original.must_be_unchanged()  # before a picture enters the site: its marker may be gone
    for one in pictures:
        put(layout.picture(one.name), one.content)
    original.write(article.source)
    report(layout, article, pictures, preview)


def write_copy(options: Options, layout: Layout, photos: found.Folder | None) -> None:
    """A copy follows from the source and the flags alone, so it is made again only when those change."""
    source = Article(layout.carried or read_source(layout.article), layout.article)
    flags = {name: value for name, value in vars(options).items() if name not in NO_MATTER}
    made_from = digest(source.text, flags, photos and photos.marks, False)  # stored receipts were made with the False
    copy = Copy(layout, made_from)
    pictures: list[Picture] = []
    if copy.is_current:
        article = Article(read_source(layout.illustrated), layout.article)
    else:
        article, pictures = illustrated(options, layout, source, photos)
    for one in pictures:
        put(layout.picture(one.name), one.content)
    page = copy.write(article)
    if not copy.is_current:
        index = [{"id": one.name[:8], "prompt": one.prompt, "file": one.name, "alt": one.alt} for one in pictures]
        write_lines(layout.file("pictures/index.jsonl"), index)
    report(layout, article, pictures, write_preview(layout, article, [], photos) if photos else page)


def report(layout: Layout, article: Article, pictures: list[Picture], page: Path) -> None:
    for one in pictures:
        origin = "" if one.prompt.endswith(one.alt) else f" from {one.prompt}"
        say(f"Added {layout.picture(one.name).name}{origin}: {one.alt}")
    waiting = article.marked(article.passages()) if article.markers else []
    for place in waiting:
        say(f"Line {place.line + 1} has a marker for {place.wish or 'a picture'}")
    say(f"{layout.illustrated}: added {len(pictures)} pictures. To see it, open {relative(page, Path())}")
    if waiting and not layout.out:
        say("Move, change or delete the markers as you like. The next run puts their pictures in.")
    report_strays(layout, article)


def report_strays(layout: Layout, article: Article) -> None:
    """No file is ever taken away, so the writer is told where the folder and the article differ."""
    visible = "\n".join([article.front_matter, *article.body])
    unshown = [name for name in layout.our_pictures() if name not in visible]
    if unshown:
        names = ", ".join(f"{name} (in hidden text)" if name in article.text else name for name in unshown)
        folder = relative(layout.images, Path())
        say(f"{folder} has pictures of ours that this article does not show, though another may: {names}")
    for address, line in addresses_in(article, layout.earlier).items():
        if is_ours(address, layout.earlier) and "//" not in address and not layout.find(address):
            say(f"{layout.illustrated}, line {line + 1}: the file {address} is missing")


@dataclass(frozen=True)
class Options:
    article: Positional[Path]
    """Markdown (.md, .mdx, .qmd and the like), or plain text (.txt)."""
    out: Path | None = None
    """The folder to write in. Default: the article's."""
    pictures: flag.Natural | None = None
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
    models: flag.PresetName = "laptop"
    """laptop and paper use Stable Diffusion. pocket draws pictograms, in seconds."""
    method: Literal["scene", "zero-shot", "truncate"] = "scene"
    """How a passage becomes a prompt: see wit_images.py."""
    llm: str | None = None
    """A causal language model by hub name or folder, instead of the preset's."""
    sbert: str | None = None
    """The sentence encoder that chooses among passages and prompts, instead of the preset's."""
    renderer: str | None = None
    """A diffusers pipeline by hub name or folder, or ofa, instead of the preset's."""
    steps: flag.Count | None = None
    """Denoising steps. Default: the renderer's own, which is printed: 4 for laptop, 50 for paper, 8 for pocket."""
    guidance: flag.NonNegative | None = None
    """How closely a picture follows its prompt. Default: the renderer's own: 8 for laptop, 7.5 for paper."""
    best_of: flag.Count | None = None
    """Draw this many for each passage, and keep the one that CLIP finds nearest to its prompt."""
    clip: str | None = None
    """The CLIP that chooses pictures and photographs, instead of the preset's."""
    captioner: str | None = None
    """The model that writes alt text for a photograph with no caption of its own, instead of the preset's."""
    seed: flag.Natural = 0
    """Another seed gives a marker another take; with --photos, the next best photograph."""
    precision: flag.Precision = "auto"
    """auto is half precision where the hardware gains from it. Try float32 if pictures come out black."""
    batch_size: flag.BatchSize | None = None
    """Pictures at a time. Default: 2 for laptop, 4 for paper, 8 for pocket; 32 photographs."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    keep: flag.Keep = False

    def __post_init__(self) -> None:
        flag.check_ranges(self)
        if self.out and self.in_place:
            raise Refusal("--in-place writes into the article, and --out a copy of it; give one of them")
        if self.size:
            flag.width_and_height(self.size)
        for option in flag.declared(self):
            if self.photos and option.name in drawn.FOR_PROMPTS + drawn.FOR_PICTURES and option.value != option.default:
                raise Refusal(f"{option.flag} is for drawing, and --photos draws nothing")


def main(options: Options) -> None:
    options.article.stat()  # a missing file is the first thing to say
    out = None if options.in_place else options.out or options.article.parent
    layout = upgrade.migrate(Layout(followed(options.article), out, options.images, options.link))
    if not layout:  # it was an article of version 0.1 or 0.2, and that is all for this run
        return
    layout.check()
    photos = found.Folder(options, layout) if options.photos else None
    with locked(layout.illustrated):
        if layout.out:
            return write_copy(options, layout, photos)
        while True:
            try:
                return add_in_place(options, layout, photos)
            except SavedMeanwhile:
                say("The article was saved during this run, so it is read again.")


if __name__ == "__main__":
    cli.run(Options, main)

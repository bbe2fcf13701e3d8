"""Illustrate an article, with pictures that are drawn for it or with your own photographs.

    python illustrate.py article.md
    python illustrate.py article.md --photos holiday/
    python illustrate.py content/posts/boat/index.md --in-place

Reads Markdown or plain text. Writes beside it, or in --out:

    STEM.illustrated.md     a copy of the article with picture lines added
    STEM.illustrated.html   the same as one self-contained page
    STEM.pictures/          the pictures. None is ever deleted or replaced
    STEM.prompts.txt        the settings, and what each picture shows: edit it and run the same command

With --in-place the picture lines go into the article itself, and the working files into a folder named .mindseye.
All flags but --out, --no-draw, --batch-size, --device and --keep are remembered, so the next run needs none of them.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mindseye.articles.draft import Draft
from mindseye.articles.layout import layout_of
from mindseye.console import say
from mindseye.formats.files import locked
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
)  # fmt: skip

from tyro.conf import Positional


@dataclass(frozen=True)
class Options:
    article: Positional[Path]
    """Markdown (.md, .mdx, .qmd and the like), or plain text (.txt)."""
    out: Path | None = None
    """The folder to write in. Default: the article's."""
    pictures: Count | None = None
    """How many. Default: 3 for 1,000 words, 10 for 10,000."""
    photos: Path | None = None
    """Choose among the photographs in this folder, and draw nothing. They are only read."""
    draw: bool = True
    """--no-draw writes only the prompts file, so that you can read it before any picture is made."""
    in_place: bool = False
    """Write the picture lines into the article itself. Use it inside a Hugo or Jekyll site."""
    images: Path | None = None
    """The folder that the pictures go in. Default: STEM.pictures; in a site, one that is published."""
    link: str | None = None
    """What comes before a picture's name in its address, such as /images/boat. Default: what reaches --images."""
    style: str | None = None
    """One look for all the pictures, such as "pencil sketch"."""
    size: str | None = None
    """WIDTHxHEIGHT in pixels, such as 768x512. Default: 512x512; 64x64 for pocket."""
    models: PresetName | None = None
    """laptop (the default) and paper use Stable Diffusion. pocket draws pictograms, in seconds."""
    method: Literal["scene", "zero-shot", "truncate"] | None = None
    """How a passage becomes a prompt: see wit_images.py. Default: scene."""
    llm: str | None = None
    """A causal language model by hub name or folder, instead of the preset's."""
    sbert: str | None = None
    """The sentence encoder that chooses among passages and prompts, instead of the preset's."""
    renderer: str | None = None
    """A diffusers pipeline by hub name or folder, or ofa, instead of the preset's."""
    steps: Count | None = None
    """Denoising steps. Default: 4 for laptop, 50 for paper, 8 for pocket, 1 for SD-Turbo."""
    guidance: NonNegative | None = None
    """How closely a picture follows its prompt. Default: 8 for laptop, 7.5 for paper, 1.5 for pocket, 0 for Turbo."""
    best_of: Count | None = None
    """Draw this many for each passage, and keep the one that CLIP finds nearest to its prompt."""
    clip: str | None = None
    """The CLIP that chooses pictures and photographs, instead of the preset's."""
    seed: Natural | None = None
    """Another seed gives other pictures. Default: 0."""
    precision: Precision | None = None
    """auto (the default) is half precision where the hardware gains from it. Try float32 if pictures come out black."""
    batch_size: BatchSize | None = None
    """Pictures at a time. Default: 2 for laptop, 4 for paper, 8 for pocket; 32 photographs."""
    device: Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    keep: Keep = False


def main(options: Options) -> None:
    check_ranges(options)
    layout = layout_of(options.article, options.out, options.in_place)
    with locked(layout.plan):
        while True:
            draft = Draft(layout, vars(options))  # the article, the prompts file, and what earlier runs made
            draft.choose()  # the places; with --photos, the photographs too
            draft.suggest()  # a prompt for each new place
            if options.draw:
                draft.make()  # the pictures that no earlier run has made
            if draft.write(with_pictures=options.draw):
                return
            say("The article or its prompts were saved during this run, so they are read again.")


if __name__ == "__main__":
    cli.run(Options, main)

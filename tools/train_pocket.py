"""Rebuild the pocket models in mindseye/pocket/, on the CPU.

    apt-get install fonts-noto-color-emoji wordnet-base
    python tools/train_pocket.py

The renderer is trained in pocket_renderer.py; CLIP and BLIP-2 in pocket_judges.py. Afterwards
`pytest -s tests/test_pocket.py` prints how well they do on sentences that were kept out of training.
"""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pocket_judges
import pocket_renderer
import torch
import tyro

Part = Literal["vae", "unet", "reader", "clip", "blip2"]


@dataclass
class Options:
    only: tuple[Part, ...] = ("vae", "unet", "clip", "blip2")
    """What to train. A new vae needs a new unet. After changing only cue words or sentences, reader is enough."""
    font: Path = Path("/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf")
    """Noto Color Emoji."""
    wordnet: Path = Path("/usr/share/wordnet")
    """The folder of WordNet's data.noun and data.verb."""


def main(options: Options) -> None:
    for part in options.only:
        random.seed(0)
        torch.manual_seed(0)
        if part == "vae":
            pocket_renderer.draw_glyphs(options.font)
            pocket_renderer.train_vae()
        elif part in ("unet", "reader"):
            states, labels = pocket_renderer.prompts(options.wordnet)
            unet = pocket_renderer.new_unet()
            subjects = pocket_renderer.train_reader(unet, states, labels)
            if part == "unet":
                pocket_renderer.train_unet(unet, states, subjects)
            else:
                pocket_renderer.replace_reader(unet)
        elif part == "clip":
            pocket_judges.train_clip()
        else:
            pocket_judges.train_blip2()


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))

"""Encode each row once, so that training never has to run a frozen encoder.

    v = CLIP(picture)            for iNLG: the picture as one vector
    T = TextEncoder(caption)     with --captions, for GILL: the states that its mapper learns to imitate

    python features.py pictures/ --out features.npy
    python features.py rows.jsonl --captions --out targets.npy

Reads a folder of pictures, or rows that have an image (or, with --captions, a reference). Writes an array with a line
a row. A row without a readable picture keeps its line, as zeros; the record names it, and later stages leave it out.
A picture that several rows have is encoded once.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mindseye.console import Batches, ahead, in_bytes, say
from mindseye.formats.records import Encoded
from mindseye.models.sources import Source
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.array import ArrayFile, pictures_of
from mindseye.stage.stage import Stage, staged
lazy from mindseye.formats.pictures import Unreadable, open_picture
lazy from mindseye.models.hardware import Hardware
lazy from mindseye.networks.clip import Clip
lazy from mindseye.networks.text_encoder import TextEncoder

from tyro.conf import Positional
lazy import numpy as np
lazy import torch
lazy from torch import Tensor


def preprocess(clip: Clip, picture: Path | str) -> Tensor | str:
    """(3, 224, 224). Where there is no picture, a string says why."""
    if isinstance(picture, str):
        return picture
    try:
        return clip.preprocess(open_picture(picture, at_least=672))  # a camera's JPEG need not be decoded in full
    except Unreadable as error:
        return str(error)


def encode_pictures(clip: Clip, decoded: list[Tensor | str]) -> list[np.ndarray | str]:
    pixels = [one for one in decoded if isinstance(one, Tensor)]
    # Not normalised: iNLG's mapper is given the vector's length too.
    v = iter(clip.pixels(torch.stack(pixels)).numpy() if pixels else [])  # (pictures, 512) for ViT-B/32
    return [one if isinstance(one, str) else next(v) for one in decoded]


def vectors(batches: Batches[Path | str], source: Source, hardware: Hardware) -> Iterator[list[np.ndarray | str]]:
    clip = Clip(source, hardware)
    for decoded in ahead(functools.partial(preprocess, clip), batches, hardware.threads):
        yield encode_pictures(clip, decoded)  # meanwhile, threads decode the next batch


def states(batches: Batches[str], source: Source, hardware: Hardware) -> Iterator[list[np.ndarray]]:
    """A state for every position, padding too: the renderer attends to all 77. Even in float16, WIT takes 43 GB."""
    encoder = TextEncoder(source, hardware.device)
    for captions in batches:
        yield list(encoder(captions).half().numpy())  # (captions, 77, 768) for Stable Diffusion 1.5


@dataclass(frozen=True)
class Options:
    source: Positional[Path]
    """A folder of pictures from render.py or retrieve.py, or rows (.jsonl)."""
    out: Path
    """The array (.npy)."""
    captions: bool = False
    """Encode each row's first reference with the renderer's text encoder."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the source was made with, else paper."""
    clip: flag.ModelName | None = None
    """An open_clip architecture, hub name or folder. Default: OpenAI's ViT-B/32, except for pocket."""
    renderer: flag.ModelName | None = None
    """With --captions: the diffusers pipeline whose text encoder is used."""
    batch_size: flag.BatchSize = 32
    """Rows at a time."""
    workers: flag.Speed[flag.Natural] | None = None
    """Threads that decode pictures. Default: one a core."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto looks at pictures in half precision where the hardware gains from it. Captions are read in float32."""
    keep: flag.Keep = False
    again: flag.Again = False


def for_inlg(options: Options, stage: Stage) -> None:
    pictures, record = pictures_of(stage, options.source)
    preset = stage.preset(options.models)
    source = stage.model("clip", options.clip or preset.clip)
    stage.runs_on(options.device, options.precision)
    if not stage.up_to_date():
        hardware = replace(stage.hardware, threads=options.workers or stage.hardware.threads)
        ArrayFile(stage, pictures, source).fill(vectors, hardware, options.batch_size, record)


def announce(out: Path, count: int, encoder: TextEncoder) -> Encoded:
    """Say what the states will take, and begin their record."""
    on_disk = count * math.prod(encoder.shape) * 2  # bytes, in float16
    say(f"{out}: {count:,} captions need {in_bytes(on_disk)} of disk")
    return Encoded(kind="captions", text_encoder=encoder.fingerprint())


def for_gill(options: Options, stage: Stage) -> None:
    captions = [row.references[0] for row in stage.rows(options.source, need=["references"])]
    preset = stage.preset(options.models)
    source = stage.model("renderer", options.renderer or preset.renderer)
    stage.runs_on(options.device)
    if not stage.up_to_date():
        record = announce(options.out, len(captions), TextEncoder(source))
        ArrayFile(stage, captions, source).fill(states, stage.hardware, options.batch_size, record)


@staged(writes="file")
def main(options: Options, stage: Stage) -> None:
    if options.captions:
        for_gill(options, stage)
    else:
        for_inlg(options, stage)


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

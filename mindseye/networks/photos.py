"""What CLIP sees in someone's photographs, and which of them are copies of one another."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mindseye.console import Batches, ahead
from mindseye.formats.folders import Photo
from mindseye.formats.pictures import Unreadable, open_picture, time_taken
from mindseye.models.hardware import Hardware
from mindseye.models.sources import Source
from mindseye.networks.clip import Clip

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

THREADS = min(8, os.process_cpu_count() or 1)  # that decode; each may hold 50 megapixels
SKETCH = 12  # pixels a side of the miniature by which a copy is known
Decoded = tuple[torch.Tensor, bytes, str | None]  # pixels for CLIP, the sketch, and when it was taken


@dataclass(frozen=True)
class Seen:
    vector: bytes  # not normalised
    sketch: bytes
    taken: str | None


@dataclass(frozen=True)
class Photos:
    paths: list[Path]
    digests: list[str]  # of their content
    features: np.ndarray  # (photographs, width), as CLIP gave them
    sketches: np.ndarray  # (photographs, SKETCH * SKETCH, 3)
    taken: list[str | None]

    @functools.cached_property
    def vectors(self) -> np.ndarray:
        """The same, each of length 1."""
        return F.normalize(torch.from_numpy(self.features)).numpy()

    @functools.cached_property
    def shading(self) -> np.ndarray:
        """Where each is lighter or darker than its mean, as a vector of length 1."""
        grey = self.sketches.mean(2, dtype=np.float32)
        grey -= grey.mean(1, keepdims=True)
        return grey / (np.linalg.norm(grey, axis=1, keepdims=True) + 1e-3)

    def alike(self, other: Photos, i: int) -> np.ndarray:
        """Which of these are photograph `i` of `other` again: resized, recoloured, trimmed, or the next of a burst."""
        content, layout = self.vectors @ other.vectors[i], self.shading @ other.shading[i]
        found = (layout > 0.98) | ((content > 0.92) & (layout > 0.6))
        for j in np.flatnonzero((content > 0.98) & ~found):  # a flat picture has no shading to go by
            found[j] = np.abs(self.sketches[j].astype(int) - other.sketches[i]).max() < 8
        return found


def decode(clip: Clip, path: Path) -> Decoded | str:
    """Where a file cannot be read, a string says why."""
    try:
        picture = open_picture(path, at_least=336)  # a large JPEG is decoded at down to an eighth of its size
    except Unreadable as error:
        return str(error).removeprefix(f"{path}: ")
    picture = picture.reduce(max(1, min(picture.size) // 448))
    sketch = picture.resize((SKETCH, SKETCH), Image.Resampling.BOX)
    return clip.preprocess(picture), sketch.tobytes(), time_taken(path)


def look(clip: Clip, decoded: list[Decoded | str]) -> list[Seen | str]:
    pixels = [one[0] for one in decoded if not isinstance(one, str)]
    vectors = iter(clip.pixels(torch.stack(pixels)).numpy() if pixels else [])
    return [one if isinstance(one, str) else Seen(next(vectors).tobytes(), *one[1:]) for one in decoded]


@dataclass
class LazyClip:
    """A CLIP that is loaded when it is first needed, which is never if all is known."""

    source: Source
    hardware: Hardware

    @functools.cached_property
    def clip(self) -> Clip:
        return Clip(self.source, self.hardware)


def photographs(batches: Batches[Photo], lazy_clip: LazyClip) -> Iterator[list[Seen | str]]:
    clip = lazy_clip.clip
    for decoded in ahead(lambda photo: decode(clip, photo.path), batches, THREADS):
        yield look(clip, decoded)

"""Around a lesson's `draw`: a seed for each row, the best of several pictures, and another try after a blank one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

from mindseye.console import needing_memory
from mindseye.formats.folders import BLACK, BLANKED, NAN
from mindseye.formats.rows import row_seed
from mindseye.models import load, sources
from mindseye.models.hardware import Hardware, release
from mindseye.models.quick_inference import speed_up_pipeline
from mindseye.models.sources import Source
from mindseye.networks.clip import Clip, best_of
lazy from mindseye.networks.ofa_pipeline import OFAPipeline

import numpy as np
from PIL import Image

TRIES = 3  # seeds that a row gets before it is marked

Draw = Callable[[Any, list[Any], list[int], dict[str, Any]], Any]  # (pipeline, prompts or states, seeds, sampling)


@dataclass(frozen=True)
class Renderer:
    """All that decides a picture, apart from its job."""

    source: Source
    sampling: dict[str, Any]  # the pipeline's steps, guidance and size
    seed: int
    best_of: int
    clip: Source | None  # it chooses the best
    hardware: Hardware
    is_rounded: bool  # its weights are stored in half precision, and it computes in float32
    batch_size: int = field(compare=False)


@dataclass(frozen=True)
class Job:
    id: str
    prompt: str
    title: str = ""  # these two are what the best of N is nearest to
    text: str = ""


@dataclass(frozen=True)
class Picture:
    image: Image.Image | None
    seed: int
    status: str = "ok"  # or why there is no image
    cut: bool = False  # the prompt was longer than the renderer reads


def checked(pixels: np.ndarray, seed: int, is_flagged: bool) -> Picture:
    """`pixels` are floats: once rounded to bytes, a NaN would pass for black."""
    if not np.isfinite(pixels).all():
        return Picture(None, seed, NAN)
    if is_flagged or not pixels.any():
        return Picture(None, seed, BLANKED if is_flagged else BLACK)
    return Picture(Image.fromarray((pixels * 255).round().astype(np.uint8)), seed)


class Painter:
    """A renderer, loaded."""

    def __init__(self, renderer: Renderer, draw: Draw) -> None:
        release()  # the LLM and the renderer are never in memory together
        self.renderer, self.draw = renderer, draw
        if sources.is_ofa(renderer.source.name):
            self.pipeline: Any = OFAPipeline(renderer.source, renderer.hardware)
        else:
            self.pipeline = load.pipeline(renderer.source, renderer.hardware)
            speed_up_pipeline(self.pipeline, renderer.hardware)
        self.clip = Clip(renderer.clip, Hardware(renderer.hardware.device)) if renderer.clip else None

    def from_prompts(self, jobs: list[Job]) -> list[Picture]:
        pictures = self.paint(jobs, {job.id: job.prompt for job in jobs})
        return [replace(picture, cut=self.cuts(job.prompt)) for job, picture in zip(jobs, pictures, strict=True)]

    def from_states(self, jobs: list[Job], states: dict[str, Any], was_cut: dict[str, bool]) -> list[Picture]:
        pictures = self.paint(jobs, states)
        return [replace(picture, cut=was_cut[job.id]) for job, picture in zip(jobs, pictures, strict=True)]

    def paint(self, jobs: list[Job], conditions: dict[str, Any]) -> list[Picture]:
        """`conditions` has each job's prompt or states, by id."""
        chosen: dict[str, Picture] = {}
        waiting, count = jobs, self.renderer.best_of
        for attempt in range(TRIES):
            offsets = range(attempt * count, (attempt + 1) * count)
            seeds = [row_seed(self.renderer.seed, job.id) + offset for job in waiting for offset in offsets]
            candidates = self.candidates([conditions[job.id] for job in waiting for _ in offsets], seeds)
            for job, own in zip(waiting, batched(candidates, count), strict=True):
                chosen[job.id] = self.best(job, own)
            waiting = [job for job in waiting if not chosen[job.id].image]
        return [chosen[job.id] for job in jobs]

    def candidates(self, conditions: list[Any], seeds: list[int]) -> list[Picture]:
        pictures, size = list[Picture](), self.renderer.batch_size
        for some, their_seeds in zip(batched(conditions, size), batched(seeds, size), strict=True):
            ways = {"--batch-size": "lower --batch-size"} if len(some) > 1 else {}
            ways |= {"--size": "lower --size", "--renderer": "give --renderer a smaller model"}
            with needing_memory(f"drawing {len(some)} at a time", ways):
                output = self.draw(self.pipeline, list(some), list(their_seeds), self.renderer.sampling)
            flags = getattr(output, "nsfw_content_detected", None) or [False] * len(some)
            pictures += map(checked, output.images, their_seeds, flags, strict=True)
        return pictures

    def best(self, job: Job, candidates: Sequence[Picture]) -> Picture:
        good = [candidate for candidate in candidates if candidate.image]
        if not good or not self.clip:
            return (good or candidates)[-1]
        return good[best_of(self.clip, [one.image for one in good if one.image], job.title, job.text)]

    def cuts(self, prompt: str) -> bool:
        if hasattr(self.pipeline, "max_words"):  # OFA
            return len(prompt.split()) > self.pipeline.max_words
        tokenizer = getattr(self.pipeline, "tokenizer", None)
        return tokenizer is not None and len(tokenizer(prompt).input_ids) > tokenizer.model_max_length

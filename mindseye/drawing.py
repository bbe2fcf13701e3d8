"""What the two stages that draw share: seeds, redrawing, best of N, and keeping the folder of pictures."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye import hardware, load, records, sources
from mindseye.cli import rank, say
from mindseye.files import digest, whole, write_lines
from mindseye.journal import Journal, batches
from mindseye.rows import row_seed
from mindseye.sets import SAMPLING, ModelSet

import numpy as np
import torch
from PIL import Image

TRIES = 3  # seeds that a row gets before it is marked
OFA_CANDIDATES = 16  # as in OFA's own example. It has no guidance, and leans on CLIP's choice


@dataclass
class Job:
    id: str
    prompt: str
    about: str  # the text that the best of N is nearest to
    origin: str = ""  # whatever else decides the picture


@dataclass
class Candidate:
    job: Job
    seed: int
    picture: Image.Image | None = None
    status: str = "ok"


# (pipeline, jobs, a seed for each, steps and guidance) -> the pipeline's output
Draw = Callable[[Any, list[Job], list[int], dict[str, Any]], Any]


def fault(pixels: np.ndarray, flagged: bool) -> str | None:
    if not np.isfinite(pixels).all():
        return "NaN in the picture"
    if flagged:
        return "blanked by the safety checker"
    return None if pixels.any() else "all black"


def nearest(clip: load.Clip, candidates: list[Candidate]) -> Candidate:
    """argmax over the candidates of cos(CLIP(picture), CLIP(text))."""
    similarity = clip.pictures([c.picture for c in candidates if c.picture]) @ clip.texts([candidates[0].job.about])[0]
    return candidates[int(similarity.argmax())]


class Easel:
    """The drawing options of a stage, settled, and the folder that it draws into."""

    def __init__(self, options: Any, models: ModelSet) -> None:
        self.out: Path = options.out
        self.seed: int = options.seed
        self.batch_size: int = options.batch_size or models.batch_size
        self.device = hardware.device(options.device)
        self.dtype = hardware.dtype(self.device, options.precision)
        self.renderer = sources.find_renderer(options.renderer or models.renderer)
        self.best_of: int = options.best_of or (OFA_CANDIDATES if sources.is_ofa(self.renderer.name) else 1)
        self.clip = sources.find_clip(options.clip or models.clip) if self.best_of > 1 else None
        self.models = {"renderer": self.renderer.noted} | ({"clip": self.clip.noted} if self.clip else {})

        steps, guidance = SAMPLING.get(self.renderer.name, (None, None))
        sampling = {
            "num_inference_steps": options.steps or steps,
            "guidance_scale": guidance if options.guidance is None else options.guidance,
        }
        self.sampling = {key: value for key, value in sampling.items() if value is not None}
        revisions = [model["revision"] for model in self.models.values()]
        self.settings = digest(revisions, self.sampling, self.best_of, self.seed, options.precision)

        self.processes = hardware.accelerator(options.device)
        self.journal = Journal(self.out / ".drawn")

    def begin(self, record: records.Record) -> None:
        """Make the folder ours. An earlier run's pictures stay valid in it until this one finishes."""
        if rank() == 0 and not records.claim(self.out, record["stage"], folder=True):
            self.out.mkdir(parents=True, exist_ok=True)
            records.write(self.out, record, complete=False)
        for key, entry in list(self.journal.items()):
            if entry["file"] and not (self.out / entry["file"]).exists():
                del self.journal[key]
        self.processes.wait_for_everyone()

    def key(self, job: Job) -> str:
        return digest(self.settings, job.id, job.prompt, job.origin, job.about if self.clip else "")

    def missing(self, jobs: list[Job]) -> list[Job]:
        return [jobs[i] for i in self.journal.missing([self.key(job) for job in jobs], shared_out=True)]

    def attempt(self, pipeline: Any, draw: Draw, jobs: list[Job], attempt: int) -> list[list[Candidate]]:
        """N candidates a job, on consecutive seeds."""
        offsets = range(attempt * self.best_of, (attempt + 1) * self.best_of)
        groups = [[Candidate(job, row_seed(self.seed, job.id) + offset) for offset in offsets] for job in jobs]
        candidates = [candidate for group in groups for candidate in group]
        for start in range(0, len(candidates), self.batch_size):
            batch = candidates[start : start + self.batch_size]
            with np.errstate(invalid="ignore"):
                output = draw(pipeline, [c.job for c in batch], [c.seed for c in batch], self.sampling)
            flags = getattr(output, "nsfw_content_detected", None) or [False] * len(batch)
            for candidate, pixels, flagged in zip(batch, output.images, flags, strict=True):
                if why := fault(pixels, flagged):
                    candidate.status = why
                else:
                    candidate.picture = Image.fromarray((pixels * 255).round().astype(np.uint8))
        return groups

    @torch.inference_mode()
    def fill(self, todo: list[Job], draw: Draw) -> None:
        if not todo:
            return
        pipeline = load.renderer(self.renderer, self.device, self.dtype)
        clip = load.clip(self.clip, self.device) if self.clip else None
        for jobs in batches(todo, max(1, self.batch_size // self.best_of), "drawing"):
            for attempt in range(TRIES):
                groups, jobs = self.attempt(pipeline, draw, jobs, attempt), []
                for group in groups:
                    if good := [candidate for candidate in group if candidate.picture]:
                        self.keep(pipeline, nearest(clip, good) if clip else good[0])
                    elif attempt == TRIES - 1:
                        self.keep(pipeline, group[-1])
                    else:
                        jobs.append(group[0].job)

    def keep(self, pipeline: Any, chosen: Candidate) -> None:
        key = self.key(chosen.job)
        file = f"{key}.png" if chosen.picture else None  # named by what decides it: an id never becomes a path
        if chosen.picture:
            with whole(self.out / f"{key}.png") as draft:
                chosen.picture.save(draft, "PNG")
        cut = not chosen.job.origin and is_cut(pipeline, chosen.job.prompt)
        self.journal.add({key: {"file": file, "seed": chosen.seed, "status": chosen.status, "cut": cut}})

    def finish(self, jobs: list[Job], drawn: int, record: records.Record) -> None:
        """Write the index and the record, then clear away the pictures that they no longer name."""
        drawn = int(self.processes.reduce(torch.tensor(drawn, device=self.device)))  # waits for every process
        if rank():
            return
        self.journal.reload()
        index = [{"id": job.id, "prompt": job.prompt} | self.journal[self.key(job)] for job in jobs]
        failed = [entry for entry in index if entry["status"] != "ok"]
        record = record | {"sampling": self.sampling, "best_of": self.best_of, "failed": len(failed)}
        record["cut"] = sum(entry["cut"] for entry in index)
        with records.publish(self.out, record) as draft:
            write_lines(draft / "index.jsonl", index)
        current = {entry["file"] for entry in index}
        for file in list(self.out.glob("*.png")):
            if file.name not in current and re.fullmatch("[0-9a-f]{16}", file.stem) and file.stem in self.journal:
                file.unlink()
        for entry in failed[:10]:
            say(f"no picture for id {entry['id']!r} after {TRIES} tries: {entry['status']}")
        say(
            f"{self.out}: {len(index) - len(failed)} pictures for {len(index)} rows, {drawn} drawn now; "
            f"{record['cut']} prompts cut at the text encoder's limit"
        )


def is_cut(pipeline: Any, prompt: str) -> bool:
    if hasattr(pipeline, "max_words"):  # OFA counts words
        return len(prompt.split()) > pipeline.max_words
    tokenizer = getattr(pipeline, "tokenizer", None)
    return tokenizer is not None and len(tokenizer(prompt).input_ids) > tokenizer.model_max_length

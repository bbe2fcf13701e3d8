"""What the scripts that draw share: the renderer's settings, seeds, redrawing, and the folder of pictures."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mindseye.console import Refusal, chunks, rank, say
from mindseye.formats import records
from mindseye.formats.files import require_room, whole, write_lines
from mindseye.formats.folders import Entry, NoPicture, write_index
from mindseye.formats.rows import row_seed
from mindseye.models import load, sources
from mindseye.models.hardware import Hardware
from mindseye.models.presets import SAMPLING, Preset
from mindseye.models.sources import Source
from mindseye.networks.clip import Clip, best_of
from mindseye.networks.ofa_pipeline import OFAPipeline
from mindseye.pages import contact_sheet
from mindseye.stage.cache import Cache
from mindseye.stage.options import given, width_and_height
from mindseye.stage.stage import Stage

import numpy as np
from PIL import Image

TRIES = 3  # seeds that a row gets before it is marked
OFA_CANDIDATES = 16  # as in OFA's own example. It has no guidance, and leans on CLIP's choice
NAN, BLANKED, BLACK = "NaN in the picture", "blanked by the safety checker", "all black"


class DrawingOptions(Protocol):
    @property
    def renderer(self) -> str | None: ...
    @property
    def steps(self) -> int | None: ...
    @property
    def guidance(self) -> float | None: ...
    @property
    def size(self) -> str | None: ...
    @property
    def best_of(self) -> int | None: ...
    @property
    def clip(self) -> str | None: ...
    @property
    def seed(self) -> int: ...
    @property
    def batch_size(self) -> int | None: ...


class Renderer:
    """The drawing options, with their defaults filled in."""

    def __init__(
        self, stage: Stage, options: DrawingOptions, preset: Preset, hardware: Hardware, default: str | None = None
    ) -> None:
        self.hardware, self.seed = hardware, options.seed
        self.batch_size = options.batch_size or preset.batch_size
        self.source = stage.model("renderer", options.renderer or default or preset.renderer)
        self.is_ofa = sources.is_ofa(self.source.name)
        self.best_of = options.best_of or (OFA_CANDIDATES if self.is_ofa else 1)
        self.clip: Source | None = stage.model("clip", options.clip or preset.clip) if self.best_of > 1 else None

        steps, guidance = SAMPLING.get(self.source.short_name, (None, None))
        sampling = {"num_inference_steps": options.steps or steps, "guidance_scale": given(options.guidance, guidance)}
        if options.size:
            sampling["width"], sampling["height"] = width_and_height(options.size)
        self.sampling: dict[str, Any] = {key: value for key, value in sampling.items() if value is not None}
        if self.is_ofa and self.sampling:
            raise Refusal("OFA has no --steps, --guidance or --size")

    def load(self) -> Any:
        return (OFAPipeline if self.is_ofa else load.pipeline)(self.source, self.hardware)


@dataclass(frozen=True)
class Job:
    id: str
    prompt: str
    title: str = ""  # these two are what the best of N is nearest to
    text: str = ""


@dataclass
class Candidate:
    job: Job
    seed: int
    picture: Image.Image | None = None
    status: str = "ok"


@dataclass(frozen=True)
class Drawn:
    file: str | None
    seed: int
    status: str
    cut: bool


class PictureFolder:
    """A cache whose results are PNG files. `todo` has this process's share of the jobs that have no picture yet."""

    def __init__(
        self,
        stage: Stage,
        jobs: list[Job],
        renderer: Renderer,
        code: Callable[..., Any],
        uses: Sequence[Any] = (),
        also: Sequence[Any] = (),
    ) -> None:
        """`code` and `uses` are as for Stage.cache. `also` is other code that decides a picture."""
        self.stage, self.renderer = stage, renderer
        self.jobs = jobs if renderer.clip else [Job(job.id, job.prompt) for job in jobs]
        roots = [code, *also, OFAPipeline if renderer.is_ofa else load.pipeline, *([best_of] if renderer.clip else [])]
        stage.note_code(*roots)
        precision = str(renderer.hardware.dtype), renderer.hardware.may_round
        drawing = [renderer.source, renderer.clip, renderer.sampling, renderer.best_of, renderer.seed, precision]
        settings = stage.settings(roots, [*drawing, *uses])
        batch_size = max(1, renderer.batch_size // renderer.best_of)
        self.cache = Cache("drawing", stage.store("drawn"), settings, self.jobs, Drawn, batch_size, usable=self.usable)
        self.todo = self.cache.todo
        if self.cache.missing:
            stage.explain()

    def usable(self, drawn: Drawn) -> bool:
        """A NaN or a black picture is the hardware's fault, so the next run tries again."""
        return (self.stage.out / drawn.file).exists() if drawn.file else drawn.status == BLANKED

    def candidates(self, is_cut: Callable[[str], bool]) -> Iterator[list[Candidate]]:
        """Batches to draw, each to be answered with `save`. A job with no good picture comes round with other seeds."""
        renderer, count = self.renderer, self.renderer.best_of
        clip = Clip(renderer.clip, Hardware(renderer.hardware.device)) if renderer.clip else None
        for done, jobs in enumerate(self.cache.batches()):
            for attempt in range(TRIES):
                offsets = range(attempt * count, (attempt + 1) * count)
                groups = [[Candidate(job, row_seed(renderer.seed, job.id) + n) for n in offsets] for job in jobs]
                yield from chunks([candidate for group in groups for candidate in group], renderer.batch_size)
                jobs = []
                for group in groups:
                    job, good = group[0].job, [candidate for candidate in group if candidate.picture]
                    pictures = [candidate.picture for candidate in good if candidate.picture]
                    if good:
                        chosen = good[best_of(clip, pictures, job.title, job.text) if clip else 0]
                        self.keep(chosen, is_cut(job.prompt), is_first=done == 0)
                    elif attempt == TRIES - 1:
                        self.keep(group[-1], is_cut(job.prompt), is_first=False)
                    else:
                        jobs.append(job)

    def save(self, batch: list[Candidate], output: Any) -> None:
        """`output` is a pipeline's, with `images` as floats: once rounded to bytes, a NaN would pass for black."""
        flags = getattr(output, "nsfw_content_detected", None) or [False] * len(batch)
        for candidate, pixels, flagged in zip(batch, output.images, flags, strict=True):
            if not np.isfinite(pixels).all():
                candidate.status = NAN
            elif flagged or not pixels.any():
                candidate.status = BLANKED if flagged else BLACK
            else:
                candidate.picture = Image.fromarray((pixels * 255).round().astype(np.uint8))

    def keep(self, chosen: Candidate, cut: bool, is_first: bool) -> None:
        self.stage.claim_folder()
        file = f"{self.cache.key(chosen.job)}.png"  # named by what decides it: an id never becomes a path
        if chosen.picture:
            with whole(self.stage.out / file) as draft:
                chosen.picture.save(draft, "PNG")
                if is_first:
                    require_room(self.stage.out, draft.stat().st_size * self.cache.missing)
        self.cache.save([chosen.job], [Drawn(file if chosen.picture else None, chosen.seed, chosen.status, cut)])

    def finish(self, run: records.Run) -> None:
        """Write the index and the record, then clear away the pictures that they no longer name."""
        results = zip(self.jobs, self.cache.results(), strict=True)
        index = [Entry(job.id, job.prompt, drawn.file, drawn.seed, drawn.status, drawn.cut) for job, drawn in results]
        failed = [entry for entry in index if not entry.file]
        if len(failed) == len(index):
            advice = "change the prompts or --seed" if failed[0].status == BLANKED else "use --precision float32"
            raise NoPicture(f"{self.stage.out}: no picture in {TRIES} tries a row ({failed[0].status}); {advice}")
        if rank():
            return
        cut, renderer = sum(entry.cut for entry in index), self.renderer
        record = records.Pictured(
            run=run, sampling=renderer.sampling, best_of=renderer.best_of, failed=len(failed), cut=cut
        )
        self.stage.save(record, lambda draft: write_index(draft, index, contact_sheet(index)))
        current = {entry.file for entry in index}
        for file in list(self.stage.out.glob("*.png")):
            if file.name not in current and re.fullmatch("[0-9a-f]{16}", file.stem) and file.stem in self.cache.store:
                file.unlink()
        for entry in failed[:10]:
            say(f"no picture for id {entry.id!r} after {TRIES} tries: {entry.status}")
        say(
            f"{self.stage.out}: {len(index) - len(failed)} pictures for {len(index)} rows, "
            f"{self.cache.missing} drawn now; {cut} prompts cut at the text encoder's limit"
        )


def save_prompts(stage: Stage, prompts: dict[str, list[str]], run: records.Run) -> None:
    """For --no-draw. Pictures that the folder already has stay in it, for a later run that draws."""

    def write(draft: Path) -> None:
        write_lines(draft / "prompts.jsonl", ({"id": id, "text": own[0]} for id, own in prompts.items()))
        write_lines(draft / "runners-up.jsonl", ({"id": id, "texts": own[1:]} for id, own in prompts.items()))

    stage.save(records.Pictured(run=run), write)
    say(f"{stage.out / 'prompts.jsonl'}: {len(prompts)} prompts")


def cut_by(pipeline: Any) -> Callable[[str], bool]:
    """Is a prompt longer than this renderer reads?"""
    if isinstance(pipeline, OFAPipeline):
        return lambda prompt: len(prompt.split()) > pipeline.max_words
    tokenizer = getattr(pipeline, "tokenizer", None)
    return lambda prompt: tokenizer is not None and len(tokenizer(prompt).input_ids) > tokenizer.model_max_length

"""What the scripts that draw share: the renderer's settings, and a folder with a picture for each job."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from mindseye.console import Refusal, say
from mindseye.formats.files import require_room
from mindseye.formats.folders import BLANKED, Entry, NoPicture, index_if_any
from mindseye.formats.records import Pictured, Run
from mindseye.models import sources
from mindseye.models.presets import SAMPLING, Preset
from mindseye.models.sources import Source
from mindseye.stage.cache import name_of
from mindseye.stage.folder import Folder
from mindseye.stage.options import width_and_height
from mindseye.stage.stage import Stage
lazy from mindseye.models import load
lazy from mindseye.models.hardware import Hardware
lazy from mindseye.networks.renderer import TRIES, Job, Picture, Renderer

OFA_CANDIDATES = 16  # as in OFA's own example. It has no guidance, and leans on CLIP's choice
FLAGS = {"num_inference_steps": "steps", "guidance_scale": "guidance"}  # a pipeline's name for each, and ours
SIDES = ("width", "height")


class ChosenRenderer:
    """From the Options of render.py or wit_images.py, with their defaults filled in."""

    def __init__(self, stage: Stage, options: Any, preset: Preset, default: str = "") -> None:
        size = width_and_height(options.size) if options.size else None
        self.source = stage.model("renderer", options.renderer or default or preset.renderer)
        self.is_ofa = sources.is_ofa(self.source.name)
        if self.is_ofa and (options.steps or options.guidance is not None or size):
            raise Refusal("OFA has no --steps, --guidance or --size")
        self.best_of = stage.setting("best_of", OFA_CANDIDATES if self.is_ofa else 1)
        self.clip = stage.model("clip", options.clip or preset.clip) if self.best_of > 1 else None
        self.sampling = {} if self.is_ofa else chosen_sampling(stage, self.source, size)
        self.seed, self.batch_size = options.seed, options.batch_size or preset.batch_size
        stage.draws = True

    def on(self, hardware: Hardware) -> Renderer:
        rounded = hardware.rounds and not self.is_ofa
        return Renderer(
            self.source, self.sampling, self.seed, self.best_of, self.clip, hardware, rounded, self.batch_size
        )


def chosen_sampling(stage: Stage, source: Source, size: tuple[int, int] | None) -> dict[str, Any]:
    """The flags, else the makers' values in presets.toml, else the pipeline's defaults."""
    known = SAMPLING.get(source.short_name.lower())
    usual = known or stage.look_up(f"the sampling of {source.revision}", lambda: load.own_sampling(source))
    sampling, said = dict(usual), []
    for key, flag in FLAGS.items():
        if (value := stage.setting(flag, sampling.pop(key, None))) is not None:
            sampling[key] = value
            is_default = not known and stage.options[flag].value is None
            said.append(f"--{flag} {value:g}" + (" (its pipeline's default)" if is_default else ""))
    say(f"{source.short_name} draws with {' and '.join(said) or 'settings of its own'}")

    if size:
        sampling = {key: value for key, value in sampling.items() if key not in SIDES}
    elif sampling.keys() & SIDES:  # given one side alone, some pipelines would ignore it
        own = stage.look_up(f"the size of {source.revision}", lambda: load.own_size(source))
        sampling = dict(zip(SIDES, own or (), strict=False)) | sampling
    for key in [key for key in sampling if key not in FLAGS]:
        names = stage.look_up(f"the settings of {source.revision}", lambda: list(load.call_parameters(source)))
        if key not in names or not isinstance(sampling[key], int | float):  # a pipeline ignores a name that it lacks
            raise Refusal(f"presets.toml: {key} must be a number, and a setting of {source.short_name}'s pipeline")
        stage.note(f"the setting {key}", sampling[key])
    if size and stage.look_up(f"is {size} another size for {source.revision}", lambda: is_other_size(source, size)):
        sampling["width"], sampling["height"] = size
        stage.resolved(size=size)
    else:
        stage.resolved(size=None)
    return sampling


def is_other_size(source: Source, size: tuple[int, int]) -> bool:
    if "transformer" in load.pipeline_parts(source) and (size[0] % 16 or size[1] % 16):
        raise Refusal(f"--size {size[0]}x{size[1]}: {source.short_name} needs multiples of 16")
    return size != load.own_size(source)


class PictureFolder(Folder):
    drawn = 0  # by this process, so far

    def put(self, job: Job, picture: Picture) -> Entry:
        file = None
        if picture.image:
            picture.image.save(png := io.BytesIO(), "PNG")
            file = self.add(png.getvalue())
            if not self.drawn:
                require_room(self.path, png.tell() * self.stage.cache.done_now)
            self.drawn += 1
        return Entry(job.id, job.prompt, file, picture.seed, picture.status, picture.cut)

    def fill(
        self,
        work: Callable[..., Iterator[list[Picture]]],
        jobs: list[Job],
        chosen: ChosenRenderer,
        *given: Any,
        run: Run,
    ) -> None:
        """`work(batches, renderer, *given)` is as for Stage.each."""
        stage, renderer = self.stage, chosen.on(self.stage.hardware)
        if not renderer.clip:
            jobs = [Job(job.id, job.prompt) for job in jobs]
            # If only the rows have changed, the last index holds good, even if the folder has lost its .work.
            only_rows = {"the content of the rows input", "the content of the prompts input"}
            if stage.reusable and only_rows.issuperset(stage.changed()):
                finished = [(Job(entry.id, entry.prompt), entry) for entry in index_if_any(self.path)]
                stage.cache.offer(name_of(work, [renderer, *given]), finished, stage.is_kept)

        index = self.each(work, jobs, renderer, *given, batch_size=max(1, renderer.batch_size // renderer.best_of))
        failed, cut = [entry for entry in index if not entry.file], sum(entry.cut for entry in index)
        if len(failed) == len(index):
            advice = "change the prompts or --seed" if failed[0].status == BLANKED else "use --precision float32"
            raise NoPicture(f"{self.path}: no picture in {TRIES} tries a row ({failed[0].status}); {advice}")
        record = Pictured(run=run, sampling=renderer.sampling, best_of=renderer.best_of, failed=len(failed), cut=cut)
        self.save(record, index)
        for entry in failed[:10]:
            say(f"no picture for id {entry.id!r} after {TRIES} tries: {entry.status}")
        say(
            f"{self.path}: {len(index) - len(failed)} pictures for {len(index)} rows, "
            f"{stage.cache.done_now} drawn now; {cut} prompts cut at the {'LLM' if given else 'text encoder'}'s limit"
        )

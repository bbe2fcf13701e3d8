"""Draw a picture of each row's text. This is the first step of iNLG: I = Render(context).

A diffusion model starts from noise z and removes a little of it at each step. It guesses the noise twice, with the
prompt c and without, and exaggerates the difference by the guidance w:

    noise = eps(z, "") + w * (eps(z, c) - eps(z, ""))

The starting noise is a row's only randomness, so a seed for each row makes its picture the same in any batch.

    python render.py rows.jsonl --out pictures/ --models pocket

Reads rows with a text. Writes a folder of PNG files; its index.html shows each beside its prompt.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mindseye.console import Batches
from mindseye.formats.records import Run
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.drawing import ChosenRenderer, PictureFolder
from mindseye.stage.stage import Stage, staged
lazy from mindseye.networks.renderer import Job, Painter, Picture, Renderer

from tyro.conf import Positional
lazy import torch
lazy from torch import Tensor

SETTINGS = {"num_inference_steps", "guidance_scale", "width", "height"}  # any other is left to the library's own loop


def denoise(pipeline: Any, prompts: list[str], z: Tensor, steps: int, w: float, generators: Any) -> Iterator[Tensor]:
    """Yields z after each step. It is not pixels but a small code for them: (pictures, 4, 64, 64) for 512 px."""
    c, nothing = pipeline.encode_prompt(prompts, z.device, 1, True)  # each (pictures, 77, 768); `nothing` encodes ""
    scheduler = pipeline.scheduler  # it knows how noisy z is at each time t, and how to step to the next
    scheduler.set_timesteps(steps, device=z.device)
    randomness = pipeline.prepare_extra_step_kwargs(generators, eta=0.0)  # some schedulers add fresh noise
    z = z * scheduler.init_noise_sigma
    for t in scheduler.timesteps:
        x = scheduler.scale_model_input(z, t)
        if w > 1:  # both guesses in one batch
            eps = pipeline.unet(torch.cat([x, x]), t, torch.cat([nothing, c])).sample
            without_prompt, with_prompt = eps.chunk(2)
            noise = without_prompt + w * (with_prompt - without_prompt)
        else:  # by the library's convention, 1 or less means the prompt's guess as it is
            noise = pipeline.unet(x, t, c).sample
        z = scheduler.step(noise, t, z, **randomness).prev_sample
        yield z


def starting_noise(pipeline: Any, generators: list[torch.Generator], sampling: dict[str, Any]) -> Tensor:
    config, scale = pipeline.unet.config, pipeline.vae_scale_factor
    height, width = (
        sampling[side] // scale if side in sampling else config.sample_size for side in ("height", "width")
    )
    noise = [torch.randn(config.in_channels, height, width, generator=g, dtype=pipeline.unet.dtype) for g in generators]
    return torch.stack(noise).to(pipeline._execution_device)  # the GPU, even if the weights wait in main memory


def to_pixels(pipeline: Any, z: Tensor) -> Any:
    """The VAE turns the code into pixels, and the safety checker, if there is one, blanks what it objects to."""
    pixels = pipeline.vae.decode(z / pipeline.vae.config.scaling_factor).sample  # (pictures, 3, height, width), -1 to 1
    pixels, flagged = pipeline.run_safety_checker(pixels, z.device, z.dtype)
    images = pipeline.image_processor.postprocess(pixels, output_type="np")  # (pictures, height, width, 3), 0 to 1
    return SimpleNamespace(images=images, nsfw_content_detected=flagged)


def draw(pipeline: Any, prompts: list[str], seeds: list[int], sampling: dict[str, Any]) -> Any:
    # One generator a picture: with a shared one, a row's noise would depend on the rows before it.
    # They are on the CPU because each kind of GPU turns a seed into other numbers.
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    with torch.inference_mode():
        # Other renderers have loops of their own. An LCM has learnt the guidance, and OFA writes image codes in turn.
        is_plain = type(pipeline).__name__ == "StableDiffusionPipeline" and not pipeline.unet.config.time_cond_proj_dim
        if not is_plain or sampling.keys() - SETTINGS:
            return pipeline(prompt=prompts, generator=generators, output_type="np", **sampling)

        steps, w = sampling.get("num_inference_steps", 50), sampling.get("guidance_scale", 7.5)
        noise = starting_noise(pipeline, generators, sampling)
        *_, z = denoise(pipeline, prompts, noise, steps, w, generators)
        return to_pixels(pipeline, z)


def pictures(batches: Batches[Job], renderer: Renderer) -> Iterator[list[Picture]]:
    painter = Painter(renderer, draw)  # it gives each row its seed, and the next one if a picture comes out blank
    for jobs in batches:
        yield painter.from_prompts(jobs)


@dataclass(frozen=True)
class Options:
    rows: Positional[Path]
    """Rows (.jsonl) whose texts are the prompts."""
    out: Path
    """The folder of pictures."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the rows were prepared for, else paper."""
    renderer: flag.ModelName | None = None
    """A diffusers text-to-image pipeline by hub name or folder; or ofa, or a folder of OFA's files."""
    steps: flag.Count | None = None
    """Denoising steps. Default: the renderer's own, which is printed: 50 for paper, 4 for laptop, 8 for pocket."""
    guidance: flag.NonNegative | None = None
    """w in the equation. Default: the renderer's own, which is printed: 7.5 for paper, 8 for laptop, 1.5 for pocket."""
    size: str | None = None
    """WIDTHxHEIGHT in pixels, such as 768x512. Default: 512x512; 64x64 for pocket; any other --renderer's own."""
    best_of: flag.Count | None = None
    """Draw this many for each row, and keep the one that CLIP finds nearest to the text. Default: 1; 16 for OFA."""
    clip: flag.ModelName | None = None
    """The CLIP that chooses: an open_clip architecture, hub name or folder."""
    seed: flag.Seed = 0
    """With a row's id, it decides the row's noise."""
    batch_size: flag.BatchSize | None = None
    """Pictures at a time. Default: 4 for paper, 2 for laptop, 8 for pocket."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto is half precision where the hardware gains from it."""
    keep: flag.Keep = False
    again: flag.Again = False


@staged(writes="folder")
def main(options: Options, stage: Stage) -> None:
    rows = stage.rows(options.rows, need=["text"])
    preset = stage.preset(options.models)
    renderer = ChosenRenderer(stage, options, preset)
    stage.runs_on(options.device, options.precision)
    folder = PictureFolder(stage)
    if folder.up_to_date(", 0 drawn now"):
        return

    jobs = [Job(row.id, prompt=row.text, title=row.title, text=row.text) for row in rows]
    folder.fill(pictures, jobs, renderer, run=Run(name="render", seed=options.seed))


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

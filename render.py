"""Draw a picture of each row's text: iNLG's first step, I = Render(context).

A diffusion model starts from noise z and removes a little of it at each step. It guesses the noise twice, with the
prompt c and without, and exaggerates the difference by the guidance w:

    noise = eps(z, "") + w * (eps(z, c) - eps(z, ""))

The starting noise is a row's only randomness, so a seed for each row makes its picture the same in any batch.
OFA draws in another way, as 1,024 image codes in turn (mindseye/ofa.py), and answers the same call.

    python render.py rows.jsonl --out pictures/ --models pocket

Reads rows with a text. Writes a folder of PNG files, with index.jsonl and record.json.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye import cli, records, sets
from mindseye.drawing import Easel, Job
from mindseye.rows import read_rows

import torch
from tyro.conf import Positional


@dataclass
class Options:
    rows: Positional[Path]
    """Rows (.jsonl) whose texts are the prompts."""
    out: Path
    """The folder of pictures."""
    models: cli.SetName | None = None
    """The model set. Default: that of the rows' record, else paper."""
    renderer: str | None = None
    """A diffusers text-to-image pipeline by hub name or folder; or ofa, or a folder of OFA's files."""
    steps: int | None = None
    """Denoising steps. Default: what suits the renderer."""
    guidance: float | None = None
    """w in the equation. Default: what suits the renderer."""
    best_of: int | None = None
    """Draw N a row and keep the one that CLIP finds nearest to the text. Default: 1, or 16 for OFA."""
    clip: str | None = None
    """The CLIP that chooses: an open_clip architecture, hub name or folder."""
    seed: int = 0
    """With a row's id, it decides the row's noise."""
    batch_size: int | None = None
    """Pictures at a time. Default: the set's."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: cli.Precision = "auto"
    """auto is half precision where the hardware gains from it."""


def draw(pipeline: Any, jobs: list[Job], seeds: list[int], sampling: dict[str, Any]) -> Any:
    # One generator a picture: with a shared one, a row's noise would depend on the rows before it.
    # They are on the CPU because each kind of GPU turns a seed into other numbers.
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    # Floats, (pictures, height, width, 3). Once rounded to bytes, a NaN would pass for a black pixel.
    return pipeline(prompt=[job.prompt for job in jobs], generator=generators, output_type="np", **sampling)


def main(options: Options) -> None:
    rows = read_rows(options.rows, need=["text"])
    records.claim(options.out, "render", folder=True)
    models = sets.choose(options.models, records.read(options.rows, "prepare", optional=True))
    easel = Easel(options, models)
    record = records.new("render", options, models.name, easel.models, rows)
    easel.begin(record)

    jobs = [Job(row.id, prompt=row.text, about=row.text) for row in rows]
    todo = easel.missing(jobs)  # those whose prompt, seed or model changed
    easel.fill(todo, draw)  # a blanked or NaN picture is drawn again with the next seed, then marked
    easel.finish(jobs, len(todo), record | {"run": {"name": "render", "seed": options.seed}})


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

"""The benchmark's options, and its one way of timing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal, get_args

from mindseye.models import hardware
from mindseye.stage.options import Device, Precision

import torch

Part = Literal["gill", "finetune", "decode", "render", "score", "photos", "illustrate", "scene", "openvino"]


@dataclass
class Options:
    out: Path = Path("speed.json")
    """The ratios."""
    only: tuple[Part, ...] = get_args(Part)
    """What to time."""
    rounds: int = 3
    """The most turns for each side."""
    minutes: float = 4
    """For each part. On a slow machine, a further turn that would end after this is left out."""
    device: Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: Precision = "float32"
    """Of the LM on both sides of the GILL pairs."""
    wit: Path | None = None
    """For scene: a table of real WIT rows, with title and text. Default: the samples' pictured.csv, if it is there."""
    vicuna: bool = False
    """Time GILL at the paper's size, with random weights, and print an epoch's time and memory. Needs a large GPU."""


def race(options: Options, same: Callable[[dict[str, Any]], None], **sides: Callable[[], Any]) -> dict[str, float]:
    """Median seconds for each side. `same` checks the first round's results."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(options.rounds):
        if turn and sum(map(sum, seconds.values())) * (turn + 1) / turn > 60 * options.minutes:
            break
        results = {}
        for name, side in sides.items():
            start = time.perf_counter()
            results[name] = side()
            if hardware.device(options.device).type != "cpu":
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - start)
        if turn == 0:
            same(results)
    for name, values in seconds.items():
        print(f"{name:12}", *(f"{value:.2f} s" for value in values), flush=True)
    return {name: median(values) for name, values in seconds.items()}

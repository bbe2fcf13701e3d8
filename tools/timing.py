"""The benchmark's options, and its one way of timing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal, get_args

from mindseye.stage.options import Device, Precision

import torch

Part = Literal[
    "features",
    "pretrain_mapper",
    "finetune",
    "generate",
    "ctranslate2",
    "gill",
    "decode",
    "score",
    "photos",
    "render",
    "openvino",
]


@dataclass
class Options:
    out: Path = Path("speed.json")
    """The ratios."""
    only: tuple[Part, ...] = get_args(Part)
    """What to time."""
    rounds: int = 3
    """Timed turns for each side."""
    device: Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: Precision = "auto"
    """Of ours and of its peer."""
    task: Literal["commongen", "rocstories"] = "commongen"
    """For the stages: BART with ten beams, or GPT-2 and greedy decoding."""
    scale: float = 1
    """For the stages and score: this many times the usual number of rows."""
    vicuna: bool = False
    """Time GILL at the paper's size, with random weights, and print an epoch's time and memory. Needs a large GPU."""


Sides = dict[str, Callable[[], Any]]


def race(options: Options, sides: Sides, same: Callable[[Any], None], warm_up: Sides | None = None) -> dict[str, float]:
    """Median seconds for each side. First each has a turn that is not timed, or does its `warm_up`."""
    for side in (warm_up or sides).values():
        side()
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(options.rounds):
        results = {}
        for name in reversed(sides) if turn % 2 else sides:  # no side is always first
            start = time.perf_counter()
            results[name] = sides[name]()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - start)
        same(results)
    for name, values in seconds.items():
        print(f"{name:12}", *(f"{value:.2f} s" for value in values), flush=True)
    return {name: median(values) for name, values in seconds.items()}

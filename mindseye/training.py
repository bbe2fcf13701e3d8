"""What the three training loops share: the order of batches, the log of losses, and resuming after a kill."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye import load
from mindseye.cli import Refusal, rank, say
from mindseye.files import hidden, whole
from mindseye.records import Record
from mindseye.rows import row_seed
from mindseye.sets import Training

import torch
from torch import Tensor
from tqdm import tqdm

POINTS = 10  # of a loss curve, in each epoch


def settle(defaults: Training, options: Any) -> Training:
    """The set's schedule, with whatever the flags change."""
    given = {name: getattr(options, name, None) for name in vars(defaults)}
    return Training(**vars(defaults) | {name: value for name, value in given.items() if value is not None})


@dataclass
class Step:
    epoch: int  # from 0
    examples: list[int]
    ends_epoch: bool


class Run:
    """A step's batch, rate and dropout follow from the seed and its number, so resuming changes nothing."""

    def __init__(
        self, options: Any, record: Record, plan: Training, examples: int, optimiser: Any, scaler: Any
    ) -> None:
        self.plan, self.examples, self.optimiser, self.scaler = plan, examples, optimiser, scaler
        self.seed, self.save_every = options.seed, options.save_every
        self.per_epoch = math.ceil(examples / plan.batch_size)
        self.total, self.warmup = plan.epochs * self.per_epoch, plan.warmup
        if self.warmup >= self.total:  # the rate would never be reached, and a few-shot run would barely train
            self.warmup = self.total // 10
            say(f"the warm-up of {plan.warmup} steps outlasts the run of {self.total}, so it is cut to {self.warmup}")
        self.weights: list[Tensor] = [weight for group in optimiser.param_groups for weight in group["params"]]
        self.path: Path = hidden(options.out, "resume")
        self.state: dict[str, Any] = {"digest": record["digest"], "step": 0, "log": {}}  # a loop may add to it
        if self.path.exists() and (saved := load.checkpoint(self.path))["state"]["digest"] == record["digest"]:
            self.restore(saved)

    def rate(self, step: int) -> float:
        if step < self.warmup:
            return self.plan.rate * (step + 1) / self.warmup
        return self.plan.rate * ((self.total - step) / (self.total - self.warmup) if self.plan.decay else 1)

    def __iter__(self) -> Iterator[Step]:
        saved_at, order = time.monotonic(), list[int]()
        start, quiet = self.state["step"], True if rank() else None
        for step in tqdm(range(start, self.total), "training", self.total, leave=False, initial=start, disable=quiet):
            epoch, place = divmod(step, self.per_epoch)
            if place == 0 or not order:
                generator = torch.Generator().manual_seed(row_seed(self.seed, f"epoch {epoch}"))
                order = torch.randperm(self.examples, generator=generator).tolist()
            torch.manual_seed(row_seed(self.seed, f"step {step}"))
            for group in self.optimiser.param_groups:
                group["lr"] = self.rate(step) * group.get("share", 1)
            size, last = self.plan.batch_size, place == self.per_epoch - 1
            yield Step(epoch, order[place * size : (place + 1) * size], last)
            if last:
                self.report(epoch)
            self.state["step"] = step + 1
            if time.monotonic() - saved_at >= self.save_every and rank() == 0:
                self.save()
                saved_at = time.monotonic()

    def log(self, **losses: float) -> None:
        point = self.state["step"] * POINTS // self.per_epoch
        for name, value in losses.items():
            if not math.isfinite(value):
                raise Refusal(
                    f"{name} is {value} at step {self.state['step']}: lower --rate, or use --precision float32"
                )
            sums = self.state["log"].setdefault(name, {}).setdefault(point, [0.0, 0.0, 0])
            sums[:] = sums[0] + (self.state["step"] + 1) / self.per_epoch, sums[1] + value, sums[2] + 1

    def report(self, epoch: int) -> None:
        line = f"epoch {epoch}:"
        for name, points in self.state["log"].items():
            if sums := [points[p] for p in range(epoch * POINTS, (epoch + 1) * POINTS) if p in points]:
                line += f"  {name} {sum(s[1] for s in sums) / sum(s[2] for s in sums):.4f}"
        with tqdm.external_write_mode():
            say(line)

    def curves(self) -> dict[str, list[list[float]]]:
        """For each loss by name, [epochs done, mean value]."""
        return {name: [[x / n, y / n] for x, y, n in points.values()] for name, points in self.state["log"].items()}

    def save(self) -> None:
        saved = {"state": self.state, "weights": [weight.detach() for weight in self.weights]}
        saved |= {"optimiser": self.optimiser.state_dict(), "scaler": self.scaler.state_dict() if self.scaler else {}}
        with whole(self.path) as draft:
            save(saved, draft)

    def restore(self, saved: dict[str, Any]) -> None:
        saved = copy.deepcopy(saved)  # off the memory map, since the file will be replaced
        self.state = saved["state"]
        for weight, value in zip(self.weights, saved["weights"], strict=True):
            weight.data.copy_(value)
        self.optimiser.load_state_dict(saved["optimiser"])
        if self.scaler and saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        say(f"resuming at step {self.state['step']} of {self.total}")

    def close(self) -> None:
        self.path.unlink(missing_ok=True)


def save(tensors: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        torch.save(tensors, file)

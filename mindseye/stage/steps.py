"""What the three training loops share: the order of batches, the log of losses, and resuming after a kill."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, progress_bar, rank, say, wait_for_everyone
from mindseye.formats.files import hidden, whole
from mindseye.formats.records import Curves
from mindseye.formats.rows import row_seed
from mindseye.models import checkpoints
from mindseye.models.schedules import Schedule, learning_rate
from mindseye.stage.cache import KEPT, adopt
from mindseye.stage.stage import Stage

import torch
from torch import Tensor

POINTS = 10  # of a loss curve, in each epoch
READ_EVERY = 50  # losses


@dataclass(frozen=True)
class Step:
    number: int  # from 0, as is the epoch
    epoch: int
    rate: float
    examples: list[int]
    ends_epoch: bool


class Steps:
    """A step's batch and dropout follow from the seed and the step's number, so resuming changes nothing."""

    def __init__(self, stage: Stage, schedule: Schedule, examples: int, seed: int, save_every: float) -> None:
        self.batch_size, self.examples, self.seed, self.save_every = schedule.batch_size, examples, seed, save_every
        self.per_epoch = math.ceil(examples / schedule.batch_size)
        self.stage, self.schedule, self.total = stage, schedule, schedule.epochs * self.per_epoch
        if schedule.warmup >= self.total:  # the rate would never be reached, and a few-shot run would barely train
            self.schedule = replace(schedule, warmup=(cut := self.total // 10))
            say(f"the warm-up of {schedule.warmup} steps outlasts the run of {self.total}; it is cut to {cut}")
        self.done = 0
        self.sums: dict[str, dict[int, list[float]]] = {}  # loss -> point of its curve -> epochs, value, count
        self.unread: list[tuple[int, str, Tensor]] = []  # step, name, loss
        self.kept: dict[str, Any] = {}  # whatever else the loop needs after resuming

    def resumable(self, optimiser: Any, groups: list[list[int]] | None = None) -> Iterator[Step]:
        """The steps that are still to do. The optimiser and its weights are saved now and then, and restored.

        The examples of each of the `groups` stay side by side when they are shuffled.
        """
        self.restore(optimiser)
        groups = groups or [[i] for i in range(self.examples)]
        saved_at, order = time.monotonic(), list[int]()
        remaining = range(self.done, self.total)
        for number in progress_bar(remaining, "training", self.total, initial=self.done):
            epoch, place = divmod(number, self.per_epoch)
            if place == 0 or not order:
                generator = torch.Generator().manual_seed(row_seed(self.seed, f"epoch {epoch}"))
                order = [i for g in torch.randperm(len(groups), generator=generator).tolist() for i in groups[g]]
            torch.manual_seed(row_seed(self.seed, f"step {number}"))
            batch = order[place * self.batch_size : (place + 1) * self.batch_size]
            ends_epoch = place == self.per_epoch - 1
            yield Step(number, epoch, learning_rate(number, self.total, self.schedule), batch, ends_epoch)
            is_due = time.monotonic() - saved_at >= self.save_every and rank() == 0
            if ends_epoch or is_due or len(self.unread) >= READ_EVERY:
                self.read_losses()
            if ends_epoch:
                self.report(epoch)
            self.done = number + 1
            if is_due:
                self.save(optimiser)
                saved_at = time.monotonic()

    def log(self, **losses: Tensor | float) -> None:
        """The numbers are read later. To ask a GPU for one is to wait until it has nothing left to do."""
        self.unread += [(self.done, name, torch.as_tensor(loss).detach()) for name, loss in losses.items()]

    def read_losses(self) -> None:
        for number, name, loss in self.unread:
            if not math.isfinite(value := loss.item()):
                raise Refusal(f"{name} is {value} at step {number}: lower --rate, or use --precision float32")
            sums = self.sums.setdefault(name, {}).setdefault(number * POINTS // self.per_epoch, [0.0, 0.0, 0])
            sums[:] = sums[0] + (number + 1) / self.per_epoch, sums[1] + value, sums[2] + 1
        self.unread.clear()

    def report(self, epoch: int) -> None:
        line = f"epoch {epoch}:"
        for name, points in self.sums.items():
            if sums := [points[p] for p in range(epoch * POINTS, (epoch + 1) * POINTS) if p in points]:
                line += f"  {name} {sum(s[1] for s in sums) / sum(s[2] for s in sums):.4f}"
        say(line)

    def curves(self) -> Curves:
        return {name: [[x / n, y / n] for x, y, n in points.values()] for name, points in self.sums.items()}

    def save(self, optimiser: Any) -> None:
        saved: dict[str, Any] = {"done": self.done, "sums": self.sums, "kept": self.kept}
        saved["weights"] = [weight.detach() for weight in weights_of(optimiser)]
        saved["optimiser"] = optimiser.state_dict()
        saved["scaler"] = optimiser.scaler.state_dict() if optimiser.scaler else {}  # float16's scale of the loss
        older, cache = self.saves(), self.stage.cache
        with whole(Path(f"{self.stage.resume}.{self.done}{KEPT if cache.used_kept else ''}.{cache.code}")) as draft:
            checkpoints.write(saved, draft)
        for file in older:
            file.unlink()

    def saves(self) -> list[Path]:
        """Those of today's code, the furthest last."""
        own = [file for file in self.stage.resume_files() if file.suffix == f".{self.stage.cache.code}"]
        return sorted(own, key=lambda file: int(file.stem.removesuffix(KEPT).rpartition(".")[2]))

    def restore(self, optimiser: Any) -> None:
        stage, start = self.stage, hidden(self.stage.out, "resume")
        for file in stage.resume_files() if stage.keep else []:
            adopt(file, stage.cache.code)
        wait_for_everyone()
        for other in start.parent.iterdir():
            if other.name.startswith(start.name) and not other.name.startswith(stage.resume.name):
                say(f"{other.name} holds an unfinished run with other inputs, models or options, and is left as it is")
        if stage.again or not self.saves():
            return stage.explain(f"{self.total} steps", is_stale=bool(stage.resume_files()))

        file = self.saves()[-1]
        saved = copy.deepcopy(checkpoints.read(file))  # off the memory map, since the file will be deleted
        if [weight.shape for weight in weights_of(optimiser)] != [weight.shape for weight in saved["weights"]]:
            raise Refusal(f"{file}: its weights do not fit today's code; delete it, and the run starts again")
        stage.cache.used_kept = file.stem.endswith(KEPT)
        self.done, self.sums, self.kept = saved["done"], saved["sums"], saved["kept"]
        for weight, value in zip(weights_of(optimiser), saved["weights"], strict=True):
            weight.data.copy_(value)
        optimiser.load_state_dict(saved["optimiser"])
        if optimiser.scaler and saved["scaler"]:
            optimiser.scaler.load_state_dict(saved["scaler"])
        say(f"resuming at step {self.done} of {self.total}")


def weights_of(optimiser: Any) -> list[Tensor]:
    return [weight for group in optimiser.param_groups for weight in group["params"]]


def sum_gradients(accelerator: Any, weights: list[torch.nn.Parameter]) -> None:
    """In one message. Unlike DistributedDataParallel, it allows any number of backward passes, even none."""
    if accelerator.num_processes > 1:
        own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        total = accelerator.reduce(torch.cat([gradient.flatten() for gradient in own]))
        for weight, gradient in zip(weights, total.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)

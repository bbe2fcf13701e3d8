"""iNLG's three few-shot recipes, as in the authors' scripts."""

from dataclasses import dataclass
from typing import Literal

from mindseye.sets import ModelSet

TaskName = Literal["activitynet", "rocstories", "commongen"]


@dataclass(frozen=True)
class Task:
    bart: bool  # else GPT-2
    warmup: int  # steps
    tokens_in: int
    tokens_out: int
    switch: int  # N: the first epoch, of 20, with the contrastive loss
    contrastive: float  # lambda
    keeps_projection: bool  # from pretraining, beside the mapper
    beams: int
    full_stops: int | None  # a text ends at this one, or at the end token

    def lm(self, models: ModelSet) -> str:
        return models.bart if self.bart else models.gpt2


TASKS = {
    "activitynet": Task(
        False, 400, 100, 100, switch=10, contrastive=1.0, keeps_projection=False, beams=1, full_stops=1
    ),
    "rocstories": Task(False, 400, 150, 150, switch=15, contrastive=0.2, keeps_projection=False, beams=1, full_stops=4),
    "commongen": Task(True, 200, 32, 64, switch=4, contrastive=1.5, keeps_projection=True, beams=10, full_stops=None),
}

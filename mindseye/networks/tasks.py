"""iNLG's three few-shot recipes, as in the authors' scripts, and one for a task of your own."""

from dataclasses import dataclass
from typing import Literal

TaskName = Literal["activitynet", "rocstories", "commongen", "custom"]


@dataclass(frozen=True)
class Task:
    tokens_in: int  # the longest context
    tokens_out: int  # the longest target
    switch: int  # N: the first epoch, of 20, with the contrastive loss
    contrastive: float  # lambda
    full_stops: int | None = None  # a text ends at this one. None leaves it to the end token
    bart: bool = False  # else GPT-2
    warmup: int = 400  # steps
    keeps_projection: bool = False  # from pretraining, beside the mapper
    beams: int = 1


TASKS = {
    # Finish a sentence that describes a video.
    "activitynet": Task(tokens_in=100, tokens_out=100, switch=10, contrastive=1.0, full_stops=1),
    # Write sentences 2 to 5 of a story.
    "rocstories": Task(tokens_in=150, tokens_out=150, switch=15, contrastive=0.2, full_stops=4),
    # Write a sentence that uses some given words.
    "commongen": Task(
        tokens_in=32, tokens_out=64, switch=4, contrastive=1.5, bart=True, warmup=200, keeps_projection=True, beams=10
    ),
    # Ours. It has the mildest of the three contrastive settings.
    "custom": Task(tokens_in=256, tokens_out=256, switch=15, contrastive=0.2),
}

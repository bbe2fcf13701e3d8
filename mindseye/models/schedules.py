"""How each trainer trains, and the learning rate at each step. The numbers are in presets.toml."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    rate: float  # at its peak
    warmup: int  # steps
    decay: bool


@dataclass(frozen=True)
class MapperSchedule(Schedule):
    tune_lm: bool


@dataclass(frozen=True)
class GillSchedule(Schedule):
    inner_rate: float  # of the mapper's inner layers, as a share of the rate
    width: int  # of a new mapper, as are the layers
    layers: int
    max_tokens: int
    reads_title: bool


def learning_rate(step: int, total: int, schedule: Schedule) -> float:
    """Up in a straight line, so that the first noisy gradients do no harm. With `decay`, then down in one to 0."""
    if step < schedule.warmup:
        return schedule.rate * (step + 1) / schedule.warmup
    if schedule.decay:
        return schedule.rate * (total - step) / (total - schedule.warmup)
    return schedule.rate

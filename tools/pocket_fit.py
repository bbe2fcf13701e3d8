"""The one training loop behind every pocket model."""

from collections.abc import Callable, Iterable

from mindseye import pocket

import torch
from torch import Tensor, nn
from tqdm import trange


def fit(name: str, weights: Iterable[nn.Parameter], loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    weights = [weight for weight in weights if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, rate, betas=(0.9, 0.99), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 100, 1, 2 - 2 * step / steps))
    bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    for _ in (bar := trange(steps, desc=name, mininterval=10)):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        bar.set_postfix(loss=value.item(), refresh=False)


def glyph_pixels() -> Tensor:
    """(subjects, 3, SIZE, SIZE), from -1 to 1."""
    return torch.from_numpy(pocket.glyphs()).permute(0, 3, 1, 2) / 127.5 - 1

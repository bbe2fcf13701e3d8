"""Weights stored in half precision and computed with in float32: half the memory, on a CPU without bfloat16."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGE = 300_000_000  # weights; a smaller model is left as it is
FEW_ROWS = 32  # up to here, a matrix product takes as long as reading the weights does
IN_CACHE, AT_MOST = 2**17, 2**23  # weights widened at a time, for few rows and for many


class HalfStored(nn.Module):
    """The half-precision tensor is a buffer, so the libraries still take the model for a float32 one."""

    stored: Tensor

    @property
    def weight(self) -> Tensor:
        return self.stored.float()


class Conv2d(HalfStored, nn.Conv2d):  # type: ignore[override]
    pass


class Embedding(HalfStored, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.stored).float()


class Linear(HalfStored, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        at_a_time = IN_CACHE if input.numel() <= FEW_ROWS * self.in_features else AT_MOST
        if self.stored.numel() <= at_a_time:
            return F.linear(input, self.weight, self.bias)
        slices = self.stored.split(max(1, at_a_time // self.in_features))
        output = torch.cat([F.linear(input, part.float()) for part in slices], dim=-1)
        return output if self.bias is None else output + self.bias


def layers(model: nn.Module) -> Iterator[tuple[nn.Module, type]]:
    kinds: dict[type, type] = {nn.Linear: Linear, nn.Conv2d: Conv2d, nn.Embedding: Embedding}
    return ((layer, kinds[type(layer)]) for layer in model.modules() if type(layer) in kinds)


def widen(model: nn.Module, large: float | None = None) -> nn.Module:
    """Make a model that was loaded in half precision compute in float32."""
    kept = {}
    if sum(weight.numel() for weight in model.parameters()) >= (LARGE if large is None else large):
        for layer, kind in layers(model):
            kept[layer] = layer.get_parameter("weight").data
            del layer.weight
            layer.__class__ = kind
    nn.Module.float(model)
    for layer, weight in kept.items():
        layer.register_buffer("stored", weight)
    return model

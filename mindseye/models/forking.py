"""Going on from one question in several ways at once, without a copy of its keys and values for each."""

from typing import Any

from mindseye.models.sources import transformers

import torch
from torch import Tensor


def fork(cache: Any, ways: int, device: torch.device) -> None:
    """Make an LLM's cache of one text serve a batch of `ways` texts."""
    plain: Any = transformers().cache_utils.DynamicLayer
    if any(type(layer) is not plain for layer in cache.layers):  # a sliding window or a recurrent state is small
        return cache.reorder_cache(torch.zeros(ways, dtype=torch.long, device=device))

    class SharedStart(plain):
        def __init__(self, start: Any) -> None:
            super().__init__()
            self.start = start

        def update(self, *new: Any, **settings: Any) -> tuple[Tensor, ...]:
            pairs = zip((self.start.keys, self.start.values), super().update(*new, **settings), strict=True)
            return tuple(torch.cat([shared.expand(ways, -1, -1, -1), own], dim=2) for shared, own in pairs)

        def get_seq_length(self) -> int:
            return self.start.get_seq_length() + super().get_seq_length()

    cache.layers[:] = map(SharedStart, cache.layers)

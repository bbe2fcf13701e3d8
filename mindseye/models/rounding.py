"""A language model in half precision: rounding its matrices, without blurring its probabilities."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_frozen(model: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in model.parameters())


def round_matrices(model: nn.Module, dtype: torch.dtype) -> None:
    """Of a frozen model, once. Autocast would round them again at every call."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer).__name__ in ("Linear", "Conv1D")]
    for layer in layers:
        layer.weight = nn.Parameter(layer.weight.to(dtype), requires_grad=False)  # a tied embedding stays as it is
        layer.to(dtype)


def centre_logits(lm: Any, dtype: torch.dtype) -> None:
    """GPT-2's logits are all near -100, where bfloat16 counts in halves. Call this before any weight is rounded.

    Taking the mean word from each word moves all the logits by the same amount, towards 0, and changes no probability.
    """
    is_capped = getattr(lm.config, "final_logit_softcapping", None)  # then they would not all move alike
    if dtype == torch.float32 or lm.config.is_encoder_decoder or is_capped:
        return
    output = lm.get_output_embeddings()

    def centred() -> Tensor:
        return output.weight - output.weight.detach().mean(0)  # (vocabulary, width)

    if is_frozen(lm):  # once is enough
        output.weight = nn.Parameter(centred(), requires_grad=False)
    else:
        output.forward = lambda states: F.linear(states, centred(), output.bias)

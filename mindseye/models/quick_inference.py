"""Quicker layers for a model that will not be trained, saved or moved again."""

import platform
from typing import Any

from mindseye.models.hardware import Hardware, reuse_memory

import torch
from torch import nn

# PyTorch ships two libraries of matrix products for x86. In float32, its default runs at half speed on AMD's CPUs.
# The other is oneDNN.
ONEDNN: Any = torch.ops.mkldnn
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def quicken(model: nn.Module, hardware: Hardware, pack: bool = False) -> None:
    """Its linear layers take the hardware's precision for good. Call the model under `hardware.autocast()`.

    `pack` lays each matrix out for oneDNN once, and not at each call. That pays when a call has few tokens.
    """
    reuse_memory()
    fuse_gelu(model.requires_grad_(False))
    for layer in reversed(list(model.modules())):  # the output layer first, while memory has room for two of it
        if type(layer).__name__ in ("Linear", "Conv1D"):
            layer.weight = nn.Parameter(layer.weight.to(hardware.dtype), False)  # a tied embedding stays as it is
            layer.to(hardware.dtype)
            if HAS_ONEDNN and hardware.device.type == "cpu":
                use_onednn(layer, pack)


def use_onednn(layer: Any, pack: bool) -> None:
    weight, bias = layer.weight, layer.bias
    if not isinstance(layer, nn.Linear):  # GPT-2's Conv1D is a linear layer whose matrix is stored turned
        if not pack:
            return
        weight = weight.T.contiguous()
    if pack:
        weight = ONEDNN._reorder_linear_weight(weight, 64)
        layer.weight = nn.Parameter(layer.weight.new_empty(0), False)
    layer.forward = lambda x: ONEDNN._linear_pointwise(x.to(weight.dtype), weight, bias, "none", [], "")


def fuse_gelu(model: nn.Module) -> None:
    """GPT-2 spells this function out in eight operations, and PyTorch has it as one."""
    for layer in model.modules():
        if type(layer).__name__ == "NewGELUActivation":
            layer.forward = nn.GELU("tanh").forward  # type: ignore[method-assign]

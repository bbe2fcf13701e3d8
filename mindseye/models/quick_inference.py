"""Two patches for a model that will not be trained, saved or moved again. docs/performance.md says what each saves.

They apply only on an x86 CPU with bfloat16. On one without it, they were no quicker than PyTorch's own.
"""

from collections.abc import Callable
from typing import Any

from mindseye.models.hardware import Hardware

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SCORES = 2**20  # attention scores in a chunk, sized to fit a CPU cache of 2 MB


def applies_to(hardware: Hardware) -> bool:
    return hardware.device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def speed_up_inference(model: nn.Module, hardware: Hardware) -> None:
    """PyTorch ships two libraries of matrix products. On AMD's CPUs, oneDNN is twice as fast as the default."""
    model.requires_grad_(False)
    if applies_to(hardware) and hardware.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                use_onednn(layer)


def use_onednn(layer: Any) -> None:
    weight, bias = layer.weight, layer.bias
    layer.forward = lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def speed_up_pipeline(pipeline: Any, hardware: Hardware) -> None:
    """In bfloat16, the UNet computes its attention in chunks. For a CPU with AMX, PyTorch has such a kernel itself."""
    unet, has_amx = getattr(pipeline, "unet", None), torch.cpu.get_capabilities().get("amx_bf16")
    if not (unet and applies_to(hardware) and hardware.dtype == torch.bfloat16) or has_amx:
        return

    def forward(*arguments: Any, **settings: Any) -> Any:
        with ChunkedAttention():
            return type(unet).forward(unet, *arguments, **settings)

    unet.forward = forward


def attention(query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
    """Each is (pictures, heads, places, width). A few queries at a time, so that their scores fit in the cache."""
    places, width = key.shape[-2:]
    if places < 1024 or any(isinstance(setting, Tensor) or setting for setting in settings.values()):
        return F.scaled_dot_product_attention(query, key, value, **settings)
    at_a_time, outputs = max(16, SCORES // (key.shape[1] * places)), []
    for q, k, v in zip(query * width**-0.5, key.mT.contiguous(), value.contiguous(), strict=True):
        outputs.append(torch.cat([(some @ k).softmax(-1) @ v for some in q.split(at_a_time, 1)], dim=1))
    return torch.stack(outputs)


class ChunkedAttention(TorchFunctionMode):
    """Within it, a call of PyTorch's attention goes to ours."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        chosen = attention if function is F.scaled_dot_product_attention else function
        return chosen(*args, **kwargs or {})

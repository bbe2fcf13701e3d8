"""Two patches for a model that will not be trained, saved or moved again. docs/performance.md says what each saves."""

import platform
from collections.abc import Callable
from typing import Any

from mindseye.models.hardware import Hardware, half_precision

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
SCORES = 2**20  # attention scores in a chunk, sized to fit a CPU cache of 2 MB


def speed_up_inference(model: nn.Module, hardware: Hardware, few_tokens: bool = False) -> None:
    """PyTorch ships two libraries of matrix products for x86, and this chooses oneDNN where it beats the default.

    In float32, that is on any CPU for a few tokens at a time, as in decoding, and on one with bfloat16 for any number.
    """
    model.requires_grad_(False)
    is_float32_cpu = hardware.device.type == "cpu" and hardware.dtype == torch.float32
    if HAS_ONEDNN and is_float32_cpu and (few_tokens or half_precision(hardware.device) == torch.bfloat16):
        for layer in model.modules():
            if type(layer) is nn.Linear:
                use_onednn(layer)


def use_onednn(layer: Any) -> None:
    weight, bias = layer.weight, layer.bias
    layer.forward = lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def speed_up_pipeline(pipeline: Any, hardware: Hardware) -> None:
    """In bfloat16, the UNet computes its attention in chunks. For a CPU with AMX, PyTorch has such a kernel itself."""
    unet, has_amx = getattr(pipeline, "unet", None), torch.cpu.get_capabilities().get("amx_bf16")
    if not (unet and hardware.device.type == "cpu" and hardware.dtype == torch.bfloat16) or has_amx:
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

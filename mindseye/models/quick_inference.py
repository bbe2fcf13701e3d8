"""Quicker layers for a model that will not be trained, saved or moved again."""

import platform
from collections.abc import Callable
from typing import Any

from mindseye.models.hardware import Hardware, release, reuse_memory

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# PyTorch ships two libraries of matrix products for x86. In float32, its default runs at half speed on AMD's CPUs.
# The other is oneDNN.
ONEDNN: Any = torch.ops.mkldnn
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
SCORES = 2**20  # of attention at a time: 2 MB, as two cores have beside them


def quicken(model: nn.Module, hardware: Hardware, pack: bool = False) -> None:
    """Its linear layers take the hardware's precision for good. Call the model under `hardware.autocast()`.

    `pack` lays each matrix out for oneDNN once, and not at each call. That pays when a call has few tokens.
    """
    reuse_memory()
    fuse_gelu(model.requires_grad_(False))
    for layer in round_matrices(model, hardware.dtype):
        if HAS_ONEDNN and hardware.device.type == "cpu":
            use_onednn(layer, pack)


def round_matrices(model: nn.Module, dtype: torch.dtype) -> list[Any]:
    """Returns the linear layers, which are frozen and in that precision from now on."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer).__name__ in ("Linear", "Conv1D")]
    for layer in layers:
        layer.weight = nn.Parameter(layer.weight.to(dtype), False)  # a tied embedding stays as it is
        layer.to(dtype)
    return layers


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


def quicken_pipeline(pipeline: Any, hardware: Hardware) -> None:
    """For a CPU with bfloat16. The UNet's matrices and kernels are packed, and attention stays in the cache."""
    is_bfloat16_cpu = hardware.device.type == "cpu" and hardware.dtype == torch.bfloat16
    if not (HAS_ONEDNN and is_bfloat16_cpu and getattr(pipeline, "unet", None)):
        return
    quicken(pipeline.unet, hardware, pack=True)
    for layer in pipeline.unet.modules():
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and layer.kernel_size == (3, 3):
            pack_convolution(layer)
    if not torch.cpu.get_capabilities().get("amx_bf16"):  # for that, PyTorch has an attention of its own
        Replacing(F.scaled_dot_product_attention, attention).within(pipeline.unet)
    if type(getattr(pipeline, "vae", None)).__name__ == "AutoencoderKL":
        quicken_decoder(pipeline.vae.decoder)


def quicken_decoder(decoder: Any) -> None:
    """Doubling each pixel and then a 3 x 3 kernel is one transposed 4 x 4 kernel, with 4 products in place of 9."""
    for block in decoder.up_blocks:  # each one's tensors are too large to reuse what was freed before it
        block.register_forward_pre_hook(lambda *_: release(collect=False))
    for layer in list(decoder.modules()):
        if type(layer) is nn.SiLU:  # here it always follows a norm, whose output nothing else reads
            layer.inplace = True
        if type(layer).__name__ == "Upsample2D":
            small = F.pad(layer.conv.weight.float(), (1, 1, 1, 1))
            kernel = F.avg_pool2d(small, 2, stride=1, divisor_override=1).flip(2, 3).transpose(0, 1)
            conv = nn.ConvTranspose2d(layer.channels, layer.out_channels, 4, stride=2, padding=1, device="meta")
            conv.weight = nn.Parameter(kernel.to(layer.conv.weight.dtype, memory_format=torch.channels_last), False)
            conv.bias = layer.conv.bias
            layer.conv, layer.use_conv_transpose = conv, True


def pack_convolution(layer: Any) -> None:
    settings = layer.padding, layer.stride, layer.dilation, layer.groups
    kernel = ONEDNN._reorder_convolution_weight(layer.weight, *settings)
    layer.weight = nn.Parameter(layer.weight.new_empty(0), False)
    layer.forward = lambda x: ONEDNN._convolution_pointwise(x, kernel, layer.bias, *settings, "none", [], "")


def attention(query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Tensor:
    """Each is (pictures, heads, places, width). A few queries at a time, so that their scores fit in the cache."""
    places, width = key.shape[-2:]
    if places < 1024 or any(isinstance(setting, Tensor) or setting for setting in settings.values()):
        return F.scaled_dot_product_attention(query, key, value, **settings)
    at_a_time, outputs = max(16, SCORES // (key.shape[1] * places)), []
    for q, k, v in zip(query * width**-0.5, key.mT.contiguous(), value.contiguous(), strict=True):
        outputs.append(torch.cat([(some @ k).softmax(-1) @ v for some in q.split(at_a_time, 1)], dim=1))
    return torch.stack(outputs)


class Replacing(TorchFunctionMode):
    """A model's code calls a function of PyTorch's, and gets ours."""

    def __init__(self, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
        super().__init__()
        self.theirs, self.ours = theirs, ours

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), settings: Any = None) -> Any:
        return (self.ours if function is self.theirs else function)(*arguments, **settings or {})

    def within(self, model: Any) -> None:
        def forward(*arguments: Any, **settings: Any) -> Any:
            with self:
                return type(model).forward(model, *arguments, **settings)

        model.forward = forward


def fuse_gelu(model: nn.Module) -> None:
    """GPT-2 spells this function out in eight operations, and PyTorch has it as one."""
    for layer in model.modules():
        if type(layer).__name__ == "NewGELUActivation":
            layer.forward = nn.GELU("tanh").forward  # type: ignore[method-assign]

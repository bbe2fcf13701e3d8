"""Less overhead in a training step, with the same gradients. Without `quicken`, a trainer is only slower."""

import os
from typing import Any

from mindseye.models.hardware import Hardware, reuse_memory
from mindseye.models.quick_inference import Replacing, fuse_gelu, round_matrices

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def quicken(writer: Any, hardware: Hardware) -> None:
    fuse_gelu(lm := writer.lm)
    words, output = lm.get_input_embeddings().weight, lm.get_output_embeddings()
    for layer in lm.modules():
        if isinstance(layer, nn.Embedding) and layer.weight is words and words.requires_grad:
            layer.register_forward_hook(gradient_by_rows)
    if hardware.device.type != "cpu":  # a GPU reuses its memory already, and draws random numbers at no cost
        return
    if words.requires_grad:  # off the file's memory map, where the first step would copy a page at a time
        for weight in lm.parameters():
            weight.data = weight.data.clone()
    reuse_memory()
    Replacing(F.dropout, dropout).within(lm)
    if hardware.dtype == torch.float32:
        return
    # oneDNN keeps a kernel for each shape. The usual 1,024 take most of a gigabyte, and are seldom used again.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "96")
    # BART adds these zeros to its logits. In float32, that would copy them twice.
    if (bias := getattr(lm, "final_logits_bias", None)) is not None and not bias.any():
        lm.final_logits_bias = bias.to(hardware.dtype)
    if writer.visual:  # over its 30 positions, plain attention takes half the time of the fused one
        writer.visual.mapper.forward = sdpa_kernel(SDPBackend.MATH)(writer.visual.mapper.forward)
    if not output.weight.requires_grad:  # autocast would round a frozen LM's matrices again at every step
        round_matrices(lm, hardware.dtype)
    elif output.bias is None:
        room = torch.empty_like(output.weight, dtype=hardware.dtype), torch.empty_like(output.weight)
        output.forward = lambda states: OutputLayer.apply(states.to(hardware.dtype), output.weight, room)


def gradient_by_rows(layer: nn.Embedding, inputs: tuple[Tensor], vectors: Tensor) -> Tensor:
    """Add to the gradient of the words that were looked up. Autograd would fill a table of all 50,000 with zeros."""

    def add(gradient: Tensor) -> None:
        if layer.weight.grad is None:  # the output layer has weights of its own, or took no part in the loss
            layer.weight.grad = torch.zeros_like(layer.weight)
        scale = getattr(layer, "embed_scale", 1.0)
        layer.weight.grad.index_add_(0, inputs[0].flatten(), gradient.flatten(0, -2), alpha=scale)

    vectors = vectors.detach().requires_grad_()
    vectors.register_hook(add)
    return vectors


class OutputLayer(torch.autograd.Function):
    """What autocast would compute, in two lasting buffers. It would ask the system for 300 MB afresh at every step."""

    @staticmethod
    def forward(saved: Any, states: Tensor, weight: Tensor, room: tuple[Tensor, Tensor]) -> Tensor:
        saved.save_for_backward(states, weight)
        saved.room = half, _ = room
        return F.linear(states, half.copy_(weight))

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (states, weight), (half, full) = saved.saved_tensors, saved.room
        of_states = gradient @ half.copy_(weight)
        of_weight = torch.mm(gradient.T, states, out=half)
        weight.grad = full.copy_(of_weight) if weight.grad is None else weight.grad.add_(of_weight)
        return of_states, None, None


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    """What F.cross_entropy gives, in one table of (targets, vocabulary). That asks for four."""
    return SmoothedLoss.apply(logits, labels, label_smoothing)


class SmoothedLoss(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        log_p = logits.log_softmax(-1)
        saved.log_p, saved.labels, saved.smoothing = log_p, labels, smoothing
        return (1 - smoothing) * F.nll_loss(log_p, labels) - smoothing * log_p.mean()

    @staticmethod
    def backward(saved: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        p, labels = vars(saved).pop("log_p").exp_(), saved.labels
        p -= saved.smoothing / p.shape[1]  # the gradient is p, less the smoothed label
        p[torch.arange(len(p), device=p.device), labels] -= 1 - saved.smoothing
        return p.mul_(gradient / len(p)), None, None


def dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """On a CPU, PyTorch draws a random number for each value. One of 64 bits is enough for four."""
    if not training or not 0 < p < 1:
        return F.dropout(x, p, training)
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape)  # evenly from -2**15 to 2**15
    is_kept = draws >= int(p * 2**16) - 2**15
    return (x * is_kept).mul_(1 / (1 - p))

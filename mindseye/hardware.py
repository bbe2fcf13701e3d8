"""Which device, which precision, and which share of the work is this process's."""

import gc
import os
from datetime import timedelta

from mindseye.cli import Device, Precision, Refusal

import torch
from accelerate import Accelerator, InitProcessGroupKwargs


def device(wanted: Device = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(name for name in present if present[name]) if wanted == "auto" else wanted
    if not present[kind]:
        raise Refusal(f"--device {kind}: PyTorch finds no such device here")
    return torch.device(kind, int(os.environ.get("LOCAL_RANK", 0))) if kind == "cuda" else torch.device(kind)


def dtype(on: torch.device, precision: Precision) -> torch.dtype:
    """Half precision where the hardware computes in it. Where it is emulated, it is slower than float32."""
    if precision == "float32":
        return torch.float32
    if on.type == "cpu":
        abilities = torch.cpu.get_capabilities()
        return torch.bfloat16 if abilities.get("avx512_bf16") or abilities.get("amx_bf16") else torch.float32
    return torch.bfloat16 if on.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16


def accelerator(wanted: Device, precision: Precision = "float32") -> Accelerator:
    """Mixed precision for training, and the group of processes under torchrun or accelerate launch."""
    on = device(wanted)
    half = torch.float32 if on.type == "mps" else dtype(on, precision)
    patience = InitProcessGroupKwargs(
        backend=None, timeout=timedelta(days=1)
    )  # one process may have hours more to draw
    mixed = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}[half]
    return Accelerator(cpu=on.type == "cpu", mixed_precision=mixed, kwargs_handlers=[patience])


def sum_gradients(processes: Accelerator, weights: list[torch.nn.Parameter]) -> None:
    """In one message. Unlike DistributedDataParallel, it allows any number of backward passes, even none."""
    if processes.num_processes > 1:
        own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        total = processes.reduce(torch.cat([gradient.flatten() for gradient in own]))
        for weight, gradient in zip(weights, total.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)


def release() -> None:
    """Hand back the memory of a model that nothing refers to any more, before the next one loads."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()

"""Less waiting for memory in a training step on a CPU. The losses, the gradients and dropout remain PyTorch's own."""

import ctypes
import os
import platform
from typing import Any

from mindseye.models.hardware import Hardware
from mindseye.models.rounding import is_frozen, round_matrices

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def speed_up_training(writer: Any, hardware: Hardware) -> None:
    if hardware.device.type != "cpu":
        return
    reuse_memory()
    for weight in writer.lm.parameters():
        if weight.requires_grad:  # off the file's memory map, which the first step would copy a page at a time
            weight.data = weight.data.clone()
    if hardware.dtype != torch.float32:
        if is_frozen(writer.lm):
            round_matrices(writer.lm, hardware.dtype)
        # oneDNN keeps a kernel for each shape. The usual 1,024 take most of a gigabyte, and are seldom used again.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "96")


def reuse_memory() -> None:
    """glibc gives a large tensor's memory back to the system at once, and the next step pays for each page again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)

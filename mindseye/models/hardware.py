"""Which device and which precision, and the other processes under torchrun."""

import ctypes
import gc
import os
import platform
import shutil
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from mindseye.console import Refusal, processes

import torch
lazy from accelerate import Accelerator, InitProcessGroupKwargs
lazy from accelerate.state import AcceleratorState

INSTALL_CUDA = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu132"


@dataclass(frozen=True)
class Hardware:
    """Only `dtype` is compared. The rest changes how a result is reached, and is no reason to do the work again."""

    device: torch.device = field(compare=False)
    dtype: torch.dtype = torch.float32  # what the arithmetic is done in
    may_round: bool = field(default=False, compare=False)  # a CPU may store a renderer's weights in half precision
    threads: int | None = field(default=os.process_cpu_count(), compare=False)  # that decode pictures

    def __str__(self) -> str:
        return f"{self.device.type}, {str(self.dtype).removeprefix('torch.')}"

    @property
    def rounds(self) -> bool:
        """Are a renderer's weights stored in half precision, while it computes in float32?"""
        return self.may_round and self.dtype == torch.float32

    def autocast(self) -> torch.autocast:
        """Within it, matrix products are in `dtype`, and what needs float32 stays in that."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def accelerator(self) -> Any:
        """Mixed precision for training, and the group of processes under torchrun or accelerate launch."""
        AcceleratorState._reset_state(True)  # it would hold a whole Python process to the first precision asked for
        patience = InitProcessGroupKwargs(
            backend=None, timeout=timedelta(days=1)
        )  # another process may have hours left
        half = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        mixed = "no" if self.device.type == "mps" else half.get(self.dtype, "no")
        accelerator = Accelerator(cpu=self.device.type == "cpu", mixed_precision=mixed, kwargs_handlers=[patience])
        if accelerator.scaler:  # float16's starts at its first loss, but a process with no rows steps without one
            accelerator.scaler.scale(torch.zeros((), device=self.device))
        return accelerator


CPU = Hardware(torch.device("cpu"))


def choose(wanted: str = "auto", precision: Literal["auto", "float32"] = "float32") -> Hardware:
    # On Linux, huge pages make a large tensor several times quicker to allocate. PyTorch asks at its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    on = device(wanted)
    hardware = Hardware(on) if precision == "float32" else Hardware(on, half_precision(on), may_round=on.type == "cpu")
    if processes() > 1:
        hardware.accelerator()  # joins the group
    return hardware


def device(wanted: str) -> torch.device:
    present = {"cuda": wanted in ("auto", "cuda") and has_cuda(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind = next(name for name in present if present[name]) if wanted == "auto" else wanted
    if not present[kind]:
        raise Refusal(f"--device {kind}: PyTorch finds no such device here")
    return torch.device(kind, int(os.environ.get("LOCAL_RANK", 0))) if kind == "cuda" else torch.device(kind)


def has_cuda() -> bool:
    """A GPU that is there and cannot be driven is refused: falling back to the CPU would cost its owner hours."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
        major, minor = torch.cuda.get_device_capability() if available else (0, 0)
    if not available:
        if any("too old" in str(complaint.message) for complaint in complaints):
            raise Refusal(
                "The NVIDIA driver is too old for PyTorch. Install version 580 or later, or give --device cpu"
            )
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            print(f"This build of PyTorch cannot use the NVIDIA GPU. For one that can, run: {INSTALL_CUDA}")
        return False
    built_for = torch.cuda.get_arch_list() if torch.version.cuda else []  # AMD's GPUs have other names
    if built_for and not any(drives(code, 10 * major + minor) for code in built_for):
        advice = "No build of PyTorch 2.16 can" if (major, minor) < (7, 5) else "See pytorch.org for another build"
        raise Refusal(
            f"This build of PyTorch cannot drive a GPU of compute capability {major}.{minor}: "
            f"it is for {', '.join(built_for)}. {advice}; --device cpu does without the GPU"
        )
    return True


def drives(code: str, card: int) -> bool:
    """sm_86 runs on the cards from 8.6 to 8.9, sm_90a on 9.0 alone, and compute_120 on 12.0 and all later ones."""
    built = int(code.partition("_")[2].rstrip("af"))
    if code.endswith("a"):
        return card == built
    is_portable = code.startswith("compute_") and not code.endswith("f")
    return card >= built and (is_portable or card // 10 == built // 10)


def half_precision(on: torch.device) -> torch.dtype:
    """Only where the hardware computes in it. Where it is emulated, it is slower than float32."""
    if on.type == "cpu":
        abilities = torch.cpu.get_capabilities()
        return torch.bfloat16 if abilities.get("avx512_bf16") or abilities.get("amx_bf16") else torch.float32
    return torch.bfloat16 if on.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """A tensor of them on the device. On CUDA, an ordinary copy would first wait for all the work before it."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def release(collect: bool = True) -> None:
    """Hand back the memory of a model that nothing refers to any more, before the next one loads."""
    if collect:  # it takes half a second, and only a model whose parts refer to one another needs it
        gc.collect()
    if platform.libc_ver()[0] == "glibc":  # it keeps freed memory for itself unless it is asked
        ctypes.CDLL(None).malloc_trim(0)
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()

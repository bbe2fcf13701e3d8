"""Files of tensors. The classes that a research checkpoint names are never imported or run."""

import argparse
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, out_of_memory

import torch
from torch import Tensor


class Inert:
    def __init__(self, *_: Any, **__: Any) -> None: ...
    def __setstate__(self, _: Any) -> None: ...


def read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"  # torch's format since 1.6; the older one cannot be listed or mapped
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        stand_ins: list[Any] = [(type("Inert", (Inert,), {}), name) for name in foreign if name != "argparse.Namespace"]
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipped))
    except Exception as error:
        if out_of_memory(error):
            raise
        raise Refusal(f"{path}: cut short, or holds more than tensors and plain values") from error


def write(tensors: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch would write its name into the file
        torch.save(tensors, file)


def fill(module: torch.nn.Module, tensors: dict[str, Tensor], path: Path, prefix: str = "") -> None:
    """Load every tensor that `module` has. One that is missing or of another shape is refused by name."""
    for key, own in module.state_dict().items():
        if getattr(tensors.get(prefix + key), "shape", None) != own.shape:
            raise Refusal(f"{path}: lacks the tensor {prefix}{key} of shape {tuple(own.shape)}")
    module.load_state_dict({key: tensors[prefix + key] for key in module.state_dict()})

"""Files of tensors. The classes that a research checkpoint names are never imported or run."""

import argparse
import hashlib
import io
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, out_of_memory
from mindseye.models.sources import OLD_FORMAT

import torch
from torch import Tensor


class Inert:
    def __init__(self, *_: Any, **__: Any) -> None: ...
    def __setstate__(self, _: Any) -> None: ...


def read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(32)
    zipped = start.startswith(b"PK")  # torch's format since 1.6
    if not zipped and torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in start:
        raise Refusal(f"{path}: is {OLD_FORMAT}")
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        stand_ins: list[Any] = [(type("Inert", (Inert,), {}), name) for name in foreign if name != "argparse.Namespace"]
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipped))
    except Exception as error:
        if out_of_memory(error):
            raise
        raise Refusal(f"{path}: cut short, not a checkpoint, or holds more than tensors and plain values") from error


def read_known(path: Path, sha256: str) -> dict[str, Any]:
    """A file of the old format, which could run any code. So it is unpickled only if it has exactly these bytes."""
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise Refusal(f"{path}: is not the file that was published, so it is not opened; install its package again")
    return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False))


def write(tensors: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch would write its name into the file
        torch.save(tensors, file)


def fill(module: torch.nn.Module, tensors: dict[str, Tensor], path: Path, prefix: str = "") -> None:
    """Load every tensor that `module` has. One that is missing or of another shape is refused by name."""
    for key, own in module.state_dict().items():
        if getattr(tensors.get(prefix + key), "shape", None) != own.shape:
            raise Refusal(f"{path}: lacks the tensor {prefix}{key} of shape {tuple(own.shape)}")
    module.load_state_dict({key: tensors[prefix + key] for key in module.state_dict()})

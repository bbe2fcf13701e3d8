"""Files in PyTorch's format from before 1.6, which cannot be read without running what they name."""

import os
import shutil
from pathlib import Path

from mindseye.console import Refusal
from mindseye.models import checkpoints
from mindseye.networks.scorers import LPIPS_SHA256

import pytest
import torch
from conftest import photograph, refused, write_rows


class Telltale:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def save_old(path):
    torch.save({"weight": torch.ones(1), "extra": Telltale()}, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("command", "kind", "file"),
    [
        ("wit_images rows.jsonl --method gill --gill old.pt", None, "old.pt"),
        ("metrics . --rows rows.jsonl --only lpips --lpips old.pt", None, "old.pt"),
        ("metrics rows.jsonl --rows rows.jsonl --only bertscore --bertscore-layer 1 --bertscore ./old", "deberta", "old/pytorch_model.bin"),
        ("render rows.jsonl --renderer ./old", "sd", "old/unet/diffusion_pytorch_model.bin"),
        ("features rows.jsonl --clip ./old", "clip", "old/open_clip_pytorch_model.bin"),
    ],
)  # fmt: skip
def test_a_users_file_gets_a_true_message_and_is_never_unpickled(model, command, kind, file):
    write_rows("rows.jsonl", [{"text": "a", "references": ["b"], "image": photograph("1.png", 1)}])
    if kind:
        shutil.copytree(model(kind), "old")
        next(Path(file).parent.glob("*.safetensors")).unlink()
    save_old(file)
    message = refused(f"{command} --out out")
    assert "before PyTorch 1.6" in message and "cut short" not in message and not Path("unpickled").exists()


def test_only_lpips_own_bytes_are_unpickled():
    save_old("alex.pth")
    with pytest.raises(Refusal, match="not the file that was published"):
        checkpoints.read_known(Path("alex.pth"), LPIPS_SHA256)
    assert not Path("unpickled").exists()

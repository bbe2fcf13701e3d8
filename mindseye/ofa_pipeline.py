"""OFA's released files, opened without fairseq and made to answer the same call as a diffusers pipeline."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mindseye import load, ofa, sources
from mindseye.cli import Refusal

import torch
from torch import Tensor

TOKENIZER = "facebook/bart-base"  # the same vocabulary and merges as OFA's
ASSUMED = {"attn_scale_factor": 2, "code_image_size": 256, "no_scale_embedding": True, "scale_resids": False}

VQGAN_NAMES = [  # diffusers' -> the checkpoint's
    (r"quantize\.embedding", "quantize.embed"),
    ("conv_norm_out", "norm_out"),
    (r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"up_blocks\.(\d)", lambda found: f"up.{3 - int(found[1])}"),
    ("resnets", "block"),
    ("attentions", "attn"),
    (r"upsamplers\.0", "upsample"),
    ("conv_shortcut", "nin_shortcut"),
    ("group_norm", "norm"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])", r"\1"),
]


def shape_of(tensors: dict[str, Tensor], key: str, path: Path) -> torch.Size:
    if key not in tensors:
        raise Refusal(f"{path}: lacks the tensor {key}")
    return tensors[key].shape


def read_ofa(path: Path) -> ofa.OFA:
    stored = load.checkpoint(path)
    tensors, settings = stored.get("model", {}), stored.get("cfg")
    settings = settings.get("model", {}) if isinstance(settings, dict) else {}
    settings = settings if isinstance(settings, dict) else vars(settings)
    for key, value in ASSUMED.items():
        if settings.get(key, value) != value:
            raise Refusal(f"{path}: trained with {key}={settings[key]}, and only {value} is implemented")
    hidden, width = shape_of(tensors, "encoder.layers.0.fc1.weight", path)
    (heads,) = shape_of(tensors, "encoder.layers.0.self_attn.c_attn", path)
    depth = {
        side: len({key.split(".")[2] for key in tensors if key.startswith(f"{side}.layers.")})
        for side in ("encoder", "decoder")
    }
    with torch.device("meta"):
        model = ofa.OFA(
            ofa.Encoder(width, heads, hidden, depth["encoder"], settings.get("entangle_position_embedding", False)),
            ofa.Decoder(width, heads, hidden, depth["decoder"] or 1, not settings.get("disable_entangle", True)),
        )
    load.fill(model.to_empty(device="cpu"), tensors, path)
    return model.eval()


def read_vqgan(path: Path) -> Any:
    from diffusers import VQModel

    tensors = load.checkpoint(path).get("state_dict", {})
    codes, code_width = shape_of(tensors, "quantize.embed.weight", path)
    model = VQModel(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("AttnUpDecoderBlock2D", *("UpDecoderBlock2D",) * 3),
        block_out_channels=[
            shape_of(tensors, f"decoder.up.{level}.block.0.conv2.weight", path)[0] for level in range(4)
        ],
        layers_per_block=2,
        latent_channels=shape_of(tensors, "post_quant_conv.weight", path)[0],
        vq_embed_dim=code_width,
        num_vq_embeddings=codes,
    )
    del model.encoder, model.quant_conv  # only decoding is needed
    renamed = {}
    for own, weight in model.state_dict().items():
        key = own
        for pattern, replacement in VQGAN_NAMES:
            key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
        shape_of(tensors, key, path)
        renamed[own] = (
            tensors[key].flatten(1) if weight.ndim == 2 else tensors[key]
        )  # 1 x 1 convolutions are linear maps
    load.fill(model, renamed, path)
    return model.eval()


def pixels(vqgan: Any, codes: Tensor) -> Tensor:
    """Codes (rows, 32, 32) -> RGB (rows, 3, 256, 256), from about -1 to 1."""
    return vqgan.decode(vqgan.quantize.embedding(codes).permute(0, 3, 1, 2), force_not_quantize=True).sample


def tokenise(tokenizer: Any, prompts: list[str]) -> Tensor:
    texts = [" what is the complete image? caption: " + " ".join(p.split()[: OFAPipeline.max_words]) for p in prompts]
    ids = tokenizer(texts, padding=True, split_special_tokens=True, return_tensors="pt").input_ids
    if ids.shape[1] > 1024:
        raise Refusal(f"OFA reads at most 1,024 tokens, and the prompt {max(prompts, key=len)[:40]!r}... has more")
    return ids


class OFAPipeline:
    max_words = 64

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        if len(files := sorted(folder.glob("*.pt"))) != 1:
            raise Refusal(f"{folder}: expected one OFA checkpoint (.pt) beside vqgan/last.ckpt, and found {len(files)}")
        self.model, self.device = read_ofa(files[0]).to(device, dtype), device
        self.vqgan = read_vqgan(folder / "vqgan" / "last.ckpt").to(device)  # float32, as in the original
        self.tokenizer = load.tokenizer(sources.find(TOKENIZER, "--renderer"))

    def __call__(self, prompt: list[str], generator: list[torch.Generator], output_type: str, **sampling: Any) -> Any:
        if sampling:
            raise Refusal("OFA has neither --steps nor --guidance")
        ids = tokenise(self.tokenizer, [text.lower() for text in prompt])  # its training captions were in lower case
        codes = ofa.sample(self.model, ids.to(self.device), generator)
        drawn = torch.cat([pixels(self.vqgan, grid[None]) for grid in codes])
        levels = (255 * (drawn.clamp(-1, 1) + 1) / 2).floor()  # the original truncates
        return SimpleNamespace(images=(levels / 255).permute(0, 2, 3, 1).cpu().numpy())

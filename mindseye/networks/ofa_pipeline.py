"""OFA's released files, opened without fairseq and made to answer the same call as a diffusers pipeline."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mindseye.console import Refusal
from mindseye.models import checkpoints, load, sources
from mindseye.models.hardware import Hardware
from mindseye.models.sources import Source
from mindseye.networks import ofa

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
    """The sizes are read off the tensors. Two settings leave no trace in them, and come from the stored arguments."""
    stored = checkpoints.read(path)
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
    checkpoints.fill(model.to_empty(device="cpu"), tensors, path)
    return model.eval()


def read_vqgan(path: Path) -> Any:
    """The VQGAN turns codes into pixels. diffusers has the same network under other names."""
    tensors = checkpoints.read(path).get("state_dict", {})
    codes, code_width = shape_of(tensors, "quantize.embed.weight", path)
    model = load.diffusers().VQModel(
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
        is_linear = weight.ndim == 2  # the checkpoint has a 1 x 1 convolution there, which is the same map
        renamed[own] = tensors[key].flatten(1) if is_linear else tensors[key]
    checkpoints.fill(model, renamed, path)
    return model.eval()


def pixels(vqgan: Any, codes: Tensor) -> Tensor:
    """Codes (rows, 32, 32) -> RGB (rows, 3, 256, 256), from about -1 to 1."""
    vectors = vqgan.quantize.embedding(codes).permute(0, 3, 1, 2)  # (rows, code width, 32, 32)
    return vqgan.decode(vectors, force_not_quantize=True).sample


def tokenise(tokenizer: Any, prompts: list[str]) -> Tensor:
    """OFA does many tasks, and is told which by a question."""
    texts = [" what is the complete image? caption: " + " ".join(p.split()[: OFAPipeline.max_words]) for p in prompts]
    ids = tokenizer(texts, padding=True, split_special_tokens=True, return_tensors="pt").input_ids
    if ids.shape[1] > 1024:
        raise Refusal(f"OFA reads at most 1,024 tokens, and the prompt {max(prompts, key=len)[:40]!r}... has more")
    return ids


class OFAPipeline:
    max_words = 64

    def __init__(self, source: Source, hardware: Hardware) -> None:
        folder, self.device = Path(source.name), hardware.device
        files = sorted(folder.glob("*.pt"))
        if len(files) != 1:
            raise Refusal(f"{folder}: expected one OFA checkpoint (.pt) beside vqgan/last.ckpt, and found {len(files)}")
        self.model = read_ofa(files[0]).to(self.device, hardware.dtype)
        self.vqgan = read_vqgan(folder / "vqgan" / "last.ckpt").to(self.device)  # float32, as in the original
        self.tokenizer = load.tokenizer(sources.find(TOKENIZER, "--renderer"))

    def __call__(self, prompt: list[str], generator: list[torch.Generator], output_type: str) -> Any:
        ids = tokenise(self.tokenizer, [text.lower() for text in prompt])  # its training captions were in lower case
        codes = ofa.sample(self.model, ids.to(self.device), generator)
        drawn = torch.cat([pixels(self.vqgan, grid[None]) for grid in codes])  # one at a time, to spare memory
        levels = (255 * (drawn.clamp(-1, 1) + 1) / 2).floor()  # the original truncates
        return SimpleNamespace(images=(levels / 255).permute(0, 2, 3, 1).cpu().numpy())

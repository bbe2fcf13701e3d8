"""Join the weights trained here to their pretrained towers, in the real folder layouts, in the user's cache."""

import json
from pathlib import Path

from mindseye import pocket
from mindseye.formats.files import cache_folder, digest, file_digest, whole

import torch
from filelock import FileLock
from safetensors.torch import load_file
lazy import open_clip
lazy from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
lazy from safetensors.torch import save_model
lazy from torchvision.models import alexnet
lazy from transformers import AutoModel, AutoTokenizer

TOKENS = 24  # what the renderer's text encoder reads


def diffusion(out: Path) -> None:
    text_encoder = AutoModel.from_pretrained(pocket.TEXT_TOWER)
    text_encoder.config.use_attention_mask = True
    ours = pocket.FOLDER / "diffusion"
    StableDiffusionPipeline(
        vae=AutoencoderKL.from_pretrained(ours / "vae"),
        unet=UNet2DConditionModel.from_pretrained(ours / "unet"),
        scheduler=DDIMScheduler.from_pretrained(ours / "scheduler"),
        text_encoder=text_encoder,
        tokenizer=AutoTokenizer.from_pretrained(pocket.TEXT_TOWER, model_max_length=TOKENS),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(out)


def clip_towers() -> torch.nn.Module:
    """Pretrained towers, with the picture's projection still random."""
    config = json.loads((pocket.FOLDER / "clip" / "open_clip_config.json").read_text())["model_cfg"]
    config["vision_cfg"]["timm_model_pretrained"] = config["text_cfg"]["hf_model_pretrained"] = True
    return open_clip.CustomTextCLIP(**config).eval()


def clip(out: Path) -> None:
    model = clip_towers()
    model.get_submodule("visual.head").load_state_dict(load_file(pocket.FOLDER / "clip" / "projection.safetensors"))
    AutoTokenizer.from_pretrained(pocket.TEXT_TOWER).save_pretrained(out)
    (pocket.FOLDER / "clip" / "open_clip_config.json").copy_into(out)
    save_model(model, str(out / "open_clip_model.safetensors"))


def blip2(out: Path) -> None:
    (pocket.FOLDER / "blip2").copy(out)


def untrained_alexnet(out: Path) -> None:
    torch.manual_seed(json.loads((pocket.FOLDER / "untrained-alexnet" / "config.json").read_text())["seed"])
    torch.save({key: value for key, value in alexnet().state_dict().items() if key.startswith("features.")}, out)


def assemble(name: str, revision: str) -> Path:
    out = cache_folder() / "pocket" / f"{name}-{digest(revision, file_digest(Path(__file__)), pocket.TEXT_TOWER)}"
    with FileLock(f"{out}.lock"):
        if not out.exists():
            build = {"diffusion": diffusion, "clip": clip, "blip2": blip2, "untrained-alexnet": untrained_alexnet}[name]
            with whole(out) as draft, torch.random.fork_rng([]):
                build(draft)
    return out

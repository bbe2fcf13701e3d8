"""The benchmark's pictures: drawing at Stable Diffusion's size with random weights, and looking at photographs."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import render
from mindseye.formats.arrays import stacked
from mindseye.models import load, presets, sources
from mindseye.models.hardware import Hardware
from mindseye.models.quick_inference import speed_up_pipeline
from mindseye.networks import photos

import baselines
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from timing import Options, race
lazy import openvino

PHOTOS = Path(__file__).resolve().parent.parent / "examples/photos"


def stable_diffusion(**unet: int) -> Any:
    """At version 1.5's sizes. It is saved in sd/ too."""
    diffusers, library = load.diffusers(), sources.transformers()
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    text = library.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    pipeline = diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768, **unet),
        vae=diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks),
        text_encoder=library.CLIPTextModel(text),
        tokenizer=library.CLIPTokenizer(model_max_length=77),
        scheduler=diffusers.PNDMScheduler(1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.save_pretrained("sd")
    return pipeline


def time_render(options: Options, chosen: Hardware) -> dict[str, float]:
    stock, device = stable_diffusion(), chosen.device
    stock.to(device).set_progress_bar_config(disable=True)
    ours = load.pipeline(sources.find_renderer("./sd"), chosen)
    speed_up_pipeline(ours, chosen)
    noise = torch.randn(1, 4, 64, 64, device=device)  # a seed gives other noise in another precision

    @torch.inference_mode()
    def draw() -> Any:
        *_, z = render.denoise(ours, ["a"], noise.to(ours.unet.dtype), 2, 7.5, None)
        return render.to_pixels(ours, z)

    def same(results: dict[str, Any]) -> None:
        assert np.abs(results["ours"].images - results["stock"].images).mean() < 0.02

    sides = {"ours": draw, "stock": lambda: stock("a", output_type="np", num_inference_steps=2, latents=noise)}
    t = race(options, sides, same)
    return {"render": t["stock"] / t["ours"]}


def time_photos(options: Options, chosen: Hardware) -> dict[str, float]:
    samples = [Image.open(PHOTOS / f"{name}.jpg") for name in ("coffee", "cat", "rocket")]
    paths, rng = [Path(f"{i}.jpg") for i in range(32)], np.random.default_rng(0)
    grain = rng.integers(-6, 7, (3000, 4000, 3), dtype=np.int16)  # as a sensor's, it is most of a JPEG's 3 MB
    for i, path in enumerate(paths):
        scene = samples[i % 3].rotate(i).resize((4000, 3000))
        Image.fromarray((np.array(scene) + grain).clip(0, 255).astype(np.uint8)).save(path, quality=92)
    lazy_clip = photos.LazyClip(sources.find_clip(presets.LAPTOP.clip), chosen)
    plain = load.clip(lazy_clip.source, chosen)[:2]

    def ours() -> torch.Tensor:
        (seen,) = photos.photographs([[photos.Photo("", path) for path in paths]], lazy_clip)
        return F.normalize(torch.from_numpy(stacked([one.vector for one in seen if not isinstance(one, str)])))

    def same(results: dict[str, Any]) -> None:
        assert (results["ours"] * results["plain"]).sum(1).min() > 0.98

    t = race(options, {"ours": ours, "plain": lambda: baselines.index_photos(*plain, paths, chosen)}, same)
    return {"index_photos": t["plain"] / t["ours"]}


@torch.no_grad()
def time_openvino(options: Options, chosen: Hardware) -> dict[str, float]:
    """Four steps of the UNet, and the decoder, at 512 px. Both sides use bfloat16 if the CPU has it."""
    if chosen.device.type != "cpu" or not find_spec("openvino"):
        print("render_vs_openvino is left out: it needs a CPU, and `pip install --no-deps openvino`")
        return {}

    class Traceable(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, z: torch.Tensor, c: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
            if hasattr(self.model, "decode"):
                return self.model.decode(z).sample
            return self.model(z, torch.tensor([500]), c, timestep_cond=w).sample

    z, c, w = torch.randn(1, 4, 64, 64), torch.randn(1, 77, 768), torch.randn(1, 256)
    stock = stable_diffusion(time_cond_proj_dim=256)  # as the laptop preset's
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if chosen.dtype == torch.bfloat16 else "f32"}
    compiled = []
    for model in (stock.unet, stock.vae):
        converted = openvino.convert_model(
            torch.export.export(Traceable(model), (z, c, w)), input=[x.shape for x in (z, c, w)]
        )
        compiled.append(openvino.compile_model(converted, "CPU", hint))
    del stock, model, converted
    pipeline = load.pipeline(sources.find_renderer("./sd"), chosen)
    speed_up_pipeline(pipeline, chosen)

    def draw(unet: Any, decoder: Any) -> np.ndarray:
        x = z
        for _ in range(4):
            x = x - 0.1 * unet(x)
        return decoder(x).numpy()

    ours = [
        lambda x, m=m: Traceable(m)(*(y.to(chosen.dtype) for y in (x, c, w))).float()
        for m in (pipeline.unet, pipeline.vae)
    ]
    theirs = [lambda x, m=m: torch.from_numpy(m([y.numpy() for y in (x, c, w)][: len(m.inputs)])[0]) for m in compiled]

    def same(results: dict[str, Any]) -> None:
        assert np.abs(results["ours"] - results["openvino"]).mean() < 0.04

    t = race(options, {"ours": lambda: draw(*ours), "openvino": lambda: draw(*theirs)}, same)
    return {"render_vs_openvino": t["openvino"] / t["ours"]}

"""Opening pretrained models. The large ones and the pocket ones go through the same calls.

The libraries take seconds to import, so each is imported by the loader that needs it.
"""

import argparse
import hashlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye.cli import Refusal, out_of_memory
from mindseye.files import digest
from mindseye.sources import Source, is_ofa

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor


def transformers() -> Any:
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def pretrained(source: Source, auto_class: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    with source.opened() as name:
        model, found = getattr(transformers(), auto_class).from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True
        )
        # transformers fills what a checkpoint lacks at random. Nothing here uses an encoder's pooler.
        if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
            raise ValueError(f"its weights lack {missing[0]}")
    return model.to(device).eval()


def config(source: Source) -> Any:
    with source.opened() as name:
        return transformers().AutoConfig.from_pretrained(name, trust_remote_code=False)


def tokenizer(source: Source) -> Any:
    with source.opened() as name:
        loaded = transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(loaded) <= len(loaded.all_special_ids):  # without its files a tokenizer loads, and knows no words
            raise ValueError("it has no tokenizer files")
    return loaded


def processor(source: Source) -> Any:
    with source.opened() as name:
        return transformers().AutoProcessor.from_pretrained(name, trust_remote_code=False)


def renderer(source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    if device.type == "cuda" and dtype == torch.bfloat16 and not is_ofa(source.name) and trained_in_float16(source):
        dtype = torch.float16
    with source.opened() as name:
        if is_ofa(name):
            from mindseye.ofa_pipeline import OFAPipeline

            return OFAPipeline(Path(name), device, dtype)
        transformers()
        import diffusers

        diffusers.utils.logging.disable_progress_bar()
        pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(name, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    for part in (getattr(pipeline, "unet", None), getattr(pipeline, "vae", None)):
        if part is not None and device.type != "mps":
            part.to(memory_format=torch.channels_last)  # the layout that half-precision convolutions are fast in
    return pipeline.to(device)


def parts(source: Source) -> dict[str, Any]:
    """A pipeline's model_index.json."""
    with source.opened() as name:
        from diffusers import DiffusionPipeline

        return dict(DiffusionPipeline.load_config(name))


def trained_in_float16(source: Source) -> bool:
    """Stable Diffusion's UNets are run in float16, which is finer than bfloat16. Newer families overflow in it."""
    return "unet" in parts(source)


@dataclass
class TextEncoder:
    """The renderer's text encoder alone. Its states are what GILL learns to imitate."""

    tokenizer: Any
    model: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.tokenizer.model_max_length, self.model.config.hidden_size

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Tensor:
        """(texts, tokens, width), exactly as the pipeline encodes a prompt."""
        batch = self.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").to(self.model.device)
        mask = batch.attention_mask if getattr(self.model.config, "use_attention_mask", False) else None
        return self.model(batch.input_ids, attention_mask=mask)[0]

    def fingerprint(self) -> str:
        """Of the weights, so that a copy under another name passes and a fine-tuned twin does not."""
        halves = (weight.detach().half().cpu().numpy() for weight in self.model.parameters() if weight.ndim == 2)
        return digest(sorted(hashlib.sha256(weight.tobytes()).hexdigest() for weight in halves))


def text_encoder(source: Source, device: torch.device) -> TextEncoder:
    index = {} if is_ofa(source.name) else parts(source)
    if "unet" not in index or "text_encoder" not in index or "text_encoder_2" in index:
        raise Refusal(f"{source.name}: GILL needs a renderer with one text encoder, like Stable Diffusion 1.5")
    with source.opened() as name:
        library = transformers()
        model = getattr(library, index["text_encoder"][1])
        return TextEncoder(
            getattr(library, index["tokenizer"][1]).from_pretrained(name, subfolder="tokenizer"),
            model.from_pretrained(name, subfolder="text_encoder", dtype=torch.float32).to(device).eval(),
        )


@dataclass
class Clip:
    model: Any
    preprocess: Callable[[Image.Image], Tensor]
    tokenizer: Callable[[list[str]], Tensor]
    device: torch.device

    @torch.no_grad()
    def pixels(self, pixels: Tensor) -> Tensor:
        """(pictures, width), not normalised."""
        return self.model.encode_image(pixels.to(self.device)).cpu()

    def pictures(self, pictures: list[Image.Image]) -> Tensor:
        return F.normalize(self.pixels(torch.stack([self.preprocess(picture) for picture in pictures])))

    @torch.no_grad()
    def texts(self, texts: list[str]) -> Tensor:
        return F.normalize(self.model.encode_text(self.tokenizer(texts).to(self.device)).cpu())


def clip(source: Source, device: torch.device) -> Clip:
    transformers()
    import open_clip
    from transformers.initialization import no_init_weights

    with source.opened() as name, no_init_weights():  # random first weights would take most of the time to load
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}" if "/" in name else name
        # This call raises when there are no weights. create_model_and_transforms would return a random model.
        model, preprocess = open_clip.create_model_from_pretrained(name, None if ":" in name else "openai")
        return Clip(model.to(device).eval(), preprocess, open_clip.get_tokenizer(name), device)


def checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain values only. The classes that a research checkpoint names are never imported or run."""

    class Inert:
        def __init__(self, *_: Any, **__: Any) -> None: ...
        def __setstate__(self, _: Any) -> None: ...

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
        raise Refusal(f"{path}: cut short, or not a checkpoint of plain tensors") from error


def fill(module: torch.nn.Module, tensors: dict[str, Tensor], path: Path, prefix: str = "") -> None:
    """Load every tensor that `module` has. One that is missing or of another shape is refused by name."""
    for key, own in module.state_dict().items():
        if getattr(tensors.get(prefix + key), "shape", None) != own.shape:
            raise Refusal(f"{path}: lacks the tensor {prefix}{key} of shape {tuple(own.shape)}")
    module.load_state_dict({key: tensors[prefix + key] for key in module.state_dict()})

"""Opening pretrained models. The large ones and the pocket ones go through the same calls.

The libraries take seconds to import, so each is imported by the loader that needs it.
"""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, say
from mindseye.models import half_storage
from mindseye.models.half_storage import widen
from mindseye.models.hardware import Hardware, release
from mindseye.models.sources import Source, explained, is_cached, is_ofa, transformers

import torch
from torch import nn


def fetched(loader: Callable[..., Any], name: str, **settings: Any) -> Any:
    """A model that is already in the cache must open when the network is down, too."""
    try:
        return loader(name, **settings)
    except Exception as error:
        if Path(name).is_dir():
            raise
        try:
            return loader(name, **settings | {"local_files_only": True})
        except Exception:
            raise error from None


def from_pretrained(kind: Any, source: Source, **settings: Any) -> Any:
    """At the commit that the record names. The hub then need not be asked whether each file has changed."""
    with source.opened() as name:
        revision = None if Path(name).is_dir() else source.revision
        return fetched(kind.from_pretrained, name, revision=revision, trust_remote_code=False, **settings)


def config(source: Source) -> Any:
    return from_pretrained(transformers().AutoConfig, source)


def tokenizer(source: Source, may_chat: bool = True) -> Any:
    # Even at a known commit it lists the hub's files, to look for chat templates. That takes longer than the loading.
    is_here = not may_chat and is_cached(source, "tokenizer.json", "tokenizer_config.json")
    loaded = from_pretrained(transformers().AutoTokenizer, source, local_files_only=is_here)
    with explained(source.name, source.flag):
        if len(loaded) <= len(loaded.all_special_ids):  # without its files a tokenizer loads, and knows no words
            raise ValueError("it has no tokenizer files")
    return loaded


def processor(source: Source) -> Any:
    return from_pretrained(transformers().AutoProcessor, source)


def pretrained(source: Source, auto_class: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    model, found = from_pretrained(getattr(transformers(), auto_class), source, dtype=dtype, output_loading_info=True)
    with explained(source.name, source.flag):
        # transformers fills what a checkpoint lacks at random. Nothing here uses an encoder's pooler.
        if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
            raise ValueError(f"its weights lack {missing[0]}")
    return model.to(device).eval()


def llm(source: Source, hardware: Hardware, compact: bool = True) -> Any:
    """A frozen causal LM, which refuses to go on once its numbers overflow.

    `compact` keeps half-precision weights as they are for float32 arithmetic. That saves nothing under autograd.
    """
    settings = config(source)
    published = settings.dtype or settings.get_text_config().dtype
    dtype = hardware.dtype
    if published == torch.bfloat16 and dtype == torch.float16:
        say(f"{source.short_name} is published in bfloat16 and may overflow in float16, so it computes in float32")
        dtype = torch.float32
    if compact and dtype == torch.float32 and published in (torch.bfloat16, torch.float16):  # widening loses nothing
        lm: Any = widen(pretrained(source, "AutoModelForCausalLM", hardware.device, published))
    else:
        lm = pretrained(source, "AutoModelForCausalLM", hardware.device, dtype)

    def check(_: nn.Module, __: Any, logits: torch.Tensor) -> None:
        if not logits.isfinite().all():
            advice = "give --llm another model" if dtype == torch.float32 else "use --precision float32"
            raise Refusal(f"{source.name}: its logits are NaN or infinite; {advice}")

    lm.get_output_embeddings().register_forward_hook(check)
    return lm.requires_grad_(False)


def llm_body(source: Source, hardware: Hardware, compact: bool = True) -> Any:
    """The same without its output layer, for GILL. Of a multimodal model, the part that reads text."""
    body = llm(source, hardware, compact).base_model
    return getattr(body, "language_model", body)


def context_length(lm: Any) -> int:
    return getattr(lm.config.get_text_config(), "max_position_embeddings", 10**9)  # BLOOM has no limit


def diffusers() -> Any:
    transformers()
    import diffusers

    if "DIFFUSERS_VERBOSITY" not in os.environ:
        diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    return diffusers


def pipeline_parts(source: Source) -> dict[str, Any]:
    """A pipeline's model_index.json."""
    with source.opened() as name:
        return {} if is_ofa(name) else dict(fetched(diffusers().DiffusionPipeline.load_config, name))


def own_sampling(source: Source) -> dict[str, Any]:
    """The steps and the guidance that a pipeline takes when it is given none."""
    with source.opened():
        call = inspect.signature(getattr(diffusers(), pipeline_parts(source)["_class_name"]).__call__)
    defaults = {name: one.default for name, one in call.parameters.items() if isinstance(one.default, int | float)}
    return {name: defaults[name] for name in ("num_inference_steps", "guidance_scale") if name in defaults}


def latent_side(pipeline_class: str, sample_size: int) -> int:
    """An LCM draws 512 px unless --size says otherwise: its own 768 is 2.5 times the work."""
    return 64 if (pipeline_class, sample_size) == ("LatentConsistencyModelPipeline", 96) else sample_size


def own_size(source: Source) -> tuple[int, int] | None:
    """In pixels, of what Stable Diffusion and its like draw when they are given no size."""
    parts = pipeline_parts(source)
    if "unet" not in parts or not str(parts["_class_name"]).startswith(("StableDiffusion", "LatentConsistency")):
        return None
    with source.opened() as name:
        unet = fetched(diffusers().UNet2DConditionModel.load_config, name, subfolder="unet")
        vae = fetched(diffusers().AutoencoderKL.load_config, name, subfolder="vae")
        side = latent_side(parts["_class_name"], unet["sample_size"]) * 2 ** (len(vae["block_out_channels"]) - 1)
    return side, side


def lean_unet(name: str, dtype: torch.dtype) -> dict[str, Any]:
    """diffusers would hold the whole float32 file beside its half-precision copy. We read a tensor at a time."""
    from safetensors import safe_open

    folder = Path(name if Path(name).is_dir() else fetched(diffusers().DiffusionPipeline.download, name), "unet")
    if not (file := folder / "diffusion_pytorch_model.safetensors").exists():
        return {}
    with torch.device("meta"):
        unet = diffusers().UNet2DConditionModel.from_config(diffusers().UNet2DConditionModel.load_config(folder))
    nn.Module.to(unet, dtype=dtype, memory_format=torch.channels_last).to_empty(device="cpu")  # type: ignore[call-overload]
    with safe_open(file, "pt", backend="pread") as stored:
        if set(stored.keys()) != set(unet.state_dict()):  # older names, which diffusers knows how to change
            return {}
        for key, weight in unet.state_dict().items():
            weight.copy_(stored.get_tensor(key))
    return {"unet": unet.eval()}


def pipeline(source: Source, hardware: Hardware) -> Any:
    dtype = hardware.dtype
    if dtype != torch.float32 and hardware.device.type != "cpu":
        # Stable Diffusion's UNets run in float16, which is finer than bfloat16. Newer families overflow in it.
        dtype = torch.float16 if "unet" in pipeline_parts(source) else torch.bfloat16
    to_widen = dtype == torch.float32 and hardware.may_round
    stored_as = torch.float16 if to_widen else dtype
    is_lean = stored_as != torch.float32 and pipeline_parts(source).get("unet") == ["diffusers", "UNet2DConditionModel"]
    with source.opened() as name:
        parts = lean_unet(name, stored_as) if is_lean else {}
        loaded = fetched(diffusers().AutoPipelineForText2Image.from_pretrained, name, dtype=stored_as, **parts)
    loaded.set_progress_bar_config(disable=True)
    if unet := getattr(loaded, "unet", None):
        unet.register_to_config(sample_size=latent_side(type(loaded).__name__, unet.config.sample_size))
    for name, part in loaded.components.items():
        if name in ("unet", "vae") and hardware.device.type != "mps":
            part.to(memory_format=torch.channels_last)  # the layout that convolutions are fast in
        if to_widen and isinstance(part, nn.Module):
            widen(part, half_storage.LARGE / 3)  # the text encoder too, which runs once a picture
    release()
    if hasattr(getattr(loaded, "vae", None), "enable_slicing") and hardware.device.type != "cuda":
        loaded.vae.enable_slicing()  # decoding takes most of a gigabyte for each picture
    return loaded.to(hardware.device)


def text_encoder(source: Source, device: torch.device) -> tuple[Any, Any]:
    """A pipeline's tokenizer and text encoder alone."""
    parts = pipeline_parts(source)
    if "unet" not in parts or "text_encoder" not in parts or "text_encoder_2" in parts:
        raise Refusal(f"{source.name}: GILL needs a renderer with one text encoder, like Stable Diffusion 1.5")
    with source.opened() as name:
        tokenizer_class, model_class = (getattr(transformers(), parts[key][1]) for key in ("tokenizer", "text_encoder"))
        model = fetched(model_class.from_pretrained, name, subfolder="text_encoder", dtype=torch.float32)
        return fetched(tokenizer_class.from_pretrained, name, subfolder="tokenizer"), model.to(device).eval()


def clip(source: Source, hardware: Hardware) -> tuple[Any, Any, Any]:
    """The model, its preprocessing of pictures, and its tokenizer."""
    transformers()
    import open_clip
    from transformers.initialization import no_init_weights

    with source.opened() as name, no_init_weights():  # random first weights would take most of the time to load
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}" if "/" in name else name
        # This call raises when there are no weights. create_model_and_transforms would return a random model.
        model, preprocess = open_clip.create_model_from_pretrained(name, None if ":" in name else "openai")
        return model.to(hardware.device).eval(), preprocess, open_clip.get_tokenizer(name)

"""Opening pretrained models. The large ones and the pocket ones go through the same calls."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, say
from mindseye.models import half_storage, offloading
from mindseye.models.downloads import Files, conversion
from mindseye.models.half_storage import widen
from mindseye.models.hardware import Hardware, release
from mindseye.models.sources import NotZipped, Source, explained, is_cached, is_ofa, transformers

import torch
from torch import nn
lazy import diffusers as hf_diffusers
lazy import open_clip
lazy from safetensors import safe_open
lazy from transformers.initialization import no_init_weights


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


def at_commit(loader: Callable[..., Any], source: Source, **settings: Any) -> Any:
    """At the one that the record names. The hub then need not be asked whether each file has changed."""
    with source.opened() as name:
        return fetched(loader, name, revision=source.commit, **settings)


def from_pretrained(kind: Any, source: Source, **settings: Any) -> Any:
    return at_commit(kind.from_pretrained, source, trust_remote_code=False, **settings)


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


def converted(source: Source) -> Source:
    """The same weights as safetensors, for a hub model whose .bin file PyTorch refuses."""
    with explained(source.name, source.flag):
        if commit := conversion(source.name, source.revision):
            return replace(source, revision=commit)
    raise Refusal(
        f"{source.name}: PyTorch refuses its .bin weights, and the hub has no conversion of them. Ask for one at "
        f"https://huggingface.co/spaces/safetensors/convert, or give {source.flag} another model"
    )


def pretrained(source: Source, auto_class: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    # On CUDA each weight goes there as it is read, so main memory need not hold a converted copy of them all.
    settings = {"dtype": dtype, "device_map": device if device.type == "cuda" else None, "output_loading_info": True}
    kind = getattr(transformers(), auto_class)
    try:
        model, found = from_pretrained(kind, source, **settings)
    except NotZipped:
        if not source.commit:
            raise
        model, found = from_pretrained(kind, converted(source), **settings)
    with source.loading(), explained(source.name, source.flag):
        # transformers fills what a checkpoint lacks at random. Nothing here uses an encoder's pooler.
        if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
            raise ValueError(f"its weights lack {missing[0]}")
        return model.to(device).eval()


def llm(source: Source, hardware: Hardware, compact: bool = True) -> Any:
    """A frozen causal LM, which refuses to go on once its numbers overflow.

    `compact` keeps half-precision weights as they are for a CPU's float32. That saves nothing under autograd.
    """
    settings = config(source)
    published = settings.dtype or settings.get_text_config().dtype
    dtype, on_cpu = hardware.dtype, hardware.device.type == "cpu"
    if published == torch.bfloat16 and dtype == torch.float16:
        dtype = torch.bfloat16 if hardware.device.type == "mps" else torch.float32  # an older NVIDIA GPU lacks it
        name = str(dtype).removeprefix("torch.")
        say(f"{source.short_name} is published in bfloat16 and may overflow in float16, so it computes in {name}")
    # Where heads share keys and values, transformers copies them for each head, and autograd keeps the copies.
    # A CPU can do without. On CUDA, that would take attention's slowest kernel.
    os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] = "1" if on_cpu else "0"
    is_half = published in (torch.bfloat16, torch.float16)
    if compact and on_cpu and dtype == torch.float32 and is_half:  # widening loses nothing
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
    if "DIFFUSERS_VERBOSITY" not in os.environ:
        hf_diffusers.utils.logging.set_verbosity_error()
        warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers' own call has it
    hf_diffusers.utils.logging.disable_progress_bar()
    return hf_diffusers


def pipeline_parts(source: Source) -> dict[str, Any]:
    """A pipeline's model_index.json."""
    return {} if is_ofa(source.name) else dict(at_commit(diffusers().DiffusionPipeline.load_config, source))


def call_parameters(source: Source) -> Mapping[str, inspect.Parameter]:
    with source.opened():
        return inspect.signature(getattr(diffusers(), pipeline_parts(source)["_class_name"]).__call__).parameters


def own_sampling(source: Source) -> dict[str, Any]:
    """The steps and the guidance that a pipeline takes when it is given none."""
    parameters = call_parameters(source)
    defaults = {name: one.default for name, one in parameters.items() if isinstance(one.default, int | float)}
    return {name: defaults[name] for name in ("num_inference_steps", "guidance_scale") if name in defaults}


def latent_side(pipeline_class: str, sample_size: int) -> int:
    """An LCM draws 512 px unless --size says otherwise: its own 768 is 2.5 times the work."""
    return 64 if (pipeline_class, sample_size) == ("LatentConsistencyModelPipeline", 96) else sample_size


def own_size(source: Source) -> tuple[int, int] | None:
    """In pixels, of what Stable Diffusion and its like draw when they are given no size."""
    parts = pipeline_parts(source)
    if "unet" not in parts or not str(parts["_class_name"]).startswith(("StableDiffusion", "LatentConsistency")):
        return None
    unet = at_commit(diffusers().UNet2DConditionModel.load_config, source, subfolder="unet")
    vae = at_commit(diffusers().AutoencoderKL.load_config, source, subfolder="vae")
    with source.opened():
        side = latent_side(parts["_class_name"], unet["sample_size"]) * 2 ** (len(vae["block_out_channels"]) - 1)
    return side, side


def weights_dtype(source: Source, hardware: Hardware) -> torch.dtype:
    """What a pipeline's weights are stored in."""
    if hardware.dtype == torch.float32:
        return torch.float16 if hardware.may_round else torch.float32
    if hardware.device.type == "cpu":
        return hardware.dtype
    # Stable Diffusion's UNets run in float16, which is finer than bfloat16. Newer families overflow in it.
    return torch.float16 if "unet" in pipeline_parts(source) else torch.bfloat16


def variant(source: Source, dtype: torch.dtype, only: str = "") -> str | None:
    """Many pipelines are published in half precision too, or in that alone: half the download, and the same weights."""
    parts = [only] if only else list(pipeline_parts(source))
    with source.opened() as name:
        files = Files(name, source.commit, parts)
    chosen = files.variant({torch.float16: ["fp16"], torch.bfloat16: ["bf16", "fp16"]}.get(dtype, []))
    files.announce(chosen)
    return chosen


def lean_unet(name: str, commit: str | None, dtype: torch.dtype, variant: str | None) -> dict[str, Any]:
    """diffusers would hold the whole file beside its converted copy. We read a tensor at a time."""
    if commit:
        name = fetched(diffusers().DiffusionPipeline.download, name, revision=commit, variant=variant)
    folder, ending = Path(name, "unet"), f"{variant}.safetensors" if variant else "safetensors"
    if not (file := folder / f"diffusion_pytorch_model.{ending}").exists():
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
    dtype = weights_dtype(source, hardware)
    files = variant(source, dtype)
    to_widen = dtype == torch.float16 and hardware.dtype == torch.float32
    is_lean = dtype != torch.float32 and pipeline_parts(source).get("unet") == ["diffusers", "UNet2DConditionModel"]
    with source.opened() as name:
        parts = lean_unet(name, source.commit, dtype, files) if is_lean else {}
    loaded = at_commit(
        diffusers().AutoPipelineForText2Image.from_pretrained, source, dtype=dtype, variant=files, **parts
    )
    loaded.set_progress_bar_config(disable=True)
    if unet := getattr(loaded, "unet", None):
        unet.register_to_config(sample_size=latent_side(type(loaded).__name__, unet.config.sample_size))
    for name, part in loaded.components.items():
        if name in ("unet", "vae") and hardware.device.type != "mps":
            part.to(memory_format=torch.channels_last)  # the layout that convolutions are fast in
        if to_widen and isinstance(part, nn.Module):
            widen(part, half_storage.LARGE / 3)  # the text encoder too, which runs once a picture
    release()
    if hasattr(getattr(loaded, "vae", None), "enable_slicing"):
        loaded.vae.enable_slicing()  # decoding takes most of a gigabyte for each picture
    with source.loading():
        offloading.place(loaded, hardware.device)
    return loaded


def text_encoder(source: Source, device: torch.device) -> tuple[Any, Any]:
    """A pipeline's tokenizer and text encoder alone."""
    parts = pipeline_parts(source)
    if "unet" not in parts or "text_encoder" not in parts or "text_encoder_2" in parts:
        raise Refusal(f"{source.name}: GILL needs a renderer with one text encoder, like Stable Diffusion 1.5")
    with source.opened():
        tokenizer_class, model_class = (getattr(transformers(), parts[key][1]) for key in ("tokenizer", "text_encoder"))
    files = variant(source, torch.float32, only="text_encoder")
    model = from_pretrained(model_class, source, subfolder="text_encoder", dtype=torch.float32, variant=files)
    return from_pretrained(tokenizer_class, source, subfolder="tokenizer"), model.to(device).eval()


def clip(source: Source, hardware: Hardware) -> tuple[Any, Any, Any]:
    """The model, its preprocessing of pictures, and its tokenizer."""
    transformers()
    create = open_clip.create_model_from_pretrained  # imported here, or timm would keep the disabled initialisers
    with source.opened() as name, no_init_weights():  # random first weights would take most of the time to load
        name = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}" if "/" in name else name
        # This call raises when there are no weights. create_model_and_transforms would return a random model.
        model, preprocess = create(name, None if ":" in name else "openai")
        return model.to(hardware.device).eval(), preprocess, open_clip.get_tokenizer(name)

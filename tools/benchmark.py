"""Time the stages' own code beside the usual way (baselines.py): the same inputs, and each side in turn.

    python tools/benchmark.py --out speed.json
    python tools/benchmark.py --device cuda --precision auto --vicuna

Each pair must first give the same result. Writes a flat JSON object of ratios of median times; above 1, ours is the
faster. The exception is gill_step_over_no_grad, which is our time over the limit's. Weights and token ids may be
random: they do not change the time.
"""

import contextlib
import io
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any
from unittest import mock

import finetune
import generate
import metrics
import render
import wit_finetune
from mindseye import pocket
from mindseye.formats.files import write_lines
from mindseye.formats.folders import read_folder
from mindseye.formats.rows import shuffled_order
from mindseye.models import hardware, load, presets, sources
from mindseye.networks import gill
from mindseye.networks.inlg import Decoder, Example, Visual, Writer

import baselines
import benchmark_laptop
import numpy as np
import torch
import tyro
from PIL import Image
from timing import Options, race
from torch import Tensor


def same_gradients(tolerance: float) -> Callable[[dict[str, Any]], None]:
    def check(results: dict[str, Any]) -> None:
        for name, gradient in results.items():
            if gradient is not None:
                error = (gradient - results["ours"]).norm() / gradient.norm()
                assert error < tolerance, f"{name}: relative error {error:.2g}"

    return check


def stepper(model: torch.nn.Module, watched: Tensor, fused: bool) -> Callable[[], Tensor]:
    """What follows a backward pass. The rate is 0, so that every round starts from the same weights."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=0, fused=fused or None)

    def step() -> Tensor:
        assert watched.grad is not None
        gradient = watched.grad.clone()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return gradient

    return step


def saved_bytes(lm: Any, work: Callable[[], Any]) -> int:
    """What autograd saves inside the LM, apart from its weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in lm.parameters()}
    passes: list[dict[int, int]] = []  # for each pass through the LM, the bytes at each address

    def pack(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            passes[-1][storage.data_ptr()] = storage.nbytes()
        return tensor

    def watched(*arguments: Any, **keywords: Any) -> Any:
        passes.append({})
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return forward(*arguments, **keywords)

    forward = lm.forward
    with mock.patch.object(lm, "forward", watched):
        work()
    return sum(sum(saved.values()) for saved in passes)


def time_gill(options: Options, device: torch.device) -> dict[str, float]:
    chosen = hardware.choose(options.device, options.precision)
    dtype, accelerator = chosen.dtype, chosen.accelerator()
    if options.vicuna:
        with device:  # LlamaConfig's defaults are the 7B model's
            library = sources.transformers()
            causal = library.AutoModelForCausalLM.from_config(library.LlamaConfig(), dtype=dtype).eval()
        models, shape = presets.PAPER, (77, 768)
    else:
        causal = load.pretrained(sources.find(presets.POCKET.llm, "--llm"), "AutoModelForCausalLM", device, dtype)
        models, shape = presets.POCKET, (24, 384)
    lm = causal.requires_grad_(False).base_model
    sizes = presets.table(models.name, "wit_finetune")
    model = gill.GILL(lm.config.hidden_size, *shape, sizes["width"], sizes["layers"]).to(device)
    # Sixteen quantiles of a log-normal with WIT's mean of 170 tokens: from 60 to 386.
    spread = np.exp([0.5 * NormalDist().inv_cdf((i + 0.5) / 16) for i in range(16)])
    texts = [torch.randint(5, 30000, (round(n),)).tolist() for n in 170 * spread / spread.mean()]
    rows, targets, step = list(range(16)), torch.randn(16, *shape, device=device), stepper(model, model.img, True)
    stored: Any = targets.cpu().numpy()

    def ours(kept: dict[int, Tensor] | None = None, texts: list[list[int]] = texts) -> Tensor:
        wit_finetune.backward(model, wit_finetune.Split(lm, texts, stored, kept=kept), rows, accelerator)
        return step()

    def padded(length: int) -> Tensor:
        baselines.gill_loss(causal, model, texts, targets, length).backward()
        return step()

    @torch.no_grad()
    def no_grad() -> None:
        for group in wit_finetune.Split(lm, texts, stored).groups(rows, wit_finetune.READ_TOKENS):
            gill.img_hidden(lm, model.img, [texts[i] for i in group])

    if options.vicuna:
        for name, batch in (("170 on average", texts), *((f"{n} each", [[5] * (n - 8)] * 16) for n in (512, 2048))):
            torch.accelerator.reset_peak_memory_stats()
            epoch = race(options, lambda _: None, ours=lambda b=batch: ours(None, b))["ours"] * 359_800 / 16  # type: ignore[misc]
            print(
                f"tokens {name}: {epoch:.0f} s an epoch, peak {torch.accelerator.max_memory_allocated() / 1e9:.1f} GB"
            )
    kept: dict[int, Tensor] = {}
    memory = saved_bytes(lm, lambda: padded(512)), saved_bytes(lm, lambda: ours(kept))
    print(f"saved for the backward pass: baseline {memory[0] / 1e6:.0f} MB, ours {memory[1] / 1e6:.0f} MB")
    longest = max(map(len, texts)) + gill.IMG_TOKENS
    sides = {"to_512": lambda: padded(512), "to_longest": lambda: padded(longest), "later": lambda: ours(kept)}
    t = race(options, same_gradients(1e-3 if dtype == torch.float32 else 0.15), ours=ours, no_grad=no_grad, **sides)
    return {
        "gill_step": t["to_512"] / t["ours"],
        "gill_step_vs_longest": t["to_longest"] / t["ours"],
        "gill_memory": memory[0] / memory[1],
        "gill_later_epoch": t["ours"] / t["later"],
        "gill_step_over_no_grad": t["ours"] / t["no_grad"],
    }


def gpt2_writer(device: torch.device) -> Writer:
    writer = Writer(sources.find(presets.PAPER.gpt2, "--lm"), device)
    writer.visual = Visual(512, writer.width, presets.PAPER.mapper_layers).to(device)
    return writer.eval()  # without dropout, both sides must agree


def time_finetune(options: Options, device: torch.device) -> dict[str, float]:
    writer, v = gpt2_writer(device), torch.randn(8, 512, device=device)
    ids = torch.randint(50000, (8, 80)).tolist()  # ROCStories' lengths: about 14 tokens in, and 30 to 58 out
    batch = [Example(i, row[:14], row[14 : 44 + 4 * i]) for i, row in enumerate(ids)]
    watched = writer.get_parameter("visual.mapper.queries")
    our_step, usual_step = stepper(writer, watched, True), stepper(writer, watched, False)

    def ours() -> Tensor:
        finetune.step_losses(writer, batch, v, switched_on=False)["teacher"].backward()
        return our_step()

    def padded() -> Tensor:
        baselines.teacher_loss(writer, batch, v, 150).backward()
        return usual_step()

    t = race(options, same_gradients(1e-3), ours=ours, padded=padded)
    return {"finetune_step": t["padded"] / t["ours"]}


@torch.inference_mode()
def time_decode(options: Options, device: torch.device) -> dict[str, float]:
    writer, v = gpt2_writer(device), torch.randn(64, 512, device=device)
    contexts = torch.randint(50000, (64, 15)).tolist()  # with the prefix, 35 positions

    def library() -> list[list[int]]:
        x, mask = writer.embed(contexts, v)
        return writer.lm.generate(inputs_embeds=x, attention_mask=mask, max_new_tokens=45, eos_token_id=None).tolist()

    def same(results: dict[str, Any]) -> None:
        assert results["ours"] == results["library"] and results["ours"][0] == results["one_row"]

    t = race(
        options,
        same,
        ours=lambda: generate.decode(Decoder(writer, contexts, v), generate.greedy, lambda text: len(text) == 45),
        library=library,
        one_row=lambda: baselines.decode_row(writer, contexts[0], v[0], 45),  # all rows cost the same
    )
    return {"decode": 64 * t["one_row"] / t["ours"], "decode_vs_generate": t["library"] / t["ours"]}


def time_render(options: Options, device: torch.device) -> dict[str, float]:
    stock = load.diffusers().StableDiffusionPipeline(
        **benchmark_laptop.stable_diffusion_parts(),
        scheduler=load.diffusers().PNDMScheduler(
            1000, 0.00085, 0.012, "scaled_linear", skip_prk_steps=True, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    stock.save_pretrained("sd")
    stock.to(device).set_progress_bar_config(disable=True)
    ours = load.pipeline(sources.Source("sd", "--renderer", ""), hardware.choose(options.device, "auto"))
    noise = torch.randn(1, 4, 64, 64, device=device)  # a seed gives other noise in another precision

    @torch.inference_mode()
    def draw() -> Any:
        *_, z = render.denoise(ours, ["a"], noise.to(ours.unet.dtype), 2, 7.5, None)
        return render.to_pixels(ours, z)

    def same(results: dict[str, Any]) -> None:
        assert np.abs(results["ours"].images - results["stock"].images).mean() < 0.02

    t = race(options, same, ours=draw, stock=lambda: stock("a", output_type="np", num_inference_steps=2, latents=noise))
    return {"render": t["stock"] / t["ours"]}


def time_score(options: Options, device: torch.device) -> dict[str, float]:
    subjects, count = pocket.subjects(), 64
    for i, glyph in enumerate(pocket.glyphs()[:count]):
        Image.fromarray(glyph).save(f"{i}.png")
    order, drawn = shuffled_order([str(i + 1) for i in range(count)]), []
    write_lines(Path("rows.jsonl"), ({"text": subjects[i].sentences[0], "image": f"{i}.png"} for i in range(count)))
    folders = [Path(f"method{seed}") for seed in range(6)]
    for seed, folder in enumerate(folders):
        render.main(
            render.Options(Path("rows.jsonl"), folder, "pocket", seed=seed, batch_size=32, device=options.device)
        )
        index = read_folder(folder)[1]
        drawn.append([folder / str(index[i].file) for i in order])

    def ours() -> list[list[float]]:
        shutil.rmtree("scores", ignore_errors=True)
        for folder in folders:
            with contextlib.redirect_stdout(io.StringIO()):
                metrics.main(metrics.Options(folder, Path("rows.jsonl"), "scores" / folder, device=options.device))
        written = [json.loads(("scores" / folder).read_bytes()) for folder in folders]
        return [[one[part][name] for name in one["scores"] for part in ("scores", "floor")] for one in written]

    real = [Path(f"{i}.png") for i in order]
    t = race(
        options,
        lambda results: np.testing.assert_allclose(results["ours"], results["unshared"], atol=1e-4),
        ours=ours,
        unshared=lambda: [baselines.score_method(paths, real, presets.POCKET, device) for paths in drawn],
    )
    return {"score_six": t["unshared"] / t["ours"]}


def main(options: Options) -> None:
    warnings.filterwarnings("ignore", module="torchvision")  # about the lpips package's old call
    options = replace(options, out=options.out.resolve(), wit=options.wit.resolve() if options.wit else None)
    timers = {
        "gill": time_gill,
        "finetune": time_finetune,
        "decode": time_decode,
        "render": time_render,
        "score": time_score,
        "photos": benchmark_laptop.time_photos,
        "illustrate": benchmark_laptop.time_illustrate,
        "scene": benchmark_laptop.time_scene,
        "openvino": benchmark_laptop.time_openvino,
    }
    ratios: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for part in options.only:
            torch.manual_seed(0)
            ratios |= timers[part](options, hardware.choose(options.device).device)
            hardware.release()
            rounded = {key: round(value, 2) for key, value in ratios.items()}
            options.out.write_text(json.dumps(rounded, indent=2) + "\n")
    print(options.out.read_text())


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))

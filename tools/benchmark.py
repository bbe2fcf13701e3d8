"""Time our code beside its peers, on the same inputs: a warm-up, and then three turns for each side.

    python tools/benchmark.py --out speed.json
    python tools/benchmark.py --only features pretrain_mapper finetune generate
    python tools/benchmark.py --device cuda --vicuna

Writes a flat JSON object of ratios of median times; above 1, ours is the faster. The exception is
gill_step_over_no_grad, which is our time over the limit's. docs/performance.md says what each key compares.
"""

import contextlib
import functools
import io
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any
from unittest import mock

import generate
import metrics
import render
import wit_finetune
from mindseye import pocket
from mindseye.formats.files import write_lines
from mindseye.formats.folders import read_folder
from mindseye.formats.rows import shuffled_order
from mindseye.models import hardware, load, presets, sources
from mindseye.models.hardware import Hardware
from mindseye.networks import gill
from mindseye.networks.decoder import Decoder, load_writer

import baselines
import benchmark_pictures
import benchmark_stages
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


def time_gill(options: Options, chosen: Hardware) -> dict[str, float]:
    device, dtype, accelerator = chosen.device, chosen.dtype, chosen.accelerator()
    if options.vicuna:
        with device:  # LlamaConfig's defaults are the 7B model's
            library = sources.transformers()
            causal = library.AutoModelForCausalLM.from_config(library.LlamaConfig(), dtype=dtype).eval()
        models, shape = presets.PAPER, (77, 768)
    else:
        causal = load.llm(sources.find(presets.POCKET.llm, "--llm"), chosen, compact=False)
        models, shape = presets.POCKET, (24, 384)
    lm = causal.requires_grad_(False).base_model
    sizes = presets.table(models.name, "wit_finetune")
    model = gill.GILL(lm.config.hidden_size, *shape, sizes["width"], sizes["layers"]).to(device)
    # Sixteen quantiles of a log-normal with WIT's mean of 170 tokens: from 60 to 386.
    spread = np.exp([0.5 * NormalDist().inv_cdf((i + 0.5) / 16) for i in range(16)])
    texts = [torch.randint(5, 30000, (round(n),)).tolist() for n in 170 * spread / spread.mean()]
    rows, targets = list(range(16)), torch.randn(16, *shape, device=device)
    stored: Any = targets.cpu().numpy()
    optimiser = torch.optim.AdamW(model.parameters(), lr=0, fused=True)  # so every turn starts from the same weights

    def step() -> Tensor:
        gradient: Any = model.img.grad
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return gradient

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
            epoch = race(options, {"ours": functools.partial(ours, None, batch)}, lambda _: None)["ours"] * 359_800 / 16
            print(
                f"tokens {name}: {epoch:.0f} s an epoch, peak {torch.accelerator.max_memory_allocated() / 1e9:.1f} GB"
            )
    kept: dict[int, Tensor] = {}
    memory = saved_bytes(lm, lambda: padded(512)), saved_bytes(lm, lambda: ours(kept))
    print(f"saved for the backward pass: baseline {memory[0] / 1e6:.0f} MB, ours {memory[1] / 1e6:.0f} MB")
    longest = max(map(len, texts)) + gill.IMG_TOKENS
    sides = {"to_512": lambda: padded(512), "to_longest": lambda: padded(longest), "later": lambda: ours(kept)}
    t = race(
        options, {"ours": ours, "no_grad": no_grad, **sides}, same_gradients(1e-3 if dtype == torch.float32 else 0.15)
    )
    return {
        "gill_step": t["to_512"] / t["ours"],
        "gill_step_vs_longest": t["to_longest"] / t["ours"],
        "gill_memory": memory[0] / memory[1],
        "gill_later_epoch": t["ours"] / t["later"],
        "gill_step_over_no_grad": t["ours"] / t["no_grad"],
    }


@torch.inference_mode()
def time_decode(options: Options, chosen: Hardware) -> dict[str, float]:
    """GPT-2, greedily: 64 texts of 35 tokens, and 45 more for each."""
    source, contexts = sources.find(presets.PAPER.gpt2), torch.randint(50000, (64, 35))
    writer = load_writer(source, chosen)
    stock = load.pretrained(source, "AutoModelForCausalLM", chosen.device, chosen.dtype)

    def ours() -> list[list[int]]:
        with chosen.autocast():
            return generate.decode(Decoder(writer, contexts.tolist(), None), generate.greedy, lambda y: len(y) == 45)

    def library() -> list[list[int]]:
        ids = contexts.to(chosen.device)
        return stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=45, eos_token_id=None)[
            :, 35:
        ].tolist()

    def same(results: dict[str, Any]) -> None:
        """In half precision the two round differently, and one other token changes all that follows."""
        first_agrees = [a[0] == b[0] for a, b in zip(*results.values(), strict=True)]
        assert results["ours"] == results["library"] if chosen.dtype == torch.float32 else fmean(first_agrees) > 0.4

    t = race(options, {"ours": ours, "library": library}, same)
    return {"decode_vs_generate": t["library"] / t["ours"]}


def time_score(options: Options, chosen: Hardware) -> dict[str, float]:
    subjects, count = pocket.subjects(), min(len(pocket.subjects()), round(64 * options.scale))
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
                out = "scores" / folder  # with keep, each call uses the real pictures' results, as in a recipe
                metrics.main(metrics.Options(folder, Path("rows.jsonl"), out, device=options.device, keep=True))
        written = [json.loads(("scores" / folder).read_bytes()) for folder in folders]
        return [[one[part][name] for name in one["scores"] for part in ("scores", "floor")] for one in written]

    real = [Path(f"{i}.png") for i in order]
    sides = {
        "ours": ours,
        "unshared": lambda: [baselines.score_method(paths, real, presets.POCKET, chosen.device) for paths in drawn],
    }
    t = race(
        options, sides, lambda results: np.testing.assert_allclose(results["ours"], results["unshared"], atol=1e-4)
    )
    return {"score_six": t["unshared"] / t["ours"]}


def main(options: Options) -> None:
    warnings.filterwarnings("ignore", module="torchvision")  # about the lpips package's old call
    options = replace(options, out=options.out.resolve())
    timers: dict[str, Callable[[Options, Hardware], dict[str, float]]] = {
        **{stage: functools.partial(benchmark_stages.time_stage, stage) for stage in benchmark_stages.ROWS},
        "ctranslate2": benchmark_stages.time_ctranslate2,
        "gill": time_gill,
        "decode": time_decode,
        "score": time_score,
        "photos": benchmark_pictures.time_photos,
        "render": benchmark_pictures.time_render,
        "openvino": benchmark_pictures.time_openvino,
    }
    ratios: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for part in options.only:
            torch.manual_seed(0)
            print(f"\n{part}", flush=True)
            ratios |= timers[part](options, hardware.choose(options.device, options.precision))
            hardware.release()
            rounded = {key: round(value, 2) for key, value in ratios.items()}
            options.out.write_text(json.dumps(rounded, indent=2) + "\n")
    print(options.out.read_text())


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))

"""The parts of the benchmark that a writer feels: the laptop preset's models at real size, with random weights."""

import functools
import io
import os
import subprocess
import sys
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from mindseye.formats.arrays import stacked
from mindseye.formats.files import write_lines
from mindseye.formats.tables import read_table
from mindseye.models import hardware, load, presets, sources
from mindseye.networks import photos
from mindseye.networks.clip import Clip

import baselines
import numpy as np
import torch
from PIL import Image
from timing import Options, race

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "0067cb3"  # version 0.1.0


@functools.cache
def released() -> Path:
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall("released", filter="data")
    return Path("released").resolve()


def stable_diffusion_parts(**unet: int) -> dict[str, Any]:
    """At Stable Diffusion 1.5's sizes."""
    diffusers, library = load.diffusers(), sources.transformers()
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    text = library.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    return {
        "unet": diffusers.UNet2DConditionModel(**{"sample_size": 64, "cross_attention_dim": 768} | unet),
        "vae": diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **blocks),
        "text_encoder": library.CLIPTextModel(text),
        "tokenizer": library.CLIPTokenizer(model_max_length=77),
    }


@functools.cache
def renderer() -> str:
    diffusers, library = load.diffusers(), sources.transformers()
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
    config = library.CLIPConfig(vision_config=vision | {"patch_size": 14}, projection_dim=768)
    checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker(config)
    for thresholds in (checker.concept_embeds_weights, checker.special_care_embeds_weights):
        thresholds.data.fill_(2)  # no cosine reaches it
    diffusers.LatentConsistencyModelPipeline(
        **stable_diffusion_parts(sample_size=96, time_cond_proj_dim=256),
        scheduler=diffusers.LCMScheduler(),
        safety_checker=checker,
        feature_extractor=library.CLIPImageProcessor(),
    ).save_pretrained(folder := Path(presets.LAPTOP.renderer).name)
    return str(Path(folder).resolve())


@functools.cache
def llm() -> str:
    """Qwen3-1.7B's sizes, with the pocket LLM's tokenizer."""
    library, tokenizer = sources.transformers(), load.tokenizer(sources.find(presets.POCKET.llm))
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = library.Qwen3Config(**sizes, **heads, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("llm")
    tokenizer.save_pretrained("llm")
    return str(Path("llm").resolve())


# A process reports the peak of the one that started it as its own. So a small one starts the command, and reports.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024))
"""


def time_illustrate(options: Options, device: torch.device) -> dict[str, float]:
    flags = [f"--llm={llm()}", f"--renderer={renderer()}", "--pictures=3", f"--device={options.device}"]
    checkouts, runs = {"ours": ROOT, "released": released()}, Counter[str]()
    hardware.release()

    def illustrate(side: str, afresh: bool) -> None:
        runs[side] += afresh
        script, article = str(checkouts[side] / "illustrate.py"), str(ROOT / "examples/island.md")
        command = [script, article, *flags, f"--out={side}-{runs[side]}"]
        peak = subprocess.run(
            [sys.executable, "-c", MEASURED, sys.executable, *command], check=True, stdout=subprocess.PIPE
        ).stdout
        print(f"{side:12}{float(peak):.2f} GB at its peak", flush=True)

    def three_each(_: dict[str, Any]) -> None:
        assert [len(list(Path(f"{side}-1").rglob("*.png"))) for side in checkouts] == [3, 3]

    first = race(options, three_each, **{side: functools.partial(illustrate, side, True) for side in checkouts})
    again = race(options, three_each, **{side: functools.partial(illustrate, side, False) for side in checkouts})
    return {"illustrate": first["released"] / first["ours"], "unchanged_rerun": again["released"] / again["ours"]}


# Each side loads its models, and then writes the rows' prompts whenever it is sent a line.
SCENE = {
    "ours": """
from mindseye.formats.rows import read_rows
from mindseye.models import hardware
from mindseye.networks import llm, scene, scorers
chosen = hardware.choose(device, "auto")
asked, encoder = llm.LLM(folder, "auto", chosen), scorers.SentenceEncoder(sbert, chosen.device)
work = lambda rows: [scene.ranked(encoder, *pair) for pair in zip(rows, map(scene.Scenes(asked).of, rows))]
""",
    "released": """
import wit_images
from mindseye import chat, hardware, judges, sources
from mindseye.rows import read_rows
on = hardware.device(device)
llm = chat.Chat(sources.find(folder, ""), "auto", on, hardware.dtype(on, "auto"))
encoder = judges.TextStates(sources.find(sbert, ""), on, False)
work = lambda rows: [p for i in range(0, len(rows), 2) for p in wit_images.scenes(llm, encoder, rows[i : i + 2], 2048)]
""",
}
SERVE = """
import pathlib, sys
folder, sbert, device, rows = sys.argv[1:]
{}
print("ready", flush=True)
for _ in sys.stdin:
    print(len(work(read_rows(pathlib.Path(rows)))), flush=True)
"""


def time_scene(options: Options, device: torch.device) -> dict[str, float]:
    table = options.wit or ROOT / os.environ.get("MINDSEYE_SHARED", "../shared") / "data/wit/pictured.csv"
    if not table.exists():
        print("scene is left out: it needs real rows, from --wit")
        return {}
    write_lines(Path("wit.jsonl"), (row for _, row in islice(read_table(table, ["text"], ["title"], Counter()), 4)))
    arguments, servers = [llm(), presets.LAPTOP.sbert, options.device, Path("wit.jsonl").resolve()], dict[str, Any]()
    for side, checkout in (("ours", ROOT), ("released", released())):
        command: list[Any] = [sys.executable, "-c", SERVE.format(SCENE[side]), *arguments]
        servers[side] = subprocess.Popen(
            command, cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert servers[side].stdout.readline() == "ready\n"

    def ask(side: str) -> int:
        print(file=servers[side].stdin, flush=True)
        return int(servers[side].stdout.readline())

    sides = {side: functools.partial(ask, side) for side in servers}
    t = race(options, lambda counts: np.testing.assert_equal(counts["ours"], counts["released"]), **sides)
    for server in servers.values():
        server.communicate()
    return {"scene": t["released"] / t["ours"]}


def time_photos(options: Options, device: torch.device) -> dict[str, float]:
    from skimage import data

    paths, rng = [Path(f"{i}.jpg") for i in range(32)], np.random.default_rng(0)
    grain = rng.integers(-6, 7, (3000, 4000, 3), dtype=np.int16)  # as a sensor's, it is most of a JPEG's 3 MB
    for i, path in enumerate(paths):
        scene = Image.fromarray((data.coffee, data.chelsea, data.rocket)[i % 3]()).rotate(i).resize((4000, 3000))
        Image.fromarray((np.array(scene) + grain).clip(0, 255).astype(np.uint8)).save(path, quality=92)
    clip = Clip(presets.LAPTOP.clip, hardware.choose(options.device, "auto"))

    def ours() -> np.ndarray:
        with ThreadPoolExecutor(photos.THREADS) as workers:
            return stacked([seen.vector for seen in photos.look(clip, paths, workers) if not isinstance(seen, str)])

    def same(results: dict[str, Any]) -> None:
        assert (results["ours"] * results["plain"]).sum(1).min() > 0.98

    t = race(options, same, ours=ours, plain=lambda: baselines.index_photos(clip, paths).numpy())
    return {"index_photos": t["plain"] / t["ours"]}


@torch.no_grad()
def time_openvino(options: Options, device: torch.device) -> dict[str, float]:
    """Four steps of the UNet, and the decoder, at 512 px. Both sides use bfloat16 if the CPU has it."""
    if device.type != "cpu" or not find_spec("openvino"):
        print("render_vs_openvino is left out: it needs a CPU, and `pip install --no-deps openvino`")
        return {}
    import openvino

    class Traceable(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, z: torch.Tensor, c: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
            if hasattr(self.model, "decode"):
                return self.model.decode(z).sample
            return self.model(z, torch.tensor([500]), c, timestep_cond=w).sample

    source, chosen = sources.find_renderer(renderer()), hardware.choose("cpu", "auto")
    z, c, w = torch.randn(1, 4, 64, 64), torch.randn(1, 77, 768), torch.randn(1, 256)
    stock = load.diffusers().DiffusionPipeline.from_pretrained(source.name, dtype=torch.float32, safety_checker=None)
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if chosen.dtype == torch.bfloat16 else "f32"}
    compiled = []
    for model in (stock.unet, stock.vae):
        converted = openvino.convert_model(
            Traceable(model), example_input=(z, c, w), input=[x.shape for x in (z, c, w)]
        )
        compiled.append(openvino.compile_model(converted, "CPU", hint))
    del stock, model, converted
    pipeline = load.pipeline(source, chosen)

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

    t = race(options, same, ours=lambda: draw(*ours), openvino=lambda: draw(*theirs))
    return {"render_vs_openvino": t["openvino"] / t["ours"]}

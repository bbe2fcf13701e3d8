"""iNLG's stages as the commands that users type, start-up and all, with the paper's models on real rows."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from itertools import batched, cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import generate
from mindseye.formats.files import write_lines
from mindseye.formats.rows import read_rows
from mindseye.models import presets, sources
from mindseye.models.hardware import Hardware
from mindseye.networks.decoder import load_writer
from mindseye.networks.tasks import TASKS

import numpy as np
from timing import Options, Sides, race
lazy import ctranslate2

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / os.environ.get("MINDSEYE_SHARED", "../shared") / "data"
ROWS = {"features": 400, "pretrain_mapper": 96, "finetune": 280, "generate": 96}  # at --scale 1
PUBLISHED = {
    "commongen": ("commongen/commongen.train.jsonl", "commongen/commongen.dev.jsonl"),
    "rocstories": ("rocstories/ROCStories_val.csv", "rocstories/ROCStories_test.csv"),
}

# A process reports the peak of the one that started it as its own. So a small one starts the command, and reports.
MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024))
"""


def run(*command: object) -> float:
    """A script and its arguments. Returns its peak memory in GB."""
    measured = [sys.executable, "-c", MEASURED, sys.executable, *map(str, command)]
    return float(subprocess.run(measured, check=True, stdout=subprocess.PIPE).stdout)


@functools.cache
def sample(name: str, count: int, task: str) -> tuple[str, str]:
    """Rows of captions, train or test, and their features. A row without a photograph is lent any one."""
    if name == "captions":
        source = ["coco", SAMPLES / "flickr8k/captions_train.json", "--images", SAMPLES / "flickr8k/images"]
    else:
        source = [task, SAMPLES / PUBLISHED[task][name == "test"]]
    run(ROOT / "prepare.py", *source, "--out", "all.jsonl")
    rows = [json.loads(line) for line in Path("all.jsonl").read_bytes().splitlines()]
    rows = rows[:: max(1, len(rows) // count)][:count]
    lent = zip(rows, cycle(sorted((SAMPLES / "flickr8k/images").resolve().iterdir())))
    write_lines(
        Path(stem := f"{name}-{count}").with_suffix(".jsonl"), ({"image": str(path)} | row for row, path in lent)
    )
    run(ROOT / "features.py", f"{stem}.jsonl", f"--out={stem}.npy")
    return f"{stem}.jsonl", f"{stem}.npy"


@functools.cache
def trained(task: str, device: str, pictures: bool = True) -> str:
    """A writer that has learnt enough to end its texts."""
    (rows, features), out = sample("train", 120, task), f"writer-{pictures}"
    flags = [f"--task={task}", "--epochs=1", "--rate=1e-4", f"--device={device}", f"--out={out}"]
    run(ROOT / "finetune.py", rows, *flags, *([f"--features={features}"] if pictures else []))
    return out


def arguments(stage: str, count: int, options: Options) -> tuple[list[str], list[str]]:
    """Ours, and the peer's: its rows, features and model."""
    task = options.task
    lm = presets.PAPER.bart if TASKS[task].bart else presets.PAPER.gpt2
    rows, features = sample({"finetune": "train", "generate": "test"}.get(stage, "captions"), count, task)
    if stage == "features":
        return [rows], [rows, "", presets.PAPER.clip]
    if stage == "generate":
        model = trained(task, options.device)
        return [rows, f"--features={features}", f"--model={model}"], [rows, features, model]
    ours = [rows, f"--features={features}", f"--task={task}", "--epochs=1"]
    if stage == "pretrain_mapper":  # the peer does not validate, and it trains the LM too
        val, val_features = sample("captions", 4, task)
        ours += [f"--val={val}", f"--val-features={val_features}", "--tune-lm=True"]
    return ours, [rows, features, lm]


def outcome(stage: str, out: Path) -> Any:
    if stage == "features":
        return (v := np.load(out)) / np.linalg.norm(v, axis=1, keepdims=True)
    return [row.text for row in read_rows(out)] if stage == "generate" else None


def time_stage(stage: str, options: Options, chosen: Hardware) -> dict[str, float]:
    if not SAMPLES.is_dir():
        print(f"left out: it needs real samples in {SAMPLES} (see docs/performance.md)")
        return {}
    peaks: dict[str, float] = {}

    def turn(side: str, ours: list[str], peers: list[str]) -> Any:
        with tempfile.TemporaryDirectory(dir=".") as fresh:
            out = Path(fresh, {"features": "out.npy", "generate": "out.jsonl"}.get(stage, "out"))
            flags = [*ours, f"--out={out}", f"--device={options.device}"]
            if side == "peer":
                dtype = str(chosen.dtype).removeprefix("torch.")
                peaks[side] = run(ROOT / "tools/peers.py", stage, *peers, out, chosen.device.type, dtype)
            else:
                peaks[side] = run(ROOT / f"{stage}.py", *flags, f"--precision={options.precision}")
            return outcome(stage, out)

    def sides(count: int) -> Sides:
        return {side: functools.partial(turn, side, *arguments(stage, count, options)) for side in ("ours", "peer")}

    def same(results: dict[str, Any]) -> None:
        """The trainers draw other batches than their peer does, so the tests check those."""
        if stage == "features":
            assert all((results["ours"] * other).sum(1).min() > 0.98 for other in results.values())
        if stage == "generate":
            compare_texts(results)

    t = race(options, sides(round(ROWS[stage] * options.scale)), same, warm_up=sides(4))
    print("peak memory:", ", ".join(f"{side} {peak:.2f} GB" for side, peak in peaks.items()))
    return {f"{stage}_vs_peer": t["peer"] / t["ours"]}


def compare_texts(results: dict[str, list[str]]) -> None:
    """Rounding and the rule for stopping differ, so not all are equal. Their lengths show that the work is alike."""
    for side, texts in results.items():
        share = fmean(a == b for a, b in zip(results["ours"], texts, strict=True))
        print(f"  {side}: {fmean(len(text.split()) for text in texts):.1f} words a text, {share:.0%} the same as ours")
        for ours, theirs in [pair for pair in zip(results["ours"], texts, strict=True) if pair[0] != pair[1]][:2]:
            print(f"    {theirs[:60]!r}, where ours is {ours[:60]!r}")


def time_ctranslate2(options: Options, chosen: Hardware) -> dict[str, float]:
    """Ten beams from text alone, with both models loaded. On a CPU it has float32 and int8, and no bfloat16."""
    if not find_spec("ctranslate2") or not SAMPLES.is_dir():
        print("left out: it needs the real samples, and `pip install --no-deps ctranslate2`")
        return {}

    model, task = trained("commongen", options.device, pictures=False), TASKS["commongen"]
    writer = load_writer(sources.find(f"./{model}"), chosen)
    rows = read_rows(Path(sample("test", round(48 * options.scale), "commongen")[0]))
    batches = [list(batch) for batch in batched(rows, 6)]
    ctranslate2.converters.TransformersConverter(model).convert("converted")

    def ours() -> list[str]:
        with chosen.autocast():
            return [
                y for rows in batches for y in generate.write(writer, rows, None, task, generate.Decoding("beam", 10))
            ]

    def theirs(compute_type: str) -> Callable[[], list[str]]:
        translator = ctranslate2.Translator("converted", chosen.device.type, compute_type=compute_type)
        tokenizer = writer.tokenizer

        def translate() -> list[str]:
            contexts = [
                tokenizer.convert_ids_to_tokens(tokenizer(row.text).input_ids) for rows in batches for row in rows
            ]
            results = translator.translate_batch(contexts, max_batch_size=6, beam_size=10, max_decoding_length=64)
            ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
            return [generate.text_of(tokenizer, own, None)[0] for own in ids]

        return translate

    t = race(options, {"ours": ours, "float32": theirs("float32"), "int8": theirs("int8")}, compare_texts)
    return {f"beams_vs_ctranslate2_{kind}": t[kind] / t["ours"] for kind in ("float32", "int8")}

"""How time and memory grow: run each stage at a size, and at ten times that.

    python tools/growth.py

The rows are random words. The renderer and CLIP are replaced by constants, and the LM is a very small GPT-2. That
leaves our bookkeeping to be measured.
"""

import contextlib
import gzip
import io
import json
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from mindseye.datasets import wit
from mindseye.formats.files import write_lines
from mindseye.models import sources
lazy from mindseye.models import load
lazy from mindseye.networks.clip import Clip

import numpy as np
import tyro
from PIL import Image
lazy import torch
lazy from tokenizers.pre_tokenizers import ByteLevel

WORDS = [f"w{i}" for i in range(5000)]
NO_MODEL = "diversity distinct_2 bleu_4 cider"
CAPTIONS = "some.jsonl --features coco.npy --val few.jsonl --val-features coco.npy --batch-size 40"
COMMANDS = {  # what is counted, its share of WIT's rows, the command
    "prepare wit": ("rows", 1, "prepare wit wit.tsv.gz --no-instance-filter --no-download --out wit.jsonl"),
    "prepare coco": ("captions", 59 / 36, "prepare coco coco.json --images images --out coco.jsonl"),
    "features": ("pictures", 59 / 180, "features coco.jsonl --models pocket --out coco.npy"),
    "render": ("rows", 1, "render wit.jsonl --models pocket --out pictures"),
    "retrieve": ("rows", 1 / 10, "retrieve texts.jsonl --photos photos --models pocket --out found"),
    "pretrain_mapper": ("captions", 59 / 360, f"pretrain_mapper {CAPTIONS} --lm ./lm --out mapper.pt"),
    "generate": ("texts", 1 / 10, "generate texts.jsonl --model writer --out written.jsonl"),
    "metrics": ("texts", 1 / 10, f"metrics texts.jsonl --rows texts.jsonl --out s.json --only {NO_MODEL}"),
    "report": ("texts", 1 / 10, "report s.json --out report.html"),
}


@dataclass
class Options:
    rows: int = 360_000
    """The larger size, as a number of WIT's rows."""


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def make_inputs(rows: int) -> None:
    with gzip.open("wit.tsv.gz", "wt", compresslevel=1) as shard:
        print(*wit.COLUMNS, sep="\t", file=shard)
        for i in range(rows):
            print("en", i, words(2), "", words(8), "", words(130), sep="\t", file=shard)
    Path("images").mkdir()
    photographs = range(round(rows * 59 / 180))
    for i in photographs:  # no two are alike, since a stage looks at copies only once
        Image.frombytes("RGB", (8, 8), random.randbytes(192)).save(f"images/{i}.jpg")
    Path("photos").mkdir()
    for i in range(rows // 10):
        Path(f"photos/{i}.jpg").hardlink_to(f"images/{i}.jpg")
    coco = {"images": [{"id": i, "file_name": f"{i}.jpg"} for i in photographs]}
    coco["annotations"] = [{"image_id": i, "caption": words(10)} for i in photographs for _ in range(5)]
    Path("coco.json").write_text(json.dumps(coco))
    write_lines(Path("texts.jsonl"), ({"text": words(20), "references": [words(20)]} for _ in range(rows // 10)))


def make_writer() -> None:
    """The LM, a writer for generate.py, and a tenth of the captioned pictures for pretrain_mapper.py."""
    library, vocabulary = sources.transformers(), [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    library.GPT2Tokenizer({token: i for i, token in enumerate(vocabulary)}, []).save_pretrained("lm")
    library.GPT2LMHeadModel(library.GPT2Config(vocab_size=257, n_embd=8, n_layer=1, n_head=1)).save_pretrained("lm")
    rows = Path("coco.jsonl").read_text().splitlines(keepends=True)
    Path("some.jsonl").write_text("".join(rows[::10]))
    Path("few.jsonl").write_text("".join(rows[:8]))
    write_lines(Path("one.jsonl"), [{"text": "a", "references": ["b"]}])
    measure("finetune one.jsonl --task custom --tokens-out 16 --epochs 1 --lm ./lm --out writer")


def measure(command: str) -> tuple[float, float]:
    """Seconds and peak megabytes, in a process of its own."""
    stage, *arguments = command.split()
    if stage in ("render", "features", "retrieve"):
        grey = np.full((2, 2, 3), 0.5)
        load.pipeline = lambda *_: lambda prompt, **_: SimpleNamespace(images=[grey] * len(prompt))  # type: ignore[assignment]
        load.clip = lambda *_: (torch.nn.Module(), lambda _: torch.zeros(1), None)  # type: ignore[assignment]
        Clip.pixels = Clip.texts = lambda _, batch: torch.randn(len(batch), 512)  # type: ignore[method-assign, assignment]
    sys.argv, start = [stage, *arguments], time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_module(f"mindseye.{stage}", run_name="__main__", alter_sys=True)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]  # Linux's, in kilobytes
    return time.perf_counter() - start, int(peak) / 1000


def main(options: Options) -> None:
    for rows in (options.rows // 10, options.rows):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            os.environ["MINDSEYE_CACHE"] = f"{scratch}/cache"
            make_inputs(rows)
            for name, (unit, share, command) in COMMANDS.items():
                with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as child:
                    if name == "pretrain_mapper":
                        child.apply(make_writer)
                    seconds, megabytes = child.apply(measure, [command])
                print(f"{name:16}{round(rows * share):9,} {unit:9}{seconds:7.1f} s{megabytes:7.0f} MB", flush=True)
            print(f"report.html: {Path('report.html').stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))

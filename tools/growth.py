"""How time and memory grow: run the stages that need no large model at a size, and at ten times that.

    python tools/growth.py

The rows are random words. The renderer and CLIP are replaced by constants, which leaves our bookkeeping to be measured.
"""

import contextlib
import gzip
import io
import json
import multiprocessing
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

import numpy as np
import tyro
from PIL import Image

WORDS = [f"w{i}" for i in range(5000)]
COMMANDS = {  # what is counted, its share of WIT's rows, the command
    "prepare wit": ("rows", 1, "prepare wit wit.tsv.gz --no-instance-filter --no-download --out wit.jsonl"),
    "prepare coco": ("captions", 59 / 36, "prepare coco coco.json --images images --out coco.jsonl"),
    "features": ("pictures", 59 / 180, "features coco.jsonl --models pocket --out coco.npy"),
    "render": ("rows", 1, "render wit.jsonl --models pocket --out pictures"),
    "metrics": (
        "texts",
        1 / 10,
        "metrics texts.jsonl --rows texts.jsonl --out s.json --only diversity distinct_2 bleu_4 cider",
    ),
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
    Image.new("RGB", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    photographs = range(round(rows * 59 / 180))
    for i in photographs:
        Path(f"images/{i}.jpg").write_bytes(jpeg.getvalue())
    coco = {"images": [{"id": i, "file_name": f"{i}.jpg"} for i in photographs]}
    coco["annotations"] = [{"image_id": i, "caption": words(10)} for i in photographs for _ in range(5)]
    Path("coco.json").write_text(json.dumps(coco))
    write_lines(Path("texts.jsonl"), ({"text": words(20), "references": [words(20)]} for _ in range(rows // 10)))


def measure(command: str) -> tuple[float, float]:
    """Seconds and peak megabytes, in a process of its own."""
    stage, *arguments = command.split()
    if stage in ("render", "features"):
        from mindseye.models import load

        import torch

        grey = np.full((2, 2, 3), 0.5)
        model = SimpleNamespace(encode_image=lambda pixels: torch.ones(len(pixels), 512))
        load.pipeline = lambda *_: lambda prompt, **_: SimpleNamespace(images=[grey] * len(prompt))  # type: ignore[assignment]
        load.clip = lambda *_: (model, lambda _: torch.zeros(1), None)  # type: ignore[assignment]
    sys.argv, start = [stage, *arguments], time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_module(f"mindseye.{stage}", run_name="__main__", alter_sys=True)
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]  # Linux's, in kilobytes
    return time.perf_counter() - start, int(peak) / 1000


def main(options: Options) -> None:
    for rows in (options.rows // 10, options.rows):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            make_inputs(rows)
            for name, (unit, share, command) in COMMANDS.items():
                with multiprocessing.get_context("spawn").Pool(1) as child:
                    seconds, megabytes = child.apply(measure, [command])
                print(f"{name:14}{round(rows * share):9,} {unit:9}{seconds:7.1f} s{megabytes:7.0f} MB", flush=True)
            print(f"report.html: {Path('report.html').stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))

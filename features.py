"""Encode each row once, so that training never has to run a frozen encoder.

    v = CLIP(picture)            for iNLG: the picture as one vector, stored unnormalised
    T = TextEncoder(caption)     with --captions, for GILL: the states that its mapper learns to imitate

    python features.py pictures/ --out features.npy
    python features.py rows.jsonl --captions --out targets.npy

Reads a folder of pictures, or rows that have an image (or, with --captions, a reference). Writes an array with a line
a row: (rows, width) in float32, or (rows, tokens, width) in float16. A row without a readable picture keeps its line,
as zeros; the record names it, and later stages leave it out.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mindseye import cli, hardware, load, records, sets, sources
from mindseye.arrays import GrowingArray, mapped
from mindseye.cli import Refusal, say
from mindseye.files import digest, relative
from mindseye.journal import batches
from mindseye.pictures import Unreadable, open_picture, picture_digest, read_folder
from mindseye.rows import read_rows

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tyro.conf import Positional


@dataclass
class Options:
    source: Positional[Path]
    """A folder of pictures from render.py, or rows (.jsonl)."""
    out: Path
    """The array (.npy)."""
    captions: bool = False
    """Encode each row's first reference with the renderer's text encoder."""
    models: cli.SetName | None = None
    """The model set. Default: that of the source's record, else paper."""
    clip: str | None = None
    """An open_clip architecture, hub name or folder."""
    renderer: str | None = None
    """With --captions: the diffusers pipeline whose text encoder is used."""
    batch_size: int = 64
    """Rows at a time."""
    workers: int | None = None
    """Threads that decode pictures. Default: one a core."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""


def encode_pictures(clip: load.Clip, paths: list[Path | None], workers: ThreadPoolExecutor, width: int) -> Tensor:
    def pixels(path: Path | None) -> Tensor | None:
        try:
            return clip.preprocess(open_picture(path)) if path else None  # (3, 224, 224): resized, cropped, normalised
        except Unreadable:
            return None

    decoded = {i: picture for i, picture in enumerate(workers.map(pixels, paths)) if picture is not None}
    lines = torch.zeros(len(paths), width)
    if decoded:
        lines[list(decoded)] = clip.pixels(torch.stack(list(decoded.values())))
    return lines


def why_unreadable(path: Path) -> str:
    try:
        open_picture(path)
    except Unreadable as error:
        return str(error)
    return f"{path}: changed while it was being read"


def earlier_lines(out: Path) -> tuple[dict[str, int], np.ndarray]:
    """The last run's array, and which line of it holds each key."""
    old = records.peek(out)
    if records.intact(out, old):
        return {key: line for line, key in enumerate(old["keys"])}, mapped(out)
    return {}, np.zeros(0)


def fill(
    options: Options, keys: list[str], shape: tuple[int, ...], dtype: str, encode: Callable[[list[int]], Tensor]
) -> Path:
    """Write the array in row order, encoding only what no earlier run has. A key digests the input and the model."""
    array = GrowingArray(options.out, digest(keys), (len(keys), *shape), dtype)
    known, old = earlier_lines(options.out)
    for batch in batches(list(range(array.done, len(keys))), options.batch_size, "encoding"):
        new = [i for i in batch if keys[i] not in known]
        fresh = dict(zip(new, encode(new).cpu().numpy(), strict=True)) if new else {}
        array.append(np.stack([fresh[i] if i in fresh else old[known[keys[i]]] for i in batch]))
    return array.path


def finish(out: Path, array: Path, record: records.Record) -> None:
    shape = mapped(array).shape
    with records.publish(out, record | {"shape": shape}) as draft:
        array.replace(draft)
    say(f"{out}: {shape}, {len(record['left_out'])} rows left out")


def from_captions(options: Options) -> None:
    rows = read_rows(options.source, need=["references"])
    models = sets.choose(options.models, records.read(options.source, "prepare", optional=True))
    renderer = sources.find_renderer(options.renderer or models.renderer)
    keys = [digest(renderer.revision, row.references[0]) for row in rows]
    record = records.new("features", options, models.name, {"renderer": renderer.noted}, rows, keys)
    if records.up_to_date(options.out, record):
        return
    encoder = load.text_encoder(renderer, hardware.device(options.device))
    array = fill(options, keys, encoder.shape, "float16", lambda batch: encoder([rows[i].references[0] for i in batch]))
    record |= {"kind": "captions", "keys": keys, "left_out": {}, "text_encoder": encoder.fingerprint()}
    finish(options.out, array, record)


def from_pictures(options: Options) -> None:
    if options.source.is_dir():
        source, index = read_folder(options.source)
        paths = [options.source / entry["file"] if entry["file"] else None for entry in index]
        rows, lacking = [], [entry["status"] for entry in index]
    else:
        rows, source = read_rows(options.source), records.read(options.source, "prepare", optional=True)
        paths, lacking = [row.image for row in rows], ["the row has no image"] * len(rows)
    if not any(paths):
        raise Refusal(f"{options.source}: no row has an image; draw them with render.py, and give its folder")
    models = sets.choose(options.models, source)
    model = sources.find_clip(options.clip or models.clip)
    keys = [digest(model.revision, picture_digest(path)) for path in paths]
    record = records.new("features", options, models.name, {"clip": model.noted}, rows, keys, source.get("digest"))
    if not rows:  # a folder knows its rows only through its record
        record |= {key: source[key] for key in ("ids", "text_digests")}
        record |= {"drawn_by": source["models"]["renderer"], "folder": relative(options.source, options.out.parent)}
        record["folder_digest"] = source["digest"]
    if records.up_to_date(options.out, record):
        return

    clip = load.clip(model, hardware.device(options.device))
    width = clip.pictures([Image.new("RGB", (64, 64))]).shape[1]
    with ThreadPoolExecutor(options.workers or os.cpu_count()) as workers:  # Pillow decodes outside Python's lock
        array = fill(
            options, keys, (width,), "float32", lambda b: encode_pictures(clip, [paths[i] for i in b], workers, width)
        )
    empty = np.flatnonzero(~mapped(array).any(axis=1))
    left_out = {record["ids"][i]: why_unreadable(path) if (path := paths[i]) else lacking[i] for i in empty}
    if len(left_out) == len(paths):
        raise Refusal(f"{options.source}: no picture can be read; the first: {next(iter(left_out.values()))}")
    for id, why in list(left_out.items())[:10]:
        say(f"id {id!r} is left out: {why}")
    finish(options.out, array, record | {"kind": "pictures", "keys": keys, "left_out": left_out})


def main(options: Options) -> None:
    records.claim(options.out, "features")
    (from_captions if options.captions else from_pictures)(options)


if __name__ == "__main__":
    cli.run(Options, main)

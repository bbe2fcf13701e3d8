"""A folder of someone's photographs, with CLIP's vector of each. The originals are only ever read.

What is learnt of a photograph is kept in MINDSEYE_CACHE under its content, so it serves every article and any name.
"""

import functools
import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, rank, say
from mindseye.formats import records
from mindseye.formats.arrays import stacked
from mindseye.formats.files import cache_folder, digest, file_digest, whole
from mindseye.formats.folders import Entry, picture_files, read_index, write_index
from mindseye.formats.pictures import Unreadable, open_picture, reduced, time_taken
from mindseye.formats.store import Store
from mindseye.models.hardware import Hardware
from mindseye.models.sources import Source
from mindseye.networks.clip import Clip
from mindseye.pages import contact_sheet
from mindseye.stage.cache import Cache
from mindseye.stage.code import behind
from mindseye.stage.stage import Stage

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

THREADS = min(8, os.cpu_count() or 1)  # that decode; each may hold 50 megapixels
SKETCH = 12  # pixels a side of the miniature by which a copy is known
LONGEST = 768  # pixels, of a picture in retrieve.py's folder: more than any scorer looks at


@dataclass(frozen=True)
class Seen:
    vector: bytes
    sketch: bytes
    taken: str | None


@dataclass(frozen=True)
class Photos:
    paths: list[Path]
    digests: list[str]  # of their content
    vectors: np.ndarray  # (photographs, width), each of length 1
    sketches: np.ndarray  # (photographs, SKETCH * SKETCH, 3)
    taken: list[str | None]

    @functools.cached_property
    def shading(self) -> np.ndarray:
        """Where each is lighter or darker than its mean, as a vector of length 1."""
        grey = self.sketches.mean(2, dtype=np.float32)
        grey -= grey.mean(1, keepdims=True)
        return grey / (np.linalg.norm(grey, axis=1, keepdims=True) + 1e-3)

    def alike(self, other: "Photos", i: int) -> np.ndarray:
        """Which of these are photograph `i` of `other` again: resized, recoloured, trimmed, or the next of a burst."""
        content, layout = self.vectors @ other.vectors[i], self.shading @ other.shading[i]
        found = (layout > 0.98) | ((content > 0.92) & (layout > 0.6))
        for j in np.flatnonzero((content > 0.98) & ~found):  # a flat picture has no shading to go by
            found[j] = np.abs(self.sketches[j].astype(int) - other.sketches[i]).max() < 8
        return found


def look(clip: Clip, paths: list[Path], workers: ThreadPoolExecutor) -> list[Seen | str]:
    """Where a file cannot be read, a string says why."""

    def decode(path: Path) -> tuple[torch.Tensor, bytes, str | None] | str:
        try:
            picture = open_picture(path, at_least=336)  # a large JPEG is decoded at down to an eighth of its size
        except Unreadable as error:
            return str(error).removeprefix(f"{path}: ")
        picture = picture.reduce(max(1, min(picture.size) // 448))
        sketch = picture.resize((SKETCH, SKETCH), Image.Resampling.BOX)
        return clip.preprocess(picture), sketch.tobytes(), time_taken(path)

    decoded = list(workers.map(decode, paths))
    pixels = [one[0] for one in decoded if not isinstance(one, str)]
    vectors = iter(F.normalize(clip.pixels(torch.stack(pixels))).numpy() if pixels else [])
    return [one if isinstance(one, str) else Seen(next(vectors).tobytes(), *one[1:]) for one in decoded]


class Library:
    """CLIP is loaded when it is first needed, which is never if all is known."""

    def __init__(self, source: Source, hardware: Hardware, batch_size: int = 32) -> None:
        self.source, self.hardware, self.batch_size = source, hardware, batch_size
        self.settings = digest(source.revision, hardware.dtype, behind(look, Clip).digests)
        self.store = Store(cache_folder() / "photos" / self.settings)

    @functools.cached_property
    def clip(self) -> Clip:
        return Clip(self.source, self.hardware)

    def folder(self, folder: Path, but: Sequence[Path] = (), names_not: Collection[str] = ()) -> Photos:
        """All its photographs, apart from our own copies: those in the folders `but`, and those named `names_not`."""
        inside = [other.resolve() for other in but if folder.resolve() in other.resolve().parents]
        ours = [folder / other.relative_to(folder.resolve()) for other in inside]
        files = [path for path in picture_files(folder) if path.name not in names_not]
        photos = self.files([path for path in files if not any(map(path.is_relative_to, ours))])
        if not photos:
            raise Refusal(f"{folder}: holds no picture that can be read")
        return photos

    def files(self, paths: list[Path]) -> Photos | None:
        """Files with the same content count once. One that cannot be read is named and skipped."""
        by_content: dict[str, Path] = {}
        for path in paths:
            try:
                by_content.setdefault(file_digest(path), path)
            except OSError as error:
                say(f"{path}: skipped: {error.strerror}")
        kind: Any = Seen | str
        cache = Cache[str, Seen | str]("photographs", self.store, "", list(by_content), kind, self.batch_size)
        with ThreadPoolExecutor(THREADS) as workers:
            for batch in cache.batches():
                cache.save(batch, look(self.clip, [by_content[content] for content in batch], workers))

        good: dict[str, Seen] = {}
        for content, seen in zip(by_content, cache.results(), strict=True):
            if isinstance(seen, str):
                say(f"{by_content[content]}: skipped: {seen}")
            else:
                good[content] = seen
        if not good:
            return None
        sketches = np.array([np.frombuffer(seen.sketch, np.uint8) for seen in good.values()]).reshape(len(good), -1, 3)
        vectors, taken = stacked([seen.vector for seen in good.values()]), [seen.taken for seen in good.values()]
        return Photos([by_content[content] for content in good], list(good), vectors, sketches, taken)


def own_pictures(library: Library, photos: Photos, images: list[Path | None]) -> list[np.ndarray]:
    """For each row, the numbers of the photographs that are its own picture or a copy of it."""
    own = library.files([image for image in dict.fromkeys(images) if image])
    place = {content: i for i, content in enumerate(own.digests)} if own else {}
    found = []
    for image in images:
        i = place.get(file_digest(image)) if image and image.is_file() else None
        found.append(np.flatnonzero(photos.alike(own, i)) if own and i is not None else np.array([], int))
    return found


def save_found(
    stage: Stage, folder: Path, photos: Photos, asked: list[tuple[str, bool]], chosen: list[int | None], name: str
) -> None:
    """An ordinary folder of pictures. `asked` has each row's text, and whether CLIP cut it."""
    if rank():
        return
    stage.claim_folder()
    before = {entry.file for entry in read_index(stage.out)} if (stage.out / "index.jsonl").exists() else set()

    def copy(i: int) -> None:
        if not (file := stage.out / f"{photos.digests[i]}.png").exists():
            with whole(file) as draft:
                reduced(photos.paths[i], LONGEST).save(draft, "PNG", compress_level=1)

    used = {i for i in chosen if i is not None}
    with ThreadPoolExecutor(THREADS) as workers:
        list(workers.map(copy, used))
    index = []
    for id, (text, cut), i in zip(stage.row_ids, asked, chosen, strict=True):
        if i is None:
            index.append(Entry(id, text, None, status="no photograph is left for it", cut=cut))
        else:
            photo = photos.paths[i].relative_to(folder).as_posix()
            index.append(Entry(id, text, f"{photos.digests[i]}.png", cut=cut, photo=photo))

    failed, run = chosen.count(None), records.Run(name=f"{name}, retrieved", retrieved=True)
    if failed == len(index):
        raise Refusal(f"{folder}: holds only the rows' own pictures, which they never get")
    record = records.Pictured(run=run, failed=failed, cut=sum(cut for _, cut in asked))
    stage.save(record, lambda draft: write_index(draft, index, contact_sheet(index)))
    outdated = before.difference(entry.file for entry in index)
    for file in [file for file in stage.out.glob("*.png") if file.name in outdated]:
        file.unlink()
    say(
        f"{stage.out}: {len(index) - failed} of {len(index)} rows got a photograph; "
        f"{len(used)} of the {len(photos.paths)} in the folder are used"
    )


def name_of(prompts: Path | None, given: int, rows: int) -> str:
    """What the report calls the run: the method that wrote the prompts, if their folder says so."""
    if not prompts:
        return "pooled text"
    made = records.peek(prompts.parent)
    is_ours = made and prompts.name in made.files and records.intact(prompts.parent, made)
    name = records.read(prompts.parent, records.Pictured).run.name if is_ours else f"prompts from {prompts.name}"
    return name if given == rows else f"pooled text, {given} {name}"

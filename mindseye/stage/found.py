"""What retrieve.py writes: small copies of the photographs that it found, as an ordinary folder of pictures."""

import io
from collections.abc import Iterator
from pathlib import Path

from mindseye.console import Batches, Refusal, ahead, say
from mindseye.formats import records
from mindseye.formats.folders import Entry
from mindseye.stage.folder import Folder
lazy from mindseye.formats.pictures import reduced
lazy from mindseye.networks.photos import THREADS, Photos

lazy import numpy as np

LONGEST = 768  # pixels: more than any scorer looks at


def copies(batches: Batches[Path]) -> Iterator[list[bytes]]:
    def copy(path: Path) -> bytes:
        reduced(path, LONGEST).save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()

    yield from ahead(copy, batches, THREADS)


class FoundFolder(Folder):
    def put(self, _: Path, png: bytes) -> Entry:
        return Entry("", "", self.add(png))  # several rows may have it

    def fill(
        self, source: Path, photos: Photos, asked: list[tuple[str, bool]], chosen: list[int | None], name: str
    ) -> None:
        """`asked` has each row's text, and whether CLIP cut it."""
        used, failed = sorted({i for i in chosen if i is not None}), chosen.count(None)
        if not used:
            raise Refusal(f"{source}: holds only the rows' own pictures, which they never get")
        files = dict(zip(used, self.each(copies, [photos.paths[i] for i in used]), strict=True))
        index, vectors = [], np.zeros((len(chosen), photos.features.shape[1]), np.float32)
        for place, (id, (text, cut), i) in enumerate(zip(self.stage.row_ids, asked, chosen, strict=True)):
            if i is None:
                index.append(Entry(id, text, None, status="no photograph is left for it", cut=cut))
            else:
                photo = photos.paths[i].relative_to(source).as_posix()
                index.append(Entry(id, text, files[i].file, cut=cut, photo=photo))
                vectors[place] = photos.features[i]

        run = records.Run(name=f"{name}, retrieved", retrieved=True)
        self.save(records.Pictured(run=run, failed=failed, cut=sum(cut for _, cut in asked)), index, vectors)
        say(
            f"{self.path}: {len(index) - failed} of {len(index)} rows got a photograph; "
            f"{len(used)} of the {len(photos.paths)} in the folder are used"
        )


def run_name(prompts: Path | None, given: int, rows: int) -> str:
    """What the report calls the run: the method that wrote the prompts, if their folder says so."""
    if not prompts:
        return "pooled text"
    made = records.peek(prompts.parent)
    is_ours = made and prompts.name in made.files and records.intact(prompts.parent, made)
    name = records.read(prompts.parent, records.Pictured).run.name if is_ours else f"prompts from {prompts.name}"
    return name if given == rows else f"pooled text, {given} {name}"

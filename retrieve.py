"""Find each row's picture among photographs, instead of drawing one. This is the control that Mitra et al. lack.

CLIP has two encoders, trained so that a photograph and its caption point the same way. So nothing needs training here:

    similarity[row, photograph] = cos(CLIP(text), CLIP(photograph))          and each row takes its nearest

CLIP reads only 77 tokens. A longer text is asked in three ways at once (`pooled` in mindseye/networks/clip.py):

    CLIP(text) = CLIP("A photo of TITLE") + CLIP(the text, as far as it reads) + 2 * the mean of CLIP(each sentence)

Some photographs are near to almost every text. With --once each is given away only once, so that the similarities
add up to the most; such a photograph then goes to the one row that needs it.

    python retrieve.py rows.jsonl --photos holiday/ --out pictures/

Reads rows and a folder of photographs. Writes a folder of pictures, as render.py does; index.html shows them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mindseye.console import Batches
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.found import FoundFolder, run_name
from mindseye.stage.library import Library, in_folder
from mindseye.stage.stage import Stage, staged
lazy from mindseye.formats.arrays import stacked
lazy from mindseye.networks.clip import Clip, pooled
lazy from mindseye.networks.photos import LazyClip

from tyro.conf import Positional
lazy import numpy as np
lazy from scipy.optimize import linear_sum_assignment

FORBIDDEN = -2.0  # below any cosine
ROWS = 128  # that are compared at a time; the whole table might not fit in memory


def ask(clip: Clip, title: str, text: str, prompt: str | None) -> tuple[bytes, bool]:
    """The row's vector, and whether any of its words were lost."""
    if prompt is None:
        return pooled(clip, title, text).numpy().tobytes(), False
    return clip.texts([prompt])[0].numpy().tobytes(), clip.cuts(prompt)  # as a renderer would read it


def questions(batches: Batches[tuple[str, str, str | None]], lazy_clip: LazyClip) -> Iterator[list[tuple[bytes, bool]]]:
    for batch in batches:
        yield [ask(lazy_clip.clip, title, text, prompt) for title, text, prompt in batch]


def similarities(texts: np.ndarray, photographs: np.ndarray, own: list[np.ndarray]) -> Iterator[np.ndarray]:
    """For each row, its cosine with every photograph. All the vectors have length 1."""
    for start in range(0, len(texts), ROWS):
        table = texts[start : start + ROWS] @ photographs.T  # (rows, width) @ (width, photographs)
        for similarity, own_copies in zip(table, own[start : start + ROWS], strict=True):
            similarity[own_copies] = FORBIDDEN  # finding the right answer would say nothing about the method
            yield similarity


def nearest(similarity: np.ndarray) -> int | None:
    return int(similarity.argmax()) if similarity.max() > FORBIDDEN else None


def assigned(similarity: np.ndarray) -> list[int | None]:
    """The pairing of rows and photographs with the greatest total. `similarity` is (rows, photographs)."""
    chosen: list[int | None] = [None] * len(similarity)  # there may be too few to go round
    for row, photograph in zip(*linear_sum_assignment(similarity, maximize=True), strict=True):
        if similarity[row, photograph] > FORBIDDEN:
            chosen[row] = int(photograph)
    return chosen


@dataclass(frozen=True)
class Options:
    rows: Positional[Path]
    """Rows (.jsonl). A row that has an image never gets that picture, nor a copy of it."""
    photos: Path
    """A folder of photographs, with any folders inside it. It is only read."""
    out: Path
    """The folder of pictures."""
    prompts: Path | None = None
    """Ask with these texts (.jsonl of id and text) instead, such as those from wit_images.py --no-draw."""
    once: bool = False
    """Give each photograph to at most one row."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the rows were prepared for, else paper."""
    clip: flag.ModelName | None = None
    """An open_clip architecture, hub name or folder. Default: OpenAI's ViT-B/32, except for pocket."""
    batch_size: flag.BatchSize = 32
    """Photographs at a time."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto looks at the photographs in half precision where the hardware gains from it."""
    keep: flag.Keep = False
    again: flag.Again = False


@staged(writes="folder")
def main(options: Options, stage: Stage) -> None:
    rows = stage.rows(options.rows, need=[] if options.prompts else ["text"])
    prompts = stage.texts(options.prompts, rows, options.rows)
    preset = stage.preset(options.models)
    clip = stage.model("clip", options.clip or preset.clip)
    stage.runs_on(options.device, options.precision)
    files, folder = in_folder(options.photos, but=[options.out]), FoundFolder(stage)
    stage.note("a photograph", [photo.content for photo in files])
    stage.note("a photograph's name", [photo.path.relative_to(options.photos).as_posix() for photo in files])
    stage.note_pictures(options.rows, [row.image for row in rows])
    if folder.up_to_date():
        return

    lazy_clip = LazyClip(clip, stage.hardware)
    library = Library(lazy_clip, options.batch_size, options.keep, stage.again)
    photos = library.folder(options.photos, files)
    items = [(row.title, row.text, prompts.get(row.id)) for row in rows]
    vectors, was_cut = zip(*stage.shared.each(questions, items, lazy_clip, batch_size=options.batch_size), strict=True)

    own = library.own_pictures(photos, [row.image for row in rows])
    by_row = similarities(stacked(list(vectors)), photos.vectors, own)
    chosen = assigned(np.stack(list(by_row))) if options.once else [nearest(similarity) for similarity in by_row]

    texts = [prompts.get(row.id, row.paragraph(with_title=True)) for row in rows]
    name = run_name(options.prompts, len(prompts), len(rows)) + (", once" if options.once else "")
    folder.fill(options.photos, photos, list(zip(texts, was_cut, strict=True)), chosen, name)


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

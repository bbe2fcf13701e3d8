"""How near are a method's prompts to the human captions? No picture is involved, so the renderer plays no part.

    python tools/prompt_similarity.py rows.jsonl title/ zero-shot/ scene/

Prints each folder's mean MiniLM cosine, and how far the last folder is above it, with a 95% bootstrap interval.
The first line is a control that needs no LLM: the title and heading.
"""

from pathlib import Path

import report
from mindseye import records, scene, sets, sources
from mindseye.judges import TextStates
from mindseye.pictures import read_folder
from mindseye.rows import read_rows

import numpy as np
import torch
import tyro


def main(rows: Path, folders: list[Path], /) -> None:
    sbert = TextStates(sources.find(sets.POCKET.sbert, "--sbert"), torch.device("cpu"), for_bertscore=False)
    captioned = read_rows(rows, need=["references"])
    methods, cosines = {"title and heading": [scene.topic(row) for row in captioned]}, []
    for folder in folders:
        record, index = read_folder(folder)
        methods[str(folder)] = [index[place]["prompt"] for place in records.places(record, captioned, folder, rows)]
    for prompts in methods.values():
        pairs = (scene.meanings(sbert, [p, row.references[0]]) for p, row in zip(prompts, captioned, strict=True))
        cosines.append(np.array([float(a @ b) for a, b in pairs]))
    for name, own in zip(methods, cosines, strict=True):
        low, high = report.bootstrap(lead := cosines[-1] - own)
        print(f"{name}: {own.mean():.3f}; {folders[-1].name} is {lead.mean():+.3f} ({low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

"""The pocket models' world: a closed list of subjects, each with a pictogram and model-written sentences."""

from dataclasses import dataclass
from pathlib import Path

lazy import numpy as np
lazy from PIL import Image

FOLDER = Path(__file__).parent
SIZE = 64  # pixels a side
TEXT_TOWER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_TOWER = "resnet18.a1_in1k"


@dataclass
class Subject:
    glyph: str
    name: str
    kind: str
    cues: list[str]  # words that point to it
    sentences: list[str]


def subjects() -> list[Subject]:
    lines = [line.split("\t") for line in (FOLDER / "subjects.tsv").read_text().splitlines()]
    return [Subject(glyph, name, kind, cues.split(", "), rest) for glyph, name, kind, cues, *rest in lines]


def unseen() -> dict[str, str]:
    """One more sentence for each subject, which no pocket model was trained on. It never names the subject."""
    lines = (FOLDER / "unseen.tsv").read_text().splitlines()
    return {name: f"{sentence.rstrip('.')}." for name, sentence in (line.split("\t") for line in lines)}


def glyphs() -> np.ndarray:
    """(subjects, SIZE, SIZE, 3) bytes. The file holds them one above another."""
    return np.array(Image.open(FOLDER / "glyphs.png").convert("RGB")).reshape(-1, SIZE, SIZE, 3)


def recognise(pictures: list[Image.Image]) -> list[str]:
    """The subject whose pictogram is nearest to each picture, pixel by pixel: a judge that needs no model."""
    known, names = glyphs().astype(np.float32), [subject.name for subject in subjects()]
    return [names[np.square(known - np.array(picture)).sum((1, 2, 3)).argmin()] for picture in pictures]

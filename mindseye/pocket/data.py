"""Small data for the recipes, made from the pocket subjects' model-written sentences. It shows the method, no more."""

import random
from collections.abc import Callable
from pathlib import Path

from mindseye import pocket
from mindseye.pocket import Subject
from mindseye.rows import Row

from PIL import Image

VERBS = {"see": "sees", "find": "finds", "draw": "draws", "like": "likes", "study": "studies", "describe": "describes"}
PEOPLE = ("teacher", "child", "painter", "visitor")
CAPTIONS = ("A picture of the {}.", "The {} on white.", "A small drawing of the {}.", "This is the {}.", "The {}.")
FILLER = (
    "Accounts differ, and few records survive from before {}.",
    "A survey published in {} revised several of the earlier figures.",
    "Interest grew steadily after {}, and has not fallen since.",
)


def activitynet(subject: Subject, i: int) -> tuple[str, list[str]]:
    return f"{subject.sentences[i]} A visitor", [f"stops to look at the {subject.name}."]


def rocstories(subject: Subject, i: int) -> tuple[str, list[str]]:
    story = (
        f"I thought about the {subject.name}. I drew it. My friend liked it. We hung the {subject.name} on the wall."
    )
    return f"A drawing. {subject.sentences[i]}", [story]


def commongen(subject: Subject, i: int) -> tuple[str, list[str]]:
    rng = random.Random(subject.name + str(i))
    person, verb = rng.choice(PEOPLE), rng.choice(list(VERBS))
    cue = subject.cues[i]
    return f"{cue} {person} {verb}", [f"The {person} {VERBS[verb]} the {subject.name} and thinks of {cue}."]


WRITERS: dict[str, Callable[[Subject, int], tuple[str, list[str]]]] = {
    "activitynet": activitynet,
    "rocstories": rocstories,
    "commongen": commongen,
}


def paragraph(subject: Subject, i: int) -> str:
    rng = random.Random(subject.name + str(i))
    return " ".join([*subject.sentences[2 * i : 2 * i + 2], rng.choice(FILLER).format(rng.randrange(1850, 2000))])


def make(task: str, draft: Path, folder: Path) -> dict[str, list[Row]]:
    """Rows by file name. Their pictures are written in `draft`, which becomes `folder`."""
    subjects = list(zip(pocket.subjects(), pocket.glyphs(), strict=True))[:: 5 if task == "wit" else 13]
    files: dict[str, list[Row]] = {}

    def add(name: str, text: str, references: list[str], image: Path | None = None, title: str = "") -> None:
        rows = files.setdefault(name, [])
        rows.append(Row(f"{name}-{len(rows) + 1}", text, title, "", references, image))

    for number, (subject, glyph) in enumerate(subjects):
        Image.fromarray(glyph).save(draft / f"{number}.png")
        image, captions = folder / f"{number}.png", [caption.format(subject.name) for caption in CAPTIONS]
        if task == "wit":  # a title is a cue that does not name the subject; the test's sentences are its own
            for i in range(4):
                add("train", paragraph(subject, i % 2), [captions[i]], title=subject.cues[i])
            add("val", paragraph(subject, 1), captions[:1], title=subject.cues[4])
            add("test", paragraph(subject, 2), captions[:1], image, title=subject.cues[5])
        else:
            add("captions", "", captions * 8, image)
            add("captions_val", "", [f"A clear picture of the {subject.name}."], image)
            for i, split in enumerate(["train", "test", "train", "test", "train"]):
                add(split, *WRITERS[task](subject, i + 1))
    return files

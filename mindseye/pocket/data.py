"""Small data for the recipes, made from the pocket subjects' model-written sentences. It shows the method, no more.

The test rows have sentences that the pocket renderer never saw, and a paragraph does not begin with its subject.
"""

import random
from collections.abc import Callable
from pathlib import Path

from mindseye import pocket
from mindseye.formats.rows import Row
from mindseye.pocket import Subject

lazy from PIL import Image

VERBS = {"see": "sees", "find": "finds", "draw": "draws", "like": "likes", "study": "studies", "describe": "describes"}
PEOPLE = ("teacher", "child", "painter", "visitor")
CAPTIONS = ("A picture of the {}.", "The {} on white.", "A small drawing of the {}.", "This is the {}.", "The {}.")
FILLER = (
    "Accounts differ, and few records survive from before {}.",
    "A survey published in {} revised several of the earlier figures.",
    "Interest grew steadily after {}, and has not fallen since.",
)


def activitynet(subject: Subject, sentence: str, cue: str) -> tuple[str, list[str]]:
    return f"{sentence} A visitor", [f"stops to look at the {subject.name}."]


def rocstories(subject: Subject, sentence: str, cue: str) -> tuple[str, list[str]]:
    story = (
        f"I thought about the {subject.name}. I drew it. My friend liked it. We hung the {subject.name} on the wall."
    )
    return f"A drawing. {sentence}", [story]


def commongen(subject: Subject, sentence: str, cue: str) -> tuple[str, list[str]]:
    rng = random.Random(sentence)
    person, verb = rng.choice(PEOPLE), rng.choice(list(VERBS))
    return f"{cue} {person} {verb}", [f"The {person} {VERBS[verb]} the {subject.name} and thinks of {cue}."]


WRITERS: dict[str, Callable[[Subject, str, str], tuple[str, list[str]]]] = {
    "activitynet": activitynet,
    "rocstories": rocstories,
    "commongen": commongen,
}
TASKS = [*WRITERS, "wit"]


def paragraph(sentence: str) -> str:
    """The one sentence with something to draw comes second or third of three."""
    rng = random.Random(sentence)
    sentences = [filler.format(rng.randrange(1850, 2000)) for filler in rng.sample(FILLER, 2)]
    sentences.insert(rng.choice((1, 2)), sentence)
    return " ".join(sentences)


def make(task: str, draft: Path, folder: Path) -> dict[str, list[Row]]:
    """Rows by file name. Their pictures are written in `draft`, which becomes `folder`."""
    subjects = list(zip(pocket.subjects(), pocket.glyphs(), strict=True))
    subjects = subjects[::5] if task == "wit" else subjects[::3][:72]  # so that training batches of 8 are all full
    unseen, files = pocket.unseen(), dict[str, list[Row]]()

    def add(name: str, text: str, references: list[str], image: Path | None = None, title: str = "") -> None:
        rows = files.setdefault(name, [])
        rows.append(Row(f"{name}-{len(rows) + 1}", text, title, "", references, image))

    for number, (subject, glyph) in enumerate(subjects):
        Image.fromarray(glyph).save(draft / f"{number}.png")
        image, captions = folder / f"{number}.png", [caption.format(subject.name) for caption in CAPTIONS]
        if task == "wit":  # a title is a cue that does not name the subject
            for i in range(5):
                add("train", paragraph(subject.sentences[i]), [captions[i]], title=subject.cues[i])
            add("val", paragraph(subject.sentences[5]), captions[:1], title=subject.cues[4])
            add("test", paragraph(unseen[subject.name]), captions[:1], image, title=subject.cues[5])
        else:
            tilted = Image.fromarray(glyph).rotate(15, Image.Resampling.BICUBIC, fillcolor="white")
            tilted.save(draft / f"{number}-tilted.png")  # the mapper is validated on pictures that it has not seen
            add("captions", "", captions * 3, image)
            add("captions_val", "", [f"A clear picture of the {subject.name}."], folder / f"{number}-tilted.png")
            if number % 3 != 2:  # few-shot: a third of the subjects have no training row
                add("train", *WRITERS[task](subject, subject.sentences[3], subject.cues[3]))
            if number % 9 < 3:
                add("val", *WRITERS[task](subject, subject.sentences[5], subject.cues[4]))
            add("test", *WRITERS[task](subject, unseen[subject.name], subject.cues[5]))
    return files

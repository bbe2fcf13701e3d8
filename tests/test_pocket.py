"""The pocket models are trained, so these tests can check meaning. `pytest -s` prints the figures."""

from pathlib import Path

from mindseye import pocket
from mindseye.networks.clip import Clip
from mindseye.networks.scorers import Captioner

import pytest
from conftest import lines, run, write_rows
from PIL import Image

pytestmark = [pytest.mark.download, pytest.mark.slow]
NAMES = [subject.name for subject in pocket.subjects()]


def draw(folder, texts):
    write_rows(folder / "rows.jsonl", texts)
    run(f"render {folder}/rows.jsonl --models pocket --batch-size 32 --out {folder}/p")
    return [Image.open(folder / "p" / row["file"]).convert("RGB") for row in lines(folder / "p/index.jsonl")]


def share(what, found, expected):
    right = sum(a == b for a, b in zip(found, expected, strict=True))
    print(f"\n{what}: {right} of {len(expected)}")
    return right / len(expected)


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return draw(tmp_path_factory.mktemp("fresh"), NAMES)


def test_the_renderer_draws_the_subject_of_unseen_sentences():
    trained_on = {sentence.rstrip(".") for subject in pocket.subjects() for sentence in subject.sentences}
    names, sentences = zip(*pocket.unseen().items(), strict=True)
    assert len(set(NAMES)) >= 200 and not trained_on & {sentence.rstrip(".") for sentence in sentences}
    assert share("unseen sentences", pocket.recognise(draw(Path(), sentences)), names) >= 0.85


def test_the_renderer_knows_its_subjects_by_name(fresh):
    assert share("names", pocket.recognise(fresh), NAMES) >= 0.95


def test_clip_matches_pictures_to_names(fresh):
    clip = Clip("pocket:clip")
    nearest = (clip.pictures(fresh) @ clip.texts(NAMES).T).argmax(1)
    assert share("CLIP", [NAMES[i] for i in nearest], NAMES) >= 0.9


def test_blip2_names_freshly_drawn_subjects(fresh):
    captions = Captioner("pocket:blip2")(fresh)
    assert share("BLIP-2", captions, [f"a picture of {name}" for name in NAMES]) >= 0.9


def test_the_required_subjects_are_there_and_the_weights_are_small(shared):
    assert {line.split("\t")[1] for line in (shared / "pocket-subjects.txt").read_text("utf-8").splitlines()} <= set(
        NAMES
    )
    assert sum(path.stat().st_size for path in pocket.FOLDER.rglob("*.safetensors")) < 25e6

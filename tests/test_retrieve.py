import shutil
from pathlib import Path

import retrieve
from mindseye.networks.clip import Clip, pooled

import numpy as np
import pytest
import torch
from conftest import contents, lines, photograph, pictures, real_clip, run, spy, stored, words, write_rows
from PIL import Image


@pytest.fixture
def find(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MINDSEYE_CACHE", str(tmp_path / "cache"))
    Path("photos/june").mkdir(parents=True)
    for i in range(4):
        photograph(f"photos/june/{i}.png", i)
    write_rows("rows.jsonl", [{"title": "Mill", "text": "A wheel turns. Water falls."}, "A dog.", "A cat."])
    return f"retrieve rows.jsonl --photos photos --clip {model('clip')} --precision float32 --out p"


def found():
    return [row["photo"] for row in lines("p/index.jsonl")]


@torch.no_grad()
def test_a_long_text_is_pooled_from_its_title_its_opening_and_its_sentences(model):
    clip, unit = Clip(str(model("clip"))), lambda v: v / v.norm()
    title, text, first, second = (
        unit(clip.model.encode_text(clip.tokenizer([t]))[0])
        for t in ("A photo of Mill.", "Mill. It turns. Water falls.", "It turns.", "Water falls.")
    )
    torch.testing.assert_close(
        pooled(clip, "Mill", "It turns. Water falls."), unit(title + text + 2 * unit(first + second))
    )


def test_each_row_gets_the_nearest_photograph(find, model):
    clip = Clip(str(model("clip")))
    photographs = clip.pictures([Image.open(f"photos/june/{i}.png") for i in range(4)])
    run(find)
    assert found()[0] == f"june/{(photographs @ pooled(clip, 'Mill', 'A wheel turns. Water falls.')).argmax()}.png"
    run("wit_images rows.jsonl --method truncate --style ink --no-draw --out asked")
    run(f"{find} --prompts asked/prompts.jsonl")
    assert found()[1] == f"june/{(photographs @ clip.texts(['ink, A dog.'])[0]).argmax()}.png"
    assert stored("p/record.json")["run"]["name"] == "truncate, ink, retrieved"
    assert len(list(Path("p").glob("*.png"))) == len(set(found()))


def test_the_nearest_is_the_greatest_cosine_and_never_a_forbidden_one():
    assert retrieve.nearest(np.array([-0.9, 0.1, retrieve.FORBIDDEN])) == 1
    assert retrieve.nearest(np.array([retrieve.FORBIDDEN])) is None


def test_once_is_an_assignment_and_not_first_come_first_served(find):
    assert retrieve.assigned(np.array([[0.9, 0.8], [0.85, 0.1], [0.2, 0.1]])) == [1, 0, None]
    shutil.copy("photos/june/0.png", "photos/again.png")
    write_rows("rows.jsonl", ["A dog."] * 5)
    run(f"{find} --once")
    assert len(set(found()) - {None}) == 4 and found().count(None) == 1


def test_a_row_never_gets_its_own_picture_or_a_copy(find, model):
    run(find)
    nearest = Image.open(f"photos/{found()[1]}")
    nearest.resize((200, 170)).save("mine.jpg", quality=60)
    nearest.convert("L").save("photos/grey.png")
    excluded = {found()[1], "grey.png"}
    write_rows("rows.jsonl", [{"text": "A dog.", "image": "mine.jpg"}] * 4)
    run(f"{find} --once")
    assert not excluded & set(found()) and len(set(found()) - {None}) >= 2
    run(f"metrics p --rows rows.jsonl --only clip_sim --clip {model('clip')} --out s.json")
    run("report s.json --out r.html")
    assert "pooled text, once, retrieved" in words("r.html") and "drew nothing" in words("r.html")


def test_a_folder_as_people_have_it(find, monkeypatch, capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photograph("wide.png", 7, (2000, 1000))).save("photos/turned.JPG", exif=exif)
    photograph("photos/phone.heic", 8, (64, 64))
    for name in ("clip.mov", "0.png.xmp", "._0.png", "broken.jpg"):
        Path("photos", name).write_text("not a picture")
    Path("photos/gone.jpg").symlink_to("nowhere")
    before = contents("photos")
    write_rows("rows.jsonl", ["A dog."] * 6)
    run(f"{find} --once")
    said = capsys.readouterr().out
    assert said.count("skipped") == 2 and "broken.jpg" in said and "phone.heic" in found()
    assert pictures("p")[str(found().index("turned.JPG") + 1)].shape == (768, 384, 3) and contents("photos") == before

    calls = spy(monkeypatch, Clip, "pixels")
    Path("photos/june").rename("photos/july")
    photograph("photos/new.png", 9)
    run(f"{find} --out other")
    assert [len(pixels) for _, pixels in calls] == [1]


@pytest.mark.slow
@pytest.mark.download
def test_real_clip_finds_wits_pictures(shared):
    real_clip()
    run(f"prepare table {shared}/data/wit/pictured.csv --out pictured.jsonl")
    rows = lines("pictured.jsonl")[:60]
    Path("photos").mkdir()
    for row in rows:
        shutil.copy(row["image"], "photos")
    write_rows("rows.jsonl", [{"title": row["title"], "text": row["text"]} for row in rows])
    run("retrieve rows.jsonl --photos photos --once --out p")
    assert sum(Path(row["image"]).name == photo for row, photo in zip(rows, found(), strict=True)) >= 0.65 * len(rows)


def test_rows_that_are_compared_in_parts_keep_their_own_copies(monkeypatch):
    monkeypatch.setattr(retrieve, "ROWS", 2)
    texts, photographs = np.random.default_rng(0).random((2, 5, 3))
    expected = np.where(np.eye(5), retrieve.FORBIDDEN, texts @ photographs.T)
    np.testing.assert_allclose(list(retrieve.similarities(texts, photographs, list(np.eye(5, dtype=bool)))), expected)

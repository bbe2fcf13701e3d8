"""What a released version stored must open in every later one. data/format_1 is never rewritten."""

import shutil
from pathlib import Path

from mindseye.formats import records
from mindseye.formats.arrays import read_features
from mindseye.formats.folders import read_folder
from mindseye.formats.rows import Row, read_rows
from mindseye.models import load
from mindseye.networks.gill import GILL
from mindseye.networks.inlg import Visual

import pytest
import torch
from conftest import ROOT, lines, pictures, run, words


@pytest.fixture(autouse=True)
def stored_files(in_own_folder):
    shutil.copytree(ROOT / "tests/data/format_1", ".", dirs_exist_ok=True)


def test_rows_pictures_and_arrays():
    rows = read_rows(Path("rows.jsonl"))
    assert rows[1] == Row("2", "A cat", references=["sleeps."])
    assert read_folder(Path("pictures"))[1][1].prompt == "A cat" and pictures("pictures")["2"].shape == (16, 16, 3)
    features = read_features(Path("features.npy"), rows, Path("rows.jsonl"))
    assert features[[1]][0, :2].tolist() == pytest.approx([-0.37740192, 0.23011231])
    assert read_features(Path("targets.npy"), rows, Path("rows.jsonl"), "captions")[[0]].shape == (1, 77, 32)


def test_checkpoints():
    model, record = GILL.read("gill.pt"), records.read(Path("gill.pt"), records.TrainedGill)
    output = model(torch.linspace(-1, 1, 256).view(1, 8, 32))[0, 0, :3]
    assert output.tolist() == pytest.approx([-0.4180, 0.5135, -1.2192], abs=1e-3) and record.reads_title
    assert records.read(Path("mapper.pt"), records.Pretrained).val_loss > 0
    assert Visual.read(Path("mapper.pt")).sizes == {"clip_width": 16, "width": 32, "layers": 1, "activation": "relu"}
    run("generate rows.jsonl --model model --features features.npy --out again.jsonl")
    assert lines("again.jsonl") == lines("texts.jsonl")


def test_texts_and_scores():
    run("metrics texts.jsonl --rows rows.jsonl --only distinct_2_chars --out again.json")
    run("report scores.json again.json --out r.html")
    assert words("r.html").count(" 1 2 0.829 ") == 2 and "±" not in words("r.html").partition("Run Seeds")[2]


def test_a_writers_edited_prompt(model):
    run("illustrate article.md")
    assert "<!-- picture: a windmill -->" in Path("article.illustrated.md").read_text()
    run(f"illustrate article.md --models pocket --method truncate --renderer {model('sd')} --steps 2")
    assert "![a windmill]" in Path("article.illustrated.md").read_text()
    assert Path("article.pictures/7e7d14197a8b19ec.png").exists()


@pytest.mark.parametrize("flags", ["", "--models pocket --method truncate", "--in-place"])
def test_an_upgrade_leaves_an_article_as_it_was(flags, monkeypatch):
    before, prompts = Path("article.illustrated.md").read_text(), Path("article.prompts.txt")
    prompts.write_text(prompts.read_text().replace("a windmill", "The mill stands by the river."))
    monkeypatch.setattr(load, "pipeline", None)
    for _ in range(2):
        run(f"illustrate article.md {flags}")
        assert Path("article.md" if flags == "--in-place" else "article.illustrated.md").read_text() == before

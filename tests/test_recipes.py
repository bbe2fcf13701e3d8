"""The recipes, on the paper's architectures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, commands_of, photograph, run, stored, words, write_rows


@pytest.fixture(scope="module")
def paper(shared, tmp_path_factory):
    import large

    torch.manual_seed(0)
    out = tmp_path_factory.mktemp("paper")
    for build in (large.stable_diffusion, large.language_models, large.scorers):
        build(shared / "configs", out)
    yield out
    shutil.rmtree(out)


def recipe(*arguments, **variables):
    """In this process, since importing the libraries for each stage would take most of the time."""
    for command in commands_of(*arguments, **variables):
        run(command)


def test_the_cut_is_for_vicuna_alone_and_the_paper_preset_asks_for_mauve():
    cut = [
        command for command in commands_of("wit.sh", DATA=".", GILL="g", VICUNA_TOKENS=512) if "--max-tokens" in command
    ]
    assert len(cut) == 1 and cut[0].startswith("wit_finetune") and "vicuna" in cut[0]
    assert sum("--also mauve" in command for command in commands_of("inlg.sh", "rocstories")) == 4


@pytest.mark.parametrize(("given", "limits"), [({}, ["--limit=359800"]), ({"TRAIN_ROWS": "all"}, [])])
def test_wit_trains_on_as_many_rows_as_the_paper(given, limits):
    train, *others = commands_of("wit.sh", WIT="shards", CONTACT="me@example.org", GILL="g", **given)
    assert [word for word in train.split() if "--limit" in word] == limits and "--limit" not in str(others)


def test_a_table_of_ones_own_with_a_ready_mapper_and_each_rows_own_picture(model):
    Path("photos").mkdir()
    rows = [
        {"text": f"Text {i}.", "references": [f"Story {i}."], "image": photograph(f"photos/{i}.png", i)}
        for i in range(4)
    ]
    write_rows("rows.jsonl", rows)
    clip, lm = f"--clip {model('clip')}", f"--lm {model('gpt2')} --epochs 1"
    run(f"features rows.jsonl {clip} --models pocket --out own.npy")
    run(f"pretrain_mapper rows.jsonl --features own.npy --val rows.jsonl --val-features own.npy {lm} --out mapper.pt")
    files = dict.fromkeys(["TRAIN", "TEST", "VAL"], "rows.jsonl") | {"MAPPER": "mapper.pt", "PHOTOS": "photos"}
    flags = {"DRAW": clip, "ENCODE": clip, "TUNE": f"{lm} --tokens-in 8 --tokens-out 8", "SCORE": "--only cider"}
    recipe("inlg.sh", "custom", MODELS="pocket", FRACTION=1, RUNS="text contrastive own", **files, **flags)

    assert "own pictures minus text only" in words("out/report.html") and not Path("out/mapper.pt").exists()
    assert np.allclose(np.load("out/test.own.npy"), np.load("own.npy"))
    assert not np.allclose(np.load("out/test.npy"), np.load("own.npy"))  # a row never retrieves its own
    trained = stored("out/own-41/record.json")["options"]
    assert [Path(trained[key]).name for key in ("features", "val_features")] == ["train-41.own.npy", "val.own.npy"]
    assert Path(stored("out/own-41.jsonl.json")["options"]["features"]).name == "test.own.npy"


def test_wit_retrieves_for_each_method_and_prompt(model):
    Path("photos").mkdir()
    write_rows(
        "test.jsonl",
        [
            {"text": f"Text {i}.", "title": "T", "references": ["A"], "image": photograph(f"photos/{i}.png", i)}
            for i in range(3)
        ],
    )
    clip = f"--clip {model('clip')}"
    recipe(
        "wit.sh",
        DATA=".",
        MODELS="pocket",
        PHOTOS="photos",
        LLMS=model("opt"),
        DRAW=f"--sbert {model('deberta')}",
        FIND=clip,
        SCORE=f"{clip} --only clip_sim",
    )
    names = [
        "caption",
        *(f"zero-shot, opt, prompt {n}" for n in "123"),
        "truncate",
        "title",
        "scene, opt",
        "pooled text",
    ]
    assert all(f"{name}, retrieved 1 3" in words("out/report.html") for name in names)


@pytest.mark.slow
@pytest.mark.download
def test_wit_gives_the_papers_six_rows(paper):
    rows = [
        {"text": f"The {x} stands by the river.", "references": [f"A {x}"], "image": photograph(f"{x}.png", len(x))}
        for x in ("mill", "tower")
    ]
    for split in ("train", "val", "test"):
        write_rows(f"{split}.jsonl", rows)
    scorers = (
        f"--clip {paper}/ViT-L-14-quickgelu --captioner {paper}/blip2 --bertscore {paper}/deberta --bertscore-layer 2"
    )
    recipe(
        "wit.sh",
        DATA=".",
        LLMS=f"{paper}/opt-6.7b {paper}/vicuna-7b-v1.5",
        GILL=paper / "pretrained_ckpt.pth.tar",
        ENCODE=f"--renderer {paper}/sd",
        TUNE="--epochs 1",
        DRAW=f"--renderer {paper}/sd --steps 2 --size 64x64",
        SCORE=f"{scorers} --lpips pocket:untrained-alexnet",
    )
    files = [stored(path) for path in Path("out").glob("*.scores.json")]
    assert len(files) == 6 and all(len(file["scores"]) == 5 and not file["left_out"] for file in files)
    assert len({file["scores"]["lpips"] for file in files}) == 6
    assert "BLIP-2 similarity" in Path("out/report.html").read_text()


@pytest.mark.slow
@pytest.mark.download
def test_inlg_from_published_files_to_a_table(paper):
    Path("stories.csv").write_text(
        "storyid,storytitle,sentence1,sentence2,sentence3,sentence4,sentence5\n1,A,B.,C.,D.,E.,F.\n2,G,H.,I.,J.,K.,L."
    )
    Path("photos").mkdir()
    images = [{"id": i, "file_name": Path(photograph(f"photos/{i}.jpg", i)).name} for i in range(4)]
    Path("coco.json").write_text(
        json.dumps({"images": images, "annotations": [{"image_id": i, "caption": f"Photo {i}."} for i in range(4)]})
    )
    recipe(
        "inlg.sh",
        "rocstories",
        TRAIN="stories.csv",
        TEST="stories.csv",
        FRACTION=1,
        CAPTIONS="coco.json",
        IMAGES="photos",
        HOLD_OUT=2,
        ALSO="",
        DRAW=f"--renderer {paper}/sd --steps 2 --size 64x64",
        ENCODE=f"--clip {paper}/ViT-B-32-quickgelu",
        PRETRAIN="--epochs 1",
        TUNE="--epochs 1 --tokens-out 12",
        SCORE=f"--bertscore {paper}/roberta --bertscore-layer 2",
    )
    page = Path("out/report.html").read_text()
    assert all(
        f"<td>{name}</td>" in page for name in ("text only", "prefix only", "prefix + contrastive", "shuffled pictures")
    )
    shutil.rmtree("out")


@pytest.mark.slow
@pytest.mark.download
def test_illustrating_with_vicunas_architecture(paper, model):
    models = f"--models paper --llm {paper}/vicuna-7b-v1.5 --renderer {model('lcm')}"
    run(f"illustrate {ROOT}/examples/island.md {models} --pictures 1 --out .")
    assert Path("island.illustrated.html").read_text().count("data:image/png") == 1

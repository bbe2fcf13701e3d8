"""The recipes on the paper's architectures, and the tutorials' commands on the pocket models."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, lines, photograph, run, stored, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.download]


@pytest.fixture(scope="module")
def paper(shared, tmp_path_factory):
    import large

    torch.manual_seed(0)
    out = tmp_path_factory.mktemp("paper")
    for build in (large.stable_diffusion, large.language_models, large.judges):
        build(shared / "configs", out)
    yield out
    shutil.rmtree(out)


def recipe(script, *arguments, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = os.environ | {"PATH": path, "OUT": "out", "MODELS": "paper"} | {k: str(v) for k, v in variables.items()}
    subprocess.run(["bash", ROOT / "recipes" / script, *arguments], env=settings, check=True)


def test_wit_gives_the_papers_six_rows(paper):
    rows = [
        {"text": f"The {x} stands by the river.", "references": [f"A {x}"], "image": photograph(f"{x}.png", len(x))}
        for x in ("mill", "tower")
    ]
    for split in ("train", "val", "test"):
        write_rows(f"{split}.jsonl", rows)
    judges = (
        f"--clip {paper}/ViT-L-14-quickgelu --captioner {paper}/blip2 --bertscore {paper}/deberta --bertscore-layer 2"
    )
    recipe(
        "wit.sh",
        DATA=".",
        LLMS=f"{paper}/opt-6.7b {paper}/vicuna-7b-v1.5",
        GILL=paper / "pretrained_ckpt.pth.tar",
        ENCODE=f"--renderer {paper}/sd",
        TUNE="--epochs 1",
        DRAW=f"--renderer {paper}/sd --steps 2",
        SCORE=f"{judges} --lpips pocket:untrained-alexnet",
    )
    sheets = [stored(path) for path in Path("out").glob("*.scores.json")]
    assert len(sheets) == 6 and all(len(sheet["scores"]) == 5 and not sheet["left_out"] for sheet in sheets)
    assert len({sheet["scores"]["lpips"] for sheet in sheets}) == 6
    assert "BLIP-2 similarity" in Path("out/report.html").read_text()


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
        DRAW=f"--renderer {paper}/sd --steps 2",
        ENCODE=f"--clip {paper}/ViT-B-32-quickgelu",
        PRETRAIN="--epochs 1",
        TUNE="--epochs 2",
        SCORE=f"--bertscore {paper}/roberta --bertscore-layer 2",
    )
    page = Path("out/report.html").read_text()
    assert all(
        f"<td>{name}</td>" in page for name in ("text only", "prefix only", "prefix + contrastive", "shuffled pictures")
    )
    shutil.rmtree("out")


@pytest.mark.parametrize("tutorial", ["inlg", "wit"])
def test_a_tutorials_commands_run(tutorial):
    blocks = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / f"docs/tutorial-{tutorial}.md").read_text("utf-8")))
    for stage, arguments in re.findall(r"(?m)^python (\w+)\.py (.*)", blocks.replace("\\\n", "")):
        run(f"{stage} {arguments}" + " --epochs 1" * (stage in ("pretrain_mapper", "finetune", "wit_finetune")))
        for rows in Path().glob("out/*/data/*.jsonl") if stage == "prepare" else ():
            write_rows(rows, lines(rows)[:12])
    assert "data:image/jpeg" in next(Path().rglob("report.html")).read_text()


def test_the_demo_draws_what_its_passages_are_about():
    from mindseye import pocket

    from PIL import Image

    run(f"illustrate {ROOT}/examples/island.md --models pocket --pictures 5 --out .")
    drawn = pocket.recognise(
        [Image.open(f"island.pictures/{row['file']}") for row in lines("island.pictures/index.jsonl")]
    )
    assert len({"volcano", "bird", "palm tree", "turtle", "sailboat"} & set(drawn)) >= 3


def test_illustrating_with_vicunas_architecture(paper, model):
    models = f"--models paper --llm {paper}/vicuna-7b-v1.5 --renderer {model('lcm')}"
    run(f"illustrate {ROOT}/examples/island.md {models} --pictures 1 --out .")
    assert Path("island.illustrated.html").read_text().count("data:image/png") == 1

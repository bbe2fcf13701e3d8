"""Each preset's models by their hub names, with no flag that names one."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from mindseye.models import checkpoints
from mindseye.networks.gill import GILL
from mindseye.pocket.assemble import untrained_alexnet

import mock_hub as m
import pytest
import tiny
import torch
from conftest import ROOT, commands_of, photograph, pictures, run, same_pictures, stored, write_rows
from safetensors.torch import save_file

pytestmark = pytest.mark.slow

# The hub's address is read on import, so this is another process. open_clip has its architectures built in.
DRIVER = """
import json, sys, open_clip
from mindseye.models import downloads
from mindseye.stage.cli import run_script
open_clip.add_model_config("architectures")
downloads.WORTH_ANNOUNCING = 1
for stage, *arguments in json.loads(sys.argv[1]):
    run_script(stage, arguments)
"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    m.publish(root := tmp_path_factory.mktemp("hub"))
    return root


@pytest.fixture
def hub(published):
    Path("architectures").mkdir()
    for name in ("ViT-B-32", "ViT-L-14"):
        Path(f"architectures/{name}-quickgelu.json").write_text(json.dumps(tiny.CLIP | {"quick_gelu": True}))
    Path("torch/hub/checkpoints").mkdir(parents=True)
    untrained_alexnet(Path("torch/hub/checkpoints/alexnet-owt-7be5be79.pth"))  # it comes from PyTorch's own server
    with m.Hub(published) as server:
        yield server
        server.shutdown()


def as_a_user(hub, *commands):
    """Returns what was said, and the files of weights that were downloaded."""
    settings = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
    settings |= {key: os.path.abspath(key.lower()) for key in ("HF_HOME", "MINDSEYE_CACHE")} | {"TORCH_HOME": "torch"}
    hub.sent.clear()
    driver = [sys.executable, "-c", DRIVER, json.dumps([shlex.split(command) for command in commands])]
    done = subprocess.run(driver, env=settings, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "Warning" not in done.stderr and "leaked" not in done.stderr, (
        done.stdout[-2000:] + done.stderr[-3000:]
    )
    assert not [(name, file) for name, file in hub.sent if file in m.UNWANTED.get(name, [])]
    weights = [f"{name}/{file}" for name, file in hub.sent if file.endswith((".safetensors", ".bin"))]
    return done.stdout, sorted(weights)


def whole(*names):
    return [f"{name}/model.safetensors" for name in names]


def shards(name, stem="model", ending="safetensors"):
    return [f"{name}/{stem}-0000{i}-of-00002.{ending}" for i in (1, 2)]


def parts(name, variant=""):
    files = [
        "unet/diffusion_pytorch_model",
        "vae/diffusion_pytorch_model",
        "text_encoder/model",
        "safety_checker/model",
    ]
    return [f"{name}/{file}{variant}.safetensors" for file in files]


WEIGHTS = {
    "paper": [
        *parts(m.SD, ".fp16"),
        *whole(f"{m.SD}/text_encoder", m.MPNET, m.GPT2, m.BART, m.ROBERTA_LARGE),  # GILL's targets are exact
        *shards(m.VICUNA, "pytorch_model", "bin"),
        *shards(m.OPT, "pytorch_model", "bin"),
        *shards(m.BLIP2),
        f"{m.DEBERTA}/pytorch_model.bin",
        *(f"{name}/open_clip_model.safetensors" for name in (m.CLIP_B, m.CLIP_L)),
    ],
    "laptop": [
        *parts(m.LCM),
        *whole(m.MPNET, m.GPT2, m.BART, m.ROBERTA),
        *shards(m.QWEN),
        f"{m.BLIP}/pytorch_model.bin",
        f"{m.CLIP_B}/open_clip_model.safetensors",
    ],
    "pocket": whole(m.SMOLLM, m.MINILM, m.RESNET, m.DISTILGPT2, m.BART, m.DISTILBERT),
}


@pytest.mark.parametrize("preset", WEIGHTS)
def test_both_recipes_and_an_article(hub, preset):
    rows = [
        {"text": f"The {x} stands.", "title": x, "references": [f"A {x}"], "image": photograph(f"{x}.png", len(x))}
        for x in ("mill", "tower", "castle", "harbour")
    ]
    for split in ("train", "val", "test"):
        write_rows(f"{split}.jsonl", rows[:2])
    write_rows("captions.jsonl", rows)
    checkpoints.write(GILL(32, 77, 32, width=16, layers=1).bfloat16().stored(), Path("released.pth.tar"))
    shutil.copy(ROOT / "examples/island.md", "post.md")

    released = {"GILL": "released.pth.tar"} if preset == "paper" else {}
    commands = commands_of("wit.sh", MODELS=preset, DATA=".", OUT="wit", TUNE="--epochs 1", **released)
    own = {"SET": "table", "TRAIN": "train.jsonl", "TEST": "test.jsonl", "FRACTION": 1, "ALSO": "", "HOLD_OUT": 2}
    own |= {"CAPTION_SET": "table", "CAPTIONS": "captions.jsonl", "IMAGES": ".", "RUNS": "text contrastive"}
    for task in ("activitynet", "commongen"):
        commands += commands_of(
            "inlg.sh", task, MODELS=preset, OUT=task, PRETRAIN="--epochs 1", TUNE="--epochs 1", **own
        )
    _, weights = as_a_user(hub, *commands, f"illustrate post.md --models {preset} --pictures 2")

    assert weights == sorted(WEIGHTS[preset])
    assert all(Path(out, "report.html").exists() for out in ("wit", "activitynet", "commongen"))
    assert len(stored("wit/gill.scores.json")["scores"]) == 5
    assert Path("post.illustrated.html").read_text().count("data:image/png") == 2


def test_half_precision_files_are_taken_when_they_will_be_used_so(hub):
    write_rows("rows.jsonl", [{"text": "A dog.", "references": ["A dog."]}])
    draw = "render rows.jsonl --steps 2 --renderer"
    said, weights = as_a_user(hub, f"{draw} {m.SD} --precision float32 --out exact", f"{draw} {m.SD} --out rounded")
    assert weights == sorted(parts(m.SD))  # these were here already, so the second downloads nothing
    size = sum((hub.root / file).stat().st_size for file in weights)
    assert said.count("its first use downloads") == 1 and f"downloads {size / 1e6:.1f} MB" in said

    half = [f"{draw} {m.HALF_ONLY} --precision {precision} --out half-{precision}" for precision in ("auto", "float32")]
    _, weights = as_a_user(hub, *half, f"features rows.jsonl --captions --renderer {m.HALF_ONLY} --out t.npy")
    assert weights == sorted(parts(m.HALF_ONLY, ".fp16"))
    assert abs(pictures("half-float32")["1"] - pictures("exact")["1"]).mean() < 1


def test_what_was_downloaded_opens_when_the_hub_is_down(hub):
    write_rows("rows.jsonl", ["A dog."])
    draw = "wit_images rows.jsonl --models paper --steps 2"
    as_a_user(hub, f"{draw} --out up")
    shutil.rmtree("mindseye_cache", ignore_errors=True)
    hub.is_down = True
    as_a_user(hub, f"{draw} --out down")
    assert same_pictures(pictures("up"), pictures("down"))


def test_the_default_deberta_loads_from_the_hubs_conversion_if_its_format_is_the_old_one(hub, published):
    hub.root = Path("hub").resolve()
    for copy in (hub.root / m.DEBERTA, "converted", "forged"):
        shutil.copytree(published / m.DEBERTA, copy)
    tensors = torch.load(file := hub.root / m.DEBERTA / "pytorch_model.bin")
    torch.save(tensors, file, _use_new_zipfile_serialization=False)
    save_file(tensors, "converted/model.safetensors")
    save_file({key: tensor + 1 for key, tensor in tensors.items()}, "forged/model.safetensors")
    write_rows("rows.jsonl", [{"text": "a dog", "references": [text]} for text in ("the cat", "eels")])
    score = "metrics rows.jsonl --rows rows.jsonl --only bertscore --bertscore"
    run(f"{score} {published / m.DEBERTA} --out zipped.json")

    main = m.sha(m.DEBERTA.encode())
    hub.requests[m.DEBERTA] = [("someone", main, Path("forged")), ("SFconvertbot", m.sha(b"earlier"), Path("forged"))]
    with pytest.raises(AssertionError, match="the hub has no conversion of them"):
        as_a_user(hub, f"{score} {m.DEBERTA} --out none.json")
    hub.requests[m.DEBERTA].append(("SFconvertbot", main, Path("converted")))
    assert as_a_user(hub, f"{score} {m.DEBERTA} --out up.json")[1] == whole(m.DEBERTA)
    hub.is_down = True
    as_a_user(hub, f"{score} {m.DEBERTA} --out down.json")
    assert (
        stored("up.json")["scores"] == stored("down.json")["scores"] == pytest.approx(stored("zipped.json")["scores"])
    )

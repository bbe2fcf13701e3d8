"""Real processes: a kill, and two sharing the work."""

import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

from mindseye.networks.gill import IMG_KEY

import numpy as np
import pytest
import torch
from conftest import ROOT, lines, photograph, pictures, run, same_pictures, stored, write_rows


def script(command):
    stage, *arguments = shlex.split(command)
    return [ROOT / f"{stage}.py", *arguments]


def two_processes(*commands):
    """One after another in the same two processes, which saves importing PyTorch for each."""
    calls = "".join(f"run_script({words[0]!r}, {words[1:]!r})\n" for words in map(shlex.split, commands))
    Path("both.py").write_text(f"from mindseye.stage.cli import run_script\n{calls}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    subprocess.run([*launch, *(script(commands[0]) if len(commands) == 1 else ["both.py"])], check=True, timeout=300)


@pytest.fixture
def tune(model):
    write_rows("rows.jsonl", [{"text": f"row {i} " * (i + 1), "references": [str(i) * 3]} for i in range(7)])
    run(f"features rows.jsonl --captions --models pocket --renderer {model('sd')} --out t.npy")
    data = "rows.jsonl --targets t.npy --val rows.jsonl --val-targets t.npy"
    return f"wit_finetune {data} --llm {model('llama')} --precision float32 --device cpu --batch-size 3 --warmup 0"


def same_training(a, b):
    for name in ("val_l2", "val_recall_at_10"):
        assert stored(f"{a}.json")[name] == pytest.approx(stored(f"{b}.json")[name], rel=1e-4)
    torch.testing.assert_close(*(torch.load(path)["state_dict"][IMG_KEY] for path in (a, b)), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_killed_trainer_resumes(tune):
    command = f"{tune} --epochs 8 --save-every 0"
    with subprocess.Popen([sys.executable, *script(f"{command} --out killed.pt")]) as process:
        while not list(Path().glob(".killed.pt.resume-*")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert list(Path().glob(".killed.pt.resume-*")) and not Path("killed.pt").exists()
    run(f"{command} --out killed.pt")
    run(f"{command} --out unbroken.pt")
    same_training("killed.pt", "unbroken.pt")


@pytest.mark.slow
def test_two_processes_train_as_one_does(tune):
    run(f"{tune} --epochs 2 --out one.pt")  # batches of 3, 3 and 1: the second process gets one row, or none
    two_processes(f"{tune} --epochs 2 --out two.pt")
    same_training("one.pt", "two.pt")


@pytest.mark.slow
def test_two_processes_share_out_rows_with_the_result_of_one(tune, model):
    run(f"{tune} --epochs 1 --out g.pt")
    write_rows("rows.jsonl", [row | {"image": photograph(f"{i}.png", i)} for i, row in enumerate(lines("rows.jsonl"))])
    run(f"finetune rows.jsonl --task activitynet --tokens-out 8 --lm {model('gpt2')} --epochs 1 --out m")
    Path("photos").mkdir(), [photograph(f"photos/{i}.png", 20 + i) for i in range(5)]
    draw, clip = f"rows.jsonl --renderer {model('sd')} --steps 2 --precision float32", f"--clip {model('clip')}"
    encoder = f"--bertscore {model('deberta')} --bertscore-layer 1"
    commands = [
        f"render {draw} --out N/render",
        f"wit_images {draw} --llm {model('opt')} --out N/zero-shot",
        f"wit_images {draw} --method gill --gill g.pt --out N/gill",
        f"retrieve rows.jsonl --photos photos {clip} --precision float32 --out N/found",
        f"features rows.jsonl {clip} --out N/f.npy",
        "generate rows.jsonl --model m --decoding nucleus --out N/texts.jsonl",
        f"metrics N/texts.jsonl --rows rows.jsonl {encoder} --out N/texts.json",
        f"metrics N/render --rows rows.jsonl --models pocket {clip} {encoder} --sbert {model('deberta')} --out N/pictures.json",
    ]
    two_processes(*(f"{command} --batch-size 2 --device cpu".replace("N/", "two/") for command in commands))
    for command in commands:
        run(f"{command} --batch-size 2 --device cpu".replace("N/", "one/"))
    for folder in ("render", "zero-shot", "gill", "found"):
        assert lines(f"one/{folder}/index.jsonl") == lines(f"two/{folder}/index.jsonl")
        assert same_pictures(pictures(f"one/{folder}"), pictures(f"two/{folder}"))
    np.testing.assert_allclose(np.load("one/f.npy"), np.load("two/f.npy"), atol=1e-5)
    assert lines("one/texts.jsonl") == lines("two/texts.jsonl")
    for name in ("texts.json", "pictures.json"):
        assert stored(f"one/{name}")["scores"] == pytest.approx(stored(f"two/{name}")["scores"], abs=1e-5)
    for name in ("render/.work/pictures", ".texts.jsonl.work/texts", ".pictures.json.work/distances"):
        assert list(Path("two").glob(f"{name}-*.*-1.*")), "the second process did none of it"

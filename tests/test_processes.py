"""Real processes: a kill, and two sharing the work."""

import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

from mindseye.gill import IMG_KEY

import pytest
import torch
from conftest import ROOT, lines, pictures, run, same_pictures, stored, write_rows


def script(command):
    stage, *arguments = shlex.split(command)
    return [ROOT / f"{stage}.py", *arguments]


def two_processes(command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    subprocess.run([*launch, *script(command)], check=True, timeout=300)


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


def test_a_killed_trainer_resumes(tune):
    command = f"{tune} --epochs 8 --save-every 0"
    with subprocess.Popen([sys.executable, *script(f"{command} --out killed.pt")]) as process:
        while not Path(".killed.pt.resume").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert Path(".killed.pt.resume").exists() and not Path("killed.pt").exists()
    run(f"{command} --out killed.pt")
    run(f"{command} --out unbroken.pt")
    same_training("killed.pt", "unbroken.pt")


@pytest.mark.slow
def test_two_processes_train_as_one_does(tune):
    run(f"{tune} --epochs 2 --out one.pt")  # batches of 3, 3 and 1: the second process gets one row, or none
    two_processes(f"{tune} --epochs 2 --out two.pt")
    same_training("one.pt", "two.pt")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["render", "wit_images --llm {llm}", "wit_images --method gill --gill g.pt"])
def test_two_processes_draw_as_one_does(tune, model, stage):
    run(f"{tune} --epochs 1 --out g.pt")
    command = f"{stage.format(llm=model('opt'))} rows.jsonl --renderer {model('sd')} --steps 2 --precision float32 --device cpu"
    run(f"{command} --out one")
    two_processes(f"{command} --out two")
    assert lines("one/index.jsonl") == lines("two/index.jsonl") and same_pictures(pictures("one"), pictures("two"))
    assert Path("two/.drawn.1").stat().st_size

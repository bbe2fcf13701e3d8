"""Each released version is taken from git and run. Today's code must open what it stored, and lose none of it."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import render
from mindseye.models import hardware
from mindseye.networks.clip import Clip

import pytest
import torch
from conftest import ROOT, contents, every_stage, lines, refused, run, spy, write_rows


def run_release(commit, commands):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall("release", filter="data")
    script = ["import runpy, sys"]
    for stage, *arguments in map(shlex.split, commands):
        script += [f"sys.argv = {[stage, *arguments]}", f"runpy.run_path('release/{stage}.py', run_name='__main__')"]
    Path("release/every_stage.py").write_text("\n".join(script))
    subprocess.run([sys.executable, "release/every_stage.py"], check=True)


def later_stages_read(commands):
    run(commands["texts.jsonl"].replace("--out texts", "--precision float32 --out again"))
    run(commands["gill"].replace("--out gill", "--out again"))
    run(commands["model"].replace("--out model", "--out tuned"))
    assert lines("again.jsonl") == lines("texts.jsonl")
    run("report scores.json likeness.json --out r.html")
    assert Path("r.html").read_text().count("data:image/jpeg") >= 4


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["0067cb3", "9421a38"])
def test_outputs_from_before_0_3_are_read_and_never_replaced_without_a_word(commit, model, capsys):
    Path("upgraded").mkdir()
    os.chdir("upgraded")
    commands = every_stage(model)
    if commit == "0067cb3":  # it had no retrieve.py
        del commands["found"]
    run_release(commit, commands.values())
    before = contents(".")
    later_stages_read(commands)
    for name, command in commands.items():
        assert refused(f"{command} --keep").startswith(f"{name}: made before version 0.3.0")
    assert all(path.read_bytes() == content for path, content in before.items() if "/." not in f"/{path}")
    shutil.copytree(".", "../as-released", ignore=shutil.ignore_patterns("release"))

    shutil.rmtree("release")  # the changelog's way to keep them
    run_release("0f2d2c3", [f"{command} --keep" for command in commands.values()])
    for command in commands.values():
        capsys.readouterr()
        run(f"{command} --keep")
        assert "(kept from other code)" in capsys.readouterr().out, command

    os.chdir("../as-released")
    for name, command in commands.items():
        run(command)
        assert f"{name}: working again, since it was made before version 0.3.0" in capsys.readouterr().out


@pytest.mark.slow
def test_keep_spares_the_last_releases_outputs_and_nothing_that_has_changed(model, capsys, monkeypatch):
    Path("upgraded").mkdir()
    os.chdir("upgraded")
    commands = every_stage(model)
    run_release("0f2d2c3", commands.values())
    shutil.copytree(".", "../as-released", ignore=shutil.ignore_patterns("release"))
    before = {path: content for path, content in contents(".").items() if path.suffix != ".json"}
    renamed = [before.pop(path) for path in list(before) if re.search(r"\.(work|seen)/", str(path))]  # by --keep

    later_stages_read(commands)
    for command in commands.values():
        for flag in ("--keep", ""):
            capsys.readouterr()
            run(f"{command} {flag}")
            assert "(kept from other code)" in capsys.readouterr().out, command
    assert before.items() <= contents(".").items() and set(renamed) <= set(contents(".").values())

    calls = spy(monkeypatch, render, "draw")
    write_rows("rows.jsonl", [*lines("rows.jsonl"), {"id": "new", "text": "A fish"}])
    run(commands["pictures"])
    assert [call[1] for call in calls] == [["A fish"]]
    calls = spy(monkeypatch, Clip, "pixels")
    run(commands["features.npy"])
    assert [len(pixels) for _, pixels in calls] == [1]
    assert "features: on cpu, float32" in capsys.readouterr().out  # the new line is in its neighbours' precision
    run(commands["features.npy"])
    assert "up to date" in capsys.readouterr().out

    os.chdir("../as-released")
    for name, change, why in [
        ("scores.json", "--name mine", "--name, the run's name"),
        ("texts.jsonl", "--beams 2", "--beams, --decoding"),
        ("gill", "--seed 1", "--seed"),
        ("gill.pt", f"--llm {model('llama')}", "--llm"),
        ("pictures", "--steps 3", "--steps"),
        ("features.npy", "", "the content of the source input"),
        ("model", "", "the content of the features input"),
    ]:
        run(f"{commands[name]} {change} --keep")
        assert f"{name}: working again, since {why} changed" in capsys.readouterr().out


@pytest.mark.slow
def test_keep_spares_what_auto_made_on_another_machine(model, capsys, monkeypatch):
    commands = [command.replace("--precision float32", "") for command in every_stage(model).values()]
    commands[0] = commands[0].replace("pocket", "laptop")
    commands.append(f"features found --clip {model('clip')} --out copied.npy")
    run_release("0f2d2c3", commands)
    monkeypatch.setattr(hardware, "half_precision", lambda _: torch.float16)  # as on no CPU
    for flag in ("--keep", ""):
        for command in commands:
            run(f"{command} {flag}")
            assert "(kept from other code)" in capsys.readouterr().out, command

"""Each released version is taken from git and run. Today's code must open what it stored, and --keep must spare it."""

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
from conftest import ROOT, contents, every_stage, lines, run, spy, write_rows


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


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["0067cb3", "9421a38", "0f2d2c3"])
def test_keep_spares_a_releases_outputs_and_nothing_that_has_changed(commit, model, capsys, monkeypatch):
    Path("upgraded").mkdir()
    os.chdir("upgraded")
    commands = every_stage(model)
    if commit == "0067cb3":  # it had no retrieve.py
        del commands["found"]
    run_release(commit, commands.values())
    shutil.copytree(".", "../as-released", ignore=shutil.ignore_patterns("release"))
    before = {path: content for path, content in contents(".").items() if path.suffix != ".json"}
    renamed = [before.pop(path) for path in list(before) if re.search(r"\.(work|seen)/", str(path))]  # by --keep

    run(commands["texts.jsonl"].replace("--out texts", "--precision float32 --out again"))
    run(commands["gill"].replace("--out gill", "--out again"))
    assert lines("again.jsonl") == lines("texts.jsonl")
    for command in commands.values():
        for flag in ("--keep", ""):
            capsys.readouterr()
            run(f"{command} {flag}")
            assert "(kept from other code)" in capsys.readouterr().out, command
    assert before.items() <= contents(".").items() and set(renamed) <= set(contents(".").values())
    run("report scores.json likeness.json --out r.html")
    assert Path("r.html").read_text().count("data:image/jpeg") >= 4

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
        ("scores.json", "--name mine", "--name"),
        ("texts.jsonl", "--beams 2", "--beams"),
        ("gill", "--seed 1", "--seed"),
        ("gill.pt", f"--llm {model('llama')}", "--llm"),
        ("pictures", "--steps 3", "--steps"),
        ("features.npy", "", "the content of the source input"),
        ("model", "", "the content of the features input"),
    ]:
        run(f"{commands[name]} {change} --keep")
        if commit == "0f2d2c3":  # its records also tell what follows from a flag
            why = {"--name": "--name, the run's name", "--beams": "--beams, --decoding"}.get(why, why)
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

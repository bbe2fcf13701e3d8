"""Each released version is taken from git and run. Today's code must open what it stored, and --keep must spare it."""

import io
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import render
from mindseye.networks.clip import Clip

import pytest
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
@pytest.mark.parametrize("commit", ["0067cb3", "9421a38"])
def test_keep_spares_a_releases_outputs_and_nothing_that_has_changed(commit, model, capsys, monkeypatch):
    Path("upgraded").mkdir()
    os.chdir("upgraded")
    commands = every_stage(model)
    if commit == "0067cb3":  # it had no retrieve.py
        del commands["found"]
    run_release(commit, commands.values())
    shutil.copytree(".", "../as-released", ignore=shutil.ignore_patterns("release"))
    before = {path: content for path, content in contents(".").items() if path.suffix != ".json"}

    run(commands["texts.jsonl"].replace("--out texts", "--precision float32 --out again"))
    run(commands["gill"].replace("--out gill", "--out again"))
    assert lines("again.jsonl") == lines("texts.jsonl")
    for command in commands.values():
        for flag in ("--keep", ""):
            capsys.readouterr()
            run(f"{command} {flag}")
            assert "(kept from other code)" in capsys.readouterr().out, command
    assert before.items() <= contents(".").items()
    run("report scores.json likeness.json --out r.html")
    assert Path("r.html").read_text().count("data:image/jpeg") >= 4

    calls = spy(monkeypatch, render, "draw")
    write_rows("rows.jsonl", [*lines("rows.jsonl"), {"id": "new", "text": "A fish"}])
    run(commands["pictures"])
    assert [call[1] for call in calls] == [["A fish"]]
    calls = spy(monkeypatch, Clip, "pixels")
    run(commands["features.npy"])
    assert [len(pixels) for _, pixels in calls] == [1]
    run(commands["features.npy"])  # the new line is in its neighbours' precision, and so is any later one
    assert capsys.readouterr().out.count("features: on cpu, float32") == 2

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
        assert f"{name}: working again, since {why} changed" in capsys.readouterr().out

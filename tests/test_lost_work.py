"""No finished work is lost, to Ctrl-C, a full disk, a slip of the finger or a second run."""

import errno
import shutil
from pathlib import Path

import finetune
import render
from mindseye.formats import files, records
from mindseye.networks.clip import Clip

import numpy as np
import pytest
from conftest import edit_script, interrupt, lines, photograph, pictures, refused, run, spy, stored, write_rows

FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def encode(model):
    write_rows("rows.jsonl", [{"text": "", "image": photograph(f"{i}.png", i)} for i in range(4)])
    return f"features rows.jsonl --clip {model('clip')} --batch-size 1 --out f.npy"


@pytest.mark.parametrize("error", [KeyboardInterrupt, FULL])
@pytest.mark.parametrize(("owner", "name"), [(records, "content"), (records, "write"), (Path, "replace")])
def test_a_fault_while_an_array_is_finished_costs_no_line(encode, monkeypatch, owner, name, error):
    run(encode.replace("f.npy", "unbroken.npy"))
    calls = spy(monkeypatch, Clip, "pixels")
    interrupt(monkeypatch, owner, name, 3 if name == "replace" else 1, error)
    with pytest.raises(SystemExit):
        run(encode)
    run(encode)
    assert len(calls) == 4 and np.array_equal(np.load("f.npy"), np.load("unbroken.npy"))


def test_an_edited_row_costs_an_unfinished_array_that_row_alone(encode, monkeypatch):
    calls = interrupt(monkeypatch, Clip, "pixels", 4)
    with pytest.raises(SystemExit):
        run(encode)
    photograph("0.png", 99)
    write_rows("rows.jsonl", lines("rows.jsonl")[::-1])
    run(encode)
    assert len(calls) == 4 + 2 and not list(Path(".f.npy.work").glob("lines-*"))
    run(encode.replace("f.npy", "unbroken.npy"))
    assert np.array_equal(np.load("f.npy"), np.load("unbroken.npy"))


ROWS = [{"id": word, "text": f"a {word}"} for word in ("dog", "cat", "fish")]


@pytest.fixture
def draw(model):
    write_rows("rows.jsonl", ROWS)
    write_rows("few.jsonl", ROWS[:1])
    return f"--renderer {model('sd')} --steps 2 --precision float32 --out p"


def pngs():
    return {path.name: path.read_bytes() for path in Path("p").glob("*.png")}


@pytest.mark.parametrize("stage", ["render", "wit_images --method truncate", "retrieve"])
def test_a_run_on_a_few_rows_leaves_the_others_pictures(draw, model, monkeypatch, stage):
    if stage == "retrieve":
        Path("photos").mkdir(), [photograph(f"photos/{i}.png", i) for i in range(3)]
        draw = f"--photos photos --once --clip {model('clip')} --out p"
    run(f"{stage} rows.jsonl {draw}")
    before, index = pngs(), lines("p/index.jsonl")
    run(f"{stage} few.jsonl {draw}")
    assert len(lines("p/index.jsonl")) == 1 and {row["file"] for row in index[1:]} <= pngs().keys()
    monkeypatch.setattr("mindseye.stage.folder.Folder.add", None)
    run(f"{stage} rows.jsonl {draw}")
    assert pngs() == before and lines("p/index.jsonl") == index


def test_a_mistyped_seed_costs_no_picture(draw, monkeypatch):
    run(f"render rows.jsonl {draw}")
    before = pngs()
    run(f"render rows.jsonl {draw} --seed 9")
    assert len(pngs()) == 3 and not pngs().keys() & before.keys()
    monkeypatch.setattr(render, "draw", None)
    run(f"render rows.jsonl {draw}")
    assert pngs() == before


@pytest.mark.parametrize("left", [0, 200])
def test_an_emptied_or_cut_picture_is_drawn_again(draw, monkeypatch, left):
    run(command := f"render rows.jsonl {draw}")
    file, calls = Path("p", lines("p/index.jsonl")[1]["file"]), spy(monkeypatch, render, "draw")
    file.write_bytes(file.read_bytes()[:left])
    run(command)
    assert [call[1] for call in calls] == [["a cat"]] and len(pictures("p")) == 3


def test_a_folder_copied_without_its_hidden_files_keeps_its_pictures(draw, monkeypatch):
    run(f"render few.jsonl {draw}")
    shutil.rmtree("p/.work")
    calls = spy(monkeypatch, render, "draw")
    run(f"render rows.jsonl {draw}")
    assert [call[1] for call in calls] == [["a cat", "a fish"]]


@pytest.fixture
def stopped(model, monkeypatch):
    """A trainer's command, stopped after three of its five steps; and the steps so far."""
    write_rows("rows.jsonl", [{"text": "a", "references": ["b."]}])
    command = f"finetune rows.jsonl --task custom --lm {model('gpt2')} --epochs 5 --save-every 0 --out m"
    calls = interrupt(monkeypatch, finetune.Steps, "log", 4)
    with pytest.raises(SystemExit):
        run(command)
    return command, calls


def test_a_mistyped_seed_leaves_a_trainers_progress(stopped, capsys):
    command, calls = stopped
    run(f"{command} --seed 14")
    assert "holds an unfinished run with other" in capsys.readouterr().out
    run(command)
    assert len(calls) == 4 + 5 + 2 and not list(Path().glob(".m.resume*"))


@pytest.mark.parametrize(("flag", "steps"), [("", 5), ("--keep", 2)])
def test_after_an_edit_a_trainer_resumes_only_with_keep(stopped, capsys, flag, steps):
    command, calls = stopped
    edit_script("finetune", "weight_decay=0.01", "weight_decay=0.02")
    run(f"{command} {flag}")
    assert len(calls) == 4 + steps and stored("m/record.json")["kept"] == bool(flag)
    assert ("To do: 5 steps" in capsys.readouterr().out) != bool(flag)


def test_two_runs_share_a_lock_whatever_their_cache(draw, monkeypatch, tmp_path):
    with files.locked(Path("p")):
        monkeypatch.setenv("MINDSEYE_CACHE", str(tmp_path / "other"))
        assert refused(f"render rows.jsonl {draw}") == "p: another run is writing it"

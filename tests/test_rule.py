"""The rule: an output is made again when its inputs' content, models, options or imported files have changed."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import render
from mindseye.__main__ import STAGES
from mindseye.models import hardware, load, presets
from mindseye.stage import code
from mindseye.stage.cache import Cache

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    contents,
    edit,
    edit_script,
    every_stage,
    interrupt,
    lines,
    photograph,
    pictures,
    run,
    spy,
    stored,
    write_rows,
)

TRAINERS = {"pretrain_mapper", "finetune", "wit_finetune"}
WORKERS = set(STAGES) - {
    "illustrate",
    "imagine",
    "report",
}  # the first two run other stages; a report is always written


@pytest.mark.parametrize(
    ("file", "redone"),
    [
        ("finetune.py", {"finetune"}),
        ("pretrain_mapper.py", {"pretrain_mapper"}),
        ("wit_finetune.py", {"wit_finetune"}),
        ("mindseye/stage/steps.py", TRAINERS),
        ("mindseye/models/schedules.py", TRAINERS),
        ("mindseye/networks/inlg.py", {"pretrain_mapper", "finetune", "generate"}),
        ("mindseye/networks/tasks.py", {"pretrain_mapper", "finetune", "generate"}),
        ("mindseye/networks/gill.py", {"wit_finetune", "wit_images"}),
        ("mindseye/networks/scene.py", {"wit_images"}),
        ("mindseye/networks/scorers.py", {"metrics"}),
        ("mindseye/stage/scoring.py", {"metrics"}),
        ("mindseye/stage/drawing.py", {"render", "wit_images"}),
        ("mindseye/networks/ofa.py", {"render", "wit_images"}),  # imported lazily
        ("mindseye/formats/rows.py", WORKERS),
        ("mindseye/articles/pictures.py", set()),
    ],
)
def test_which_edit_redoes_which_stage(file, redone):
    assert {stage for stage in WORKERS if file in code.imported_by(ROOT / f"{stage}.py")} == redone


def saved_long_ago(*files):
    for file in files:
        os.utime(file, (1, 1))


def test_a_users_modules_count_and_their_comments_do_not():
    Path("mine").mkdir()
    Path("script.py").write_text("import json\ndef f():\n    from mine.a import x\n")
    Path("mine/a.py").write_text("from . import b\nx = 1\n")
    Path("mine/b.py").write_text("y = 1\n")
    Path("unused.py").write_text("z = 1\n")

    def digests():
        saved_long_ago(*Path().rglob("*.py"))
        return code.imported_by(Path("script.py"))

    before = digests()
    assert list(before) == ["mine/a.py", "mine/b.py", "script.py"]
    Path("mine/b.py").write_text('"""About y."""\n\ny = (1)  # one\n')
    assert digests() == before
    Path("mine/b.py").write_text("y = 2\n")
    assert digests() != before


def test_a_file_saved_during_a_run_does_not_pass_for_the_code_that_ran():
    Path("script.py").write_text("x = 1\n")
    during = code.imported_by(Path("script.py"))
    saved_long_ago("script.py")
    assert code.imported_by(Path("script.py")) != during


@pytest.fixture
def draw(model):
    write_rows("rows.jsonl", ["a dog", "a cat"])
    return f"render rows.jsonl --renderer {model('sd')} --steps 2 --precision float32 --out p"


def test_a_flag_counts_however_it_is_read(draw):
    edit_script("render", "    keep: flag.Keep = False\n", '    keep: flag.Keep = False\n    mood: str = ""\n')
    edit_script("render", "prompt=row.text,", "prompt=(lambda opts: opts.mood)(options) + row.text,")
    run(draw)
    before = pictures("p")["1"]
    run(f"{draw} --mood sad --keep")
    assert (pictures("p")["1"] != before).any()


def test_a_model_counts_by_its_own_files_wherever_they_lie(draw, model, capsys):
    shutil.copytree(model("sd"), "first")
    run(f"{draw} --renderer ./first")
    before = pictures("p")["1"]
    Path("first/README.md").write_text("Mine.")
    Path("first").rename("moved")
    Path("moved/unet").rename("elsewhere")
    Path("moved/unet").symlink_to(Path("elsewhere").resolve())
    run(f"{draw} --renderer ./moved")
    assert "up to date" in capsys.readouterr().out
    assert stored("p/record.json")["models"]["renderer"]["name"].endswith("moved")

    shutil.copytree(model("sd-2") / "unet", "elsewhere", dirs_exist_ok=True)
    run(f"{draw} --renderer ./moved --keep")
    assert "since --renderer changed" in capsys.readouterr().out and (pictures("p")["1"] != before).any()


@pytest.fixture
def made(model):
    """Each stage's command, already run."""
    for command in (commands := every_stage(model)).values():
        run(command)
    return commands


def said(capsys, command):
    capsys.readouterr()
    run(command)
    return capsys.readouterr().out


def test_defaults_spelt_out_and_unused_settings_make_no_work(made, monkeypatch, capsys):
    monkeypatch.setitem(presets.TABLES["paper"]["finetune"], "epochs", 3)
    for name, flags in {
        "pictures": "--guidance 7.5 --size 16x16 --best-of 1 --models pocket --batch-size 1",
        "zero-shot": "--llm-format plain --max-tokens 2048",
        "mapper.pt": "--rate 8e-4 --tune-lm False --batch-size 16",
        "model": "--contrastive 1 --switch 0 --tokens-in 100 --warmup 5 --models pocket",
        "gill.pt": "--max-tokens 128 --rate 0.001",
        "texts.jsonl": "--decoding greedy",
        "scores.json": "--also rep_2",
    }.items():
        assert f"{name} is up to date" in said(capsys, f"{made[name]} {flags}")
    monkeypatch.setitem(presets.TABLES["pocket"]["finetune"], "rate", 0.5)
    assert "since --rate changed" in said(capsys, made["model"])
    assert "up to date" in said(capsys, made["mapper.pt"])


def on_a_machine_with(monkeypatch, dtype):
    monkeypatch.setattr(hardware, "half_precision", lambda _: dtype)


def test_auto_is_up_to_date_on_another_machine_and_never_mixes_precisions(model, monkeypatch, capsys):
    commands = {out: command.replace("--precision float32", "") for out, command in every_stage(model).items()}
    run(commands.pop("rows.jsonl").replace("pocket", "laptop"))
    on_a_machine_with(monkeypatch, torch.bfloat16)
    for command in commands.values():
        run(command)
    on_a_machine_with(monkeypatch, torch.float32)
    for name, command in commands.items():
        assert f"{name} is up to date" in said(capsys, command)

    Path("pictures", lines("pictures/index.jsonl")[0]["file"]).unlink()
    assert "since the precision, --precision changed. To do: 2 of 2" in said(capsys, commands["pictures"])
    write_rows("rows.jsonl", [*lines("rows.jsonl"), {"id": "new", "text": "A fish", "image": "0.png"}])
    assert "the precision" in (line := said(capsys, commands["zero-shot"])) and "3 drawn now" in line


def test_an_array_is_not_added_to_in_another_precision(model, monkeypatch):
    rows = [{"text": "", "image": photograph(f"{i}.png", i)} for i in range(3)]
    encode = f"features rows.jsonl --clip {model('clip')}"
    on_a_machine_with(monkeypatch, torch.bfloat16)
    write_rows("rows.jsonl", rows[:2])
    run(f"{encode} --out f.npy")
    in_half = np.load("f.npy")
    on_a_machine_with(monkeypatch, torch.float32)
    write_rows("rows.jsonl", rows)
    run(f"{encode} --out f.npy"), run(f"{encode} --precision float32 --out exact.npy")
    assert np.array_equal(np.load("f.npy"), np.load("exact.npy")) and (np.load("f.npy")[:2] != in_half).any()


def test_the_precision_that_is_asked_for_counts(model, monkeypatch, capsys):
    write_rows("rows.jsonl", [{"text": "", "image": photograph("0.png", 0)}])
    on_a_machine_with(monkeypatch, torch.bfloat16)
    run(encode := f"features rows.jsonl --clip {model('clip')} --models pocket --out f.npy")
    assert "up to date" in said(capsys, f"{encode} --precision float32")
    assert "up to date" in said(capsys, encode)
    monkeypatch.setitem(presets.PRESETS, "pocket", replace(presets.POCKET, float32=False))
    assert "since the precision changed" in said(capsys, encode)
    assert "since the precision changed" in said(capsys, f"{encode} --precision float32")


def test_what_was_looked_up_is_asked_again_of_another_model_or_other_code(model, monkeypatch, capsys):
    write_rows("rows.jsonl", ["a dog"])
    run(f"render rows.jsonl --renderer {model('lcm')} --steps 2 --out p")
    assert "--guidance 7.5" in said(capsys, draw := f"render rows.jsonl --renderer {model('sd')} --steps 2 --out p")
    monkeypatch.setattr(load, "own_sampling", lambda _: {"guidance_scale": 3})
    edit_package(monkeypatch)
    assert "--guidance 3 " in said(capsys, draw)


def edit_package(monkeypatch):
    """As if a file that every stage imports had been edited."""
    real = code.imported_by
    monkeypatch.setattr(code, "imported_by", lambda script: real(script) | {"mindseye/formats/rows.py": "edited"})


def test_keep_counts_every_stages_work_as_todays_from_then_on(made, monkeypatch, capsys):
    def outputs():
        return {path: content for path, content in contents(".").items() if path.suffix in (".png", ".npy", ".pt")}

    before = outputs()
    edit_package(monkeypatch)
    for flag in ("--keep", ""):
        for name, command in made.items():
            assert "(kept from other code)" in said(capsys, f"{command} {flag}"), command
            assert stored(f"{name}/record.json" if Path(name).is_dir() else f"{name}.json")["kept"]
    assert outputs() == before
    run("report scores.json --out r.html --keep")


def test_without_keep_every_stage_says_why_and_how_much(made, monkeypatch, capsys):
    edit_package(monkeypatch)
    for name, command in made.items():
        (line,) = [line for line in said(capsys, command).splitlines() if "working again" in line]
        assert line.startswith(f"{name}: working again, since mindseye/formats/rows.py changed. To do: ")
        assert "--keep" in line and not stored(f"{name}/record.json" if Path(name).is_dir() else f"{name}.json")["kept"]


def test_ctrl_c_at_that_line_loses_nothing_and_keep_still_counts_new_rows(draw, monkeypatch, capsys):
    run(draw)
    before = contents("p")
    edit_package(monkeypatch)
    calls = interrupt(monkeypatch, render, "draw", 1)
    with pytest.raises(SystemExit):
        run(draw)
    assert "To do: 2 of 2 pictures" in capsys.readouterr().out and contents("p") == before

    write_rows("rows.jsonl", ["a dog", "a fish"])
    assert "since the content of the rows input changed. To do: 1 of 2" in said(capsys, f"{draw} --keep")
    assert calls[-1][1] == ["a fish"] and stored("p/record.json")["kept"]
    run(f"{draw} --keep --seed 1")
    assert calls[-1][1] == ["a dog", "a fish"] and not stored("p/record.json")["kept"]


def test_keep_spares_an_unfinished_run_and_undoing_an_edit_costs_nothing(draw, monkeypatch):
    calls = interrupt(monkeypatch, render, "draw", 2)
    with pytest.raises(SystemExit):
        run(f"{draw} --batch-size 1")
    with monkeypatch.context() as edited:
        edit_package(edited)
        run(f"{draw} --keep")
        assert calls[-1][1] == ["a cat"]
    run(draw)
    calls = spy(monkeypatch, render, "draw")
    edit_package(monkeypatch)
    run(draw)
    assert not calls


def doubled(batches, factor):
    STARTED.append(factor)
    for batch in batches:
        yield [factor * item for item in batch]


STARTED = []


def test_the_arguments_of_each_are_its_key():
    each = Cache(Path("work"), "code", lambda *_: None).each
    assert each(doubled, [3, 1, 3], 2) == [6, 2, 6] and each(doubled, [1], 2) == [2] and each(doubled, [1], 5) == [5]
    assert STARTED == [2, 5]
    for work, given in ((lambda batches, _: batches, 2), (doubled, object()), (doubled, Path())):
        with pytest.raises(TypeError):
            each(work, [1], given)


@pytest.mark.slow
def test_real_edits_to_the_package_take_effect(draw):
    shutil.copytree(ROOT / "mindseye", "mindseye", ignore=shutil.ignore_patterns("__pycache__"))
    write_rows("mine.jsonl", ["a a a"] * 2)
    for stage in ("render", "metrics"):
        shutil.copy(ROOT / f"{stage}.py", ".")

    def python(command):
        subprocess.run([sys.executable, "-B", *command.replace(" ", ".py ", 1).split()], check=True)

    python(draw)
    first = pictures("p")["1"]
    edit("mindseye/networks/renderer.py", "(pixels * 255)", "(255 - pixels * 255)")
    python(draw)
    assert abs(pictures("p")["1"] - (255 - first)).max() <= 1
    edit(
        "mindseye/formats/rows.py",
        "def row_seed(seed: int, id: str) -> int:\n",
        "def row_seed(seed, id):\n    return 7\n",
    )
    python(draw)
    assert '"seed": 7,' in Path("p/index.jsonl").read_text()

    python(score := "metrics mine.jsonl --rows rows.jsonl --only rep_2 --out s.json")
    edit("mindseye/stage/scoring.py", "fmean(present)", "sum(present)")
    python(score)
    assert stored("s.json")["scores"] == {"rep_2": 1.0}

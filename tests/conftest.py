import functools
import gc
import importlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from mindseye.stage import cli

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

ROOT = Path(__file__).parent.parent
HARD = ROOT / "tests/data/hard"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["MINDSEYE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared():
    folder = (ROOT / os.environ.get("MINDSEYE_SHARED", "../shared")).resolve()
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"no {folder}; MINDSEYE_SHARED names the folder of real samples"
        )
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """model("gpt2") is the folder of a tiny GPT-2."""

    @functools.cache
    def folder(name):
        import tiny

        tiny.build(out := tmp_path_factory.mktemp("models") / name, name)
        gc.freeze()  # a stage collects garbage after each model, and need not look through the libraries every time
        return out

    yield folder
    gc.unfreeze()  # or triton reports leaks at exit


def run(command):
    """A stage's command line, in this process, to save the seconds that importing takes."""
    stage, *arguments = shlex.split(command)
    argv, sys.argv = sys.argv, [f"{stage}.py", *arguments]
    try:
        if Path(f"{stage}.py").exists():  # a student's copy
            runpy.run_path(str(Path(f"{stage}.py").resolve()), run_name="__main__")
        else:
            script = importlib.import_module(stage)
            cli.run(script.Options, script.main)
    finally:
        sys.argv = argv


def commands_of(script, *arguments, **variables):
    """What a recipe would run. Nothing in it depends on what the stages write."""
    record = {"BASH_FUNC_python%%": '() { printf "%s\\t" "$@" >> commands; echo >> commands; }'}
    settings = os.environ | record | {"OUT": "out", "MODELS": "paper"} | {k: str(v) for k, v in variables.items()}
    subprocess.run(["bash", ROOT / "recipes" / script, *arguments], env=settings, check=True)
    calls = [line.split("\t")[:-1] for line in Path("commands").read_text().splitlines()]
    Path("commands").unlink()
    return [shlex.join([Path(stage).stem, *flags]) for stage, *flags in calls if stage != "-c"]


def edit(path, old, new):
    text = Path(path).read_text("utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new, 1), "utf-8")


def edit_script(stage, old, new):
    """From now on `run` runs a copy of the script, with this change."""
    copy = Path(f"{stage}.py")
    if not copy.exists():
        copy.write_bytes((ROOT / copy).read_bytes())
    edit(copy, old, new)
    os.utime(copy, (1, 1))  # as if it had been saved before Python started


def words(path):
    """What a page shows."""
    return " ".join(re.sub(r"<[^>]+>", " ", Path(path).read_text("utf-8")).split())


def real_clip():
    """OpenAI's, or the test is skipped with the reason."""
    from mindseye.console import Refusal
    from mindseye.models import sources

    try:
        return sources.find_clip("ViT-B-32")
    except Refusal as refusal:
        pytest.skip(str(refusal))


def refused(command):
    """The one line with which a command gives up."""
    with pytest.raises(SystemExit) as stop:
        run(command)
    assert isinstance(stop.value.code, str) and "\n" not in stop.value.code
    return stop.value.code


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def stored(path):
    return json.loads(Path(path).read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def pictures(folder):
    return {
        row["id"]: np.array(Image.open(Path(folder) / row["file"])).astype(int)
        for row in lines(f"{folder}/index.jsonl")
    }


def same_pictures(a, b):
    return all(np.abs(picture - b[id]).max() <= 1 for id, picture in a.items())


def photograph(path, seed, size=(48, 40)):
    colours = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    Image.fromarray(colours).resize(size).save(path)
    return str(path)


def interrupt(monkeypatch, owner, name, call, error=KeyboardInterrupt):
    """Make the `call`th call of owner.name raise, as Ctrl-C would. Returns the list of calls so far."""
    real, calls = getattr(owner, name), []

    def wrapper(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == call:
            raise error
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def spy(monkeypatch, owner, name):
    return interrupt(monkeypatch, owner, name, call=0)


def every_stage(model):
    """Writes small inputs. Returns a command for each kind of output, in order, that the released versions take too."""
    Path("photos").mkdir()
    rows = [{"text": f"A {word}", "references": [f"{word} sleeps."]} for word in ("dog", "cat")]
    write_rows("source.jsonl", [row | {"image": photograph(f"{i}.png", i)} for i, row in enumerate(rows)])
    for i in range(3):
        photograph(f"photos/{i}.png", 10 + i)
    exact = "--precision float32"
    draw, train = f"rows.jsonl --renderer {model('sd')} --steps 2 {exact}", f"--epochs 1 {exact}"
    writer, clip = f"--task activitynet --features features.npy --lm {model('gpt2')} {train}", f"--clip {model('clip')}"
    commands = {
        "rows.jsonl": "prepare table source.jsonl --models pocket",
        "pictures": f"render {draw}",
        "zero-shot": f"wit_images {draw} --llm {model('opt')}",
        "found": f"retrieve rows.jsonl --photos photos {clip} {exact}",
        "features.npy": f"features pictures {clip}",
        "targets.npy": f"features rows.jsonl --captions --renderer {model('sd')}",
        "mapper.pt": f"pretrain_mapper rows.jsonl --val rows.jsonl --val-features features.npy {writer}",
        "model": f"finetune rows.jsonl --mapper mapper.pt {writer}",
        "gill.pt": f"wit_finetune rows.jsonl --targets targets.npy --val rows.jsonl --val-targets targets.npy --llm {model('opt')} {train}",
        "gill": f"wit_images {draw} --method gill --gill gill.pt",
        "texts.jsonl": "generate rows.jsonl --model model --features features.npy",
        "scores.json": "metrics texts.jsonl --rows rows.jsonl --only rep_2 distinct_2_chars",
        "likeness.json": f"metrics pictures --rows rows.jsonl --only clip_sim {clip}",
    }
    return {out: f"{command} --out {out}" for out, command in commands.items()}

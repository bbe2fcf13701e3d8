"""From `make` to a stage's last line: what is installed, what is imported, and what is printed."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from mindseye.__main__ import STAGES
from mindseye.models import checkpoints
from mindseye.networks.gill import GILL

import pytest
from conftest import ROOT, edit, every_stage, photograph, run, stored, write_rows

WITHOUT_TORCH = """
import json, sys
from mindseye.stage.cli import run_script
for stage, *arguments in json.loads(sys.argv[1]):
    try:
        run_script(stage, arguments)
    except SystemExit as stop:
        print("exit:", stop.code)
    assert "torch" not in sys.modules, (stage, arguments)
"""


def without_torch(commands):
    """What they say, on a machine with an empty cache."""
    driver = [sys.executable, "-c", WITHOUT_TORCH, json.dumps([shlex.split(command) for command in commands])]
    done = subprocess.run(driver, env=os.environ | {"MINDSEYE_CACHE": "empty"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_and_a_refused_flag_do_not_import_torch():
    assert without_torch(f"{stage} --help" for stage in STAGES).count("exit: 0") == len(STAGES)
    write_rows("rows.jsonl", [{"text": "a", "references": ["b"]}])
    refusals = {
        "render rows.jsonl --out p --colour red": "exit: 2",
        "render rows.jsonl --out p --steps 0": "--steps 0: must be",
        "render rows.jsonl --out p --size 3": "--size 3: expected",
        "wit_images rows.jsonl --out p --method gill": "go together",
        "finetune rows.jsonl --out m --task custom --switch 1": "need --features",
        "generate rows.jsonl --out t --model m --decoding greedy --beams 2": "--beams is for",
        "features rows.jsonl --out f.npy --captions --renderer ./none": "no such folder",
        "metrics rows.jsonl --rows rows.jsonl --out s.json --only beauty": "--only beauty",
    }
    said = without_torch(refusals)
    assert [refusal for refusal in refusals.values() if refusal not in said] == []


def test_an_unchanged_stage_does_not_import_torch(model):
    commands = [command.replace("--precision float32", "") for command in every_stage(model).values()]
    commands[0] = commands[0].replace("pocket", "laptop")  # where `auto` depends on the machine
    checkpoints.write(GILL(32, 77, 32, width=16, layers=1).stored(), Path("released.pt"))
    draw = f"wit_images rows.jsonl --renderer {model('lcm')} --llm {model('opt')}"
    commands += [  # each has a default that only a library knows
        f"{draw} --size 24x24 --llm-format plain --out sized",
        f"{draw} --method gill --gill released.pt --out released",
        f"features found --clip {model('clip')} --out copied.npy",
        f"metrics texts.jsonl --rows rows.jsonl --only bertscore --bertscore {model('deberta')} --bertscore-layer 1 --out b.json",
    ]
    for command in commands:
        run(command)
    said = without_torch([*commands, "report scores.json --out r.html"])
    assert said.count("is up to date") == len(commands) - 1 and "exit" not in said  # prepare.py always reads


def copy_checkout():
    shutil.copytree(ROOT / "mindseye", "mindseye", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "metrics.py", ".")


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["before", "after"])
def test_the_record_never_passes_a_lazily_imported_edit_for_the_old_code(edited):
    copy_checkout()
    write_rows("rows.jsonl", [{"text": text, "references": [text]} for text in ("a dog runs", "the cat sleeps")])
    save = '    exec(Path("edit.py").read_text())\n'
    check = "    if pairs.up_to_date():\n        return\n"
    edit("metrics.py", check, save + check if edited == "before" else check + save)
    scores = Path("mindseye/networks/corpus_scores.py")
    original = scores.read_text()
    Path("edit.py").write_text(f"Path('{scores}').write_text({original.replace('float(overall),', '-1.0,')!r})")
    command = [sys.executable, "-B", "metrics.py", "rows.jsonl", "--rows=rows.jsonl", "--only=cider", "--out=s.json"]
    subprocess.run(command, check=True)
    assert (stored("s.json")["scores"]["cider"] == -1) == (edited == "before")

    scores.write_text(original), Path("edit.py").write_text("")
    again = subprocess.run(command, check=True, capture_output=True, text=True)
    assert stored("s.json")["scores"]["cider"] > 0 and ("up to date" in again.stdout) == (edited == "after")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["inlg.sh custom", "wit.sh"])
def test_a_recipe_prints_nothing_on_stderr(model, recipe):
    """Typed as in the README: by a relative path, beside .venv."""
    for path in [*ROOT.glob("*.py"), ROOT / "mindseye"]:
        Path(path.name).symlink_to(path)
    shutil.copytree(ROOT / "recipes", "recipes")
    Path(".venv").symlink_to(sys.prefix)
    rows = [{"text": f"Text {i}.", "references": [f"A {i}."], "image": photograph(f"{i}.png", i)} for i in range(4)]
    for split in ("train", "val", "test"):
        write_rows(f"{split}.jsonl", rows)
    clip, sd, lm = f"--clip {model('clip')}", f"--renderer {model('sd')}", f"--lm {model('gpt2')} --epochs 1"
    if recipe == "wit.sh":
        given = {"DATA": ".", "LLMS": str(model("opt")), "EXTRAS": "", "ENCODE": sd, "TUNE": "--epochs 1"}
        given["SCORE"] = f"{clip} --only clip_sim lpips"
    else:
        given = dict.fromkeys(["TRAIN", "TEST", "CAPTIONS"], "train.jsonl") | {"CAPTION_SET": "table", "IMAGES": "."}
        given |= {"FRACTION": "1", "HOLD_OUT": "2", "RUNS": "contrastive", "ENCODE": clip, "PRETRAIN": lm}
        given |= {"TUNE": f"{lm} --tokens-in 8 --tokens-out 8", "SCORE": "--only cider coverage"}
    settings = os.environ | given | {"DRAW": f"{sd} --steps 2", "OUT": "out"}
    done = subprocess.run(f"recipes/{recipe}".split(), env=settings, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and Path("out/report.html").exists()


def pretend_python(path, minor):
    """It answers the Makefile's question, makes a .venv of its own kind, and notes what pip is asked."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"""#!/bin/sh
case "$1 $2" in
  "-m venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python; touch .venv/bin/pip ;;
  "-m pip") echo "pip of 3.{minor}" ;;
  *) exec {sys.executable} -c "import sys; sys.version_info = (3, {minor}); $2" ;;
esac
""")
    Path(path).chmod(0o755)


def make(*arguments):
    settings = {key: value for key, value in os.environ.items() if not key.startswith("MAKE")}
    return subprocess.run(["make", "--silent", *arguments], env=settings, capture_output=True, text=True)


def test_make_installs_once_and_replaces_an_older_pythons_venv():
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, ".")
    Path("recipes").mkdir()
    for name in ("inlg", "wit"):
        Path(f"recipes/{name}.sh").write_text(f'#!/bin/sh\necho {name} "$@"')
        Path(f"recipes/{name}.sh").chmod(0o755)
    pretend_python("old", 14), pretend_python("new", 15)
    assert make("inlg", "PYTHON=./new").stdout == "pip of 3.15\ninlg activitynet\n"
    assert make("wit", "PYTHON=./old").stdout == "wit\n"  # it has what it needs

    pretend_python(".venv/bin/python", 14)
    refused = make("wit", "PYTHON=./old")
    assert refused.returncode and "needs Python 3.15" in refused.stderr and Path(".venv/installed").exists()
    replacing, *rest = make("wit", "PYTHON=./new").stdout.splitlines()
    assert "Replacing .venv" in replacing and rest == ["pip of 3.15", "wit"]

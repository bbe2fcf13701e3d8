import ast
import graphlib
import subprocess
import sys
import tomllib

from mindseye.__main__ import STAGES

import pytest
from conftest import ROOT, run

LAYERS = ["console", "formats", "pocket", "models", "networks", "pages", "stage", "datasets", "articles"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (start + alias.name for alias in node.names)


def packages(path):
    return {name.removeprefix("mindseye.").partition(".")[0] for name in imported(path)}


def test_stages_meet_only_through_files_and_no_lesson_needs_the_writers_tool():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("mindseye/**/*.py")]:
        assert not packages(path) & set(STAGES), path
    assert [path.name for path in ROOT.glob("*.py") if "articles" in packages(path)] == ["illustrate.py"]


def test_imports_run_one_way():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("mindseye/*/*.py")}
    graph = {
        name: {part for used in imported(path) for part in (used, used.rpartition(".")[0])} & modules.keys()
        for name, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)
    for path in modules.values():
        assert not packages(path) & set(LAYERS[LAYERS.index(path.parent.name) + 1 :]), path


def test_every_script_is_a_stage_and_ships_inside_the_package():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {path.stem for path in ROOT.glob("*.py")} == set(STAGES)
    assert wheel["force-include"] == {f"{stage}.py": f"mindseye/{stage}.py" for stage in STAGES}


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "imagine"])  # that one only runs others
def test_a_script_has_its_idea_by_line_50_and_then_options_and_main(stage):
    tree = ast.parse((ROOT / f"{stage}.py").read_text())
    first, *_, last = parts = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert isinstance(first, ast.FunctionDef) and first.lineno <= 50 and last.name == "main"
    assert "Options" in [part.name for part in parts]


@pytest.mark.parametrize("stage", STAGES)
def test_help_shows_a_command_to_paste(stage, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(f"{stage} --help")
    shown = capsys.readouterr().out
    assert f"python {stage}.py" in shown and "--out" in shown


def test_a_refusal_is_one_line_on_stderr():
    done = subprocess.run([sys.executable, ROOT / "illustrate.py", "none.md"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "none.md: No such file or directory\n")

"""What the manual tells a reader to type is run, shrunk, on the pocket models."""

import re
from pathlib import Path

from mindseye import pocket

import pytest
from conftest import ROOT, edit_script, lines, run, stored, write_rows
from PIL import Image

TUTORIALS = ["tutorial-inlg", "tutorial-wit"]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"))


def commands(page):
    for stage, arguments in re.findall(r"(?m)^python (\w+)\.py (.*)", "".join(blocks(page, "sh")).replace("\\\n", "")):
        trains = stage in ("pretrain_mapper", "finetune", "wit_finetune")
        yield f"{stage} {arguments}" + (" --epochs 1" if trains else "")


def exercises(page):
    """Each as its script, the lines that are there, and the lines that take their place."""
    for block in blocks(page, "diff"):
        header, *changes = block.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in changes if line[0] != sign) for sign in "+-")
        yield Path(header.split()[-1]).stem, before, after


@pytest.mark.parametrize("page", TUTORIALS)
def test_the_quoted_code_and_the_exercises_match_the_source(page):
    for block in blocks(page, "python"):
        header, *quoted = block.splitlines()
        source = {line.strip() for line in (ROOT / header.split()[1].rstrip(",")).read_text("utf-8").splitlines()}
        assert {line.strip() for line in quoted} <= source, header
    assert len(list(exercises(page))) == 3
    for stage, before, after in exercises(page):
        edit_script(stage, before, after)
        compile(Path(f"{stage}.py").read_text("utf-8"), stage, "exec")


def test_the_manuals_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            assert (target := page.parent / file if file else page).exists(), (page, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], (
                page,
                anchor,
            )


@pytest.mark.slow
@pytest.mark.download
def test_the_tutorials_commands_their_python_and_an_exercise_run():
    Path("stories.csv").write_text("idea,story\n" + "".join(f"Idea {i},Story {i}.\n" for i in range(22)))
    for page in TUTORIALS:
        for command in commands(page):
            run(command)
            for rows in Path().glob("out/*/data/*.jsonl") if command.startswith("prepare pocket") else ():
                write_rows(rows, [row | {"references": row["references"][:4]} for row in lines(rows)[:6]])
    assert all("data:image/jpeg" in Path("out", name, "report.html").read_text() for name in ("wit", "activitynet"))

    for block in blocks("python", "python"):
        exec(block, {})
    assert Image.open("out/gill.png").size == (64, 64) and len(lines("out/mine/index.jsonl")) == 6

    edit_script(*next(exercises("tutorial-inlg")))
    run(
        next(
            command
            for command in commands("tutorial-inlg")
            if command.startswith("finetune") and "contrastive-41" in command
        )
    )
    assert len(stored("out/activitynet/contrastive-41/record.json")["run"]["curves"]) == 3


@pytest.mark.slow
@pytest.mark.download
def test_the_demo_draws_what_its_passages_are_about():
    run(f"illustrate {ROOT}/examples/island.md --models pocket --pictures 5 --out .")
    drawn = pocket.recognise(
        [Image.open(f"island.pictures/{row['file']}") for row in lines("island.pictures/index.jsonl")]
    )
    assert len({"volcano", "bird", "palm tree", "turtle", "sailboat"} & set(drawn)) >= 3

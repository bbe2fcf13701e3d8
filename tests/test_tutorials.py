"""What the manual tells a reader to type is run, shrunk, on the pocket models."""

import re
from pathlib import Path
from unittest import mock

from mindseye import pocket

import pytest
from conftest import ROOT, edit_script, lines, run, stored, words, write_rows
from PIL import Image

TUTORIALS = ["tutorial-inlg", "tutorial-wit"]


def text_of(page):
    return (ROOT / f"docs/{page}.md").read_text("utf-8")


def blocks(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def commands(text):
    for stage, arguments in re.findall(r"(?m)^python (\w+)\.py (.*)", "".join(blocks(text, "sh")).replace("\\\n", "")):
        trains = stage in ("pretrain_mapper", "finetune", "wit_finetune")
        yield f"{stage} {arguments}" + (" --epochs 1" if trains else "")


def exercises(page):
    """Each as its script, the lines that are there, the lines that take their place, and its commands."""
    for part in text_of(page).split("```diff\n")[1:]:
        header, *changes = part.partition("```")[0].splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in changes if line[0] != sign) for sign in "+-")
        yield Path(header.split()[-1]).stem, before, after, list(commands(part))


@pytest.mark.parametrize("page", TUTORIALS)
def test_the_quoted_code_and_the_exercises_match_the_source(page):
    for block in blocks(text_of(page), "python"):
        header, *quoted = block.splitlines()
        source = {line.strip() for line in (ROOT / header.split()[1].rstrip(",")).read_text("utf-8").splitlines()}
        assert {line.strip() for line in quoted} <= source, header
    assert len(list(exercises(page))) == 3
    for stage, before, after, _ in exercises(page):
        edit_script(stage, before, after)
        compile(Path(f"{stage}.py").read_text("utf-8"), stage, "exec")


def test_the_manuals_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            assert (target := page.parent / file if file else page).exists(), (page, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], (
                page,
                anchor,
            )


@pytest.mark.slow
@pytest.mark.download
def test_the_tutorials_commands_their_python_and_their_exercises_run():
    Path("stories.csv").write_text("idea,story\n" + "".join(f"Idea {i},Story {i}.\n" for i in range(22)))
    for page in TUTORIALS:
        for command in commands(text_of(page).partition("## Exercises")[0]):
            run(command)
            for rows in Path().glob("out/*/data/*.jsonl") if command.startswith("prepare pocket") else ():
                write_rows(rows, [row | {"references": row["references"][:4]} for row in lines(rows)[:6]])
    assert all("data:image/jpeg" in Path("out", name, "report.html").read_text() for name in ("wit", "activitynet"))

    with mock.patch("finetune.contrastive_loss", None):  # the page replaces it, and this puts it back
        for block in blocks(text_of("python"), "python"):
            exec(block, {})
    assert "contrastive" in stored("out/my-loss/record.json")["run"]["curves"]
    assert Image.open("out/gill.png").size == (64, 64) and len(lines("out/mine/index.jsonl")) == 6

    def baselines():
        return {
            path: path.stat().st_mtime_ns for name in ("wit", "activitynet") for path in Path("out", name).glob("[!.]*")
        }

    before_exercises = baselines()
    for stage, before, after, own_commands in [one for page in TUTORIALS for one in exercises(page)]:
        edit_script(stage, before, after)
        for command in own_commands:
            run(command)
        Path(f"{stage}.py").unlink()
        report = words(own_commands[-1].split()[-1])
        assert " minus " in report and "different code" not in report
    assert baselines() == before_exercises
    assert "pull" in stored("out/pull/model/record.json")["run"]["curves"]


@pytest.mark.slow
@pytest.mark.download
def test_the_demo_draws_what_its_passages_are_about():
    run(f"illustrate {ROOT}/examples/island.md --models pocket --pictures 5 --out .")
    drawn = pocket.recognise(
        [Image.open(f"island.pictures/{row['file']}") for row in lines("island.pictures/index.jsonl")]
    )
    assert len({"volcano", "bird", "palm tree", "turtle", "sailboat"} & set(drawn)) >= 3

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import illustrate
import wit_images

import pytest
from conftest import ROOT, interrupt, lines, refused, run, spy

PICTURE = re.compile(r"\r?\n\r?\n!\[.+\]\(.+\.pictures/\w+\.png\)")


@pytest.fixture
def command(model, monkeypatch):
    def in_process(arguments):
        run("wit_images " + shlex.join(arguments[2:]))
        return subprocess.CompletedProcess(arguments, 0)

    renderer = model("lcm")
    monkeypatch.setattr(illustrate, "subprocess", type("InProcess", (), {"run": in_process}))
    shutil.copy(ROOT / "examples/island.md", "île 1.md")
    return f"illustrate 'île 1.md' --renderer {renderer} --method truncate --pictures 3"


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def drawn():
    return {row["id"]: row for row in lines("île 1.pictures/index.jsonl")}


def test_the_copy_differs_only_by_its_pictures(command, model):
    source = Path("île 1.md").read_text()
    run(f"{command} --method scene --llm {model('qwen3')} --sbert {model('deberta')} --style=-ink")
    assert PICTURE.subn("", Path("île 1.illustrated.md").read_text()) == (source, 3)
    assert Path("île 1.md").read_text() == source
    assert Path("île 1.illustrated.html").read_text().count('src="data:image/png') == 3
    assert all(row["prompt"].startswith("-ink, ") for row in drawn().values())
    assert "-ink" not in Path("île 1.prompts.txt").read_text()


def test_edits_are_kept_and_only_their_pictures_change(command, monkeypatch):
    run(command)
    before = drawn()
    first, second, _ = before
    calls = spy(monkeypatch, wit_images, "draw")
    edit("île 1.prompts.txt", f"{first}: {before[first]['prompt']}", f"{first}: a ](javascript:x) <b>lighthouse")
    run(command)
    assert "<b>" not in Path("île 1.illustrated.html").read_text()

    edit("île 1.md", "## Fire", "## Fire\n\n" + "A new opening that moves all the rest. " * 20)
    for id in (first, second):
        edit("île 1.md", start := " ".join(before[id]["prompt"].split()[:5]), f"Now. {start}")
    run(command)
    assert [job.id for call in calls for job in call[2]] == [first, second]
    assert list(drawn()) == list(before) and "lighthouse" in drawn()[first]["prompt"]

    source = Path("île 1.md").read_text()
    Path("île 1.md").write_text("Quite another article.")
    run(command)
    Path("île 1.md").write_text(source)
    run(command)
    assert "lighthouse" in drawn()[first]["prompt"]


def test_an_interrupted_run_does_not_take_its_own_files_for_edits(command, monkeypatch):
    run(command)
    interrupt(monkeypatch, illustrate, "write_text", 2)
    with pytest.raises(SystemExit):
        run(f"{command} --pictures 4")
    run(f"{command} --pictures 4")
    assert len(PICTURE.findall(Path("île 1.illustrated.md").read_text())) == 4


def test_a_copy_that_the_writer_changed_is_not_overwritten(command):
    run(command)
    edit("île 1.illustrated.md", "Fire", "Flame")
    assert "edited by hand" in refused(command)
    assert "Flame" in Path("île 1.illustrated.md").read_text()


def test_a_blanked_picture_is_not_placed(command, model):
    run(f"{command} --renderer {model('prudish')} --pictures 1")
    assert Path("île 1.illustrated.md").read_text() == Path("île 1.md").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_an_article_reads_the_same_however_it_was_saved(command, encoding):
    text = "# Café\r\n\r\nThe café’s naïve waiter said “no” – twice.\r\n"
    Path("île 1.md").write_bytes(text.encode(encoding))
    run(command)
    assert PICTURE.sub("", Path("île 1.illustrated.md").read_bytes().decode()) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0", "binary"),
        (None, "No such file"),
        (b"```\nx\n```", "has no paragraph"),
        (b"a" * 5_000_001, "larger than"),
    ],
    ids=range(5),
)
def test_a_bad_article_gets_one_line(content, cause):
    if content is not None:
        Path("a.md").write_bytes(content)
    assert refused("illustrate a.md").startswith(f"a.md: {cause}")

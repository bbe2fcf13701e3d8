"""Drawing for an article: the copy, and the article itself."""

import errno
import re
import shutil
from pathlib import Path

from mindseye.articles import drawn, saving
from mindseye.models import load
from mindseye.stage.drawing import PictureFolder

import pytest
from conftest import ROOT, contents, edit, interrupt, lines, refused, run, spy
from PIL import Image

PICTURE = re.compile(r"\r?\n\r?\n!\[.+\]\(.+\.pictures/[0-9a-f]{12}\.png\)")
SOURCE, COPY, PAGE, FOLDER = (Path(f"île 1.{end}") for end in ("md", "illustrated.md", "illustrated.html", "pictures"))
AGAIN = "illustrate 'île 1.md'"


@pytest.fixture
def command(model):
    shutil.copy(ROOT / "examples/island.md", SOURCE)
    return f"{AGAIN} --renderer {model('lcm')} --steps 1 --sbert {model('deberta')} --method truncate"


def names(path):
    return re.findall(r"[0-9a-f]{12}\.png", path.read_text("utf-8"))


def forget(monkeypatch):
    """As in a fresh clone on another machine, which has no model."""
    shutil.rmtree(".mindseye", ignore_errors=True)
    monkeypatch.setenv("MINDSEYE_CACHE", str(Path("other cache").resolve()))
    monkeypatch.setattr(drawn, "plan", None)


def test_the_copy_differs_only_by_its_pictures(command, model, tmp_path):
    source = SOURCE.read_text()
    run(f"{command} --pictures 3 --method scene --llm {model('qwen3')} --style=-ink --size 32x16")
    assert PICTURE.subn("", COPY.read_text()) == (source, 3) and SOURCE.read_text() == source
    assert PAGE.read_text().count('src="data:image/png') == 3 and "-ink" not in COPY.read_text()
    index = lines(FOLDER / "index.jsonl")
    assert [row["file"] for row in index] == names(COPY)
    assert all(
        row["prompt"].startswith("-ink, ") and Image.open(FOLDER / row["file"]).size == (32, 16) for row in index
    )
    for file, content in contents(".").items():
        assert not any(folder.name.encode() in content for folder in (tmp_path, model("lcm").parent)), file


def test_the_copy_follows_from_the_source_and_the_flags_alone(command, monkeypatch):
    run(f"{command} --pictures 2")
    first = COPY.read_text()
    run(f"{command} --pictures 3 --style ink")
    inked = names(COPY)
    calls = spy(monkeypatch, PictureFolder, "put")
    run(f"{command} --pictures 2")
    assert COPY.read_text() == first and not calls and all((FOLDER / name).exists() for name in inked)

    shutil.rmtree(FOLDER)  # with the receipt
    run(f"{command} --pictures 2")
    (FOLDER / names(COPY)[0]).unlink()
    run(f"{command} --pictures 2")
    assert COPY.read_text() == first and all((FOLDER / name).exists() for name in names(COPY))

    before = contents(".")
    forget(monkeypatch)
    run(f"{command} --pictures 2")
    assert contents(".") == before


@pytest.mark.parametrize("has_receipt", [True, False])
@pytest.mark.parametrize("file", [COPY, PAGE])
def test_a_copy_that_the_writer_changed_is_not_overwritten(command, file, has_receipt):
    run(command)
    edit(file, "Fire", "Flame")
    if not has_receipt:
        (FOLDER / "written.json").unlink()
    assert "edited by hand" in refused(command) and "Flame" in file.read_text()


@pytest.mark.parametrize("damage", ["<<<<<<< HEAD", "[1]", "[" * 100_000], ids=range(3))
def test_a_damaged_receipt_is_as_a_lost_one(command, damage):
    run(command)
    (FOLDER / "written.json").write_text(damage)
    run(command)
    (FOLDER / "written.json").write_text(damage)
    edit(COPY, "Fire", "Flame")
    assert "edited by hand" in refused(command) and "Flame" in COPY.read_text()


def test_a_copy_may_be_put_over_the_source(command):
    run(command)
    edit(COPY, "Fire", "Flame")
    shutil.copy(COPY, SOURCE)
    run(f"{command} --seed 1")
    assert COPY.read_text() == SOURCE.read_text() and len(names(COPY)) == len(list(FOLDER.glob("*.png")))


def test_two_articles_of_one_name_do_not_share_an_out(command):
    flags = command.removeprefix(AGAIN)
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "index.qmd").write_text(f"A mill stands by the river {folder}.")
    run(f"illustrate a/index.qmd {flags} --out out")
    assert "another article" in refused(f"illustrate b/index.qmd {flags} --out out")
    assert "river a." in Path("out/index.illustrated.qmd").read_text()


@pytest.mark.parametrize("call", [1, 2, 3, 4])
def test_an_interrupted_run_does_not_take_its_own_files_for_edits(command, monkeypatch, call):
    run(f"{command} --pictures 3")
    interrupt(monkeypatch, saving, "write_text", call)
    with pytest.raises(SystemExit):
        run(f"{command} --pictures 4")
    run(f"{command} --pictures 2")
    assert len(PICTURE.findall(COPY.read_text())) == 2


def test_in_place_the_lines_are_the_writers(command, monkeypatch):
    SOURCE.write_bytes(source := SOURCE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    run(f"{command} --in-place --pictures 3")
    first, second, _ = ours = [line.encode() for line in PICTURE.findall(SOURCE.read_bytes().decode())]
    assert re.sub(b"|".join(map(re.escape, ours)), b"", SOURCE.read_bytes()) == source

    moved = re.sub(rb"\[.*\]", b"[My words]", first)
    edited = SOURCE.read_bytes().replace(first, b"").replace(second, b"").replace(b" the ", b" a ") + moved
    SOURCE.unlink()
    (renamed := Path("other.md")).write_bytes(edited)
    forget(monkeypatch)
    run("illustrate other.md --in-place --seed 1")
    assert renamed.read_bytes() == edited and len(list(FOLDER.iterdir())) == 3
    assert Path(".mindseye/other.preview.html").read_text().count("data:image/png") == 2


def test_the_plan_is_edited_in_the_article(command):
    run(f"{command} --pictures 3 --out direct")
    run(f"{command} --pictures 3 --in-place --no-draw")
    first, second, _ = re.findall("<!-- picture: .* -->", SOURCE.read_text())
    assert not FOLDER.exists()
    edit(SOURCE, first, ""), edit(SOURCE, second, "<!-- Picture: a ](javascript:x) <b>{{ kite }} -->")
    run(f"{command} --in-place")
    assert "<!--" not in SOURCE.read_text() and r"![a \](javascript:x) \<b\>(( kite ))](" in SOURCE.read_text()
    assert names(SOURCE)[1:] == names("direct" / COPY)[2:]


def test_a_marker_gets_another_take_by_a_seed_or_beside_the_first(command):
    takes = []
    for seed in (0, 0, 9):
        SOURCE.write_text("A mill stands by the river.\n\n<!-- picture -->\n")
        run(f"{command} --in-place --seed {seed}")
        takes += names(SOURCE)
    assert takes[0] == takes[1] != takes[2]
    SOURCE.write_text(SOURCE.read_text() + "\n<!-- picture -->\n")
    run(f"{command} --in-place --seed 9")
    assert len(set(names(SOURCE))) == 2


def test_every_paragraph_without_a_picture_below_it_can_have_one(command):
    first, second, third = (f"The {thing} stands by the river." for thing in ("mill", "barn", "inn"))
    SOURCE.write_text(f"{first}\n\n## Map\n\n![](map.png)\n\n{second}\n\n{third}\n\n| a |\n|-|\n\n![](own.png)\n")
    run(f"{command} --in-place --pictures 3")
    assert len(names(SOURCE)) == 3


def test_more_pictures_leave_the_others_alone(command):
    run(f"{command} --in-place --pictures 2")
    before = SOURCE.read_text()
    run(f"{command} --in-place --pictures 1")
    assert SOURCE.read_text() == before
    run(f"{command} --in-place --pictures 3")
    (new,) = [line for line in PICTURE.findall(SOURCE.read_text()) if line not in before]
    assert SOURCE.read_text().replace(new, "") == before and ")\n\n![" not in SOURCE.read_text()


def test_what_is_saved_during_a_run_is_kept(command, monkeypatch):
    real = load.pipeline

    def meanwhile(*arguments):
        SOURCE.write_text("<!-- picture: a late thought -->")
        return real(*arguments)

    monkeypatch.setattr(load, "pipeline", meanwhile)
    run(f"{command} --in-place")
    assert SOURCE.read_text().startswith("![a late thought]") and len(list(FOLDER.iterdir())) == 1


def test_a_save_just_before_the_article_is_replaced_is_kept(command, monkeypatch):
    real, saves = Path.write_bytes, ["A last word. "]

    def meanwhile(path, content):
        if SOURCE.name in path.name and saves:  # our draft of the article
            edit(SOURCE, "## Fire\n\n", f"## Fire\n\n{saves.pop()}")
        return real(path, content)

    monkeypatch.setattr(Path, "write_bytes", meanwhile)
    run(f"{command} --in-place --pictures 2")
    assert "A last word." in SOURCE.read_text() and len(names(SOURCE)) == 2


@pytest.mark.parametrize("call", [1, 2, 3, 4, 5])  # .gitignore, the preview, two pictures, the article
def test_a_full_disk_leaves_the_next_run_with_the_same_choices(command, monkeypatch, call):
    run(f"{command} --pictures 2 --out elsewhere")
    source, real, written = SOURCE.read_text(), Path.write_bytes, []

    def filling(path, content):
        written.extend([path] if path.is_relative_to(Path.cwd()) else [])
        if len(written) == call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", filling)
        assert "No space left" in refused(f"{command} --in-place --pictures 2")
    assert SOURCE.read_text() == source
    run(f"{command} --in-place --pictures 2")
    assert names(SOURCE) == names("elsewhere" / COPY) and {*names(SOURCE)} == {file.name for file in FOLDER.iterdir()}


def test_a_run_that_gets_no_picture_changes_nothing(command, model):
    before = contents(".")
    assert "came out blank" in refused(f"{command} --in-place --renderer {model('prudish')} --steps 2 --pictures 1")
    assert contents(".") == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_an_article_reads_the_same_however_it_was_saved(command, encoding):
    text = "# Café\r\n\r\nThe café’s naïve waiter said “no” – twice.\r\n"
    SOURCE.write_bytes(text.encode(encoding))
    run(command)
    assert PICTURE.sub("", COPY.read_bytes().decode()) == text
    assert encoding == "utf-8-sig" or "needs UTF-8" in refused(f"{command} --in-place")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.md", b"", "empty"),
        ("a.md", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0", "binary"),
        ("a.md", None, "No such file"),
        ("a.md", b"```\nx\n```", "has no paragraph"),
        ("a.md", b"a" * 5_000_001, "larger than"),
        ("a.ipynb", b"{}", "not Markdown or plain text; convert it with: pandoc a.ipynb"),
        ("a.pdf", b"%PDF", "not Markdown or plain text; convert it with: pdftotext"),
    ],
    ids=range(7),
)
def test_a_bad_article_gets_one_line(name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    assert refused(f"illustrate {name}").startswith(f"{name}: {cause}")

import os
import re
import shutil
import subprocess
from pathlib import Path

from mindseye.articles import draft
from mindseye.models import load
from mindseye.networks.clip import Clip
from mindseye.stage.drawing import PictureFolder

import pytest
from conftest import HARD, ROOT, edit, interrupt, lines, photograph, real_clip, refused, run, spy
from PIL import Image

PICTURE = re.compile(r"\r?\n\r?\n!\[.+\]\(.+\.pictures/[\w-]+\.(?:png|jpg)\)")
SOURCE, COPY, PAGE, PROMPTS = (
    Path(f"île 1.{end}") for end in ("md", "illustrated.md", "illustrated.html", "prompts.txt")
)
AGAIN = "illustrate 'île 1.md'"


@pytest.fixture
def tiny(model):
    return f"--renderer {model('lcm')} --steps 1 --sbert {model('deberta')} --method truncate"


@pytest.fixture
def command(tiny):
    shutil.copy(ROOT / "examples/island.md", SOURCE)
    return f"{AGAIN} {tiny} --pictures 3"


@pytest.fixture
def with_photos(model):
    shutil.copy(ROOT / "examples/island.md", SOURCE)
    Path("photos/day 1").mkdir(parents=True)
    for i in range(7):
        photograph(f"photos/day 1/{i}.jpg", i)
    return f"{AGAIN} --photos photos --clip {model('clip')}"


def drawn():
    return {row["id"]: row for row in lines("île 1.pictures/index.jsonl")}


def wish(id, line):
    """Replace a picture's lines in the prompts file."""
    PROMPTS.write_text(re.sub(rf"(?m)(^{id}\b.*\n)+", lambda _: f"{id}{line}\n", PROMPTS.read_text("utf-8")), "utf-8")


def test_the_copy_differs_only_by_its_pictures(command, model):
    source = SOURCE.read_text()
    run(f"{command} --method scene --llm {model('qwen3')} --style=-ink --size 32x16")
    assert PICTURE.subn("", COPY.read_text()) == (source, 3) and SOURCE.read_text() == source
    assert PAGE.read_text().count('src="data:image/png') == 3
    assert all(
        row["prompt"].startswith("-ink, ") and Image.open(f"île 1.pictures/{row['file']}").size == (32, 16)
        for row in drawn().values()
    )
    assert PROMPTS.read_text().count("-ink") == 1 and "-ink" not in COPY.read_text()


def test_settings_are_remembered_and_no_file_holds_a_path_of_the_machine(command, model, monkeypatch, tmp_path):
    run(command.replace("île", f"{tmp_path}/île") + " --style ink")
    page, calls = PAGE.read_bytes(), spy(monkeypatch, load, "pipeline")
    run(AGAIN)
    assert PAGE.read_bytes() == page and not calls and "style = ink" in PROMPTS.read_text()
    edit(PROMPTS, "style = ink", "style = oils")
    run(AGAIN)
    assert PAGE.read_bytes() != page
    for file in [file for file in Path().rglob("*") if file.is_file()]:
        assert not any(folder.name.encode() in file.read_bytes() for folder in (tmp_path, model("lcm").parent)), file
    edit(PROMPTS, "steps = 1", "steps = many")
    assert "steps cannot be many" in refused(AGAIN)


def test_edits_are_kept_and_only_their_pictures_change(command, monkeypatch):
    run(command)
    before = drawn()
    first, second, _ = before
    calls = spy(monkeypatch, PictureFolder, "put")
    wish(first, ": a ](javascript:x) <b>{{ lighthouse }}")
    run(command)
    assert "<b>" not in re.sub('"[^"]*"', "", PAGE.read_text()) and "{{" not in COPY.read_text()

    edit(SOURCE, "## Fire", "## Fire\n\n" + "A new opening that moves all the rest. " * 20)
    for id in (first, second):
        edit(SOURCE, start := " ".join(before[id]["prompt"].split()[:5]), f"Now. {start}")
    run(command)
    assert [call[1].id for call in calls] == [first, second]
    assert list(drawn()) == list(before) and "lighthouse" in drawn()[first]["prompt"]

    source = SOURCE.read_text()
    SOURCE.write_text("Quite another article.")
    run(command)
    SOURCE.write_text(source)
    run(command)
    assert "lighthouse" in drawn()[first]["prompt"]


def test_add_remove_retake_go_back_and_describe(command, monkeypatch):
    run(f"{command} --no-draw")
    assert (
        not PAGE.exists()
        and not list(Path().rglob("*.png"))
        and len(re.findall(r"(?m)^\w{8}: ", PROMPTS.read_text())) == 3
    )
    run(AGAIN)
    before = drawn()
    first, second, third = before
    wish(first, " take: 2"), wish(second, ": None"), wish(third, " alt: In my own words")
    edit(SOURCE, "## Sails", "## Sails\n\n<!-- picture: a red kite -->")
    run(AGAIN)
    after = drawn()
    assert second not in after and len(after) == 3 and after[third]["file"] == before[third]["file"]
    assert (
        Path("île 1.pictures", after[first]["file"]).read_bytes()
        != Path("île 1.pictures", before[first]["file"]).read_bytes()
    )
    assert "![In my own words]" in COPY.read_text() and re.search(
        r"kite -->\n\n!\[a red kite\]\(.*/a-red-kite-\w+.png", COPY.read_text()
    )

    monkeypatch.setattr(load, "pipeline", None)
    wish(first, " take: 1"), wish(second, ":")
    run(AGAIN)
    assert all(drawn()[id]["file"] == before[id]["file"] for id in before) and len(drawn()) == 4


def test_the_copy_may_be_moved_away_or_put_over_the_source(command):
    run(command)
    first = next(iter(before := drawn()))
    COPY.rename("published.md")
    shutil.copy("published.md", SOURCE)
    run(AGAIN)
    assert COPY.read_text() == SOURCE.read_text()
    edit(SOURCE, start := " ".join(before[first]["prompt"].split()[:5]), f"Now. {start}")
    run(f"{AGAIN} --seed 1")
    assert len(PICTURE.findall(COPY.read_text())) == 3 and drawn()[first]["prompt"].startswith("Now.")
    assert all(
        Path("île 1.pictures", row["file"]).exists() and row["file"] not in COPY.read_text() for row in before.values()
    )


def test_two_articles_of_one_name_do_not_share_an_out(tiny):
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "index.qmd").write_text(f"A mill stands by the river {folder}.")
    run(f"illustrate a/index.qmd {tiny} --out out")
    assert "another article" in refused(f"illustrate b/index.qmd {tiny} --out out")
    assert "river a." in Path("out/index.illustrated.qmd").read_text()


def test_what_is_saved_during_a_run_is_kept(command, monkeypatch):
    run(command)
    first, real = next(iter(drawn())), load.pipeline

    def meanwhile(*arguments):
        wish(first, ": a late thought")
        return real(*arguments)

    monkeypatch.setattr(load, "pipeline", meanwhile)
    run(f"{AGAIN} --seed 1")
    assert "![a late thought]" in COPY.read_text() and "a late thought" in PROMPTS.read_text()


@pytest.mark.parametrize("call", [1, 2, 3])
def test_an_interrupted_run_does_not_take_its_own_files_for_edits(command, monkeypatch, call):
    run(command)
    interrupt(monkeypatch, draft, "write_text", call)
    with pytest.raises(SystemExit):
        run(f"{command} --pictures 4")
    run(f"{command} --pictures 4")
    assert len(PICTURE.findall(COPY.read_text())) == 4


def test_a_copy_that_the_writer_changed_is_not_overwritten(command):
    run(command)
    edit(COPY, "Fire", "Flame")
    assert "edited by hand" in refused(command)
    assert "Flame" in COPY.read_text()


def test_a_run_that_gets_no_picture_fails(command, model):
    assert "change the prompts or --seed" in refused(f"{command} --renderer {model('prudish')} --steps 2 --pictures 1")
    assert not COPY.exists() and PROMPTS.exists()


def test_in_place_replaces_only_its_own_lines(command):
    SOURCE.write_bytes(source := SOURCE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    run(f"{command} --in-place --images art --link /art")
    ours = re.findall(rb"\r\n\r\n!\[.+\]\(/art/[\w-]+\.png\)", SOURCE.read_bytes())
    assert len(ours) == 3 and {path.name for path in Path().iterdir()} == {SOURCE.name, "art", ".mindseye"}

    moved = re.sub(rb"\[.*\]", b"[My words]", ours[0])
    SOURCE.write_bytes(SOURCE.read_bytes().replace(ours[0], b"") + moved[2:] + b"\r\n")
    run(f"{AGAIN} --seed 1")
    assert SOURCE.read_bytes().count(b"![") == 3 and SOURCE.read_bytes().splitlines()[-1].startswith(
        b"![My words](/art/"
    )
    prompts = ".mindseye" / PROMPTS
    prompts.write_text(re.sub(r"(?m)^(\w{8}): .*", r"\1: none", prompts.read_text()))
    run(AGAIN)
    assert SOURCE.read_bytes() == source and len(list(Path("art").iterdir())) == 6


@pytest.mark.parametrize(
    ("generator", "post", "build"),
    [
        ("hugo", "content/posts/boat/index.md", ["hugo", "-d", "../built"]),
        ("jekyll", "_posts/2020-01-01-boat.md", ["jekyll", "build", "-d", "../built"]),
    ],
)
def test_a_site_builds_with_its_pictures_and_nothing_else_of_ours(tiny, generator, post, build):
    shutil.copytree(HARD / "sites" / generator, "site")
    before = set(Path("site").rglob("*"))
    assert (
        f"site/{post} --in-place" in refused(f"illustrate site/{post} {tiny}")
        and set(Path("site").rglob("*")) == before
    )
    run(f"illustrate site/{post} {tiny} --in-place")
    edit(next(Path("site/.mindseye").rglob("*.prompts.txt")), ": The old fishing boat", ": A {{< new >}} {% boat %}")
    run(f"illustrate site/{post}")
    if not shutil.which(generator):
        (pytest.fail if os.environ.get("CI") and generator == "hugo" else pytest.skip)(f"{generator} is not installed")
    subprocess.run(build, cwd="site", check=True)
    (page,) = [page for page in Path("built").rglob("*.html") if "<img" in page.read_text()]
    (address,) = re.findall(r'<img src="([^"]+)"', page.read_text())
    assert (
        "new-boat" in address and (Path("built", address[1:]) if address[0] == "/" else page.parent / address).exists()
    )
    assert not [
        file for file in Path("built").rglob("*") if re.search("illustrated|prompts|jsonl?$|mindseye", file.name)
    ]


def test_photographs_are_placed_once_each_and_can_be_swapped(with_photos, monkeypatch):
    for name in ("pipeline", "llm"):
        monkeypatch.setattr(load, name, None)
    run(f"{with_photos} --pictures 6")  # more than there are paragraphs
    first, *_ = before = drawn()
    assert len({row["prompt"] for row in before.values()}) == len(PICTURE.findall(COPY.read_text())) == 6
    assert PROMPTS.read_text().count("or: day 1/") == 12 and all(row["alt"] for row in before.values())

    (spare,) = {f"{i}.jpg" for i in range(7)} - {Path(row["prompt"]).name for row in before.values()}
    wish(first, f": {spare}")
    monkeypatch.setattr(Clip, "__init__", None)
    run(AGAIN)
    assert [row["file"] != before[id]["file"] for id, row in drawn().items()] == [True] + [False] * 5
    wish(first, ": typo.jpg")
    assert "no photograph typo.jpg" in refused(AGAIN) and "draws nothing" in refused(f"{AGAIN} --style ink")


def test_near_duplicates_come_only_when_all_are_asked_for(with_photos):
    shutil.rmtree("photos/day 1")
    for i in range(3):
        photograph(f"photos/{i}.jpg", 0, (48 + i, 40))
    Image.open("photos/0.jpg").rotate(180).save("photos/other.jpg")
    run(f"{with_photos} --pictures 2")
    assert "other.jpg" in {row["prompt"] for row in drawn().values()}
    run(f"{with_photos} --pictures 4")
    assert len({row["prompt"] for row in drawn().values()}) == 4
    Path("others").mkdir(), photograph("others/a.png", 5)
    run(f"{AGAIN} --photos others")
    photograph("others/b.png", 6)
    run(AGAIN)
    assert {row["prompt"] for row in drawn().values()} == {"a.png", "b.png"}


def test_a_placed_photograph_is_upright_small_and_says_nothing(with_photos):
    shutil.rmtree("photos/day 1")
    exif = Image.open(HARD / "articles/house.jpg").getexif()
    exif[0x0112] = 6
    Image.open(photograph("wide.png", 0, (3200, 1600))).save("photos/a.jpg", exif=exif, comment="SECRET")
    run(with_photos)
    (copy,) = Path("île 1.pictures").glob("*.jpg")
    assert (
        Image.open(copy).size == (800, 1600) and not Image.open(copy).getexif() and b"SECRET" not in copy.read_bytes()
    )


@pytest.mark.slow
@pytest.mark.download
def test_the_demos_photographs_land_at_their_paragraphs():
    import demo_photos

    real_clip()
    demo_photos.main(Path())
    placed = [row["prompt"] for row in lines("museum.pictures/index.jsonl")]
    assert placed == ["chelsea.png", "rocket.jpg", "hubble_deep_field.jpg", "coins.png", "coffee.png"]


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

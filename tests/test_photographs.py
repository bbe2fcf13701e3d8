"""illustrate.py --photos."""

import re
import shutil
from pathlib import Path

from mindseye.articles import captions
from mindseye.models import load
from mindseye.networks.clip import Clip

import pytest
from conftest import HARD, ROOT, contents, edit, lines, photograph, real_clip, refused, run, words
from PIL import Image

POST, PREVIEW = Path("post.md"), Path(".mindseye/post.preview.html")


@pytest.fixture
def command(model):
    shutil.copy(ROOT / "examples/island.md", POST)
    Path("photos/day 1").mkdir(parents=True)
    for i in range(7):
        captioned(f"photos/day 1/DSC_{i}.jpg", i, f"Number {i}")
    return f"illustrate post.md --photos photos --clip {model('clip')} --captioner {model('blip')}"


def captioned(path, seed, caption, **more):
    exif = Image.Exif()
    exif[0x010E] = caption
    Image.open(photograph(path, seed)).save(path, exif=exif, **more)
    return Path(path)


def shown():
    return [int(number) for number in re.findall(r"!\[Number (\d)", POST.read_text())]


def replace_line(number, new):
    POST.write_text(re.sub(rf"!\[Number {number}.*", new, POST.read_text()))


def test_photographs_are_placed_once_each_and_only_the_preview_has_the_rest(command, monkeypatch):
    for name in ("pipeline", "llm"):
        monkeypatch.setattr(load, name, None)
    run(f"{command} --pictures 6")  # more than there are paragraphs
    used = {row["prompt"] for row in lines("post.pictures/index.jsonl")}
    (spare,) = {f"day 1/DSC_{i}.jpg" for i in range(7)} - used
    assert spare in words(PREVIEW) and not any(name in words(PREVIEW) for name in used)
    assert (
        PREVIEW.read_text().count("data:image") == 7
        and Path("post.illustrated.html").read_text().count("data:image") == 6
    )
    assert "draws nothing" in refused(f"{command} --style ink")


def proposed():
    return [int(number) for number in re.findall(r"<!-- picture: day 1/DSC_(\d).jpg -->", POST.read_text())]


def test_a_photograph_is_proposed_and_seen_before_it_is_put_in(command, monkeypatch):
    edit(POST, "## Fire", "<!-- picture: DSC_0.jpg -->\n\n<!-- picture: a boat -->\n\n<!-- picture -->\n\n## Fire")
    run(f"{command} --in-place --pictures 4")
    first, *others = proposed()
    assert shown() == [0] and len(others) == 2 and len(list(Path("post.pictures").iterdir())) == 1
    article, _, unused = PREVIEW.read_text().partition("Unused photographs")
    in_places = re.findall(r'<img src="data:[^>]*> <em>Proposed: day 1/DSC_(\d)', article)
    assert [*map(int, in_places)] == proposed() and article.count("data:image") == 4 and unused.count("data:image") == 3

    edit(POST, f"<!-- picture: day 1/DSC_{first}.jpg -->", "")
    monkeypatch.setattr(Clip, "__init__", None)
    run(f"{command} --in-place")
    assert sorted(shown()) == sorted([0, *others]) and len(list(Path("post.pictures").iterdir())) == 3


def test_two_runs_give_the_article_that_the_copy_showed(command):
    run(f"{command} --pictures 4")
    for _ in range(2):
        run(f"{command} --pictures 4 --in-place")
    assert POST.read_text() == Path("post.illustrated.md").read_text() and len(shown()) == 4


def test_a_marker_that_is_deleted_during_a_run_puts_nothing_in(command, monkeypatch):
    POST.write_text(f"{(prose := 'A mill stands here.')}\n\n<!-- picture: DSC_0.jpg -->\n")
    monkeypatch.setattr(captions, "embedded_caption", lambda _: POST.write_text(prose) and "A mill")
    run(f"{command} --in-place --pictures 0")
    assert POST.read_text() == prose and not Path("post.pictures").exists()


def test_no_marker_is_written_unless_its_preview_was(command):
    PREVIEW.mkdir(parents=True)
    source = POST.read_text()
    refused(f"{command} --in-place")
    assert POST.read_text() == source


def test_a_deleted_line_is_not_made_up_for_and_a_shown_photograph_is_not_proposed_again(command):
    POST.write_text(POST.read_text() * 4)
    for _ in range(2):
        run(f"{command} --in-place")
    first, second, *others = shown()
    replace_line(first, "")
    run(f"{command} --in-place")
    assert shown() == [second, *others] and not proposed()
    captioned(f"photos/day 1/DSC_{second}.jpg", second, "Saved again, so it has another digest")
    run(f"{command} --in-place --pictures 7")
    assert first in proposed() and not {*proposed()} & {*shown()}


def test_a_picture_that_the_writer_cropped_is_not_replaced(command):
    POST.write_text(marker := "<!-- picture: DSC_0.jpg -->\n")
    run(f"{command} --in-place")
    (file,) = Path("post.pictures").iterdir()
    Image.open(file).crop((0, 0, 9, 9)).save(file)
    POST.write_text(marker)
    run(f"{command} --in-place")
    assert shown() == [0] and Image.open(file).size == (9, 9)


@pytest.mark.parametrize("typo", ["DSC_3.jpeg", "DSC_3.jgp", "DSC_3", "day 1/DSC 3.jpg.", "../DSC_3.jpg"])
def test_a_mistyped_name_is_refused_with_the_nearest(command, typo):
    POST.write_text(f"A mill stands here.\n\n<!-- picture: {typo} -->\n")
    before = contents(".")
    assert re.search(
        "line 3: there is no photograph .* nearest names: day 1/DSC_3.jpg", refused(f"{command} --in-place")
    )
    assert "give --photos" in refused("illustrate post.md --in-place") and contents(".") == before


def test_a_name_means_the_file_in_the_folder_that_is_given(command):
    Path("photos/day 2").mkdir()
    captioned("photos/day 2/DSC_0.jpg", 9, "Number 9")
    POST.write_text("<!-- picture: DSC_0.jpg -->")
    assert "could be day 1/DSC_0.jpg or day 2/DSC_0.jpg" in refused(command)
    for day, alt in (("1", "Number 0"), ("2", "Number 9")):
        run(f"{command} --photos 'photos/day {day}'")
        assert alt in Path("post.illustrated.md").read_text()


def test_the_plan_names_photographs_and_a_seed_takes_the_next(command):
    chosen = set()
    for seed in range(3):
        POST.write_text("A mill stands here. <!-- picture: a mill -->\n")
        run(f"{command} --in-place --no-draw --seed {seed}")
        chosen.add(re.fullmatch(r"A mill stands here. \n\n<!-- picture: day 1/DSC_(\d).jpg -->\n", POST.read_text())[1])
    assert len(chosen) == 3


def test_near_duplicates_come_only_when_all_are_asked_for(command):
    shutil.rmtree("photos/day 1")
    for i in range(3):
        photograph(f"photos/{i}.jpg", 0, (48 + i, 40))
    Image.open("photos/0.jpg").rotate(180).save("photos/other.jpg")
    run(f"{command} --pictures 2 --in-place --no-draw")
    assert "other.jpg" in POST.read_text()
    run(f"{command} --pictures 4 --in-place --no-draw")
    assert len(set(re.findall("<!-- picture.*", POST.read_text()))) == 4


def test_a_placed_photograph_is_upright_small_described_and_says_nothing_else(command, monkeypatch):
    shutil.rmtree("photos/day 1")
    exif = Image.open(HARD / "articles/house.jpg").getexif()
    exif[0x0112], exif[0x010E] = 6, "OLYMPUS DIGITAL CAMERA"
    Image.open(photograph("wide.png", 0, (3200, 1600))).save("photos/a.jpg", exif=exif, comment="SECRET")
    monkeypatch.setattr(
        "mindseye.networks.scorers.Captioner.__call__", lambda *_, **__: ["four dogs is hanging on a wall."]
    )
    POST.write_text("<!-- picture: A.JPG -->")
    run(f"{command} --in-place")
    (copy,) = Path("post.pictures").glob("*.jpg")
    assert (
        Image.open(copy).size == (800, 1600) and not Image.open(copy).getexif() and b"SECRET" not in copy.read_bytes()
    )
    assert f"![Dogs.](post.pictures/{copy.name})" in POST.read_text()


@pytest.mark.parametrize(
    "stored",
    [
        "SONY DSC   ",
        "default",
        "cof",
        "ASCII",
        r"DCIM\100GOPRO\G1.JPG",
        "Exif_JPEG_420",
        "Created with GIMP",
        "   ",
        "<KENOX S630>",
    ],
)
def test_a_cameras_boilerplate_is_no_caption(stored):
    assert captions.embedded_caption(captioned("a.jpg", 0, stored)) == ""


@pytest.mark.parametrize("captioner", ["blip", "pocket:blip2"])
def test_a_captioner_that_is_asked_nothing_writes_alt_text_too(captioner, model, capsys):
    Path("photos").mkdir()
    photograph("photos/a.jpg", 0)
    POST.write_text("<!-- picture: a.jpg -->")
    run(
        f"illustrate post.md --photos photos --in-place --captioner {model('blip') if captioner == 'blip' else captioner}"
    )
    assert "Describing 1" in capsys.readouterr().out and re.fullmatch(r"!\[.+\]\(.+\.jpg\)", POST.read_text())


def test_a_caption_may_be_in_xmp_iptc_or_exif():
    for stored in ("Café – Zürich".encode(), "Café – Zürich".encode("cp1252")):
        assert captions.embedded_caption(captioned("a.jpg", 0, stored)) == "Café – Zürich"
    assert captions.embedded_caption(captioned("a.jpg", 0, "Heron")) == "Heron"
    xmp = (
        b"<dc:description>\n<rdf:Alt><rdf:li xml:lang='x-default'>Salt &amp; pepper</rdf:li></rdf:Alt></dc:description>"
    )
    assert captions.embedded_caption(captioned("a.jpg", 0, "An older one", xmp=xmp)) == "Salt & pepper"
    record = b"\x1c\x02\x78\x00\x07A heron"
    block = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + len(record).to_bytes(4) + record
    path = captioned("a.jpg", 0, "SONY DSC", extra=b"\xff\xed" + (len(block) + 2).to_bytes(2) + block)
    assert captions.embedded_caption(path) == "A heron"


@pytest.mark.slow
@pytest.mark.download
def test_the_demos_photographs_land_at_their_paragraphs_and_are_described():
    import demo_photos

    real_clip()
    demo_photos.main(Path())
    if not Path("museum.pictures").exists():
        pytest.skip("the captioning model cannot be had")
    alts = {row["prompt"]: row["alt"] for row in lines("museum.pictures/index.jsonl")}
    assert list(alts) == ["cat.jpg", "rocket.jpg", "galaxies.jpg", "retina.jpg", "coffee.jpg"]
    assert "cat" in alts["cat.jpg"] and "coffee" in alts["coffee.jpg"]

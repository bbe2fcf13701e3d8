"""Articles that each released version, taken from git, has illustrated."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

from mindseye.articles import drawn

import pytest
from conftest import HARD, ROOT, contents, edit, photograph, run
from test_releases import run_release
from test_sites import built

pytestmark = pytest.mark.slow
LINE, MARKER = r"!\[.*\)", r"<!-- picture.*-->"


@pytest.fixture
def flags(model):
    return f"--models pocket --renderer {model('lcm')} --method truncate --style 'pencil sketch'"


def ids(prompts):
    return re.findall(r"(?m)^(\w{8}): ", prompts.read_text())


def wish(prompts, id, line):
    prompts.write_text(re.sub(rf"(?m)^{id}: .*", f"{id}{line}", prompts.read_text()))


def printed_flags(capsys):
    return re.search("as flags: (.*)", capsys.readouterr().out)[1]


@pytest.mark.parametrize("commit", ["0067cb3", "9421a38"])
def test_a_copy_keeps_its_pictures_and_brings_them_into_the_article(commit, flags, capsys, monkeypatch):
    source, copy, prompts = Path("a.md"), Path("a.illustrated.md"), Path("a.prompts.txt")
    shutil.copy(ROOT / "examples/island.md", source)
    run_release(commit, [f"illustrate a.md {flags} --pictures 3"])
    before, pictures = copy.read_text(), contents("a.pictures")
    first, *_ = re.findall(LINE, before)
    wish(prompts, ids(prompts)[0], ": a red\n  kite")
    old_files = {path: path.read_bytes() for path in (prompts, *Path().glob("*.json"))}

    with monkeypatch.context() as patch:
        patch.setattr(drawn, "plan", None)
        run("illustrate a.md")
    assert copy.read_text() == before.replace(first, f"{first}\n\n<!-- picture: a red kite -->")
    assert set(shlex.split(flags)) <= set(shlex.split(flags := printed_flags(capsys)))

    source.write_text(source.read_text().replace(" the ", " a "))
    run(f"illustrate a.md {flags}")
    assert [line for line in re.findall(LINE, copy.read_text()) if "kite" not in line] == re.findall(LINE, before)
    for _ in range(2):
        run(f"illustrate a.md {flags} --in-place")
        assert source.read_text() == copy.read_text() and source.read_text().count("![a red kite]") == 1
    assert old_files.items() <= contents(".").items()
    assert all(path.read_bytes() == content for path, content in pictures.items() if path.suffix == ".png")


def test_the_last_releases_articles_stay_as_they_are(flags, monkeypatch):
    shutil.copy(ROOT / "examples/island.md", "a.md"), shutil.copy(ROOT / "examples/island.md", "b.md")
    commands = [f"illustrate a.md {flags} --pictures 2", f"illustrate b.md {flags} --pictures 2 --in-place"]
    run_release("0f2d2c3", commands)
    before = contents(".")
    monkeypatch.setattr(drawn, "wit_images", None)
    for command in commands:
        run(command)
    assert contents(".") == before and len(re.findall(LINE, Path("b.md").read_text())) == 2


def test_the_changelogs_step_brings_a_drafts_pictures_home(flags, capsys):
    shutil.copytree(HARD / "sites/hugo", "site")
    post = Path("site/content/posts/draft.md")
    post.write_text("---\ndraft: true\n---\n" + (ROOT / "examples/island.md").read_text())
    run_release("0f2d2c3", [f"illustrate {post} --in-place --pictures 3 {flags}"])
    removed, *_ = re.findall(LINE, post.read_text())
    edit(post, removed, "")
    run_release("0f2d2c3", [f"illustrate {post} --in-place"])
    edit(post, "draft: true", "draft: false")
    run(f"illustrate {post} --in-place")
    assert capsys.readouterr().out.count("is missing") == 2

    (step,) = re.findall(r"`(cp .*_draft_pictures.*?)`", (ROOT / "CHANGELOG.md").read_text())
    subprocess.run(step, shell=True, cwd="site", check=True)
    run(f"illustrate {post} --in-place")
    assert not re.search("missing|not show", capsys.readouterr().out) and not Path("site/_draft_pictures").exists()
    both = sorted(re.findall(r"\w+\.png", post.read_text()))
    assert len(both) == 2 and built("hugo") in (None, ([], both))
    (withdrawn,) = Path("site/.mindseye/withdrawn/static/images/draft").iterdir()
    assert withdrawn.name in removed and "withdrawn/" in Path("site/.mindseye/.gitignore").read_text()


def test_an_upgrade_that_the_last_release_began_is_finished(flags):
    source, copy = Path("a.md"), Path("a.illustrated.md")
    shutil.copy(ROOT / "examples/island.md", source)
    run_release("0067cb3", [f"illustrate a.md {flags} --pictures 3"])
    run_release("0f2d2c3", ["illustrate a.md"])
    before = copy.read_text()
    run("illustrate a.md")
    run("illustrate a.md --in-place")
    assert source.read_text() == copy.read_text() == before and len(re.findall(LINE, before)) == 3


def test_articles_in_a_site(flags, model, capsys):
    shutil.copytree(HARD / "sites/hugo", "site")
    Path("photos").mkdir()
    for i in range(5):
        photograph(f"photos/{i}.jpg", i)
    posts = found, met, planned = [Path(f"site/content/posts/{name}.md") for name in ("found", "met", "planned")]
    for post in posts:
        shutil.copy(ROOT / "examples/island.md", post)
    edit(met, "## Sails", "<!-- picture: a kite -->\n\n## Sails")
    run_release(
        "9421a38",
        [
            f"illustrate {found} --in-place --pictures 3 --photos photos --clip {model('clip')}",
            f"illustrate {met} --in-place --pictures 2 {flags}",
            f"illustrate {planned} --in-place --pictures 2 {flags} --no-draw",
        ],
    )
    prompts = {post: Path(f"site/.mindseye/content/posts/{post.stem}.prompts.txt") for post in posts}
    lines = {post: re.findall(LINE, post.read_text()) for post in posts}

    wish(prompts[found], ids(prompts[found])[0], " take: 2"), wish(prompts[found], ids(prompts[found])[1], ": none")
    edit(found, lines[found].pop(), "")
    run(f"illustrate {found}")  # it went on in place without the flag
    said = capsys.readouterr().out
    assert re.findall(LINE, found.read_text()) == lines[found] and "delete the line of" in said
    assert re.search(r"\.jpg\)\n\n<!-- picture: \d.jpg -->", found.read_text()) and found.read_text().count("<!--") == 1
    assert len(list(Path("site/static/images/found").iterdir())) == 3 and f"--photos {Path('photos').resolve()}" in said

    wish(
        prompts[met],
        next(id for id in ids(prompts[met]) if f"{id}: a kite" not in prompts[met].read_text()),
        " take: 2",
    )
    run(f"illustrate {met} --in-place")
    (marker,) = re.findall(MARKER, met.read_text())
    assert re.findall(LINE, met.read_text()) == lines[met] and "kite" not in marker
    run(f"illustrate {planned} --in-place")
    assert len(re.findall(MARKER, planned.read_text())) == 2

    edit(met, marker, "")
    before = met.read_text()
    for _ in range(2):
        run(f"illustrate {met} --in-place")
        assert met.read_text() == before and len(list(Path("site/static/images/met").iterdir())) == 2
        shutil.rmtree("site/.mindseye")

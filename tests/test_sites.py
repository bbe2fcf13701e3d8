"""What a site publishes. Where its generator is installed, the site is really built."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import HARD, contents, edit, photograph, refused, run
from PIL import Image

BUNDLE, PROSE = "content/posts/boat/index.md", "The boat left the harbour.\n\n"
POSTS = [
    ("hugo", BUNDLE, "content/posts/boat"),
    ("hugo", "content/posts/ship.md", "static/images/ship"),
    ("two-languages", "content/posts/boat/index.en.md", "content/posts/boat"),
    ("jekyll", "_posts/2020-01-01-boat.md", "assets/images/2020-01-01-boat"),
    ("hexo", "source/_posts/boat.md", "source/images/boat"),
]


@pytest.fixture(autouse=True)
def photos():
    Path("photos").mkdir()
    for i in range(2):
        exif = Image.Exif()
        exif[0x010E] = f"Boat {i} {{{{< new >}}}} {{% boat %}}"
        Image.open(photograph(f"photos/{i}.jpg", i)).save(f"photos/{i}.jpg", exif=exif)


def write(post, front="title: Boat", site="hugo", numbers=(0, 1)):
    if not Path("site").exists():
        shutil.copytree(HARD / "sites" / site, "site")
    (path := Path("site", post)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"---\n{front}\n---\n{PROSE}" + "".join(f"<!-- picture: {i}.jpg -->\n\n" for i in numbers))
    run(f"illustrate {path} --in-place --photos photos")
    return path, re.findall(r"!\[.*\)", path.read_text())


def pictures(folder):
    return sorted(file.name for file in Path(folder).rglob("*.jpg"))


def built(site):
    """The pictures that are published, and those that a page shows. None if the generator is not installed."""
    command = {"jekyll": ["jekyll", "build", "-q"], "hexo": []}.get(site, ["hugo", "--quiet"])
    if not command or not shutil.which(command[0]):
        assert "hugo" not in command or not os.environ.get("CI"), "hugo is not installed"
        return None
    shutil.rmtree("built", ignore_errors=True)
    subprocess.run([*command, "-d", "../built"], cwd="site", check=True)
    assert not [file for file in Path("built").rglob("*") if re.search("illustrated|preview|mindseye", file.name)]
    shown = []
    for page in Path("built").rglob("*.html"):
        for address in re.findall(r'<img src="([^"]+)"', page.read_text()):
            assert (Path("built", address[1:]) if address[0] == "/" else page.parent / address).exists()
            shown.append(Path(address).name)
    return pictures("built"), sorted(set(shown))


@pytest.mark.parametrize(("site", "post", "folder"), POSTS)
def test_only_what_the_article_shows_is_published(site, post, folder):
    path, (first, _) = write(post, site=site)
    assert "--in-place" in refused(f"illustrate {path} --photos photos")
    both = pictures(f"site/{folder}")
    assert len(both) == 2 and built(site) in (None, (both, both))
    assert all(name.endswith(".en.jpg") == (site == "two-languages") for name in both)

    stale = Path("site", "_site" if site == "jekyll" else "public", "index.html")
    stale.parent.mkdir(), stale.write_text(first)
    edit(path, first, f"<!-- {first} -->")
    run(f"illustrate {path} --in-place")
    one = [name for name in both if name not in first]
    assert pictures(f"site/{folder}") == one and built(site) in (None, (one, one))
    edit(path, f"<!-- {first} -->", first)
    run(f"illustrate {path} --in-place")
    assert pictures(f"site/{folder}") == both and not pictures("site/.mindseye")


@pytest.mark.parametrize(
    ("site", "post", "front", "published"),
    [
        ("hugo", "content/posts/ship.md", "draft: true # for now", "content/posts/ship.md"),
        ("hugo", "content/posts/ship.md", "date: 2999-01-01", "content/posts/renamed.md"),
        ("hugo", "content/posts/boat/index.de.md", "draft: true", "content/posts/boat/index.de.md"),
        ("jekyll", "_drafts/ship.md", "title: Ship", "_posts/2020-01-02-ship.md"),
        ("hexo", "source/_posts/ship.md", "published: false", "source/_posts/ship.md"),
    ],
)
def test_a_drafts_pictures_wait_until_it_is_published(site, post, front, published):
    path, _ = write(post, front, site)
    both = pictures("site/_draft_pictures")
    assert pictures("site") == both and len(both) == 2 and built(site) in (None, ([], []))
    assert next(Path("site/.mindseye").rglob("*.html")).read_text().count("data:image") == 2

    shutil.rmtree("site/.mindseye")
    edit(path, front, "title: Ship")
    run(f"illustrate {(path := path.rename(Path('site', published)))} --in-place")
    assert pictures("site") == both and not pictures("site/_draft_pictures")
    assert "index.de" in post or built(site) in (None, (both, both))
    edit(path, "title: Ship", "draft: true")
    run(f"illustrate {path} --in-place")
    assert pictures("site") == pictures("site/_draft_pictures") == both


def test_a_withdrawn_picture_leaves_the_last_build_unless_another_post_has_it():
    path, (first, second) = write(BUNDLE)
    write("content/posts/other/index.md", numbers=[1])
    output = shutil.copytree("site/content/posts/boat", Path("site/public/boat"))
    photograph(output / re.search(r"\w+\.jpg", first).group().replace(".", "_hu_1f."), 0)  # as Hugo resizes it
    photograph(output / "own.jpg", 5)
    edit(path, first, ""), edit(path, second, "")
    run(f"illustrate {path} --in-place --pictures 0")
    assert pictures(output) == [*pictures("site/content/posts/other"), "own.jpg"]
    assert len(pictures("site/.mindseye")) == 2


def test_a_bundle_keeps_a_drafts_pictures_and_may_be_renamed():
    path, (first, _) = write(BUNDLE, "draft: true")
    assert len(pictures(path.parent)) == 2 and built("hugo") in (None, ([], []))
    edit(path, first, "")
    run(f"illustrate {path} --in-place")
    path = path.parent.rename("site/content/posts/ship") / "index.md"
    edit(path, PROSE, first)
    run(f"illustrate {path} --in-place")
    assert len(pictures(path.parent)) == 2


def test_what_is_not_ours_or_is_named_elsewhere_stays():
    path, (first, second) = write(BUNDLE)
    write("content/posts/other/index.md", numbers=[1])  # it has its own copy
    name = re.search(r"\w+\.jpg", first).group()
    Path("site/content/about.md").write_text(f"+++\ncover = '/posts/boat/{name}'\n+++\n")
    photograph(path.with_name("202401011230.jpg"), 5)
    edit(path, first, ""), edit(path, second, "")
    run(f"illustrate {path} --in-place --pictures 0")
    assert (
        pictures(path.parent) == sorted([name, "202401011230.jpg"]) and len(pictures("site/content/posts/other")) == 1
    )


@pytest.mark.parametrize(
    ("site", "folder", "is_published"),
    [
        ("hugo", "content/posts/boat", True),
        ("hugo", "static/raw", True),
        ("hugo", "assets/raw", False),
        ("jekyll", "raw", True),
        ("jekyll", "_raw", False),
        ("hexo", "source/raw", True),
        ("hexo", "raw", False),
    ],
)
def test_originals_that_the_site_would_publish_are_refused(site, folder, is_published):
    path, _ = write(next(post for name, post, _ in POSTS if name == site), site=site)
    shutil.copytree("photos", f"site/{folder}", dirs_exist_ok=True)
    before, command = contents("site"), f"illustrate {path} --in-place --photos site"
    if is_published:
        assert "GPS position in them. Move them" in refused(command)
    else:
        run(command)
    assert path.read_bytes() == before[path]


def test_images_and_link_choose_the_folder_and_the_address():
    path, _ = write(BUNDLE, numbers=[0])
    edit(path, PROSE, "<!-- picture: 1.jpg -->\n")
    command = f"illustrate {path} --in-place --photos photos --images site/art"
    assert "does not publish" in refused(command)
    run(f"{command} --link 'https://example.org/my art'")
    assert f"(https://example.org/my%20art/{pictures('site/art')[0]})" in path.read_text()


def test_the_page_has_a_vaults_pictures_and_none_from_outside():
    shutil.copytree(HARD / "vault", "vault")
    edit("vault/notes/Boat.md", "![[blue", "![](../../photos/0.jpg) ![[0.jpg]]\n\n![[blue")
    run("illustrate vault/notes/Boat.md --pictures 0")
    assert Path("vault/notes/Boat.illustrated.html").read_text().count("data:image") == 2

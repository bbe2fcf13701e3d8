"""Posts in a site or a vault. Where the generator is installed, the site is really built."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from mindseye.articles.sites import site_of

import pytest
from conftest import HARD, contents, edit, photograph, refused, run
from PIL import Image

BUNDLE, SINGLE, PROSE = "content/posts/boat/index.md", "content/posts/ship.md", "The boat left the harbour.\n\n"
POSTS = [
    ("hugo", BUNDLE, "content/posts/boat"),
    ("hugo", SINGLE, "static/images/ship"),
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


def marked(post, site="hugo", numbers=(0, 1)):
    if not Path("site").exists():
        shutil.copytree(HARD / "sites" / site, "site")
    (path := Path("site", post)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"---\ntitle: Boat\n---\n{PROSE}" + "".join(f"<!-- picture: {i}.jpg -->\n\n" for i in numbers))
    return path


def illustrated(path, flags=""):
    run(f"illustrate {path} --in-place --photos photos {flags}")
    return re.findall(r"!\[.*\)", Path(path).read_text())


def pictures(folder):
    return sorted(file.name for file in Path(folder).rglob("*.jpg"))


def name_in(line):
    return re.search(r"[\w.]+\.jpg", line).group()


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
def test_the_built_site_shows_the_pictures_and_has_no_original(site, post, folder, capsys):
    path = marked(post, site)
    shutil.move("photos", "site/.originals")
    run(f"illustrate {path} --in-place --photos site/.originals")
    both = pictures(f"site/{folder}")
    assert len(both) == 2 and built(site) in (None, (both, both))
    assert all(name.endswith(".en.jpg") == (site == "two-languages") for name in both)
    assert not re.search("missing|not show", capsys.readouterr().out)


@pytest.mark.parametrize(("site", "post", "folder"), POSTS)
def test_no_file_is_moved_and_what_does_not_match_is_named(site, post, folder, capsys):
    first, second = illustrated(path := marked(post, site))
    shutil.copytree(f"site/{folder}", "site/public/boat")
    photograph(f"site/{folder}/202401011230.jpg", 5)
    Path("site", folder, name_in(second)).unlink()
    edit(path, first, ""), edit(path, "title: Boat", "draft: true")
    shutil.rmtree("site/.mindseye")
    before = contents("site")
    run(f"illustrate {path} --in-place")
    shutil.rmtree("site/.mindseye")
    assert contents("site") == before
    *_, unshown, missing = capsys.readouterr().out.splitlines()
    assert unshown.startswith(f"site/{folder} has") and unshown.endswith(f": {name_in(first)}")
    assert re.fullmatch(rf"{path}, line 8: the file \S*{name_in(second)} is missing", missing)


def test_a_line_is_missing_its_file_if_the_folder_was_renamed(capsys):
    illustrated(path := marked(SINGLE))
    Path("site/static/images/ship").rename("site/static/images/barge")
    illustrated(path.rename(path.with_stem("barge")))
    assert capsys.readouterr().out.count("is missing") == 2


def test_posts_may_share_a_folder():
    for i, post in enumerate([Path("a/post.md"), Path("b/post.md")]):
        post.parent.mkdir(), post.write_text(f"<!-- picture: {i}.jpg -->")
        illustrated(post, "--images img")
    assert len(pictures("img")) == 2


@pytest.mark.parametrize("in_vault", [False, True])
def test_hidden_text_does_not_change_which_pictures_are_there(in_vault, capsys):
    first, second = illustrated(path := marked(SINGLE))
    if in_vault:
        Path("site/.obsidian").mkdir()
    edit(path, first, f"Begin a cell with %%time to time it.\n\n{first}\n\nWith %%bash it runs in a shell.")
    edit(path, second, f"<!-- {second} -->")
    before = path.read_text()
    illustrated(path, "--pictures 2")
    said = capsys.readouterr().out
    assert path.read_text() == before and len(pictures("site/static")) == 2
    assert f"{name_in(second)} (in hidden text)" in said and (f"{name_in(first)} (in hidden text)" in said) == in_vault


@pytest.mark.parametrize("where", ["site", "vault"])
def test_no_folder_but_its_own_is_listed(where, monkeypatch):
    path = marked(SINGLE) if where == "site" else Path(shutil.copytree(HARD / "vault", "vault"), "notes/Boat.md")
    path.write_text(path.read_text() + "\n\n![[elsewhere.png]]\n\n<!-- picture: 0.jpg -->\n")
    (line, *_), top = illustrated(path)[::-1], Path(where).resolve()
    (file,) = top.rglob(name_in(line))
    file.unlink()
    listed, real = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(Path(folder).resolve()) or real(folder))
    illustrated(path)
    assert {folder for folder in listed if folder.is_relative_to(top)} == {file.parent}


@pytest.mark.parametrize(
    ("site", "folder"),
    [
        ("hugo", "site"),
        ("hugo", "site/assets/raw"),
        ("hugo", "site/static/.raw"),  # Hugo publishes a hidden folder in there
        ("jekyll", "site/_raw"),
        ("hexo", "site/raw"),
    ],
)
def test_originals_and_copies_in_the_site_are_refused(site, folder):
    path = marked(next(post for name, post, _ in POSTS if name == site), site)
    shutil.copytree("photos", folder, dirs_exist_ok=True)
    before = contents(".")
    assert "GPS positions. Move them" in refused(f"illustrate {path} --in-place --photos {folder}")
    assert "--in-place, or an --out" in refused(f"illustrate {path} --photos photos --out {folder}")
    assert "or an --images" in refused(f"illustrate {path} --photos photos --out trial --images {folder}")
    assert "--in-place" in refused(f"illustrate {path} --photos photos")
    assert "holds the whole site" in refused(f"illustrate {path} --in-place --photos .")
    assert contents(".") == before
    run(f"illustrate {path} --photos photos --out site/.trial")
    assert len(pictures("site/.trial")) == 2


@pytest.mark.parametrize(
    ("link", "target", "given"),
    [
        ("site/raw", "photos", "site/raw"),
        ("raw", "site/inside", "raw"),
        ("photos/more", "site/inside", "photos"),
        ("photos/2.jpg", "site/inside/0.jpg", "photos"),
    ],
)
def test_a_link_does_not_hide_originals_in_the_site(link, target, given):
    path = marked(SINGLE)
    shutil.copytree("photos", "site/inside")
    Path(link).symlink_to(Path(target).resolve())
    assert "GPS" in refused(f"illustrate {path} --in-place --photos {given}")


def test_a_copy_stays_out_of_any_site_and_of_a_static_folder_beside_one():
    path = marked(SINGLE)
    shutil.copy(path, "outside.md"), Path("link").symlink_to(Path("site/content").resolve())
    for out in ("site/new", "link"):
        assert "an --out outside" in refused(f"illustrate outside.md --photos photos --out {out}")
    Path("site/hugo.toml").write_text("staticDir = '../photos'")
    assert "GPS" in refused(f"illustrate {path} --in-place --photos photos")


@pytest.mark.parametrize(
    ("link", "target", "given"),
    [
        ("site/content/posts/ship.md", "notes/ship.md", "site/content/posts/ship.md"),
        ("site/content/notes", "notes", "site/content/notes/ship.md"),
        ("notes/link.md", "site/content/posts/ship.md", "notes/link.md"),
    ],
)
def test_a_linked_post_stays_a_link_and_its_pictures_go_to_the_site(link, target, given):
    Path("notes").mkdir()
    shutil.copy(marked(SINGLE), "notes/ship.md")
    Path(link).unlink(missing_ok=True), Path(link).symlink_to(Path(target).resolve())
    lines = illustrated(given)
    assert Path(link).is_symlink() and len(lines) == 2 and all("](/images/ship/" in line for line in lines)
    assert pictures("site/static/images/ship") == sorted(map(name_in, lines))
    (preview,) = Path().rglob("*.preview.html")
    assert preview.is_relative_to("site/.mindseye") and preview.read_text().count("data:image") == 2


@pytest.mark.parametrize(
    ("name", "config", "static"),
    [
        ("hugo.toml", "[params]\nstaticDir = 'nested'", "static"),
        ("hugo.toml", '\ufeffstaticdir = [\n  "files",\n  "more",\n]', "files"),
        ("hugo.json", '{"params": {"staticDir": "nested"}, "staticDir": "files"}', "files"),
        ("_config.yml", "sass:\n  source: _sass\nexclude: [!ruby/regexp /x/]", ""),
        ("_config.yml", "---\r\nsource:\tdocs # here\r\n---\r\n", "docs"),
        ("_config.yml", "", ""),
        ("_config.yml", "source_dir: 'my posts'", "my posts"),
    ],
)
def test_only_a_top_level_key_is_a_setting(name, config, static):
    Path(name).write_text(config)
    assert site_of(Path("posts")).static == Path(static).resolve()


def test_a_configuration_that_does_not_parse_is_named():
    path = marked(SINGLE)
    Path("site/hugo.toml").write_text("title = Boats")
    assert re.search(r"hugo.toml: cannot be read .*line 1", refused(f"illustrate {path} --in-place --photos photos"))


def test_images_and_link_choose_the_folder_and_the_address():
    path = marked(BUNDLE, numbers=[0])
    assert "does not publish" in refused(f"illustrate {path} --in-place --photos photos --images site/art")
    (line,) = illustrated(path, "--images site/art --link 'https://example.org/my art'")
    assert line.endswith(f"(https://example.org/my%20art/{pictures('site/art')[0]})")
    illustrated(path, "--images site/art --link 'https://example.org/my art'")
    assert next(Path("site/.mindseye").rglob("*.html")).read_text().count("data:image") == 2  # one is unused


def test_the_page_has_a_vaults_pictures_and_none_from_outside():
    shutil.copytree(HARD / "vault", "vault")
    edit("vault/notes/Boat.md", "![[blue", "![](../../photos/0.jpg) ![[0.jpg]]\n\n![[blue")
    run("illustrate vault/notes/Boat.md --pictures 0")
    assert Path("vault/notes/Boat.illustrated.html").read_text().count("data:image") == 2

"""What may come to any reader: a name that is not UTF-8, and JSON nested beyond reason."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT, lines, photograph, refused, run, stored, words, write_rows

CAFE = os.fsdecode(b"caf\xe9")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")


@pytest.fixture
def photos():
    Path("photos").mkdir()
    photograph(f"photos/{CAFE}.jpg", 70), photograph("photos/plain.jpg", 71)
    Path(f"photos/{CAFE} broken.jpg").write_text("not a picture")


@on_linux
def test_a_photograph_whose_name_is_not_utf8_is_found_encoded_scored_and_shown(photos, model):
    clip = f"--clip {model('clip')}"
    write_rows("t.jsonl", [{"text": "A dog.", "image": photograph(f"{CAFE}{i}.png", 5 + i)} for i in range(2)])
    run("prepare table t.jsonl --out rows.jsonl")
    run(f"retrieve rows.jsonl --photos photos {clip} --once --out p")
    assert {row["photo"] for row in lines("p/index.jsonl")} == {f"{CAFE}.jpg", "plain.jpg"}
    run(f"features p {clip} --out f.npy")
    run(f"metrics p --rows rows.jsonl --only clip_sim {clip} --out s.json")
    run("report s.json --out r.html")
    assert not stored("f.npy.json")["left_out"] and not stored("s.json")["left_out"] and "CLIP" in words("r.html")

    Path(f"{CAFE}0.png").write_text("not a picture")
    run(f"features rows.jsonl {clip} --out own.npy")
    assert list(stored("own.npy.json")["left_out"]) == ["1"]


@on_linux
def test_it_illustrates_an_article_whose_own_name_must_be_utf8(photos, model):
    shutil.copy(ROOT / "examples/island.md", "post.md")
    command = f"illustrate post.md --photos photos --clip {model('clip')} --captioner {model('blip')} --pictures 2"
    for _ in range(2):
        run(command)
        assert Path("post.illustrated.html").read_text("utf-8").count("data:image") == 2
    shutil.copy("post.md", f"{CAFE}.md")
    assert "not UTF-8; rename" in refused(command.replace("post", CAFE))


@pytest.mark.parametrize("depth", [400, 900, 100_000])
def test_deep_json_is_refused_by_every_reader(depth):
    deep = "[" * depth + "]" * depth
    write_rows("rows.jsonl", [{"text": "a", "references": ["a"]}] * 2)
    run("metrics rows.jsonl --rows rows.jsonl --only rep_2 --out s.json")
    run("prepare table rows.jsonl --out r.jsonl")
    readers = {
        "d.json": ("images", "prepare coco d.json --images . --out x.jsonl"),
        "d.jsonl": ("text", "prepare table d.jsonl --out x.jsonl"),
        "c.jsonl": ("concepts", "prepare commongen c.jsonl --out x.jsonl"),
        "r.jsonl.json": ("options", "render r.jsonl --out p"),
        "s.json": ("scores", "report s.json --out r.html"),
    }
    for name, (key, command) in readers.items():
        Path(name).write_text(f'{{"format": 1, "stage": "prepare", "{key}": {deep}}}')
        assert name in refused(command)

import subprocess
import sys
from pathlib import Path

from mindseye.formats import pictures
from mindseye.formats.arrays import read_features
from mindseye.formats.rows import read_rows
from mindseye.models import load, sources
from mindseye.models.hardware import CPU
from mindseye.networks.clip import Clip

import numpy as np
import pytest
import torch
from conftest import HARD, ROOT, interrupt, photograph, refused, run, spy, stored, write_rows
from PIL import Image


@pytest.fixture
def encode(model):
    write_rows("rows.jsonl", [{"text": "", "image": photograph(f"{i}.png", i)} for i in range(5)])
    return f"features rows.jsonl --clip {model('clip')} --batch-size 2 --precision float32"


def test_pictures_are_read_as_a_viewer_shows_them():
    shown = Image.new("RGB", (8, 4), "white")
    shown.paste("black", (0, 0, 3, 4))
    for mode, name in (("L", "grey.png"), ("P", "palette.gif"), ("CMYK", "cmyk.tif"), ("1", "bits.png")):
        shown.convert(mode).save(name)
    Image.merge("LA", [Image.new("L", (8, 4)), shown.convert("L").point(lambda x: 255 - x)]).save("clear.png")
    Image.fromarray(np.array(shown.convert("L")).astype(np.uint16) * 255 + 255).save("deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    shown.rotate(90, expand=True).save("turned.png", exif=exif)
    for path in Path().iterdir():
        assert np.array_equal(pictures.open_picture(path), shown), path


@pytest.mark.parametrize(
    ("odd", "plain"), [("dpi-as-text.jpg", "turned.jpg"), ("float.tif", "8bit.tif"), ("profile.png", "plain.png")]
)
def test_odd_metadata_and_depths_read_like_their_plain_twins(odd, plain):
    a, b = (np.array(pictures.open_picture(HARD / "pictures" / name)).astype(int) for name in (odd, plain))
    assert a.shape == b.shape and np.abs(a - b).max() <= 1 and a.std() > 10


def test_32_bit_integers_are_scaled():
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray((ramp * 257).astype(np.int32)).save("deep.tif")
    assert np.array_equal(np.array(pictures.open_picture(Path("deep.tif")))[..., 0], ramp)


def test_features_are_clips_own_and_not_normalised(encode, model):
    run(f"{encode} --out f.npy")
    plain, preprocess, _ = load.clip(sources.find_clip(str(model("clip"))), CPU)
    with torch.no_grad():
        expected = plain.encode_image(preprocess(Image.open("2.png"))[None])[0]
    np.testing.assert_allclose(np.load("f.npy")[2], expected, atol=1e-5)


def test_too_many_pixels_are_refused_before_decoding(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 100)
    with pytest.raises(pictures.Unreadable, match="limit of 100 pixels"):
        pictures.open_picture(Path(photograph("a.png", 0)))


def test_an_unreadable_picture_is_named_and_rows_stay_aligned(encode, capsys):
    run(f"{encode} --out all.npy")
    Path("1.png").write_bytes(Path("1.png").read_bytes()[:200])
    Path("2.png").unlink()
    run(f"{encode} --out some.npy")
    assert "1.png: cut short or damaged" in capsys.readouterr().out and list(stored("some.npy.json")["left_out"]) == [
        "2",
        "3",
    ]
    features = read_features(Path("some.npy"), read_rows(Path("rows.jsonl"))[::-1], Path("rows.jsonl"))
    assert [row.id for row in features.rows] == ["5", "4", "1"]
    np.testing.assert_allclose(features[[0, 1, 2]], np.load("all.npy")[[4, 3, 0]], atol=1e-5)


def test_it_resumes_and_then_encodes_only_what_changed(encode, monkeypatch):
    run(f"{encode} --out unbroken.npy")
    interrupt(monkeypatch, Clip, "pixels", 2)
    with pytest.raises(SystemExit):
        run(f"{encode} --out f.npy")
    assert not Path("f.npy").exists()
    calls = spy(monkeypatch, pictures.Image, "open")
    run(f"{encode} --out f.npy")
    assert len(calls) == 3 and np.array_equal(np.load("f.npy"), np.load("unbroken.npy"))
    photograph("3.png", 99)
    run(f"{encode} --out f.npy")
    assert len(calls) == 4 and (np.load("f.npy") != np.load("unbroken.npy")).any(1).tolist() == [0, 0, 0, 1, 0]


def test_a_cut_array_is_refused_and_made_again(encode):
    run(f"{encode} --out f.npy")
    whole = Path("f.npy").read_bytes()
    Path("f.npy").write_bytes(whole[:-9])
    with pytest.raises(Exception, match="f.npy: cut short"):
        read_features(Path("f.npy"), read_rows(Path("rows.jsonl")), Path("rows.jsonl"))
    run(f"{encode} --out f.npy")
    assert Path("f.npy").read_bytes() == whole
    assert "did not make" in refused(f"{encode} --out rows.jsonl")


@pytest.mark.parametrize("name", ["sd", pytest.param("pocket:diffusion", marks=pytest.mark.download)])
def test_caption_targets_are_what_the_pipeline_would_use(model, name):
    name = name if ":" in name else str(model(name))
    write_rows(
        "rows.jsonl", [{"text": "x", "references": [caption, "a second"]} for caption in ("a dog", "a cat " * 50)]
    )
    run(f"features rows.jsonl --captions --renderer {name} --out t.npy")
    pipeline = load.pipeline(sources.find_renderer(name), CPU)
    with torch.no_grad():
        expected, _ = pipeline.encode_prompt(["a dog", "a cat " * 50], "cpu", 1, False)
    np.testing.assert_allclose(np.load("t.npy", mmap_mode="r"), expected, atol=3e-3)


@pytest.mark.slow
def test_the_benchmarks_peer_gives_the_same_vectors(model):
    write_rows("rows.jsonl", [{"text": "", "image": photograph(f"{i}.png", i)} for i in range(3)])
    run(f"features rows.jsonl --clip {model('clip')} --precision float32 --out ours.npy")
    arguments = ["features", "rows.jsonl", "", f"local-dir:{model('clip')}", "peer.npy", "cpu", "float32"]
    subprocess.run([sys.executable, ROOT / "tools/peers.py", *arguments], check=True)
    np.testing.assert_allclose(np.load("peer.npy"), np.load("ours.npy"), atol=1e-4)

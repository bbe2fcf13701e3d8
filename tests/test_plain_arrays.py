"""An .npy file with a line a row and no record serves wherever features or targets do."""

from pathlib import Path

from mindseye.models import hardware

import numpy as np
import pytest
import torch
from conftest import lines, photograph, pictures, refused, run, write_rows


@pytest.fixture
def commands(model):
    write_rows(
        "rows.jsonl", [{"text": w, "references": [f"{w}."], "image": photograph(f"{w}.png", ord(w))} for w in "abc"]
    )
    run(f"features rows.jsonl --clip {model('clip')} --out recorded.npy")
    run(f"features rows.jsonl --captions --renderer {model('sd')} --out recorded-t.npy")
    np.save("plain.npy", np.load("recorded.npy").astype(np.float64))
    np.save("plain-t.npy", np.load("recorded-t.npy"))
    common = "--models pocket --epochs 1 --precision float32"
    return [
        f"pretrain_mapper rows.jsonl --features X.npy --val rows.jsonl --val-features X.npy --lm {model('gpt2')} {common} --out X.pt",
        f"finetune rows.jsonl --task activitynet --features X.npy --mapper X.pt --lm {model('gpt2')} --tokens-out 6 {common} --out X",
        "generate rows.jsonl --model X --features X.npy --out X.jsonl",
        f"wit_finetune rows.jsonl --targets X-t.npy --val rows.jsonl --val-targets X-t.npy --llm {model('opt')} {common} --out X-gill.pt",
        f"wit_images rows.jsonl --method gill --gill X-gill.pt --renderer {model('sd')} --steps 1 --out X-drawn",
    ]


def test_it_gives_what_the_recorded_array_does_and_a_misfit_gets_one_line(commands, monkeypatch, capsys):
    capsys.readouterr()
    monkeypatch.setattr(hardware, "half_precision", lambda _: torch.bfloat16)  # a pocket model must do without it
    for name in ("recorded", "plain"):
        for command in commands:
            run(command.replace("X", name))
    assert capsys.readouterr().out.count("bfloat16") == 0
    recorded, plain = (torch.load(f"{name}/visual.pt") for name in ("recorded", "plain"))
    assert recorded.pop("sizes") == plain.pop("sizes")
    torch.testing.assert_close(recorded, plain)
    assert lines("plain.jsonl") == lines("recorded.jsonl")
    assert np.array_equal(pictures("plain-drawn")["1"], pictures("recorded-drawn")["1"])
    run("generate rows.jsonl --model recorded --features plain.npy --out mixed.jsonl")
    assert lines("mixed.jsonl") == lines("recorded.jsonl")
    assert "an array of your own" in refused("imagine dog --model plain")

    pretrain, tune, write, gill, _ = (command.replace("X", "plain") for command in commands)
    for command, good in (
        (f"{pretrain} --val-features", "plain.npy"),
        (f"{tune} --features", "plain.npy"),
        (f"{write} --features", "plain.npy"),
        (f"{gill} --val-targets", "plain-t.npy"),
    ):
        array = np.load(good)
        for bad, why in (
            (array[:2], "has 2 lines, and rows.jsonl has 3 rows"),
            (array[..., :5], "5 wide"),
            (array.ravel(), "expected numbers as (rows, "),
            (array * np.nan, "id '1' has NaN"),
        ):
            np.save("bad.npy", bad)
            message = refused(f"{command} bad.npy")
            assert message.startswith("bad.npy: ") and why in message
    Path("bad.npy").write_text("1,2,3\n")
    assert "not an array" in refused(f"{write} --features bad.npy")

"""A reader's edit takes effect, and nothing else makes work."""

from pathlib import Path

import numpy as np
import pytest
from conftest import edit_script, lines, photograph, run, stored, write_rows


@pytest.fixture
def tune(model):
    write_rows(
        "rows.jsonl",
        [{"text": f"row {i}", "references": ["a b a b"], "image": photograph(f"{i}.png", i)} for i in range(3)],
    )
    run(f"features rows.jsonl --clip {model('clip')} --models pocket --out f.npy")
    run(
        command
        := f"finetune rows.jsonl --task activitynet --features f.npy --lm {model('gpt2')} --tokens-out 6 --epochs 2 --out m"
    )
    return command


def weights():
    return Path("m/model.safetensors").read_bytes()


def test_a_loss_written_in_one_place_is_trained_on(tune, capsys):
    before = weights()
    edit_script("finetune", "    return losses\n", '    losses["size"] = logits.square().mean()\n    return losses\n')
    run(tune)
    assert "working again, since finetune.py changed" in capsys.readouterr().out
    assert weights() != before and "size" in stored("m/record.json")["run"]["curves"]


def test_comments_docstrings_and_speed_flags_make_no_work(tune, model, capsys):
    edit_script("finetune", "Each text must pick out", "Every text picks out")
    edit_script("finetune", "# lambda; any", "# the weight; any")
    Path("f.npy").unlink()
    run(f"features rows.jsonl --clip {model('clip')} --models pocket --workers 1 --batch-size 5 --out f.npy")
    run(f"{tune} --save-every 5")
    assert "m is up to date" in capsys.readouterr().out


def test_another_batch_size_for_the_features_retrains_nothing(tune, model, capsys):
    run(f"features rows.jsonl --clip {model('clip')} --models pocket --batch-size 1 --out f.npy")
    run(tune)
    assert capsys.readouterr().out.count("is up to date") == 2


def test_features_replaced_by_other_values_are_noticed(tune, capsys):
    before = weights()
    np.save("f.npy", -np.load("f.npy"))
    run(tune)
    assert weights() != before and "since the content of the features input changed" in capsys.readouterr().out


def test_an_edit_to_decoding_or_to_a_metric_takes_effect(tune):
    run(write := "generate rows.jsonl --model m --features f.npy --out t.jsonl")
    before = lines("t.jsonl")
    edit_script("generate", "logits.argmax(-1)", "logits.argmin(-1)")
    run(write)
    assert lines("t.jsonl") != before

    write_rows("mine.jsonl", ["a a a"] * 3)
    run(score := "metrics mine.jsonl --rows rows.jsonl --only rep_2 --out s.json")
    edit_script("metrics", "return 1 - len(set(grams))", "return 2 - len(set(grams))")
    run(score)
    assert stored("s.json")["scores"] == {"rep_2": 1.5}


def test_an_edit_to_the_instruction_asks_the_llm_again(model):
    write_rows("rows.jsonl", ["A mill stands by the river.", "Gulls nest."])
    run(command := f"wit_images rows.jsonl --llm {model('opt')} --no-draw --out p")
    before = lines("p/prompts.jsonl")
    edit_script("wit_images", "Summarize into one sentence that can be used as", "Write")
    run(command)
    assert lines("p/prompts.jsonl") != before


def test_deleting_the_texts_writes_them_afresh(tune, capsys):
    run(write := "generate rows.jsonl --model m --features f.npy --out t.jsonl")
    run(write)
    Path("t.jsonl").unlink()
    run(write)
    assert [line.split(", ")[1][0] for line in capsys.readouterr().out.splitlines() if "written now" in line] == [
        "3",
        "0",
        "3",
    ]

import json
import re
from pathlib import Path

import report
from mindseye import sets

import numpy as np
import pytest
from conftest import photograph, refused, run, stored, write_rows


def words(path="r.html"):
    return " ".join(re.sub(r"<[^>]+>", " ", Path(path).read_text()).split())


def test_the_interval_is_about_two_standard_errors():
    low, high = report.bootstrap(values := np.random.default_rng(0).normal(size=(400, 1)))
    assert (low.item(), high.item()) == pytest.approx((values.mean() - 0.098, values.mean() + 0.098), abs=0.015)


def test_seeds_are_pooled_and_other_settings_are_not(model):
    rows = [
        {"text": f"<script>{i}</script>", "references": ["a b a b"], "image": photograph(f"{i}.png", i)}
        for i in range(2)
    ]
    write_rows("rows.jsonl", rows)
    run(f"render rows.jsonl --models pocket --renderer {model('sd')} --steps 2 --out p")
    run(f"features p --clip {model('clip')} --out f.npy")
    for name, flags in (("a", "--seed 1"), ("b", "--seed 2"), ("c", "--epochs 3")):
        run(
            f"finetune rows.jsonl --task activitynet --features f.npy --lm {model('gpt2')} --epochs 2 {flags} --out {name}"
        )
        run(f"generate rows.jsonl --model {name} --features f.npy --out {name}.jsonl")
        run(f"metrics {name}.jsonl --rows rows.jsonl --only distinct_2_chars --out s/{name}.json")
    run(f"report {' '.join(sorted(map(str, Path('s').glob('*.json'))))} --out r.html")
    values = [stored(f"s/{name}.json")["scores"]["distinct_2_chars"] for name in "ab"]
    assert f"(s/a) 2 2 {np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}" in words() and "(s/c) 1 2" in words()
    assert f"human {4 / 7:.3f}" in words() and "switch, 1" in words()
    page = Path("r.html").read_text()
    assert "<script" not in page and page.count('src="data:image') == page.count("src=") == 2

    write_rows("other.jsonl", ["other rows"])
    run("metrics other.jsonl --rows other.jsonl --out other.json")
    assert "other rows than" in refused("report s/a.json other.json --out r.html")


@pytest.fixture
def scored(model):
    rows = [
        {"text": f"text {i}", "title": "t", "references": [f"caption {i}"], "image": photograph(f"{i}.png", i)}
        for i in range(4)
    ]
    for method, count in (("caption", 4), ("title", 3)):
        write_rows("rows.jsonl", rows[:count])
        run(
            f"wit_images rows.jsonl --method {method} --models pocket --renderer {model('sd')} --steps 2 --out {method}"
        )
        run(
            f"metrics {method} --rows rows.jsonl --only clip_sim caption_rouge_l --clip {model('clip')} --captioner {model('blip')} --out {method}.s"
        )


def test_table_1_is_over_common_rows_with_the_captions_picture_beside_each(scored, model):
    run("report caption.s title.s --out r.html")
    caption, title = (
        np.mean([row["clip_sim"] for row in stored(name)["rows"][:3]]) for name in ("caption.s", "title.s")
    )
    assert all(
        part in words()
        for part in ("the 3 rows", f"caption {caption:.3f}", f"title {title - caption:+.3f}", "prompt: caption 2")
    )
    assert (
        Path("r.html").read_text().count("<img") == 9
        and "BLIP-2" not in words()
        and "the paper" not in words().replace("the papers", "")
    )
    run(f"metrics title --rows rows.jsonl --only clip_sim --clip {model('clip-2')} --out title.s")
    assert "another clip" in refused("report caption.s title.s --out r.html")


def test_the_papers_figures_need_the_papers_models(scored):
    sheet = stored("caption.s")
    sheet["run"] |= {
        "sampling": {"num_inference_steps": 50, "guidance_scale": 7.5},
        "models": {"renderer": {"name": sets.PAPER.renderer}},
    }
    for role, name, shown in (("clip", sets.PAPER.scoring_clip, False), ("captioner", sets.PAPER.captioner, True)):
        sheet["settings"]["models"][role]["name"] = name
        Path("caption.s").write_text(json.dumps(sheet))
        run("report caption.s --out r.html")
        assert ("the paper's SD caption 0.6477 0.3462" in words().replace("&#x27;", "'")) == shown

import csv
import json
import shutil
from pathlib import Path

import report
from mindseye.models import presets

import numpy as np
import pytest
from conftest import ROOT, edit_script, photograph, refused, run, stored, words, write_rows


def table(*files):
    run(f"report {' '.join(files)} --out t.csv")
    with open("t.csv", newline="", encoding="utf-8") as file:
        return {line["run"]: line for line in csv.DictReader(file)}


def test_the_interval_is_about_two_standard_errors():
    found = report.with_interval(report.bootstrap(values := np.random.default_rng(0).normal(size=(400, 1)))[:, 0])
    assert found.interval == pytest.approx((values.mean() - 0.098, values.mean() + 0.098), abs=0.015)


def test_texts_get_intervals_their_own_floors_and_paired_differences():
    rng = np.random.default_rng(0)
    references = [" ".join(rng.choice(list("abcde"), 5 + i % 9)) for i in range(40)]
    write_rows("rows.jsonl", [{"text": "x", "references": [text]} for text in references])
    for name, lost in (("a", 2), ("b", 4)):
        Path(f"{name}.txt").write_text("".join(f"{text[:-lost]}\n" for text in references))
        run(f"metrics {name}.txt --rows rows.jsonl --only bleu_4 cider diversity --out {name}.json")
    found = table("a.json", "b.json")
    for key in ("bleu_4", "cider", "diversity"):
        a, b = (stored(f"{name}.json")["scores"][key] for name in "ab")
        assert [float(found[name][key]) for name in ("a", "b", "b minus a")] == pytest.approx([a, b, b - a], abs=1e-5)
        assert float(found["b"][f"{key}_low"]) < b < float(found["b"][f"{key}_high"])
    width = {name: float(found[name]["cider_high"]) - float(found[name]["cider_low"]) for name in ("b", "b minus a")}
    assert float(found["b minus a"]["cider_high"]) < 0 and width["b minus a"] < width["b"]
    for name in "ab":
        assert float(found[f"{name}, shuffled pairs"]["cider"]) == pytest.approx(
            stored(f"{name}.json")["floor"]["cider"], abs=1e-5
        )


def test_a_name_stays_text_in_every_format():
    write_rows("rows.jsonl", ["a b c"])
    run("metrics rows.jsonl --rows rows.jsonl --only rep_2 --name '=a_b|<i>&50%,\\x' --out s.json")
    assert "'=a_b|<i>&50%,\\x" in table("s.json")
    expected = {
        "md": r"| =a\_b\|\<i\>\&50%,\\x |",
        "tex": r"=a\_b\textbar{}\textless{}i\textgreater{}\&50\%,\textbackslash{}x &",
        "html": "&lt;i&gt;&amp;50%",
    }
    for ending, escaped in expected.items():
        run(f"report s.json --out t.{ending}")
        assert escaped in Path(f"t.{ending}").read_text("utf-8")


def test_only_seeds_make_repeats_of_one_experiment(model):
    def trained(name, source, seed):
        run(f"prepare table {source} --fraction 0.5 --seed {seed} --models pocket --out {name}.jsonl")
        run(
            f"finetune {name}.jsonl --task activitynet --tokens-out 6 --lm {model('gpt2')} --epochs 1 --seed {seed} --out {name}"
        )
        run(f"generate test.jsonl --model {name} --out {name}.texts.jsonl")
        run(f"metrics {name}.texts.jsonl --rows test.jsonl --only distinct_2_chars --out {name}.json")

    write_rows("test.jsonl", ["a"])
    for source in ("one", "other"):
        write_rows(f"{source}.jsonl", [{"text": f"{source} {i}", "references": ["b"]} for i in range(6)])
    trained("a", "one.jsonl", 1), trained("b", "one.jsonl", 2), trained("data", "other.jsonl", 3)
    edit_script("finetune", "label_smoothing=0.1", "label_smoothing=0.2")
    trained("code", "one.jsonl", 4)
    shutil.copy("a.json", "copy.json"), shutil.copy("a.json.json", "copy.json.json")
    seeds = {
        name: line["seeds"]
        for name, line in table("a.json b.json copy.json data.json code.json").items()
        if line["seeds"]
    }
    assert seeds == {"text only (a)": "2", "text only (data)": "1", "text only (code)": "1"}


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
            f"finetune rows.jsonl --task activitynet --features f.npy --lm {model('gpt2')} --epochs 2 --switch 1 {flags} --out {name}"
        )
        run(f"generate rows.jsonl --model {name} --features f.npy --out {name}.jsonl")
        run(f"metrics {name}.jsonl --rows rows.jsonl --only distinct_2_chars --out s/{name}.json")
    run(f"report {' '.join(sorted(map(str, Path('s').glob('*.json'))))} --out r.html")
    values = [stored(f"s/{name}.json")["scores"]["distinct_2_chars"] for name in "ab"]
    assert f"(a) 2 2 {np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}" in words("r.html") and "(c) 1 2" in words(
        "r.html"
    )
    assert f"human {4 / 7:.3f}" in words("r.html") and "switch, 1" in words("r.html")
    page = Path("r.html").read_text()
    assert str(model("gpt2").parent.parent) not in page + Path("r.html.json").read_text()
    assert page.count('text-anchor="middle">3<') == 2  # the runs of two and of three epochs share an axis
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
        part in words("r.html")
        for part in (
            "the 3 rows",
            f"caption 1 3 {caption:.3f}",
            f"title minus caption 3 {title - caption:+.3f}",
            "prompt: caption 2",
        )
    )
    assert (
        Path("r.html").read_text().count("<img") == 9
        and "BLIP-2" not in words("r.html")
        and "the paper" not in words("r.html").replace("the papers", "")
    )
    run(f"metrics title --rows rows.jsonl --only clip_sim --clip {model('clip-2')} --out title.s")
    assert "another clip" in refused("report caption.s title.s --out r.html")


def test_paragraphs_that_differ_only_late_are_other_rows(model):
    Path("drawn").mkdir()
    photograph("drawn/a.png", 1)
    for name in ("north", "south"):
        write_rows("rows.jsonl", [{"id": "a", "text": "word " * 200 + name, "image": photograph("real.png", 2)}])
        run(f"metrics drawn --rows rows.jsonl --only clip_sim --clip {model('clip')} --out {name}.json")
        Path(f"{name}.json.json").unlink()
    assert "other rows than" in refused("report north.json south.json --out r.html")


def test_the_papers_figures_need_the_papers_models(scored):
    sheet = stored("caption.s")
    sheet["run"] |= {
        "sampling": {"num_inference_steps": 50, "guidance_scale": 7.5},
        "models": {"renderer": {"name": presets.PAPER.renderer}},
    }
    for role, name, shown in (
        ("clip", presets.PAPER.scoring_clip, False),
        ("captioner", presets.PAPER.captioner, True),
    ):
        sheet["settings"]["models"][role]["name"] = name
        Path("caption.s").write_text(json.dumps(sheet))
        run("report caption.s --out r.html")
        assert ("the paper&#39;s SD caption 0.648 0.346" in words("r.html")) == shown


def test_the_interval_holds_the_middle_95_percent_of_the_draws():
    found = report.with_interval(np.array([7.0, *range(1001)]))
    assert found == report.Estimate(7.0, (25.0, 975.0))


def scores_of(name, seed, values):
    """A file with no record, as if it had been copied here. Each value is a row's score."""
    write_rows("rows.jsonl", [f"row {i}" for i in range(len(values))])
    run("metrics rows.jsonl --rows rows.jsonl --only distinct_2 --out made.json")
    sheet = stored("made.json")
    sheet["run"] |= {"name": name, "seed": seed}
    sheet["scores"]["distinct_2"] = float(np.mean(values))
    sheet["rows"] = [row | {"distinct_2": value} for row, value in zip(sheet["rows"], values, strict=True)]
    Path(file := f"{name.replace(' ', '-')}-{seed}.json").write_text(json.dumps(sheet))
    return file


def interval(line):
    return float(line["distinct_2_low"]), float(line["distinct_2_high"])


def test_an_interval_includes_the_spread_between_seeds_and_equal_seeds_are_paired():
    a = [scores_of("a", seed, [seed] * 5) for seed in (1, 2, 3)]  # the rows agree, so only the seeds differ
    paired = [scores_of("paired", seed, [seed + 0.5] * 5) for seed in (3, 1, 2)]
    others = [scores_of("others", seed + 10, [seed + 0.5] * 5) for seed in (1, 2, 3)]
    found, half = table(*a, *paired, *others), 4.303 / 3**0.5  # Student's t for three, times the standard error
    assert interval(found["a"]) == pytest.approx((2 - half, 2 + half), abs=0.5)
    assert interval(found["paired minus a"]) == pytest.approx((0.5, 0.5))
    assert interval(found["others minus a"])[0] < 0.5 - half


def test_inlg_is_compared_with_each_control_in_any_order():
    values = {"text only": 1, "prefix only": 4, "prefix + contrastive": 8, "shuffled pictures": 2, "mine": 16}
    files = [scores_of(name, 41, [value] * 3) for name, value in values.items()]
    for order in (files, sorted(files)):
        found = table(*order)
        for name in ("prefix + contrastive", "mine"):
            for control in ("text only", "shuffled pictures", "prefix only"):
                assert float(found[f"{name} minus {control}"]["distinct_2"]) == values[name] - values[control]
    assert sum(" minus " in name for name in table(*files[:4])) == 6


@pytest.mark.parametrize("has_record", [True, False])
def test_scores_of_different_metric_code_are_not_subtracted_unless_kept(has_record, capsys):
    write_rows("rows.jsonl", ["a b a b"])
    run("metrics rows.jsonl --rows rows.jsonl --only rep_2 --name a --out a.json")
    edit_script("metrics", "rep(text, 2),", "rep(text, 1),")
    run("metrics rows.jsonl --rows rows.jsonl --only rep_2 --name b --out b.json")
    if not has_record:
        Path("a.json.json").unlink()
    name = "b minus a (scored by different code)"
    assert table("a.json b.json")[name]["rep_2"] == "" and "Run metrics.py again" in capsys.readouterr().out
    assert float(table("a.json b.json --keep")[name]["rep_2"]) == pytest.approx(1 / 2 - 1 / 3, abs=1e-5)
    if has_record:
        run("metrics rows.jsonl --rows rows.jsonl --only rep_2 --name a --out a.json --keep")
        assert "b minus a" in table("a.json b.json")


def test_empty_texts_are_counted_aloud(capsys):
    write_rows("rows.jsonl", ["a", "b", "c"])
    write_rows("texts.jsonl", ["", "some words", " "])
    run("metrics texts.jsonl --rows rows.jsonl --out s.json")
    run("report s.json --out r.html")
    assert "2 of the texts are empty" in capsys.readouterr().out and "Empty texts in texts: 2." in words("r.html")


@pytest.mark.parametrize("task", ["words", "commongen"])
def test_the_studys_scores_give_its_tables_and_a_page_without_examples(task):
    folder = ROOT / "docs/study" / task
    shutil.copytree(folder, task)
    runs = ["text", "shuffled", "prefix", "contrastive", "own"]
    files = " ".join(str(file) for name in runs for file in sorted(Path(task).glob(f"{name}-*.json")))
    run(f"report {files} --out r.md")
    assert Path("r.md").read_text("utf-8") == (folder / "report.md").read_text("utf-8")
    run(f"report {files} --out r.html")
    assert "Losses by epoch" in words("r.html") and "Examples" not in words("r.html")


def test_scores_without_their_texts_stand_beside_scores_that_have_them():
    write_rows("rows.jsonl", ["some words"])
    run("metrics rows.jsonl --rows rows.jsonl --only rep_2 --name whole --out whole.json")
    slim = stored("whole.json")
    slim["run"]["name"] = "slim"
    del slim["rows"][0]["text"]
    Path("slim.json").write_text(json.dumps(slim))
    run("report whole.json slim.json --out r.html")
    assert "slim minus whole" in words("r.html") and "Examples" in words("r.html")

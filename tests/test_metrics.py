import json
from pathlib import Path

import metrics
from mindseye import judges, load, sources

import numpy as np
import pytest
import torch
from conftest import lines, photograph, refused, run, spy, stored, write_rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

CPU = torch.device("cpu")


@pytest.fixture
def vectors(shared):
    return json.loads((shared / "parity/metric_vectors.json").read_text("utf-8"))


def test_worked_values():
    assert metrics.rep("a b a b a", 2) == 0.5 and metrics.rep("a A", 1) == 0 and metrics.rep("a b", 3) is None
    assert metrics.distinct(["a", "b", "a", "b", "a"], 2) == 2 / 5 and metrics.distinct("abab", 2) == 2 / 4
    assert metrics.coverage("Dogs ran in a category, jumping.", "dog cat jump ran") == 3 / 4
    assert metrics.treebank("It isn't late. Go, now!") == "it is n't late go now"


@given(st.lists(st.sampled_from("abc"), min_size=4), st.integers(1, 4))
def test_rep_is_the_share_of_ngrams_seen_before(words, n):
    text, count = "".join(words), len(words) - n + 1
    repeats = sum(text.find(text[i : i + n]) < i for i in range(count))
    assert metrics.rep("  ".join(words), n) == pytest.approx(repeats / count)
    assert metrics.distinct(words, n) == pytest.approx((count - repeats) / len(words))


def test_bleu_and_cider_match_the_reference_values(vectors):
    cases = [case["coco"] for case in vectors["cases"]]
    pairs = [case["candidate_tokenised"] for case in cases], [case["references_tokenised"] for case in cases]
    for name, key, expected in (
        ("bleu_4", "bleu4", vectors["corpus"]["coco_bleu_1_to_4"][3]),
        ("cider", "cider", vectors["corpus"]["coco_cider"]),
    ):
        corpus, each = metrics.coco_score(name, *pairs)
        assert [corpus, *each] == pytest.approx([expected, *(case[key] for case in cases)], abs=1e-6)


@pytest.mark.download
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_bertscore_matches_the_reference_values(vectors, name):
    write_rows("rows.jsonl", [{"text": "", "references": case["references"]} for case in vectors["cases"]])
    write_rows("texts.jsonl", [case["candidate"] for case in vectors["cases"]])
    run(f"metrics texts.jsonl --rows rows.jsonl --only bertscore --bertscore {name} --out s.json")
    scores = stored("s.json")
    ours = {row["id"]: row["bertscore"] for row in scores["rows"]}
    expected = {
        str(i): case["bertscore"][Path(name).name]["f"]
        for i, case in enumerate(vectors["cases"], 1)
        if "".join(case["references"]).strip()
    }
    assert ours == pytest.approx(expected, abs=1e-4)
    assert (
        0.3 < scores["floor"]["bertscore"] < scores["scores"]["bertscore"] and scores["settings"]["bertscore"]["layer"]
    )


@pytest.mark.download
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", pytest.param("all-mpnet-base-v2", marks=pytest.mark.slow)])
def test_sbert_and_rouge_match_the_reference_values(vectors, name):
    states = judges.TextStates(sources.find(f"sentence-transformers/{name}", "--sbert"), CPU, for_bertscore=False)
    for case in vectors["cases"]:
        candidate, *references = states([case["candidate"], *case["references"]])
        cosines = [metrics.sbert_cosine(candidate, reference) for reference in references]
        assert cosines == pytest.approx(case["sbert_cosine_per_reference"][name], abs=1e-4), case["id"]
        assert max(metrics.rouge_l(case["candidate"], text) for text in case["references"]) == pytest.approx(
            case["rouge_l"]["f"], abs=1e-6
        )


def test_bertscore_with_no_length_limit_an_empty_text_and_600_words(model):
    write_rows("rows.jsonl", [{"text": "", "references": ["no", "word " * 600]}] * 2)
    write_rows("texts.jsonl", ["", "word " * 600])
    command = f"metrics texts.jsonl --rows rows.jsonl --only bertscore --bertscore {model('deberta')} --out s.json"
    assert "--bertscore-layer" in refused(command)
    run(f"{command} --bertscore-layer 2")
    assert [row["bertscore"] for row in stored("s.json")["rows"]] == pytest.approx([0, 1])


def test_texts_are_paired_by_id_and_only_loads_no_model(monkeypatch):
    monkeypatch.setattr(sources, "find", None)
    write_rows("rows.jsonl", [{"text": t, "references": ["p q r s"]} for t in ("dog", "cat", "eel")])
    write_rows("texts.jsonl", [{"id": 2, "text": "cat cat cat cat cat"}, {"id": 1, "text": "no"}])
    run(command := "metrics texts.jsonl --rows rows.jsonl --out s.json --only rep_2 diversity coverage")
    scores = stored("s.json")
    assert scores["scores"] == pytest.approx({"rep_2": 3 / 4, "diversity": 1 / 4 * 1 / 3 * 1 / 2, "coverage": 1 / 2})
    assert (scores["undefined"], scores["human"]["diversity"], list(scores["left_out"])) == ({"rep_2": 1}, 1, ["3"])
    write_rows("texts.jsonl", [{"id": "stranger", "text": "x"}])
    assert refused(command) == "texts.jsonl: id 'stranger' is not in rows.jsonl" and stored("s.json") == scores


@pytest.mark.filterwarnings("ignore")
def test_lpips_equals_the_package():
    import lpips

    ours, theirs = (
        judges.AlexNet(judges.find_alexnet("pocket:untrained-alexnet"), CPU),
        lpips.LPIPS(pnet_rand=True, verbose=False),
    )
    theirs.net.load_state_dict(dict(zip(theirs.net.state_dict(), ours.layers.state_dict().values(), strict=True)))
    pair = [Image.open(photograph(f"{i}.png", i, (256, 256))) for i in range(2)]
    expected = theirs(*(torch.from_numpy(np.array(p)).permute(2, 0, 1)[None] / 127.5 - 1 for p in pair))
    assert metrics.lpips(ours(pair[:1]), ours(pair[1:]), ours.weights).item() == pytest.approx(
        expected.item(), abs=1e-6
    )


@pytest.mark.parametrize("captioner", ["pocket:blip2", "blip"])
def test_picture_scores_and_sharing_the_work_on_references(model, monkeypatch, captioner):
    write_rows("rows.jsonl", rows := [{"text": f"text {i}", "image": f"{i}.png"} for i in range(5)])
    for seed, folder in enumerate("ab"):
        run(f"render rows.jsonl --renderer {model('sd')} --steps 2 --models pocket --seed {seed} --out {folder}")
    Image.open(f"a/{lines('a/index.jsonl')[0]['file']}").convert("RGBA").save("0.png")  # the very picture
    Image.open(photograph("1.png", 1, (300, 20))).convert("L").save("1.png")
    photograph("2.png", 2), photograph("3.png", 3)
    encoder, captioner = model("deberta"), captioner if ":" in captioner else model(captioner)
    score = f"--rows rows.jsonl --clip {model('clip')} --captioner {captioner} --bertscore {encoder} --bertscore-layer 1 --sbert {encoder} --batch-size 3"
    run(f"metrics a {score} --out a.json")
    scores = stored("a.json")
    same, other = scores["rows"][:2]
    assert (same["clip_sim"], same["lpips"], same["caption_sbert"]) == pytest.approx((1, 0, 1), abs=1e-5)
    assert other["clip_sim"] < 0.999 and other["lpips"] > 0.01
    assert (
        list(scores["left_out"]) == ["5"]
        and scores["floor"].keys() == scores["scores"].keys()
        and len(scores["floor"]) == 5
    )

    calls = spy(monkeypatch, load.Clip, "pictures")
    run(f"metrics b {score} --out b.json")
    assert sum(len(batch) for _, batch in calls) == 4
    photograph("0.png", 9)
    run(f"metrics a {score} --out a.json")
    assert stored("a.json")["rows"][0]["clip_sim"] < 0.999
    write_rows("rows.jsonl", [rows[0] | {"text": "other"}, *rows[1:]])
    assert "id '1' has another text" in refused(f"metrics a {score} --out a.json")

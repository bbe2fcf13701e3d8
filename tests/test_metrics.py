import json
import shutil
from pathlib import Path

import metrics
from mindseye.formats.rows import shuffled_partners
from mindseye.formats.treebank import treebank
from mindseye.models import sources
from mindseye.networks import corpus_scores, scorers
from mindseye.networks.clip import Clip
from mindseye.networks.encoders import SentenceEncoder

import numpy as np
import pytest
import torch
from conftest import HARD, ROOT, lines, photograph, refused, run, spy, stored, write_rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image


@pytest.fixture
def vectors(shared):
    return json.loads((shared / "parity/metric_vectors.json").read_text("utf-8"))


def test_worked_values():
    assert metrics.rep("a b a b a", 2) == 0.5 and metrics.rep("a A", 1) == 0 and metrics.rep("a b", 3) is None
    assert metrics.distinct(["a", "b", "a", "b", "a"], 2) == 2 / 5 and metrics.distinct("abab", 2) == 2 / 4
    assert metrics.coverage("Dogs ran in a category, jumping.", "dog cat jump ran") == 3 / 4
    assert treebank("It isn't late. Go, now!") == "it is n't late go now"


@given(st.lists(st.sampled_from("abc"), min_size=4), st.integers(1, 4))
def test_rep_is_the_share_of_ngrams_seen_before(words, n):
    text, count = "".join(words), len(words) - n + 1
    repeats = sum(text.find(text[i : i + n]) < i for i in range(count))
    assert metrics.rep("  ".join(words), n) == pytest.approx(repeats / count)
    assert metrics.distinct(words, n) == pytest.approx((count - repeats) / len(words))


def test_bleu_and_cider_match_the_reference_values(vectors):
    cases = [case["coco"] for case in vectors["cases"]]
    pairs = tuple(
        dict(enumerate(side))
        for side in ([c["references_tokenised"] for c in cases], [[c["candidate_tokenised"]] for c in cases])
    )
    for scorer, key, expected in (
        (corpus_scores.bleu, "bleu4", vectors["corpus"]["coco_bleu_1_to_4"][3]),
        (corpus_scores.cider, "cider", vectors["corpus"]["coco_cider"]),
    ):
        corpus, each = scorer(pairs)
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
    states = SentenceEncoder(f"sentence-transformers/{name}")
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
        scorers.AlexNet("pocket:untrained-alexnet"),
        lpips.LPIPS(pretrained=False, pnet_rand=True, verbose=False),
    )
    theirs.load_state_dict(torch.load(Path(lpips.__file__).parent / "weights/v0.1/alex.pth", "cpu", weights_only=False), strict=False)  # fmt: skip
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

    calls = spy(monkeypatch, Clip, "pictures")
    run(f"metrics b {score} --out b.json")
    assert sum(len(batch) for _, batch in calls) == 4
    photograph("0.png", 9)
    run(f"metrics a {score} --out a.json")
    assert stored("a.json")["rows"][0]["clip_sim"] < 0.999
    write_rows("rows.jsonl", [rows[0] | {"text": "other"}, *rows[1:]])
    assert "id '1' has another text" in refused(f"metrics a {score} --out a.json")


def test_the_floor_pairs_each_output_with_another_row(model):
    texts = ["red fox runs far away", "old oak tree stands alone", "one big blue whale sings"]
    write_rows("rows.jsonl", [{"text": text, "references": [text]} for text in texts])
    Path("texts.txt").write_text("\r\n".join(texts) + "\r\n")
    run(
        f"metrics texts.txt --rows rows.jsonl --also coverage --bertscore {model('deberta')} --bertscore-layer 1 --out s.json"
    )
    scores, floor = (stored("s.json")[part] for part in ("scores", "floor"))
    assert [scores[key] for key in ("coverage", "bleu_4", "cider", "bertscore")] == pytest.approx(
        [1, 1, 10, 1], abs=1e-5
    )
    assert [floor[key] for key in ("coverage", "bleu_4", "cider")] == pytest.approx([0, 0, 0], abs=1e-5) and floor[
        "bertscore"
    ] < 0.95


def test_any_folder_of_pictures_named_by_row_id(model):
    Path("theirs/deep").mkdir(parents=True)
    write_rows("rows.jsonl", [{"id": f"r.{i}", "text": "x", "image": photograph(f"{i}.png", i)} for i in range(4)])
    for i, name in enumerate(["r.0.png", "r.1.TIF", "deep/r.2.bmp"]):
        photograph(f"theirs/{name}", i)
    Path("theirs/r.3.txt").write_text("a sidecar")
    run(f"metrics theirs --rows rows.jsonl --models pocket --only clip_sim lpips --clip {model('clip')} --out s.json")
    found = stored("s.json")
    assert found["scores"] == pytest.approx({"clip_sim": 1, "lpips": 0}, abs=1e-5) and list(found["left_out"]) == [
        "r.3"
    ]
    assert found["floor"]["clip_sim"] < 0.999 and found["floor"]["lpips"] > 0.01


def test_texts_without_ids_need_as_many_rows():
    message = refused(f"metrics {HARD}/scores/no-ids.texts.jsonl --rows {HARD}/scores/no-ids.rows.jsonl --out s.json")
    assert "2 texts without ids" in message and "3 rows" in message


def test_bleu_and_cider_on_several_sentences_are_cocos():
    run(
        f"metrics {HARD}/scores/clitics.texts.jsonl --rows {HARD}/scores/clitics.rows.jsonl --only bleu_4 cider --out s.json"
    )
    assert stored("s.json")["scores"] == pytest.approx({"bleu_4": 0.7191, "cider": 6.5147}, abs=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="COCO's tokeniser and METEOR need Java")
def test_our_tokeniser_is_cocos_on_real_stories_and_meteor_runs(shared):
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    run(f"prepare rocstories {shared}/data/rocstories/ROCStories_val.csv --out rows.jsonl")
    stories = [row["references"][0] for row in lines("rows.jsonl")]
    theirs = PTBTokenizer().tokenize({i: [{"caption": story}] for i, story in enumerate(stories)})
    same = sum(treebank(story) == theirs[i][0] for i, story in enumerate(stories))
    print(f"{same} of {len(stories)} stories are tokenised alike")
    assert same >= 0.995 * len(stories)

    write_rows("rows.jsonl", [{"text": story, "references": [story]} for story in stories[:5]])
    run("metrics rows.jsonl --rows rows.jsonl --only meteor --out s.json")
    assert stored("s.json")["scores"]["meteor"] == 1 and stored("s.json")["floor"]["meteor"] < 0.2


@pytest.mark.slow
@pytest.mark.download
def test_a_captioner_that_needs_a_chat_template():
    from mindseye.console import Refusal

    try:
        captioner = scorers.Captioner("HuggingFaceTB/SmolVLM-256M-Instruct")
    except Refusal as refusal:
        pytest.skip(str(refusal))
    photographs = [Image.open(ROOT / f"examples/photos/{name}.jpg") for name in ("cat", "coffee")]
    cat, cup = (caption.lower() for caption in captioner(photographs))
    assert "cat" in cat and "cup" in cup and not any(caption.startswith("in this") for caption in (cat, cup))


def test_bertscore_is_rescaled_where_a_baseline_is_published(model, monkeypatch):
    write_rows("rows.jsonl", [{"text": "a dog", "references": [text]} for text in ("the cat", "eels")])
    command = (
        f"metrics rows.jsonl --rows rows.jsonl --only bertscore --bertscore {model('deberta')} --bertscore-layer 1"
    )
    run(f"{command} --out plain.json")
    monkeypatch.setattr(metrics, "bertscore_settings", lambda *_: (1, 0.5))
    run(f"{command} --out rescaled.json")
    for part in ("scores", "floor"):
        assert stored("rescaled.json")[part]["bertscore"] == pytest.approx(
            2 * stored("plain.json")[part]["bertscore"] - 1
        )


def test_the_floor_does_not_undo_the_shuffling_of_pictures():
    """A writer that only describes the wrong picture that it was shown has nothing right, and so no floor."""
    subjects = ["owl", "fox", "cat", "whale", "sheep"]
    write_rows("rows.jsonl", [{"id": name, "text": name, "references": [name]} for name in subjects])
    shown = [subjects[i] for i in shuffled_partners(subjects)]
    write_rows("texts.jsonl", [{"id": name, "text": text} for name, text in zip(subjects, shown, strict=True)])
    run("metrics texts.jsonl --rows rows.jsonl --only cider --out s.json")
    assert stored("s.json")["scores"]["cider"] == stored("s.json")["floor"]["cider"] == 0


def test_a_lone_cr_does_not_shift_the_texts_below_it():
    score = f"--rows {HARD}/scores/stray-cr.rows.jsonl --only cider --out s.json"
    given = (HARD / "scores/stray-cr.texts.txt").read_bytes()
    for content in (given, given.replace(b"\n", b"\r\n"), given.replace(b"\r", b" ").replace(b"\n", b"\r")):
        Path("t.txt").write_bytes(content)
        run(f"metrics t.txt {score}")
        assert stored("s.json")["scores"]["cider"] == pytest.approx(7.5)
    Path("t.txt").write_bytes(given[:-1])  # four texts if the CR ends a line, and three if not
    assert refused(f"metrics t.txt {score}").startswith("t.txt, line 1: a lone carriage return")


def test_an_accent_counts_the_same_however_it_is_saved():
    whole, in_parts = "the caf\xe9 opens at six", "the cafe\u0301 opens at six"
    write_rows("rows.jsonl", [{"text": "x", "references": [one]} for one in (whole, in_parts)])
    write_rows("texts.jsonl", [in_parts, whole])
    run("metrics texts.jsonl --rows rows.jsonl --only bleu_4 --out s.json")
    assert stored("s.json")["scores"]["bleu_4"] == pytest.approx(1)

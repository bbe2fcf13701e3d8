import shutil
import weakref
from types import SimpleNamespace

import wit_images
from mindseye import load, scene, sources
from mindseye.chat import Chat, one_sentence
from mindseye.judges import TextStates
from mindseye.rows import Row

import pytest
import torch
from conftest import lines, refused, run, spy, write_rows

ROWS = [
    {"text": "The keep was raised in 1180.", "title": "Dover Castle", "references": ["A stone keep"]},
    {"text": "It nests on cliffs, " * 9, "title": "Puffin", "references": ["A puffin"]},
]


@pytest.fixture
def draw(model):
    write_rows("rows.jsonl", ROWS)
    return f"wit_images rows.jsonl --out p --renderer {model('lcm')} --steps 1 --precision float32"


def chat(folder, format="auto"):
    return Chat(sources.find(str(folder), "--llm"), format, torch.device("cpu"), torch.float32)


def prompts():
    return [row["prompt"] for row in lines("p/index.jsonl")]


@pytest.mark.parametrize(
    ("answer", "clean"),
    [
        ("<think>\nHmm. A dog?\n</think>\n\nA dog on a beach. It runs.", "A dog on a beach."),
        ('Sure! Here is a caption:\n\n"A red barn at dawn."', "A red barn at dawn."),
        ("**Image caption:** St. Paul's seen by J. Smith. More text", "St. Paul's seen by J. Smith."),
        ("A 4.1-litre engine\nand more", "A 4.1-litre engine"),
        ("Surely the tallest tower.", "Surely the tallest tower."),
        ("<think>never finishes", ""),
        ('Sure! ""', ""),
    ],
)
def test_answers_are_cleaned_to_one_sentence(answer, clean):
    assert one_sentence(answer) == clean


def test_controls_and_style(draw):
    for method, key in (("truncate", "text"), ("title", "title")):
        run(f"{draw} --method {method}")
        assert prompts() == [row[key] for row in ROWS]
    run(f"{draw} --method caption --style ink")
    assert prompts() == ["ink, A stone keep", "ink, A puffin"]
    write_rows("rows.jsonl", [ROWS[0], "no title"])
    assert refused(f"{draw} --method title").startswith("rows.jsonl, line 2: no title")


def test_each_family_is_asked_in_its_own_format(model, tmp_path):
    def asked(llm):
        return llm.tokenizer.decode(llm.encode("Why</s>?", []))

    assert asked(chat(model("opt"))) == "<s>Why ?\nCaption:"
    assert asked(chat(model("qwen3"))) == "<s>user\nWhy ?</s>\n<s>assistant\n<think></think>"
    vicuna = asked(chat(shutil.copytree(model("llama"), tmp_path / "vicuna-7b")))
    assert vicuna.startswith("<s>A chat between a curious user") and vicuna.endswith(
        "questions. USER: Why ? ASSISTANT:"
    )


@pytest.mark.parametrize("family", ["opt", "llama", "qwen3"])
def test_a_batch_answers_as_single_rows_do(model, family):
    llm = chat(model(family))
    questions = [llm.encode(row["text"], []) for row in ROWS]
    together = wit_images.answer(llm, questions)
    assert together == [wit_images.answer(llm, [question])[0] for question in questions]
    assert together[0] != together[1]


def test_captions_are_kept_and_the_llm_is_gone_before_the_renderer_loads(draw, model, monkeypatch):
    alive, pretrained, renderer = [], load.pretrained, load.renderer

    def watched(*arguments):
        alive.append(weakref.ref(lm := pretrained(*arguments)))
        return lm

    def alone(*arguments):
        assert alive[-1]() is None
        return renderer(*arguments)

    monkeypatch.setattr(load, "pretrained", watched)
    monkeypatch.setattr(load, "renderer", alone)
    run(command := f"{draw} --models laptop --llm {model('qwen3')}")
    first = prompts()
    run(f"{command} --seed 1")
    assert len(alive) == 1 and prompts() == first
    run(f"{command} --prompt 2")
    assert len(alive) == 2


def test_zero_shot_cuts_the_text_and_never_the_question(draw, model, monkeypatch, capsys):
    calls = spy(monkeypatch, wit_images, "answer")
    run(f"{draw} --llm {model('opt')} --max-tokens 200")
    llm, questions = calls[0]
    assert max(map(len, questions)) <= 200 and "1 texts cut" in capsys.readouterr().out
    for text in llm.tokenizer.batch_decode(questions):
        assert wit_images.PAPER_PROMPTS[1] in text and text.endswith("Caption:")


def test_scene_reads_all_of_a_long_text(model, monkeypatch):
    llm, sbert = chat(model("llama")), TextStates(sources.find(str(model("deberta")), ""), torch.device("cpu"), False)
    calls = spy(monkeypatch, scene, "candidates")
    text = "".join(chr(ord("A") + i % 26) * 3 + str(i) for i in range(900))
    ((prompt, cut),) = wit_images.scenes(llm, sbert, [row := Row("1", text, "Keep", "Walls")], 2048)
    *parts, notes = (texts[0] for _, _, texts in calls)
    assert "".join(parts) == text and len(notes) < len(parts[0]) and not cut
    assert max(len(scene.encode(llm, row, part)) for part in parts) <= 2048 and prompt.startswith("Keep, Walls: ")


@pytest.mark.parametrize("family", ["opt", "llama", "qwen3"])
def test_scene_candidates_depend_on_neither_the_batch_nor_each_other(model, family, monkeypatch):
    llm, rows = chat(model(family)), [Row("", row["text"], row["title"]) for row in ROWS]
    together = scene.candidates(llm, rows, [row.text for row in rows])
    assert together == [scene.candidates(llm, [row], [row.text])[0] for row in rows]
    topk = torch.Tensor.topk
    monkeypatch.setattr(torch.Tensor, "topk", lambda x, k: SimpleNamespace(indices=topk(x, k).indices.flip(1)))
    assert scene.candidates(llm, rows[:1], [rows[0].text])[0] == together[0][::-1] and len(set(together[0])) > 1


def test_an_empty_answer_still_gives_a_prompt(draw, model, monkeypatch):
    monkeypatch.setattr(wit_images, "answer", lambda _, questions: [""] * len(questions))
    run(f"{draw} --llm {model('opt')}")
    assert prompts()[0] == ROWS[0]["text"]

import shutil
import weakref
from pathlib import Path

import wit_images
from mindseye.formats.rows import Row
from mindseye.models import load
from mindseye.networks import scene
from mindseye.networks.encoders import SentenceEncoder
from mindseye.networks.llm import LLM, one_sentence

import pytest
import tiny
import torch
from conftest import lines, pictures, refused, run, same_pictures, spy, stored, write_rows

ROWS = [
    {"text": "The keep was raised in 1180.", "title": "Dover Castle", "references": ["A stone keep", "A wall"]},
    {"text": "It nests on cliffs, " * 9, "title": "Puffin", "references": ["A puffin"]},
]


@pytest.fixture
def draw(model):
    write_rows("rows.jsonl", ROWS)
    return f"wit_images rows.jsonl --out p --renderer {model('lcm')} --steps 1 --precision float32"


def prompts():
    return [row["prompt"] for row in lines("p/index.jsonl")]


@pytest.mark.parametrize(
    ("answer", "clean"),
    [
        ("<think>\nHmm. A dog?\n</think>\n\nA dog on a beach. It runs.", "A dog on a beach."),
        ('Sure! Here is a caption:\n\n"A red barn at dawn."', "A red barn at dawn."),
        ("**Image caption:** St. Paul's seen by J. Smith. More text", "St. Paul's seen by J. Smith."),
        ("The caption for the image is:\n\n“A harbour at dusk.”", "A harbour at dusk."),
        ('A good caption would be "Gulls over the pier".', "Gulls over the pier."),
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


def test_a_row_gets_the_noise_that_render_gives_it(draw):
    run(f"{draw} --method truncate")
    run(draw.replace("wit_images", "render").replace("--out p", "--out q"))
    assert same_pictures(pictures("p"), pictures("q"))


def test_each_family_is_asked_in_its_own_format(model, tmp_path):
    def asked(llm):
        return llm.tokenizer.decode(llm.encode("Why</s>?", []))

    assert asked(LLM(model("opt"))) == "<s>Why ?\nCaption:"
    assert asked(LLM(model("qwen3"))) == "<s>user\nWhy ?</s>\n<s>assistant\n<think></think>"
    vicuna = asked(LLM(shutil.copytree(model("llama"), tmp_path / "vicuna-7b")))
    assert vicuna.startswith("<s>A chat between a curious user") and vicuna.endswith(
        "questions. USER: Why ? ASSISTANT:"
    )


@pytest.mark.parametrize("template_opens", [True, False])
def test_an_llm_that_always_thinks_is_shown_its_thought_as_over(model, monkeypatch, template_opens):
    """It thinks for longer than any answer may be, unless it has read </think>."""
    template = tiny.TEMPLATE.partition("{% if")[0] + "<think>\n" * template_opens
    shutil.copytree(model("qwen3"), "thinker")
    Path("thinker/chat_template.jinja").write_text(template + "\n")
    tokenizer, real = tiny.byte_tokenizer(), load.llm

    def think(_, arguments, given, output):
        ids = given.get("input_ids", next(iter(arguments), None))
        heard[:] = [*heard, *ids[0].tolist()] if ids.shape[1] == 1 else ids[0].tolist()
        turn = tokenizer.decode(heard).rpartition("assistant\n")[2]
        said = turn.rpartition("</think>")[2].lstrip() if "</think>" in turn else turn
        script = "A keep.</s>" if "</think>" in turn else "<think>\n" + "Okay, the user wants. " * 99
        output.logits[0, -1, tokenizer(script[len(said) :]).input_ids[0]] = 99

    def thinker(*given):
        (lm := real(*given)).register_forward_hook(think, with_kwargs=True)
        return lm

    heard = []
    monkeypatch.setattr(load, "llm", thinker)
    write_rows("rows.jsonl", ROWS[:1])
    run("wit_images rows.jsonl --llm ./thinker --no-draw --out asked")
    assert [row["text"] for row in lines("asked/prompts.jsonl")] == ["A keep."]
    assert tokenizer.decode(heard).count("<think>") == 1


@pytest.mark.parametrize("family", ["opt", "llama", "qwen3"])
def test_a_batch_answers_as_single_rows_do(model, family):
    llm = LLM(model(family))
    questions = [llm.encode(row["text"], []) for row in ROWS]
    together = wit_images.answer(llm, questions)
    assert together == [wit_images.answer(llm, [question])[0] for question in questions]
    assert together[0] != together[1] and "The keep" not in together[0]


def test_captions_are_kept_and_the_llm_is_gone_before_the_renderer_loads(draw, model, monkeypatch):
    alive, pretrained, renderer = [], load.pretrained, load.pipeline

    def watched(*arguments):
        alive.append(weakref.ref(lm := pretrained(*arguments)))
        return lm

    def alone(*arguments):
        assert alive[-1]() is None
        return renderer(*arguments)

    monkeypatch.setattr(load, "pretrained", watched)
    monkeypatch.setattr(load, "pipeline", alone)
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
        assert text.startswith(f"<s>{wit_images.PAPER_PROMPTS[1]}:\n\n") and text.endswith("Caption:")


def scenes_of(model, family):
    return scene.Scenes(LLM(model(family)))


def test_scene_reads_all_of_a_long_text(model, monkeypatch):
    scenes, calls = scenes_of(model, "llama"), spy(monkeypatch, scene.Scenes, "candidates")
    text = "".join(chr(ord("A") + i % 26) * 3 + str(i) for i in range(900))
    assert scenes.of(Row("1", text, "Keep", "Walls"))
    *parts, notes = (call[2] for call in calls)
    assert "".join(parts) == text and len(notes) < len(parts[0])
    assert max(len(scene.question(scenes.llm, calls[0][1], part)) for part in parts) <= 2048


@pytest.mark.parametrize("family", ["opt", "qwen3", *tiny.UNUSUAL])
@torch.no_grad()
def test_scenes_cache_and_batch_give_the_logits_of_a_plain_pass(model, family):
    scenes, seen = scenes_of(model, family), []
    lm = scenes.llm.lm
    scenes.candidates("Other", "An earlier row leaves no trace.")
    with lm.register_forward_hook(
        lambda _, __, given, output: seen.append((given["input_ids"], output.logits)), with_kwargs=True
    ):
        scenes.candidates("Puffin", "It nests on cliffs.")
    written = torch.cat([ids for ids, _ in seen[1:]], dim=1)
    assert len(set(written[:, 0].tolist())) == scene.CANDIDATES
    plain = lm(
        input_ids=torch.tensor([scene.question(scenes.llm, "Puffin", "It nests on cliffs.") + written[-1].tolist()])
    )
    torch.testing.assert_close(seen[-1][1][-1, -1], plain.logits[0, -1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", tiny.UNUSUAL)
def test_zero_shot_runs_on_other_kinds_of_llm(draw, model, family):
    run(f"{draw} --llm {model(family)} --no-draw")
    assert [row["id"] for row in lines("p/prompts.jsonl")] == ["1", "2"]


@pytest.mark.download
def test_scene_puts_the_nearest_thing_first_and_repeats_no_prompt():
    sbert = SentenceEncoder("sentence-transformers/all-MiniLM-L6-v2")
    scenes = ["tax rule", "loaf of bread in an oven", "red bus"]
    rows = [Row(id, "Bake the loaf until its crust is brown.", heading="Directions") for id in "ab"]
    first, second = scene.without_repeats(rows, [scene.ranked(sbert, row, scenes) for row in rows])
    assert (first[0], first[-1]) == ("loaf of bread in an oven", "tax rule") and second[0] == "red bus"


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        ("boat on a lake, which", "boat on a lake"),
        ("boat on a lake near the old", "boat on a lake"),
        ("boat of the", "boat"),
        ("film of Dr. King and his nonviolent", "film of Dr. King"),
        ("boat on a lake. It", "boat on a lake"),
    ],
)
def test_scene_ends_on_a_whole_phrase(answer, phrase):
    assert scene.first_phrase(answer) == phrase


def test_an_instruction_of_your_own_and_given_prompts_name_the_run(draw, model, monkeypatch):
    calls = spy(monkeypatch, wit_images, "answer")
    run(f"{draw} --llm {model('opt')} --instruction 'Name a colour'")
    llm, questions = calls[0]
    assert (
        "Name a colour:" in llm.tokenizer.decode(questions[0])
        and "Name a colour" in stored("p/record.json")["run"]["name"]
    )
    write_rows("mine.jsonl", ["a kite", "a boat"])
    run(f"{draw} --prompts mine.jsonl")
    assert prompts() == ["a kite", "a boat"] and stored("p/record.json")["run"]["name"] == "prompts from mine.jsonl"


def test_nan_logits_are_no_empty_answer(draw, model):
    broken = LLM(model("opt"))
    broken.lm.model.decoder.final_layer_norm.weight[0] = torch.nan
    broken.lm.save_pretrained("broken"), broken.tokenizer.save_pretrained("broken")
    assert "logits are NaN" in refused(f"{draw} --llm ./broken")


def test_an_empty_answer_still_gives_a_prompt(draw, model, monkeypatch):
    monkeypatch.setattr(wit_images, "answer", lambda _, questions: [""] * len(questions))
    run(f"{draw} --llm {model('opt')}")
    assert prompts()[0] == ROWS[0]["text"]


def test_scene_favours_the_texts_words_and_its_best_prompt_is_drawn(draw, model, monkeypatch):
    assert sum(answer[0] in "qxzjkv" for answer in scenes_of(model, "opt").candidates("", "q x z j k v")) >= 3
    monkeypatch.setattr(scene, "ranked", lambda *_: ["best", "worst"])
    run(f"{draw} --method scene --llm {model('opt')} --sbert {model('deberta')}")
    assert prompts() == ["best", "best"]


@torch.no_grad()
def test_a_caption_is_the_llms_whole_greedy_answer(model, monkeypatch):
    llm = LLM(model("opt"))
    monkeypatch.setattr(wit_images, "one_sentence", str)
    monkeypatch.setattr(wit_images, "ANSWER_TOKENS", 4)
    question, written = llm.encode("Why?"), []
    for _ in range(4):
        written.append(int(llm.lm(torch.tensor([question + written])).logits[0, -1].argmax()))
    assert wit_images.answer(llm, [question]) == [llm.tokenizer.decode(written)]

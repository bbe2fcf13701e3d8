"""iNLG's losses, its two trainers, and decoding."""

import functools
import math
from pathlib import Path

import finetune
import generate
import pretrain_mapper
from mindseye.formats.rows import Row
from mindseye.networks.decoder import Decoder
from mindseye.networks.inlg import PREFIX, Example, Visual, Writer
from mindseye.stage.steps import Steps

import numpy as np
import pytest
import torch
from conftest import HARD, interrupt, lines, refused, run, spy, stored, write_rows
from PIL import Image
from safetensors.torch import load_file

FAMILIES = ["gpt2", "bart", "t5"]
BATCH = [Example(0, [5, 6, 7, 8], [9, 0, 10]), Example(1, [11], [12, 13, 14, 15, 16])]  # 0 is "!"
V = torch.randn(2, 16, generator=torch.Generator().manual_seed(0))


def writer_of(folder, pictures=True):
    torch.manual_seed(0)
    writer = Writer(folder)
    writer.visual = Visual(16, writer.width, 1) if pictures else None
    return writer.eval()


@pytest.fixture
def data(model):
    """Two pictures with one context and two endings."""
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
    rows = [{"text": "It is", "references": [f"{c}."] * 4, "image": f"{c}.png"} for c in ("red", "blue")]
    write_rows("rows.jsonl", rows)
    run(f"features rows.jsonl --clip {model('clip')} --models pocket --out f.npy")
    return rows


def tune(model, family="gpt2"):
    return f"finetune rows.jsonl --task activitynet --lm {model(family)} --precision float32"


def pretrain(model, family="gpt2"):
    return f"pretrain_mapper rows.jsonl --features f.npy --val rows.jsonl --val-features f.npy --lm {model(family)} --precision float32"


def test_each_loss_equals_a_worked_value():
    logits, labels = torch.tensor([[0.5, 0.25, 0.25]] * 3).log(), torch.tensor([0, 1, 0])
    teacher = 0.9 * (4 / 3) * math.log(2) + 0.1 * (5 / 3) * math.log(2)  # the labels' mean, and the vocabulary's
    t, v = torch.tensor([[2.0, 0], [3, 4]]), torch.tensor([[5.0, 0], [0, 1]])  # cosines: [1, 0] and [0.6, 0.8]
    contrastive = (math.log(1 + math.exp(-10)) + math.log(1 + math.exp(-2))) / 2
    for losses in (
        (finetune.teacher_loss(logits, labels), finetune.contrastive_loss(t, v)),
        pretrain_mapper.captioning_losses(logits, labels, t, v, torch.arange(2)).values(),
    ):
        assert [loss.item() for loss in losses] == pytest.approx([teacher, contrastive], abs=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_only_targets_are_scored_and_padding_changes_nothing(model, family):
    writer = writer_of(model(family))
    logits, labels, t = writer(BATCH, V)
    assert labels.tolist() == [9, 0, 10, 12, 13, 14, 15, 16]
    for i, (example, own) in enumerate(zip(BATCH, logits.split([3, 5]), strict=True)):
        target = torch.tensor([example.target])
        x, _ = writer.embed([example.context + example.target * (family == "gpt2")], V[i : i + 1])
        if family == "gpt2":  # transformers shifts the labels itself
            target = torch.nn.functional.pad(target, (PREFIX + len(example.context), 0), value=-100)
        expected = writer.lm(inputs_embeds=x, labels=target).loss
        torch.testing.assert_close(torch.nn.functional.cross_entropy(own, torch.tensor(example.target)), expected)
        torch.testing.assert_close(writer([example], V[i : i + 1])[2][0], t[i])


@pytest.mark.parametrize(
    ("family", "blocks"), [("gpt2", ["transformer.h"]), ("bart", ["model.encoder.layers", "model.decoder.layers"])]
)
def test_the_contrastive_loss_reaches_every_block(model, family, blocks):
    writer = writer_of(model(family))
    finetune.step_losses(writer, BATCH, V, True)["contrastive"].backward()
    for block in [block for name in blocks for block in writer.lm.get_submodule(name)] + [writer.visual.mapper]:
        assert all(weight.grad.abs().sum() > 0 for weight in block.parameters() if weight.ndim == 2)


def test_the_switch_counts_epochs_and_not_steps(model, data, monkeypatch):
    def trained(out, flags):
        run(f"{tune(model)} --features f.npy --out {out} --epochs 3 --batch-size 4 {flags}")  # two steps an epoch
        return load_file(f"{out}/model.safetensors")["transformer.h.0.mlp.c_fc.weight"]

    steps = spy(monkeypatch, finetune, "step_losses")
    assert not torch.equal(trained("on", "--switch 2"), trained("off", "--contrastive 0"))
    assert [switched_on for *_, switched_on in steps] == [False] * 4 + [True] * 2 + [False] * 6
    on, off = (stored(f"{out}/record.json")["run"]["curves"] for out in ("on", "off"))
    assert on["teacher"][:5] == off["teacher"][:5]  # the first step with the term shows only afterwards
    assert [epochs_done for epochs_done, _ in on["contrastive"]] == [2.5, 3] and "contrastive" not in off
    assert "last epoch is 2" in refused(f"{tune(model)} --features f.npy --out x --epochs 3 --switch 3")


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_swapping_pictures_swaps_the_texts(model, data, family):
    run(f"{tune(model, family)} --features f.npy --out m --epochs 120 --rate 5e-3")
    run(write := "generate rows.jsonl --model m --features f.npy --out t.jsonl")
    assert [row["text"] for row in lines("t.jsonl")] == ["red.", "blue."]
    write_rows("rows.jsonl", data[::-1])
    run(f"features rows.jsonl --clip {model('clip')} --out f.npy")
    run(f"{write} --beams 3")
    assert [row["text"] for row in lines("t.jsonl")] == ["blue.", "red."]


def test_the_shuffled_control_gets_other_rows_pictures(model, data, monkeypatch):
    trained, written = spy(monkeypatch, finetune, "step_losses"), spy(monkeypatch, generate, "Decoder")
    run(f"{tune(model)} --features f.npy --shuffle-pictures --out m --epochs 1")
    run("generate rows.jsonl --model m --features f.npy --out t.jsonl")
    assert np.array_equal(trained[0][2], np.load("f.npy")[[1 - example.row for example in trained[0][1]]])
    assert np.array_equal(written[0][2], np.load("f.npy")[::-1])


def test_a_warm_up_longer_than_the_run_is_cut(model, data, capsys):
    run(f"{tune(model)} --out m --epochs 10 --warmup 100000 --rate 1e-2")
    curve = stored("m/record.json")["run"]["curves"]["teacher"]
    assert "cut to 1" in capsys.readouterr().out and curve[-1][1] < curve[0][1] - 1


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_a_pretrained_mapper_looks_at_the_picture_and_is_handed_on(model, data, family):
    run(f"{pretrain(model, family)} --tune-lm True --epochs 80 --rate 5e-3 --out mapper.pt")
    record = stored("mapper.pt.json")
    assert record["val_loss_shuffled"] > record["val_loss"] + 0.2
    before = torch.load("mapper.pt", weights_only=True)["state_dict"]
    for task, keeps_projection in (("commongen", True), ("rocstories", False)):
        run(f"{tune(model, family)} --task {task} --features f.npy --mapper mapper.pt --epochs 1 --rate 1e-9 --out m")
        after = torch.load("m/visual.pt", weights_only=True)["state_dict"]
        kept = [torch.allclose(before[key], after[key], atol=1e-6) for key in ("mapper.queries", "projection.0.weight")]
        assert kept == [True, keeps_projection]


def test_what_does_not_belong_together_is_refused_even_at_equal_width(model, data):
    run(f"{pretrain(model)} --epochs 1 --out mapper.pt")
    run(f"{tune(model)} --features f.npy --epochs 1 --out m")
    run(f"features rows.jsonl --clip {model('clip-2')} --out other.npy")
    for command in (
        f"{tune(model)} --features other.npy --mapper mapper.pt",
        "generate rows.jsonl --model m --features other.npy",
        f"{pretrain(model)} --val-features other.npy",
    ):
        assert "clip-2" in refused(f"{command} --out x")
    assert "gpt2-2" in refused(f"{tune(model, 'gpt2-2')} --features f.npy --mapper mapper.pt --out x")
    assert "give --features" in refused("generate rows.jsonl --model m --out x")
    write_rows("rows.jsonl", [*data, data[0] | {"id": "new"}])
    assert "lacks id 'new'" in refused(f"{tune(model)} --features f.npy --out x")
    write_rows("rows.jsonl", [data[0], data[1] | {"text": "It was"}])
    assert "id '2' has another text" in refused(f"{tune(model)} --features f.npy --out x")


def test_a_changed_input_or_option_trains_again_and_leaves_nothing_stale(model, data, monkeypatch):
    calls = spy(monkeypatch, finetune, "train")
    for flags, runs in (("--features f.npy", 1), ("--features f.npy", 1), ("--features f.npy --seed 2", 2), ("", 3)):
        run(f"{tune(model)} --epochs 1 --out m {flags}")
        assert len(calls) == runs
    assert not Path("m/visual.pt").exists()
    write_rows("rows.jsonl", [data[0], data[1] | {"references": ["green."]}])
    run(f"{tune(model)} --epochs 1 --out m")
    assert len(calls) == 4


@pytest.mark.parametrize("stage", ["finetune", "pretrain"])
def test_an_interrupted_run_resumes_to_the_same_result(model, data, monkeypatch, stage):
    command = f"{tune(model)} --features f.npy" if stage == "finetune" else f"{pretrain(model)} --tune-lm True"
    command += " --epochs 3 --batch-size 3 --save-every 0"
    run(f"{command} --out a")
    calls = interrupt(monkeypatch, Steps, "log", 5)
    with pytest.raises(SystemExit):
        run(f"{command} --out b")
    run(f"{command} --out b")
    a, b = (torch.load(f"{out}/visual.pt" if stage == "finetune" else out)["state_dict"] for out in "ab")
    torch.testing.assert_close(a, b, atol=0, rtol=0)
    assert len(calls) == 9 + 1 and not list(Path().glob(".*resume*"))


def write(writer, contexts, v, how, seeds=(1, 2)):
    ended = generate.stop_rule(writer.tokenizer, None, 12)
    decoder = Decoder(writer, contexts, v)
    if how == "beam":
        return generate.beam_search(decoder, 3, ended)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return generate.decode(
        decoder, functools.partial(generate.nucleus, 0.9, generators) if how == "nucleus" else generate.greedy, ended
    )


@pytest.mark.parametrize("how", ["greedy", "beam", "nucleus"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_batch_writes_what_single_rows_and_transformers_do(model, family, how):
    writer, contexts = writer_of(model(family)), [example.context for example in BATCH]
    together = write(writer, contexts, V, how)
    for i, context in enumerate(contexts):
        assert [together[i]] == write(writer, [context], V[i : i + 1], how, seeds=[i + 1])
        if how != "nucleus":
            x, mask = writer.embed([context], V[i : i + 1])
            settings = {"num_beams": 3 if how == "beam" else 1, "no_repeat_ngram_size": 0, "early_stopping": False}
            theirs = writer.lm.generate(inputs_embeds=x, attention_mask=mask, max_new_tokens=12, **settings)
            assert together[i] == theirs[0, int(writer.seq2seq) :].tolist()


def test_nucleus_draws_only_from_the_nucleus():
    logits = torch.tensor([[0.05, 0.6, 0.1, 0.25]]).log().expand(2000, -1)
    drawn = generate.nucleus(0.8, [torch.Generator().manual_seed(0)], logits, [0] * 2000)
    assert (drawn.bincount(minlength=4) / 2000).tolist() == pytest.approx([0, 0.6 / 0.85, 0, 0.25 / 0.85], abs=0.03)


def test_stop_rules_and_target_spacing(model):
    writer = writer_of(model("gpt2"))
    ids = writer.tokenizer("Mr. Li paid 3.5 yen. So. No. Go. On").input_ids
    for stops, length in ((1, 20), (4, 32), (None, 99)):
        ended = generate.stop_rule(writer.tokenizer, stops, 50)
        assert next((n for n in range(1, len(ids)) if ended(ids[:n])), 99) == length
    examples = writer.examples([Row("1", "so he", references=["ran</s>", ", too"])], 2, 20)
    assert [writer.tokenizer.decode(e.context + e.target) for e in examples] == ["he ran</s></s>", "he, too</s>"]
    assert examples[0].target.count(writer.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("stage", ["finetune", "pretrain"])
def test_the_loop_trains_on_the_weighted_sum_at_the_scheduled_rate(model, data, monkeypatch, stage):
    from accelerate import Accelerator

    totals, clipped, rates, step = (
        spy(monkeypatch, Accelerator, "backward"),
        spy(monkeypatch, Accelerator, "clip_grad_norm_"),
        [],
        torch.optim.AdamW.step,
    )

    def watched(self, *arguments):
        rates.append(self.param_groups[0]["lr"])
        return step(self, *arguments)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    cleared = spy(monkeypatch, torch.optim.AdamW, "zero_grad")
    command = f"{tune(model)} --features f.npy --switch 0" if stage == "finetune" else pretrain(model)
    run(f"{command} --contrastive 0.3 --epochs 5 --warmup 2 --rate 0.006 --out m")
    curves = stored("m/record.json")["run"]["curves"] if stage == "finetune" else stored("m.json")["curves"]
    expected = [a + 0.3 * b for (_, a), (_, b) in zip(curves["teacher"], curves["contrastive"], strict=True)]
    assert [total.item() for _, total in totals] == pytest.approx(expected)
    assert rates == pytest.approx([0.003, 0.006, 0.006, 0.004, 0.002]) and len(cleared) == len(clipped) == 5


def test_the_switch_keeps_its_share_of_a_shorter_run(model, data, monkeypatch):
    calls = spy(monkeypatch, finetune, "step_losses")
    run(f"{tune(model)} --features f.npy --models paper --epochs 4 --out m")
    assert calls[0][0].lm.training  # so dropout is on
    assert stored("m/record.json")["switch"] == 2  # activitynet's is 10 of 20


@pytest.mark.parametrize("family", FAMILIES)
def test_a_task_of_your_own_is_written_to_its_end(model, family):
    Path("t.csv").write_text("idea,story\n" + "Go,a. b. c. d. e. f.\n" * 2)
    run("prepare table t.csv --text-column idea --reference-column story --models pocket --out rows.jsonl")
    run(f"{tune(model, family)} --task custom --tokens-out 30 --epochs 150 --rate 1e-2 --out m")
    run("generate rows.jsonl --model m --out t.jsonl")
    assert lines("t.jsonl")[0]["text"] == "a. b. c. d. e. f."


def test_generate_reads_and_writes_at_the_lengths_of_training(model, data, monkeypatch):
    run(f"{tune(model)} --tokens-in 2 --tokens-out 4 --epochs 1 --out m")
    calls = spy(monkeypatch, generate, "Decoder")
    run("generate rows.jsonl --model m --out t.jsonl")
    writer, contexts, _ = calls[0]
    assert writer.tokenizer.batch_decode(contexts) == ["is", "is"] and len(lines("t.jsonl")[0]["text"]) <= 4


def test_no_decoding_flag_is_ignored(model, data, monkeypatch):
    run(f"{tune(model)} --tokens-out 4 --epochs 1 --out m")
    command, calls = "generate rows.jsonl --model m --out t.jsonl", spy(monkeypatch, generate, "nucleus")
    assert "--beams" in refused(f"{command} --decoding greedy --beams 5") and "--top-p" in refused(
        f"{command} --decoding beam --top-p 0.5"
    )
    run(f"{command} --top-p 0.5")
    assert calls[0][0] == 0.5 and lines("t.jsonl")[0]["text"] != lines("t.jsonl")[1]["text"]  # one context, two seeds


def test_a_typed_sentence_gets_a_picture_and_a_text(model, capsys):
    write_rows("rows.jsonl", [{"text": "It is", "references": ["red."]}])
    run(f"render rows.jsonl --renderer {model('lcm')} --models pocket --out p")
    run(f"features p --clip {model('clip')} --out f.npy")
    run(f"{tune(model)} --features f.npy --tokens-out 8 --epochs 1 --out m")
    run("generate rows.jsonl --model m --features f.npy --out t.jsonl")
    run("imagine 'It is' --model m --out seen")
    assert lines("seen/text.jsonl") == lines("t.jsonl") and "It imagined seen/picture/" in capsys.readouterr().out
    assert lines("p/index.jsonl")[0]["file"] in Path("seen/index.html").read_text()


def test_a_frozen_lm_stays_frozen_and_the_validation_loss_is_by_the_token(model, data, monkeypatch):
    calls = spy(monkeypatch, pretrain_mapper, "val_losses")
    run(f"{pretrain(model)} --epochs 1 --rate 0.1 --out m.pt")
    writer, examples, features, _ = calls[0]
    torch.testing.assert_close(writer.lm.state_dict(), Writer(model("gpt2")).lm.state_dict(), atol=0, rtol=0)
    logits, labels, _ = writer(examples, torch.tensor(features[[example.row for example in examples]]))
    assert stored("m.pt.json")["val_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4
    )


def test_the_prefix_is_what_becomes_of_the_learned_queries():
    mapper = Visual(16, 32, 1).mapper
    mapper.blocks = torch.nn.Identity()
    assert torch.equal(mapper(V)[1], mapper.queries)


def test_beams_are_ranked_by_their_mean():
    assert generate.Beam(-3.0, [1, 2, 3], 0, 0).score > generate.Beam(-2.0, [1], 0, 0).score


@torch.no_grad()
def test_t_is_the_projection_of_the_mean_state_that_predicts_the_target(model):
    writer, (example, _) = writer_of(model("gpt2")), BATCH
    x, _ = writer.embed([example.context + example.target[:-1]], V[:1])
    states = writer.lm.transformer(inputs_embeds=x).last_hidden_state[0, -len(example.target) :]
    torch.testing.assert_close(writer(BATCH, V)[2][0], writer.visual.projection(states.mean(0)))


def test_a_picture_that_is_twice_in_a_batch_is_not_its_own_negative():
    v = torch.tensor([[1.0, 0], [1, 0], [0, 1]])  # texts that match their pictures perfectly
    expected = (2 * math.log(1 + math.exp(-10)) + math.log(1 + 2 * math.exp(-10))) / 3  # else log 2 for two of them
    assert finetune.contrastive_loss(v, v).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_validation_is_watched_each_epoch_and_changes_no_weight(model, data, family):
    write_rows("val.jsonl", [row | {"references": row["references"][:1]} for row in data[::-1]])
    run(f"features val.jsonl --clip {model('clip')} --out v.npy")
    command = f"{tune(model, family)} --features f.npy --epochs 90 --rate 5e-3"
    run(f"{command} --val val.jsonl --val-features v.npy --out watched")
    run(f"{command} --out plain")
    assert Path("watched/model.safetensors").read_bytes() == Path("plain/model.safetensors").read_bytes()

    record, writer = stored("watched/record.json"), Writer("./watched").eval()
    assert [epoch for epoch, _ in record["run"]["curves"]["val_loss_shuffled"]] == list(range(1, 91))
    writer.visual = Visual.read("watched/visual.pt")
    examples = writer.examples([Row("", "It is", references=["blue."]), Row("", "It is", references=["red."])], 9, 9)
    for key, pictures in (("val_loss", [0, 1]), ("val_loss_shuffled", [1, 0])):
        logits, labels, _ = writer(examples, torch.tensor(np.load("v.npy")[pictures]))
        assert record[key] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4)
    assert record["val_loss"] < record["val_loss_shuffled"]


def test_validation_needs_pictures_just_when_training_has_them(model, data):
    run(f"{tune(model)} --val rows.jsonl --epochs 1 --out m")
    assert stored("m/record.json")["val_loss"] > 0 and stored("m/record.json")["val_loss_shuffled"] is None
    for flags in ("--features f.npy --val rows.jsonl", "--val rows.jsonl --val-features f.npy"):
        assert "--val-features" in refused(f"{tune(model)} {flags} --out x")
    run(f"features rows.jsonl --clip {model('clip-2')} --out other.npy")
    assert "clip-2" in refused(f"{tune(model)} --features f.npy --val rows.jsonl --val-features other.npy --out x")


@pytest.mark.parametrize(("family", "learns"), [("gpt2", True), ("bart", False)])
def test_the_paper_preset_pretrains_with_bart_frozen(model, data, monkeypatch, family, learns):
    calls = spy(monkeypatch, pretrain_mapper, "val_losses")
    run(f"{pretrain(model, family)} --models paper --epochs 1 --out m.pt")
    before, after = (writer.lm.get_input_embeddings().weight for writer in (Writer(model(family)), calls[0][0]))
    assert torch.equal(before, after) != learns


@pytest.mark.parametrize("favourite", ["</s>", "\n", " "])
def test_gpt2_may_not_end_before_it_begins_and_an_empty_text_is_counted(model, data, monkeypatch, capsys, favourite):
    run(f"{tune(model)} --tokens-out 4 --epochs 1 --out m")
    tokenizer, read = Writer(model("gpt2")).tokenizer, Decoder.read

    def biased(self, **inputs):
        read(self, **inputs)
        self.logits[:, tokenizer(["a", favourite], add_special_tokens=False).input_ids] += torch.tensor([[50], [100]])

    monkeypatch.setattr(Decoder, "read", biased)
    run("generate rows.jsonl --model m --out t.jsonl")
    assert lines("t.jsonl")[0]["text"] == ("" if favourite == " " else "a")
    assert ("2 of the 2 texts are empty" in capsys.readouterr().out) == (favourite == " ")


@pytest.mark.parametrize(("preset", "activation"), [("paper", "relu"), ("pocket", "gelu")])
def test_a_mapper_has_its_presets_activation_and_keeps_it(model, data, preset, activation):
    run(f"{pretrain(model, 'gpt2')} --models {preset} --epochs 1 --out m.pt")
    run(f"{tune(model)} --features f.npy --models {preset} --epochs 1 --out new")
    run(f"{tune(model)} --features f.npy --mapper m.pt --models laptop --epochs 1 --out tuned")
    for path in ("m.pt", "new/visual.pt", "tuned/visual.pt"):
        visual = Visual.read(path)
        assert visual.mapper.blocks[0].activation.__name__ == activation
        assert type(visual.projection[1]).__name__.lower() == activation


@pytest.mark.slow
@pytest.mark.download
def test_the_characters_that_t5_lacks_are_named(model, capsys):
    command = f"finetune {HARD}/tables/t5.jsonl --task custom --tokens-in 9 --tokens-out 9 --epochs 1 --out m"
    run(f"{command} --lm google-t5/t5-small")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "cannot read or write" in line]
    assert "<, {, }, ő." in line
    run(f"{command} --lm {model('bart')}")
    assert "cannot read or write" not in capsys.readouterr().out

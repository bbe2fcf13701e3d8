from pathlib import Path

import wit_finetune
import wit_images
from mindseye.models import checkpoints, load, presets, sources
from mindseye.models.hardware import CPU
from mindseye.models.schedules import GillSchedule, learning_rate
from mindseye.networks import gill

import numpy as np
import parity
import pytest
import tiny
import torch
import transformers
from conftest import interrupt, pictures, refused, run, same_pictures, spy, stored, write_rows
from parity import close

FAMILIES = ["opt", "llama", "gpt2"]
TEXTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]
ROWS = [
    {"title": f"T{i}", "text": word * (i + 1), "references": [f"{word}!"]}
    for i, word in enumerate(["ant ", "bee ", "cow ", "dog ", "elk "])
]


def frozen(folder):
    return load.llm_body(sources.find(folder), CPU)


@pytest.fixture
def tune(model, monkeypatch):
    monkeypatch.setitem(presets.TABLES["pocket"]["wit_finetune"], "width", 64)
    write_rows("rows.jsonl", ROWS)
    run(f"features rows.jsonl --captions --models pocket --renderer {model('sd')} --out t.npy")
    return f"wit_finetune rows.jsonl --targets t.npy --val rows.jsonl --val-targets t.npy --llm {model('llama')} --precision float32 --warmup 0"


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize("prefix", ["", "module."])
@torch.no_grad()
def test_parity_with_the_original(prefix):
    tensors, v = parity.weights("gill"), parity.vectors("gill")
    sizes = {
        "hidden_size": 32,
        "word_embed_proj_dim": 32,
        "ffn_dim": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    lm = transformers.OPTModel(transformers.OPTConfig(vocab_size=50274, max_position_embeddings=128, **sizes)).eval()
    checkpoints.fill(
        lm, tensors | {"model.lm.model.decoder.embed_tokens.weight": tensors[gill.IMG_KEY]}, Path(), "model.lm.model."
    )
    tensors[gill.IMG_KEY] = tensors[gill.IMG_KEY][-8:].clone()
    torch.save({"state_dict": {prefix + key: value for key, value in tensors.items()}}, "released.pth.tar")
    model = gill.GILL.read("released.pth.tar")

    texts = [ids[: n - 8].tolist() for ids, n in zip(v["input_ids"], v["caption_len"], strict=True)]
    for g in (
        gill.img_hidden(lm, model.img, texts),
        gill.img_hidden_after(lm, model.img, gill.read_paragraphs(lm, texts)),
    ):
        close(g, v["img_hidden"])
        close(model(g)[..., ::16], v["mapper_out_strided"])
    target = torch.tensor(parity.noise("clip_target", (4, 77, 768)), dtype=torch.float32)
    assert wit_finetune.generation_l2(model(g), target).mean().item() == pytest.approx(40.1241455, rel=1e-5)
    close(model(gill.img_hidden(lm, model.img, [v["prompt_ids"].tolist()]))[0, :, ::16], v["forced_mapper_out_strided"])


@pytest.mark.parametrize("family", FAMILIES)
def test_two_passes_give_the_states_and_gradients_of_one(model, family):
    lm, net = frozen(model(family)), gill.GILL(32, 5, 6, width=16, layers=1)

    def outcome(g):
        return g, torch.autograd.grad(net(g).square().mean(), list(net.parameters()))

    plain = outcome(torch.cat([gill.img_hidden(lm, net.img, [text]) for text in TEXTS]))
    assert plain[1][0].abs().sum(1).all()  # each of the eight rows
    torch.testing.assert_close(outcome(gill.img_hidden(lm, net.img, TEXTS)), plain, atol=1e-5, rtol=1e-4)
    pasts = gill.read_paragraphs(lm, TEXTS)
    for _ in range(2):  # using the kept keys and values does not use them up
        torch.testing.assert_close(outcome(gill.img_hidden_after(lm, net.img, pasts)), plain, atol=1e-5, rtol=1e-4)


def test_long_text_is_cut_before_the_img_tokens(model):
    lm, tokenizer = frozen(model("opt")), load.tokenizer(sources.find(str(model("opt")), "--llm"))
    ids, cut = gill.tokenise(tokenizer, lm, ["x" * 5000, "x" * 2039, "y"], max_tokens=9999)
    assert ([len(row) for row in ids], cut) == ([2040, 2040, 2], [2961, 0, 0])
    assert gill.token_counts(ids, cut) == "2347.7 tokens a paragraph; 33.3% are cut, losing 2961.0 on average"
    assert gill.img_hidden(lm, torch.ones(8, 32), ids[:1]).shape == (1, 8, 32)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_learns_while_the_lm_stays_as_it_was(tune, model, family, monkeypatch):
    calls = spy(monkeypatch, wit_finetune, "train")
    run(f"{tune} --llm {model(family)} --epochs 40 --rate 1e-2 --out g.pt")
    lm, record = calls[0][1].lm, stored("g.pt.json")
    torch.testing.assert_close(lm.state_dict(), frozen(model(family)).state_dict(), atol=0, rtol=0)
    assert record["val_l2"] < record["val_l2_of_mean"]
    assert record["val_l2"] == pytest.approx(min(value for _, value in record["curves"]["val_l2"]))

    reloaded, split = gill.GILL.read("g.pt"), calls[0][1]
    l2 = wit_finetune.generation_l2(
        reloaded(gill.img_hidden(lm, reloaded.img, split.texts)), torch.tensor(split.targets[[0, 1, 2, 3, 4]])
    )
    assert l2.mean().item() == pytest.approx(record["val_l2"], rel=1e-4)
    assert reloaded.img.norm(dim=1).tolist() == pytest.approx(
        [lm.get_input_embeddings().weight.norm(dim=1).mean().item()] * 8, rel=1e-4
    )


def test_keeping_or_regrouping_the_paragraphs_changes_nothing(tune, monkeypatch):
    calls = spy(monkeypatch, gill, "read_paragraphs")
    run(f"{tune} --epochs 3 --out kept.pt")
    assert sum(len(texts) for _, texts in calls) == 3 + 5 + 5  # three short texts to probe the LM, then each split once
    monkeypatch.setattr(wit_finetune, "HELD_TOKENS", 30)
    run(f"{tune} --epochs 3 --cache-gb 0 --out read.pt")
    assert sum(len(texts) for _, texts in calls) == 13 + 3 + 5 + 3 * 10  # and five to centre the new mapper on
    assert stored("kept.pt.json")["val_l2"] == pytest.approx(stored("read.pt.json")["val_l2"], rel=1e-5)


def test_an_interrupted_run_resumes_to_the_same_result(tune, monkeypatch):
    run(f"{(command := f'{tune} --epochs 3 --batch-size 2 --save-every 0')} --out a.pt")
    calls = interrupt(monkeypatch, wit_finetune, "backward", 5)
    with pytest.raises(SystemExit):
        run(f"{command} --out b.pt")
    run(f"{command} --out b.pt")
    assert len(calls) == 9 + 1
    assert stored("a.pt.json")["val_l2"] == pytest.approx(stored("b.pt.json")["val_l2"], rel=1e-6)
    torch.testing.assert_close(weights("a.pt")[gill.IMG_KEY], weights("b.pt")[gill.IMG_KEY])


def test_recall_counts_rows_whose_own_target_is_among_the_ten_nearest():
    targets = torch.eye(20)[:, None] + 7
    guesses = torch.cat([targets[:15], 14 - targets[15:]])  # five point away from their own
    model = torch.nn.Identity()
    model.img = None
    val = wit_finetune.Split(None, [[1]] * 20, targets.numpy())
    val.g = lambda img, rows: guesses[rows]
    figures = wit_finetune.validate(model, val, torch.full((1, 20), 7.0))
    assert figures == {"val_l2": 0.5, "val_l2_of_mean": 1, "val_recall_at_10": 0.75}


def test_the_rates_that_the_optimiser_gets(tune, monkeypatch):
    rates, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda self, *a: rates.append([g["lr"] for g in self.param_groups]) or step(self, *a)
    )
    run(f"{tune} --epochs 4 --warmup 2 --rate 0.01 --out g.pt")
    torch.testing.assert_close(
        torch.tensor(rates), torch.tensor([0.005, 0.01, 0.01, 0.005])[:, None] * torch.tensor([1, 0.01])
    )
    assert learning_rate(9, 10, GillSchedule(**presets.table("paper", "wit_finetune"))) == 3e-4


@pytest.mark.parametrize("family", tiny.UNUSUAL)
def test_other_kinds_of_llm_get_the_right_gradients_and_draw(tune, model, family, monkeypatch):
    calls = spy(monkeypatch, wit_finetune, "backward")
    run(f"{tune} --llm {model(family)} --epochs 1 --out g.pt")
    net, split = calls[0][:2]
    plain = torch.cat([gill.img_hidden(split.lm, net.img, [text]) for text in split.texts])
    gradients = [torch.autograd.grad(g.sin().sum(), net.img)[0] for g in (plain, split.g(net.img, list(range(5))))]
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()
    run("wit_images rows.jsonl --method gill --gill g.pt --steps 2 --out p")
    assert len(pictures("p")) == 5


def test_captions_alone_reads_the_captions(tune, monkeypatch):
    calls = spy(monkeypatch, gill, "tokenise")
    run(f"{tune} --epochs 1 --captions-alone --out g.pt")
    assert calls[0][2] == [row["references"][0] for row in ROWS]


def test_a_checkpoint_draws_with_its_own_models_and_refuses_others(tune, model, monkeypatch):
    run(f"{tune} --epochs 1 --out g.pt")
    draw = "wit_images rows.jsonl --method gill --gill g.pt --steps 2 --precision float32"
    run(f"{draw} --out a")
    run(f"{draw} --out b --batch-size 1")
    assert same_pictures(pictures("a"), pictures("b")) and "T0. ant" in Path("a/index.jsonl").read_text()
    run(f"{tune} --epochs 1 --rate 0.01 --seed 1 --out g.pt")
    run(f"{draw} --out b")
    assert not same_pictures(pictures("a"), pictures("b"))

    calls = spy(monkeypatch, wit_images, "imagine")
    assert "text encoder of" in refused(f"{draw} --out c --renderer {model('sd-2')}")
    assert "made with the LLM" in refused(f"{draw} --out c --llm {model('llama-2')}")
    assert not calls and not Path("c").exists()
    write_rows("rows.jsonl", [ROWS[0] | {"references": ["new"]}])
    assert "another caption" in refused(f"{tune} --out x.pt")


def test_the_renderer_gets_the_states_that_were_trained(tune, model, monkeypatch, capsys):
    run(f"{tune} --epochs 3 --rate 1e-2 --out g.pt")
    calls = spy(monkeypatch, wit_images, "draw")
    run(draw := "wit_images rows.jsonl --method gill --gill g.pt --steps 1 --precision float32 --out p")
    l2 = wit_finetune.generation_l2(torch.stack(calls[0][1]), torch.tensor(np.load("t.npy")).float())
    assert l2.mean().item() == pytest.approx(stored("g.pt.json")["val_l2"], rel=1e-4)
    run(f"{draw} --max-tokens 26")
    assert "2 prompts cut at the LLM's limit" in capsys.readouterr().out


def test_nan_states_are_refused_before_anything_is_drawn(tune, model):
    broken = load.llm(sources.find(model("opt")), CPU)
    broken.model.decoder.final_layer_norm.weight[0] = torch.nan
    broken.save_pretrained("broken"), load.tokenizer(sources.find(model("opt"))).save_pretrained("broken")
    checkpoints.write(gill.GILL(32, 77, 32, width=16, layers=1).stored(), Path("g.pt"))
    draw = f"wit_images rows.jsonl --method gill --gill g.pt --renderer {model('sd')} --llm ./broken --out p"
    assert "states are NaN" in refused(draw)


def test_the_released_layout_needs_only_the_mapper_and_the_eight_rows(tune, model):
    released = gill.GILL(32, 77, 32, width=16, layers=1).bfloat16().stored()
    released["state_dict"]["model.visual_fc.weight"] = torch.ones(3)
    checkpoints.write(released, Path("gill.pth.tar"))
    draw = f"wit_images rows.jsonl --method gill --gill gill.pth.tar --renderer {model('sd')} --steps 2 --out p"
    run(f"{draw} --llm {model('opt')}")
    assert "T0" not in Path("p/index.jsonl").read_text()  # it was trained without titles
    run(f"{tune} --gill gill.pth.tar --llm {model('opt')} --epochs 1 --rate 1e-9 --out g.pt")
    key = f"{gill.MAPPER_KEY}fc.weight"
    torch.testing.assert_close(weights("g.pt")[key], released["state_dict"][key].float())
    assert "is for an OPT" in refused(f"{draw} --llm {model('llama')}")
    del released["state_dict"][key]
    checkpoints.write(released, Path("gill.pth.tar"))
    assert key in refused(f"{draw} --llm {model('opt')}")


def test_the_best_epoch_is_kept_and_not_the_last(tune, monkeypatch):
    losses, seen = iter([3.0, 1.0, 2.0]), []

    def validate(model, *_):
        seen.append(model.img.detach().clone())
        return {"val_l2": next(losses), "val_l2_of_mean": 9.0, "val_recall_at_10": 1.0}

    monkeypatch.setattr(wit_finetune, "validate", validate)
    run(f"{tune} --epochs 3 --out g.pt")
    assert stored("g.pt.json")["best_epoch"] == 1 and torch.equal(weights("g.pt")[gill.IMG_KEY], seen[1])

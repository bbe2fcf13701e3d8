from pathlib import Path

import wit_finetune
import wit_images
from mindseye import gill, load, sources, training

import parity
import pytest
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
    return load.pretrained(sources.find(str(folder), "--llm"), "AutoModel", torch.device("cpu")).requires_grad_(False)


@pytest.fixture
def tune(model):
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
    load.fill(
        lm, tensors | {"model.lm.model.decoder.embed_tokens.weight": tensors[gill.IMG_KEY]}, Path(), "model.lm.model."
    )
    tensors[gill.IMG_KEY] = tensors[gill.IMG_KEY][-8:].clone()
    torch.save({"state_dict": {prefix + key: value for key, value in tensors.items()}}, "released.pth.tar")
    model, _ = gill.read(Path("released.pth.tar"))

    texts = [ids[: n - 8].tolist() for ids, n in zip(v["input_ids"], v["caption_len"], strict=True)]
    for g in (
        gill.img_hidden(lm, model.img, texts),
        wit_finetune.img_hidden(lm, model.img, wit_finetune.read(lm, texts)),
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
    pasts = wit_finetune.read(lm, TEXTS)
    for _ in range(2):  # using the kept keys and values does not use them up
        torch.testing.assert_close(outcome(wit_finetune.img_hidden(lm, net.img, pasts)), plain, atol=1e-5, rtol=1e-4)


def test_long_text_is_cut_before_the_img_tokens(model):
    lm, tokenizer = frozen(model("opt")), load.tokenizer(sources.find(str(model("opt")), "--llm"))
    ids, cut = gill.tokenise(tokenizer, lm, ["x" * 5000, "x" * 2039, "y"], max_tokens=9999)
    assert ([len(row) for row in ids], cut) == ([2040, 2040, 2], [True, False, False])
    assert gill.img_hidden(lm, torch.ones(8, 32), ids[:1]).shape == (1, 8, 32)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_learns_while_the_lm_stays_as_it_was(tune, model, family, monkeypatch):
    calls = spy(monkeypatch, wit_finetune, "train")
    run(f"{tune} --llm {model(family)} --epochs 60 --rate 3e-3 --out g.pt")
    lm, record = calls[0][0], stored("g.pt.json")
    torch.testing.assert_close(lm.state_dict(), frozen(model(family)).state_dict(), atol=0, rtol=0)
    assert record["val_l2"] < record["val_l2_of_mean"]
    assert record["val_l2"] == pytest.approx(min(value for _, value in record["curves"]["val_l2"]))

    reloaded, _ = gill.read(Path("g.pt"))
    split = calls[0][2]
    l2 = wit_finetune.generation_l2(
        reloaded(gill.img_hidden(lm, reloaded.img, split.texts)), split.targets[[0, 1, 2, 3, 4]]
    )
    assert l2.mean().item() == pytest.approx(record["val_l2"], rel=1e-4)
    assert reloaded.img.norm(dim=1).tolist() == pytest.approx(
        [lm.get_input_embeddings().weight.norm(dim=1).mean().item()] * 8, rel=1e-4
    )


def test_keeping_or_regrouping_the_paragraphs_changes_nothing(tune, monkeypatch):
    calls = spy(monkeypatch, wit_finetune, "read")
    run(f"{tune} --epochs 3 --out kept.pt")
    assert sum(len(texts) for _, texts in calls) == 1 + 5 + 5  # one token to measure by, then each split once
    monkeypatch.setattr(wit_finetune, "HELD_TOKENS", 30)
    run(f"{tune} --epochs 3 --cache-gb 0 --out read.pt")
    assert sum(len(texts) for _, texts in calls) == 11 + 1 + 5 + 3 * 10  # and five to centre the new mapper on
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


def test_recall_counts_rows_whose_own_target_is_among_the_ten_nearest(monkeypatch):
    targets = torch.eye(20)[:, None] + 7
    guesses = torch.cat([targets[:15], 14 - targets[15:]])  # five point away from their own
    monkeypatch.setattr(wit_finetune, "img_hidden", lambda lm, img, pasts: torch.stack(pasts))
    model = torch.nn.Identity()
    model.img = None
    val = wit_finetune.Split([[1]] * 20, targets, dict(enumerate(guesses)))
    figures = wit_finetune.validate(None, model, val, torch.full((1, 20), 7.0), wit_finetune.Accelerator(cpu=True))
    assert figures == {"val_l2": 0.5, "val_l2_of_mean": 1, "val_recall_at_10": 0.75}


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


def test_the_released_layout_needs_only_the_mapper_and_the_eight_rows(tune, model):
    released = gill.GILL(32, 77, 32, width=16, layers=1).bfloat16().stored()
    released["state_dict"]["model.visual_fc.weight"] = torch.ones(3)
    training.save(released, Path("gill.pth.tar"))
    draw = f"wit_images rows.jsonl --method gill --gill gill.pth.tar --renderer {model('sd')} --steps 2 --out p"
    run(f"{draw} --llm {model('opt')}")
    assert "T0" not in Path("p/index.jsonl").read_text()  # it was trained without titles
    run(f"{tune} --gill gill.pth.tar --llm {model('opt')} --epochs 1 --rate 1e-9 --out g.pt")
    key = f"{gill.MAPPER_KEY}fc.weight"
    torch.testing.assert_close(weights("g.pt")[key], released["state_dict"][key].float())
    assert "is for an OPT" in refused(f"{draw} --llm {model('llama')}")
    del released["state_dict"][key]
    training.save(released, Path("gill.pth.tar"))
    assert key in refused(f"{draw} --llm {model('opt')}")

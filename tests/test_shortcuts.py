"""Each shortcut that saves time must give what the plain way gives."""

from pathlib import Path

import finetune
import pretrain_mapper
from mindseye.console import ahead
from mindseye.formats.rows import Row
from mindseye.models import hardware, load, quick_inference, sources
from mindseye.models.hardware import CPU, Hardware
from mindseye.networks.clip import Clip
from mindseye.networks.decoder import Decoder, load_writer, safe_for
from mindseye.networks.encoders import TokenEncoder
from mindseye.networks.inlg import Example, Mapper, Visual, Writer
from mindseye.networks.packing import PackingWriter, captions_together
from mindseye.stage.steps import Steps

import numpy as np
import pytest
import torch
from conftest import edit_script, photograph, refused, run, spy, stored, write_rows

FAMILIES = ["gpt2", "bart", "t5"]
HALF = Hardware(CPU.device, torch.bfloat16)
BATCH = [
    Example(0, [5, 6], [9, 0, 10]), Example(0, [5, 6], [7]), Example(0, [5, 6], [11, 12]), Example(0, [5, 6], [3, 4]),
    Example(1, [8], [12, 13, 14, 15, 16]), Example(1, [8], [9, 9]),
]  # fmt: skip
V = torch.randn(2, 16, generator=torch.Generator().manual_seed(0))[[0, 0, 0, 0, 1, 1]]


@pytest.fixture
def has_bfloat16():
    if hardware.half_precision(CPU.device) != torch.bfloat16:
        pytest.skip("this CPU has no bfloat16")


def writer_of(folder, kind=Writer):
    torch.manual_seed(0)
    writer = kind(folder)
    writer.visual = Visual(16, writer.width, 1)
    return writer.eval()


def gradients(writer):
    sum(finetune.step_losses(writer, BATCH, V, True).values()).backward()
    return {name: weight.grad for name, weight in writer.named_parameters()}


@pytest.mark.parametrize("family", [*FAMILIES, "bloom"])
def test_packed_captions_give_the_same_logits_and_gradients(model, monkeypatch, family):
    plain, packing = writer_of(model(family)), writer_of(model(family), PackingWriter)
    packing.together, calls = 3, spy(monkeypatch, Mapper, "forward")
    torch.testing.assert_close(packing(BATCH, V), plain(BATCH, V), atol=1e-4, rtol=1e-4)
    assert [len(v) for _, v in calls] == [6 if family == "bloom" else 3, 6]
    torch.testing.assert_close(gradients(packing), gradients(plain), atol=1e-4, rtol=1e-3)


def test_a_pictures_captions_share_a_batch_and_it_is_never_its_own_negative(model, monkeypatch):
    write_rows("r.jsonl", [{"text": "", "references": ["a.", "bb.", "ccc."]}] * 4)
    np.save("f.npy", np.eye(16)[[0, 1, 2, 1]])
    losses, mapped = spy(monkeypatch, pretrain_mapper, "captioning_losses"), spy(monkeypatch, Mapper, "forward")
    command = f"pretrain_mapper r.jsonl --features f.npy --val r.jsonl --val-features f.npy --lm {model('gpt2')}"
    run(f"{command} --models pocket --epochs 1 --batch-size 24 --out m.pt")
    *_, v, own_picture = losses[0]
    assert len(mapped[0][1]) == 4 and len(v) == 3
    assert torch.equal(v[own_picture], mapped[0][1].repeat_interleave(3, 0))


def test_a_batch_keeps_eight_pictures():
    rows = [Row(str(n), "", references=["a"] * n) for n in (1, 5, 5, 7, 40)]
    assert [captions_together(rows, batch_size) for batch_size in (4, 39, 40, 400)] == [1, 1, 5, 5]


def test_losses_are_not_read_at_each_step_and_a_nan_is_never_saved(model, monkeypatch):
    write_rows("r.jsonl", [{"text": "a", "references": ["b."] * 6}])
    command, reads = (
        f"finetune r.jsonl --task custom --lm {model('gpt2')} --batch-size 1",
        spy(monkeypatch, Steps, "read_losses"),
    )
    run(f"{command} --epochs 1 --out m")
    assert len(reads) == 1 and len(stored("m/record.json")["run"]["curves"]["teacher"]) == 6
    edit_script("finetune", "teacher_loss(logits, labels)}", "teacher_loss(logits, labels) * torch.nan}")
    assert "teacher is nan at step 0" in refused(f"{command} --epochs 1 --save-every 0 --out n")
    assert not list(Path().glob(".n.resume*"))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_half_precision_keeps_the_probabilities_of_logits_that_are_far_from_zero(model, family):
    plain = writer_of(model(family))
    if family == "gpt2":  # as the real one, through its last bias
        plain.lm.transformer.ln_f.bias[0], plain.lm.lm_head.weight[:, 0] = 100, -2
    plain.save(Path("m"))
    contexts, v = [[5, 6, 7], [8]], V[3:5]
    expected = Decoder(plain, contexts, v).logits.log_softmax(-1)
    for on, tolerance in ((CPU, 1e-3), (HALF, 0.1)):
        with on.autocast():
            found = Decoder(load_writer(sources.find("./m"), on), contexts, v).logits.log_softmax(-1)
        assert (found - expected).abs().max() < tolerance
    assert not torch.equal(found, expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("order", [[1, 0, 2], [0, 2, 2]], ids=["within a row", "across rows"])
@torch.no_grad()
def test_a_beam_that_moves_takes_its_past_and_its_context_with_it(model, family, order):
    writer, contexts, v = writer_of(model(family)), [[5, 6, 7], [8]], V[3:5]
    rows, tokens = torch.tensor([0, 0, 1]), torch.tensor([9, 10, 11])
    moved, straight = Decoder(writer, contexts, v), Decoder(writer, [contexts[i] for i in rows[order]], v[rows[order]])
    moved.select(rows.tolist())
    moved.advance(tokens)
    moved.select(order)
    straight.advance(tokens[order])
    for decoder in (moved, straight):
        decoder.advance(tokens)
    torch.testing.assert_close(moved.logits, straight.logits)


@torch.no_grad()
def test_the_quick_pipeline_is_the_plain_one(model, monkeypatch):
    pipeline = load.pipeline(sources.find_renderer(str(model("sd"))), HALF)
    unet, calls = pipeline.unet, spy(monkeypatch, quick_inference, "attention")
    z, c = torch.randn(2, 4, 64, 64).bfloat16(), torch.randn(2, 5, unet.config.cross_attention_dim).bfloat16()
    plain = unet(z, 500, c).sample
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    quick_inference.speed_up_pipeline(pipeline, HALF)
    assert (unet(z, 500, c).sample - plain).norm() < 0.03 * plain.norm() and calls


@pytest.mark.skipif(not quick_inference.HAS_ONEDNN, reason="oneDNN is used only on x86")
@pytest.mark.parametrize("has_it", [True, False])
def test_onednn_gives_the_plain_products_and_without_bfloat16_is_only_for_decoding(model, monkeypatch, has_it):
    layer, x = torch.nn.Linear(8, 4), torch.randn(2, 3, 8)
    plain = layer(x)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})
    quick_inference.speed_up_inference(layer, CPU)
    torch.testing.assert_close(layer(x), plain)
    assert ("forward" in vars(layer)) == has_it
    assert "forward" in vars(load_writer(sources.find(model("bart")), CPU).lm.lm_head)


def test_attention_in_parts_is_attention():
    q, k, v = torch.randn(3, 2, 3, 1030, 8)
    for settings in ({"attn_mask": None, "dropout_p": 0.0}, {"attn_mask": torch.randn(1030, 1030)}, {"scale": 2}):
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, **settings)
        torch.testing.assert_close(quick_inference.attention(q, k, v, **settings), expected)


def test_t5_never_writes_in_float16(model):
    chosen = [safe_for(sources.find(model(family)), Hardware(CPU.device, torch.float16)).dtype for family in FAMILIES]
    assert chosen == [torch.float16, torch.float16, torch.float32]


@torch.no_grad()
def test_an_encoder_stops_at_its_layer(model):
    source = sources.find(model("deberta"))
    encoder, whole = TokenEncoder(source, CPU.device, 1, 99), load.pretrained(source, "AutoModel", CPU.device)
    expected = whole(**encoder.tokenizer("a dog", return_tensors="pt"), output_hidden_states=True).hidden_states[1][0]
    torch.testing.assert_close(encoder(["a dog"])[0].states, expected)
    assert len(encoder.model.encoder.layer) == 1 < len(whole.encoder.layer)


def test_the_next_batch_is_started_before_this_one_is_handed_over():
    started = []
    groups = ahead(lambda n: started.append(n) or -n, [[1, 2], [3], [4]], threads=1)
    assert next(groups) == [-1, -2]
    groups.close()
    assert started == [1, 2, 3]


def test_a_photograph_that_several_rows_chose_is_encoded_once(model, monkeypatch):
    Path("photos").mkdir()
    photograph("photos/0.png", 0)
    write_rows("r.jsonl", ["A dog", "A cat", "A fish"])
    run(f"retrieve r.jsonl --photos photos --clip {model('clip')} --out found")
    calls = spy(monkeypatch, Clip, "pixels")
    run(f"features found --clip {model('clip')} --out f.npy")
    assert [len(pixels) for _, pixels in calls] == [1]
    np.testing.assert_allclose(np.load("f.npy"), np.load("found/vectors.npy"), atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_pocket_runs_are_in_float32_where_the_others_are_in_half(model, has_bfloat16, capsys, family):
    write_rows(
        "rows.jsonl", [{"text": "a", "references": [f"{i}."], "image": photograph(f"{i}.png", i)} for i in (0, 1)]
    )
    trains = f"rows.jsonl --features f.npy --val rows.jsonl --val-features f.npy --lm {model(family)} --epochs 2"
    for preset, precision in (("pocket", "float32"), ("laptop", "bfloat16")):
        run(f"features rows.jsonl --models {preset} --clip {model('clip')} --out f.npy")
        run(f"pretrain_mapper {trains} --out mapper.pt")
        run(f"finetune {trains} --task activitynet --tokens-out 4 --mapper mapper.pt --out m")
        run("generate rows.jsonl --model m --features f.npy --out t.jsonl")
        assert capsys.readouterr().out.count(f"on cpu, {precision}") == 4

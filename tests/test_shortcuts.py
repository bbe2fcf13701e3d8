"""Each shortcut that saves time must give what the plain way gives."""

from pathlib import Path

import finetune
import pretrain_mapper
from mindseye.console import ahead
from mindseye.formats.rows import Row
from mindseye.models import hardware, load, quick_inference, quick_training, sources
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
from conftest import edit_script, lines, photograph, refused, run, spy, stored, write_rows
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel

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


def gradients(writer, on=CPU, passes=1):
    for _ in range(passes):
        with on.autocast(), sdpa_kernel(SDPBackend.MATH):  # so that both sides round alike
            loss = sum(finetune.step_losses(writer, BATCH, V, True).values())
        loss.backward()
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


@pytest.mark.parametrize("family", [*FAMILIES, "llama"])
@pytest.mark.parametrize("on", [CPU, HALF], ids=str)
def test_quick_training_gives_autograds_gradients_and_adds_them_up(model, request, family, on):
    if on is HALF:
        request.getfixturevalue("has_bfloat16")
    plain, quick = writer_of(model(family)), writer_of(model(family))
    for layer in [*plain.modules(), *quick.modules()]:
        if hasattr(layer, "embed_scale"):
            layer.embed_scale = 2.0
    quick_training.quicken(quick, on)
    if on is HALF:  # its eight operations round eight times; the float32 case checks that it is the same function
        quick_inference.fuse_gelu(plain)
    expected, found = gradients(plain, on, passes=2), gradients(quick, on, passes=2)
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= (1e-4 if on is CPU else 0.01) * gradient.norm() + 1e-3, name


def test_a_writer_that_trained_in_half_precision_is_saved_in_float32(model):
    writer = writer_of(model("bart"))
    quick_training.quicken(writer, HALF)
    writer.save(Path("m"))
    assert {tensor.dtype for tensor in load_file("m/model.safetensors").values()} == {torch.float32}


def test_the_smoothed_loss_is_pytorchs():
    logits, labels = torch.randn(4, 7, requires_grad=True), torch.tensor([0, 6, 6, 2])
    ours = quick_training.cross_entropy(logits, labels, 0.1)
    theirs = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    torch.testing.assert_close(*[(loss, torch.autograd.grad(3 * loss, logits)) for loss in (ours, theirs)])


def test_quick_dropout_is_dropout(model, monkeypatch):
    torch.manual_seed(0)
    dropped = quick_training.dropout(torch.ones(1001, 401), 0.1, True, False)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert [(dropped.flatten()[i::4] == 0).float().mean() for i in range(4)] == pytest.approx([0.1] * 4, abs=0.004)
    writer, calls = writer_of(model("bart")).train(), spy(monkeypatch, quick_training, "dropout")
    quick_training.quicken(writer, CPU)
    assert not torch.equal(writer(BATCH, V)[0], writer(BATCH, V)[0]) and calls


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
def test_half_precision_keeps_the_probabilities_of_logits_that_are_far_from_zero(model, has_bfloat16, family):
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
def test_the_quick_pipeline_is_the_plain_one(model, has_bfloat16):
    pipeline = load.pipeline(sources.find_renderer(str(model("sd"))), HALF)
    unet, vae = pipeline.unet, pipeline.vae
    z, c = torch.randn(2, 4, 64, 64).bfloat16(), torch.randn(2, 5, unet.config.cross_attention_dim).bfloat16()

    def outputs():
        return unet(z, 500, c).sample, vae.decode(z[..., :9, :7]).sample

    expected = outputs()
    quick_inference.quicken_pipeline(pipeline, HALF)
    for quick, plain in zip(outputs(), expected, strict=True):
        assert (quick - plain).norm() < 0.03 * plain.norm()
    assert not unet.conv_in.weight.numel() and vae.decoder.up_blocks[0].upsamplers[0].use_conv_transpose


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


@pytest.fixture
def found(model):
    Path("photos").mkdir()
    for i in range(2):
        photograph(f"photos/{i}.png", i)
    write_rows("r.jsonl", ["A dog", "A cat", "A fish"])
    run(f"retrieve r.jsonl --photos photos --once --clip {model('clip')} --precision float32 --out found")
    return f"features found --clip {model('clip')} --precision float32"


def test_retrieves_vectors_are_copied_and_are_what_looking_again_gives(found, monkeypatch):
    calls = spy(monkeypatch, Clip, "pixels")
    run(f"{found} --out f.npy")
    copied, left_out = np.load("f.npy"), stored("f.npy.json")["left_out"]
    assert not calls and len(left_out) == 1
    run(f"{found} --look-again --out f.npy")
    assert len(calls) == 1 and stored("f.npy.json")["left_out"] == left_out
    np.testing.assert_allclose(copied, np.load("f.npy"), atol=1e-5)


@pytest.mark.parametrize("change", ["clip", "precision", "picture", "vectors"])
def test_retrieves_vectors_are_not_copied_once_they_might_be_wrong(found, model, monkeypatch, request, change):
    if change == "precision":
        request.getfixturevalue("has_bfloat16")
    if change == "picture":
        photograph(Path("found", next(line["file"] for line in lines("found/index.jsonl") if line["file"])), 9)
    if change == "vectors":
        np.save("found/vectors.npy", np.load("found/vectors.npy") + 1)
    calls = spy(monkeypatch, Clip, "pixels")
    run(
        f"{found} --out f.npy " + {"clip": f"--clip {model('clip-2')}", "precision": "--precision auto"}.get(change, "")
    )
    assert calls


def test_another_precision_encodes_every_line_again(found, has_bfloat16):
    run(f"{found} --look-again --out f.npy")
    exact = np.load("f.npy")
    run(f"{found} --look-again --precision auto --out f.npy")
    assert 0 < np.abs(np.load("f.npy") - exact).max() < 0.1 * np.abs(exact).max()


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

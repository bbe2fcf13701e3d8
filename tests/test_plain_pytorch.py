"""What a student tries inside a trainer does what PyTorch's documentation says."""

import copy
from pathlib import Path

import finetune
import pretrain_mapper
from mindseye.models import hardware
from mindseye.models.hardware import CPU, Hardware
from mindseye.models.quick_training import speed_up_training
from mindseye.networks.inlg import Example, Visual, Writer

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import edit_script, run, stored, write_rows
from safetensors.torch import load_file

HALF = Hardware(CPU.device, torch.bfloat16)
BATCH = [Example(0, [5, 6], [9, 0, 10]), Example(1, [8], [12, 13, 14, 15, 16])]
V = torch.randn(2, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def in_bfloat16(monkeypatch):
    """On any CPU. One without it emulates it."""
    monkeypatch.setattr(hardware, "half_precision", lambda _: torch.bfloat16)


def test_a_masked_label_gets_no_gradient():
    logits, labels = torch.randn(3, 7, requires_grad=True), torch.tensor([2, -100, 6])
    expected = F.cross_entropy(logits[[0, 2]], labels[[0, 2]], label_smoothing=0.1)
    pretraining = pretrain_mapper.captioning_losses(logits, labels, V, V, torch.arange(2))["teacher"]
    for loss in (finetune.teacher_loss(logits, labels), pretraining):
        (gradient,) = torch.autograd.grad(loss, logits)
        assert loss.item() == pytest.approx(expected.item()) and gradient.any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("family", ["gpt2", "bart", "t5", "llama"])
@pytest.mark.parametrize("on", [CPU, HALF], ids=str)
def test_each_loss_has_the_plain_gradient_with_the_same_dropout(model, family, on):
    plain = Writer(model(family))
    plain.visual = Visual(16, plain.width, 1)
    quick = copy.deepcopy(plain.train())
    speed_up_training(quick, on)

    def gradients(writer):
        torch.manual_seed(0)
        with on.autocast():
            losses = finetune.step_losses(writer, BATCH, V, True)
        weights = [writer.lm.get_input_embeddings().weight, writer.visual.mapper.queries]
        found = [one for loss in losses.values() for one in torch.autograd.grad(loss, weights, retain_graph=True)]
        assert all(weight.grad is None for weight in writer.parameters())
        losses["contrastive"].backward()  # a second pass, and one that does not go through the output layer
        return [*found, weights[0].grad]

    torch.testing.assert_close(gradients(quick), gradients(plain), atol=0, rtol=0)


@pytest.mark.parametrize("stage", ["finetune", "pretrain_mapper --tune-lm True", "pretrain_mapper --tune-lm False"])
def test_half_precision_does_not_blur_the_losses_of_gpt2(model, in_bfloat16, stage):
    writer = Writer(model("gpt2"))
    with torch.no_grad():  # its logits lie far from 0, as the real one's do
        writer.lm.transformer.ln_f.bias[0], writer.lm.lm_head.weight[:, 0] = 1000, -2
    writer.save(Path("lm"))
    write_rows("r.jsonl", [{"text": "a", "references": [word]} for word in "bc"])
    np.save("f.npy", np.eye(16)[:2])
    inputs, losses = "r.jsonl --features f.npy --val r.jsonl --val-features f.npy --task activitynet --lm ./lm", []
    for precision in ("float32", "auto"):
        run(f"{stage} {inputs} --epochs 1 --rate 1e-9 --precision {precision} --out {precision}")
        record = stored(f"{precision}/record.json" if stage == "finetune" else f"{precision}.json")
        losses.append(record["val_loss"])
    assert 0 < abs(losses[0] - losses[1]) < 0.02
    if stage == "finetune":  # what is saved is the model itself, in float32
        saved = load_file("auto/model.safetensors")["transformer.wte.weight"]
        torch.testing.assert_close(saved, writer.lm.transformer.wte.weight.detach())


@pytest.mark.parametrize(("frozen", "blocks_learn"), [("lm.transformer.wte", True), ("lm", False)])
def test_what_a_student_freezes_is_frozen_and_nothing_else(model, in_bfloat16, frozen, blocks_learn):
    edit_script(
        "finetune", "    writer = Writer(lm)\n", f"    writer = Writer(lm)\n    writer.{frozen}.requires_grad_(False)\n"
    )
    write_rows("r.jsonl", [{"text": "a", "references": [word]} for word in "bc"])
    np.save("f.npy", np.eye(16)[:2])
    run(f"finetune r.jsonl --features f.npy --task custom --lm {model('gpt2')} --epochs 2 --rate 0.1 --out m")
    before, after = Writer(model("gpt2")).lm, Writer("./m").lm
    assert torch.equal(before.transformer.wte.weight, after.transformer.wte.weight)
    moved = (before.transformer.h[0].mlp.c_fc.weight - after.transformer.h[0].mlp.c_fc.weight).abs().max()
    assert (moved > 0.01) == blocks_learn
    if not blocks_learn:
        ids = torch.tensor([[5, 6, 7]])
        torch.testing.assert_close(*(lm(ids).logits.log_softmax(-1) for lm in (before, after)), atol=0.05, rtol=0)

"""Teach the mapper to turn a picture into a prefix, by captioning (iNLG, Zhu et al.).

A few hundred examples cannot train a mapper from nothing. So it first learns on many captioned photographs, where the
LM sees only the prefix c = Mapper(v) and must write the caption y. The losses are finetune.py's, without the switch:

    L = mean over caption tokens of -log p(y_j | c, y_<j)  +  lambda * L_contrastive

Has it learnt to look? Score the validation captions again with other rows' pictures. val_loss_shuffled - val_loss is
what the right picture is worth, in nats a token. Near 0, the LM is ignoring the prefix.

    python pretrain_mapper.py train.jsonl --features f.npy --val val.jsonl --val-features v.npy --out mapper.pt

Reads rows with captions as references, and their features. Writes the mapper and the projection. The LM is not kept:
finetune.py starts from the stock one.
"""

from dataclasses import dataclass
from pathlib import Path

from mindseye import cli, hardware, records, sets, sources, training
from mindseye.arrays import Features, read_features
from mindseye.cli import say
from mindseye.journal import batches
from mindseye.rows import read_rows
from mindseye.tasks import TASKS, TaskName
from mindseye.writer import Example, Visual, Writer

import torch
import torch.nn.functional as F
from torch import Tensor
from tyro.conf import Positional


@dataclass
class Options:
    rows: Positional[Path]
    """Training rows (.jsonl) whose references are captions."""
    features: Path
    """Their pictures, from features.py."""
    val: Path
    """Validation rows."""
    val_features: Path
    """Their pictures."""
    out: Path
    """The mapper (.pt)."""
    task: TaskName = "rocstories"
    """The task that the mapper is for. It only chooses the LM: BART for commongen, else GPT-2."""
    models: cli.SetName | None = None
    """The model set. Default: that of the features' record."""
    lm: str | None = None
    """A GPT-2, BART or T5 by hub name or folder, instead of the task's."""
    tune_lm: bool | None = None
    """Train the LM too. Default: the set's (the paper does)."""
    contrastive: float = 0.2
    """lambda. The paper's is not known; this is the smallest of its tasks'."""
    epochs: int | None = None
    """Passes over all the captions. Default: the set's."""
    batch_size: int | None = None
    """Default: the set's."""
    rate: float | None = None
    """AdamW's peak learning rate. Default: the set's."""
    warmup: int | None = None
    """Steps before the peak. Default: the set's."""
    seed: int = 41
    """Decides the first weights, the order of batches and dropout."""
    save_every: float = 60
    """Seconds between the saves that a killed run resumes from."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: cli.Precision = "auto"
    """auto is mixed precision where the hardware gains from it."""


MAX_TOKENS = 64  # COCO's captions average 11 words


def captioning_losses(logits: Tensor, labels: Tensor, t: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    teacher = F.cross_entropy(logits.float(), labels, label_smoothing=0.1)
    cosines = F.normalize(t.float()) @ F.normalize(v).T  # (captions, pictures)
    return teacher, F.cross_entropy(cosines / 0.1, torch.arange(len(v), device=v.device))


@torch.no_grad()
def nats_a_token(writer: Writer, examples: list[Example], features: Features, batch_size: int) -> float:
    """Without smoothing, so that it is the LM's real surprise."""
    total = 0.0
    for batch in batches(sorted(examples, key=lambda example: len(example.target)), batch_size, "validating"):
        logits, labels, _ = writer.eval()(batch, features[[example.row for example in batch]].to(writer.lm.device))
        total += F.cross_entropy(logits.float(), labels, reduction="sum").item()
    return total / sum(len(example.target) for example in examples)


def main(options: Options) -> None:
    features = read_features(options.features, read_rows(options.rows, need=["references"]), options.rows)
    val = read_features(options.val_features, read_rows(options.val, need=["references"]), options.val)
    records.claim(options.out, "pretrain_mapper")
    clip = features.record["models"]["clip"]
    sources.must_match(options.val_features, "CLIP", val.record["models"]["clip"], clip)
    models = sets.choose(options.models, features.record)
    lm = sources.find(options.lm or TASKS[options.task].lm(models), "--lm")
    inputs = [(f.record["digest"], [(row.id, row.references) for row in f.rows]) for f in (features, val)]
    record = records.new(
        "pretrain_mapper", options, models.name, {"lm": lm.noted, "clip": clip}, features.rows, models, inputs
    )
    if records.up_to_date(options.out, record):
        return

    accelerator, plan = (
        hardware.accelerator(options.device, options.precision),
        training.settle(models.pretrain, options),
    )
    writer = Writer(lm, accelerator.device)
    tune_lm = models.pretrain_tunes_lm if options.tune_lm is None else options.tune_lm
    writer.lm.requires_grad_(tune_lm).train(tune_lm)
    torch.manual_seed(options.seed)
    writer.visual = Visual(features.array.shape[1], writer.width, models.mapper_layers).to(accelerator.device)
    examples = writer.examples(features.rows, MAX_TOKENS, MAX_TOKENS)
    optimiser = torch.optim.AdamW([w for w in writer.parameters() if w.requires_grad], weight_decay=0.01, fused=True)
    model, optimiser = accelerator.prepare(writer, optimiser)

    run = training.Run(options, record, plan, len(examples), optimiser, accelerator.scaler)
    for step in run:
        batch = [examples[i] for i in step.examples]
        v = features[[example.row for example in batch]].to(accelerator.device)
        logits, labels, t = model(batch, v)
        teacher, contrastive = captioning_losses(logits, labels, t, v)
        accelerator.backward(teacher + options.contrastive * contrastive)
        accelerator.clip_grad_norm_(writer.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        run.log(teacher=teacher.item(), contrastive=contrastive.item())

    examples = writer.examples(val.rows, MAX_TOKENS, MAX_TOKENS)
    record["val_loss"] = nats_a_token(writer, examples, val, plan.batch_size)
    record["val_loss_shuffled"] = nats_a_token(writer, examples, val.shuffled(), plan.batch_size)
    with records.publish(options.out, record | {"curves": run.curves()}) as draft:
        training.save(writer.visual.stored(), draft)
    run.close()
    say(f"{options.out}: val_loss {record['val_loss']:.3f}, val_loss_shuffled {record['val_loss_shuffled']:.3f}")


if __name__ == "__main__":
    cli.run(Options, main)

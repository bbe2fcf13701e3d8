"""Teach a language model to write from a context and its picture, on few examples (iNLG, Zhu et al.).

The picture's features v become a prefix c that the LM reads before the context x (mindseye/writer.py). One loss asks
for the reference y. A second asks that the text, summed up as t, be nearer to its own picture than to the others:

    L_teacher     = mean over target tokens of -log p(y_j | c, x, y_<j)
    L_contrastive = mean_i -log( exp(cos(t_i, v_i) / 0.1) / sum_j exp(cos(t_i, v_j) / 0.1) )

    L = L_teacher                               while epoch < N: first learn to write
    L = L_teacher + lambda * L_contrastive      from then on: the switch

    python finetune.py train.jsonl --task rocstories --features f.npy --mapper mapper.pt --out model/

Reads rows with references, their features, and a pretrained mapper. Without --features it trains the text-only
baseline. Writes a folder that transformers opens, with the mapper and projection in visual.pt.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindseye import cli, hardware, records, sets, sources, training
from mindseye.arrays import Features, read_features
from mindseye.cli import Refusal, say
from mindseye.files import digest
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
    """Training rows (.jsonl), each with a text and references."""
    task: TaskName
    """The recipe: which LM, N, lambda, lengths, and how generate.py decodes."""
    out: Path
    """The model's folder."""
    features: Path | None = None
    """The rows' pictures, from features.py. Without it the model reads text only."""
    mapper: Path | None = None
    """From pretrain_mapper.py. Without it the mapper starts at random."""
    shuffle_pictures: bool = False
    """A control: each row gets another row's picture, here and in generate.py."""
    contrastive: float | None = None
    """lambda; 0 leaves the prefix alone. Default: the task's."""
    switch: int | None = None
    """N, counting epochs from 0. Default: the task's share of the epochs."""
    models: cli.SetName | None = None
    """The model set. Default: that of the inputs' records, else paper."""
    lm: str | None = None
    """A GPT-2, BART or T5 of any size, by hub name or folder. Default: the task's."""
    epochs: int | None = None
    """Default: the set's (the paper: 20)."""
    batch_size: int | None = None
    """Default: the set's (the paper: 8)."""
    rate: float | None = None
    """AdamW's peak learning rate. Default: the set's (the paper: 2e-5)."""
    warmup: int | None = None
    """Steps before the peak. Default: the task's."""
    seed: int = 41
    """The paper uses 41, 42 and 43."""
    save_every: float = 60
    """Seconds between the saves that a killed run resumes from."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: cli.Precision = "auto"
    """auto is mixed precision where the hardware gains from it."""


def teacher_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """logits (targets, vocabulary) and labels (targets): neither the context nor padding is among them."""
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def contrastive_loss(t: Tensor, v: Tensor) -> Tensor:
    cosines = F.normalize(t.float()) @ F.normalize(v).T  # (texts, pictures); the true pairs are on the diagonal
    return F.cross_entropy(cosines / 0.1, torch.arange(len(t), device=t.device))


def step_losses(writer: Any, batch: list[Example], v: Tensor | None, switched_on: bool) -> dict[str, Tensor]:
    logits, labels, t = writer(batch, v)
    losses = {"teacher": teacher_loss(logits, labels)}
    if switched_on and v is not None:
        losses["contrastive"] = contrastive_loss(t, v)
    return losses


def train(
    writer: Writer,
    examples: list[Example],
    features: Features | None,
    record: records.Record,
    plan: sets.Training,
    options: Options,
) -> training.Run:
    accelerator = hardware.accelerator(options.device, options.precision)
    optimiser = torch.optim.AdamW(writer.to(accelerator.device).parameters(), weight_decay=0.01, fused=True)
    model, optimiser = accelerator.prepare(writer.train(), optimiser)
    run = training.Run(options, record, plan, len(examples), optimiser, accelerator.scaler)
    weight, switch = record["contrastive"], record["switch"]
    for step in run:  # the rate warms up, then falls linearly to 0
        batch = [examples[i] for i in step.examples]
        v = features[[example.row for example in batch]].to(accelerator.device) if features else None
        losses = step_losses(model, batch, v, switched_on=weight > 0 and step.epoch >= switch)
        accelerator.backward(losses["teacher"] + weight * losses.get("contrastive", 0))
        accelerator.clip_grad_norm_(writer.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        run.log(**{name: loss.item() for name, loss in losses.items()})
    return run


def main(options: Options) -> None:
    if not options.features and (options.mapper or options.shuffle_pictures or options.contrastive):
        raise Refusal("--mapper, --shuffle-pictures and --contrastive need --features")
    task, rows = TASKS[options.task], read_rows(options.rows, need=["text", "references"])
    records.claim(options.out, "finetune", folder=True)
    features = read_features(options.features, rows, options.rows) if options.features else None
    pretrained = records.read(options.mapper, "pretrain_mapper") if options.mapper else {}
    mapper = Visual.read(options.mapper) if options.mapper else None
    prepared = records.read(options.rows, "prepare", optional=True)
    models = sets.choose(options.models, features.record if features else {}, prepared)
    lm = sources.find(options.lm or task.lm(models), "--lm")
    used = {"lm": lm.noted} | (features.record["models"] if features else {})
    if options.mapper:
        for role, name in (("lm", "LM"), ("clip", "CLIP")):
            sources.must_match(options.mapper, name, pretrained["models"][role], used[role])
    if features:
        features = features.shuffled() if options.shuffle_pictures else features
        rows = features.rows

    plan = training.settle(replace(models.finetune, warmup=min(models.finetune.warmup, task.warmup)), options)
    weight = 0 if not features else task.contrastive if options.contrastive is None else options.contrastive
    switch = min(round(task.switch / 20 * plan.epochs), plan.epochs - 1) if options.switch is None else options.switch
    if weight and switch >= plan.epochs:
        raise Refusal(f"--switch {switch}: the last epoch is {plan.epochs - 1}; --contrastive 0 turns that loss off")
    inputs = [row.references for row in rows], features and features.record["digest"], pretrained.get("digest")
    record = records.new("finetune", options, models.name, used, rows, models, task, *inputs)
    if records.up_to_date(options.out, record, folder=True):
        return
    name = "shuffled pictures" if options.shuffle_pictures else "prefix + contrastive" if weight else "prefix only"
    record |= {"task": options.task, "contrastive": weight, "switch": switch, "shuffled": options.shuffle_pictures}

    writer = Writer(lm, torch.device("cpu"))
    torch.manual_seed(options.seed)
    if features:
        writer.visual = (
            Visual(**mapper.sizes) if mapper else Visual(features.array.shape[1], writer.width, models.mapper_layers)
        )
        if mapper:
            writer.visual.mapper = mapper.mapper
            writer.visual.projection = (mapper if task.keeps_projection else writer.visual).projection
    examples = writer.examples(rows, task.tokens_in, task.tokens_out)
    run = train(writer, examples, features, record, plan, options)

    # For report.py: runs that differ only by their seed, and so by their few-shot sample, form one group.
    drawn_by = features.record.get("drawn_by") if features else None
    fraction = prepared.get("options", {}).get("fraction")
    group = digest(options.task, used, drawn_by, vars(plan), weight, switch, pretrained.get("digest"), fraction)
    record["run"] = {"name": name if features else "text only", "seed": options.seed, "group": group}
    record["run"] |= {"curves": run.curves(), "switch": switch if weight else None}
    with records.publish(options.out, record) as draft:
        writer.lm.save_pretrained(draft)
        writer.tokenizer.save_pretrained(draft)
        if writer.visual:
            training.save(writer.visual.stored(), draft / "visual.pt")
    run.close()
    say(f"{options.out}: {record['run']['name']}, {len(examples)} examples, {run.total} steps")


if __name__ == "__main__":
    cli.run(Options, main)

"""Teach a language model (LM) to write from a context and its picture, on few examples (iNLG, Zhu et al.).

The picture's features v become a prefix c that the LM reads before the context x (mindseye/networks/inlg.py). One loss
asks for the reference y. A second asks that the text, summed up as t, be nearer to its own picture than to the others:

    L_teacher     = mean over target tokens of -log p(y_j | c, x, y_<j)
    L_contrastive = mean_i -log( exp(cos(t_i, v_i) / 0.1) / sum_j exp(cos(t_i, v_j) / 0.1) )

    L = L_teacher                               while epoch < N: first learn to write
    L = L_teacher + lambda * L_contrastive      from then on: the switch

    python finetune.py train.jsonl --task rocstories --features f.npy --mapper mapper.pt --out model/

Reads rows with references, their features, and a pretrained mapper. Without --features it trains the text-only
baseline. With --val it prints the loss on other rows after each epoch, with their own pictures and with shuffled ones.
Writes a folder that transformers opens, with the mapper and projection in visual.pt.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from mindseye.console import Refusal, say
from mindseye.formats.records import Finetuned, Pretrained, Run
from mindseye.formats.revisions import must_match
from mindseye.models.presets import Preset, table
from mindseye.models.schedules import Schedule
from mindseye.networks.tasks import TASKS, Task, TaskName
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.stage import Stage, staged
lazy from mindseye.formats.arrays import Features
lazy from mindseye.models.hardware import Hardware, to_device
lazy from mindseye.models.quick_training import speed_up_training
lazy from mindseye.models.rounding import centre_logits
lazy from mindseye.networks.inlg import Example, Visual, Writer
lazy from mindseye.networks.validation import val_losses
lazy from mindseye.stage.steps import Steps

from tyro.conf import Positional
lazy import torch
lazy import torch.nn.functional as F
lazy from torch import Tensor, nn


def teacher_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """logits (targets, vocabulary) and labels (targets): neither the context nor padding is among them."""
    # Smoothing spreads a tenth of each label over the vocabulary, so that a few rows are not learnt by heart.
    return F.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def contrastive_loss(t: Tensor, v: Tensor) -> Tensor:
    """Each text must pick out its own picture from the batch's, as in a multiple-choice question."""
    cosines = F.normalize(t.float()) @ F.normalize(v).T  # (texts, pictures)
    own_picture = torch.arange(len(t), device=t.device)  # the true pairs are on the diagonal

    # Two texts may have the same picture. For each of them, the other's copy is no wrong answer.
    is_copy = (v[:, None] == v).all(-1).fill_diagonal_(False)  # (texts, pictures)
    cosines = cosines.masked_fill(is_copy, -torch.inf)
    return F.cross_entropy(cosines / 0.1, own_picture)  # cosines lie close together, and the 0.1 spreads them out


def step_losses(writer: nn.Module, batch: list[Example], v: Tensor | None, switched_on: bool) -> dict[str, Tensor]:
    """Every loss named here is logged and trained on. To add one, add a line."""
    logits, labels, t = writer(batch, v)
    losses = {"teacher": teacher_loss(logits, labels)}
    if switched_on and v is not None:
        losses["contrastive"] = contrastive_loss(t, v)
    return losses


def switch_epoch(n_of_20: int, epochs: int) -> int:
    """N. The paper counts it out of 20 epochs. A shorter run switches at the same share, and by its last epoch."""
    return min(round(n_of_20 / 20 * epochs), epochs - 1)


type Split = tuple[list[Example], Features | None]  # the examples, and their rows' pictures


def train(writer: Writer, training: Split, val: Split, task: Task, steps: Steps, hardware: Hardware) -> None:
    examples, features = training
    val_examples, val_features = val
    writer.to(hardware.device).train()
    centre_logits(writer.lm, hardware.dtype)  # or half precision would blur GPT-2's probabilities
    speed_up_training(writer, hardware)
    optimiser = torch.optim.AdamW(writer.parameters(), weight_decay=0.01, fused=True)  # the LM and the mapper learn
    accelerator = hardware.accelerator()
    model, optimiser = accelerator.prepare(writer, optimiser)  # `model` is the writer, in mixed precision
    loss_weights = {"contrastive": task.contrastive}  # lambda; any other loss has weight 1

    for step in steps.resumable(optimiser):
        batch = [examples[i] for i in step.examples]
        v = None
        if features:
            v = to_device(features[[example.row for example in batch]], hardware.device)  # (rows, clip_width)

        switched_on = task.contrastive > 0 and step.epoch >= task.switch
        losses = step_losses(model, batch, v, switched_on)
        total = sum(loss_weights.get(name, 1) * loss for name, loss in losses.items())
        accelerator.backward(total)

        accelerator.clip_grad_norm_(writer.parameters(), 1.0)  # one odd batch cannot throw the weights far
        optimiser.param_groups[0]["lr"] = step.rate  # it rises and then falls: mindseye/models/schedules.py
        optimiser.step()
        optimiser.zero_grad()
        steps.log(**losses)
        if step.ends_epoch and val_examples:
            steps.log(**val_losses(writer, val_examples, val_features, steps.batch_size))


@dataclass(frozen=True)
class Options:
    rows: Positional[Path]
    """Training rows (.jsonl), each with a text and references."""
    task: TaskName
    """The recipe: which LM, N, lambda, lengths, and how generate.py decodes. custom is for your own data."""
    out: Path
    """The model's folder."""
    features: Path | None = None
    """The rows' pictures, from features.py or any .npy with a line a row. Without it the model reads text only."""
    mapper: Path | None = None
    """From pretrain_mapper.py. Without it the mapper starts at random."""
    val: Path | None = None
    """Validation rows. They are only watched: the last epoch's model is the one that is kept, as in the paper."""
    val_features: Path | None = None
    """Their pictures."""
    shuffle_pictures: bool = False
    """A control: each row gets another row's picture, here and in generate.py."""
    contrastive: flag.NonNegative | None = None
    """lambda; 0 leaves the prefix alone. Default: 1 for activitynet, 1.5 for commongen, else 0.2."""
    switch: flag.Natural | None = None
    """N, counting epochs from 0. Default, of 20 epochs: 10 for activitynet, 4 for commongen and pocket, else 15."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the inputs were made with, else paper."""
    lm: flag.ModelName | None = None
    """A GPT-2, BART or T5 of any size, by hub name or folder. Default: BART for commongen, else GPT-2."""
    tokens_in: flag.Memory[flag.Count] | None = None
    """The longest context. Default: 100 for activitynet, 150 for rocstories, 32 for commongen, 256 for custom."""
    tokens_out: flag.Memory[flag.Count] | None = None
    """The longest target, here and in generate.py. Default: as --tokens-in, but 64 for commongen."""
    epochs: flag.Count | None = None
    """Passes over the rows. Default: 20; 8 for pocket."""
    batch_size: flag.Memory[flag.Count] | None = None
    """Examples a step. Default: 8."""
    rate: flag.Positive | None = None
    """AdamW's peak learning rate. Default: 2e-5; 2e-4 for pocket."""
    warmup: flag.Natural | None = None
    """Steps before the peak. Default: 400; 200 for commongen; 5 for pocket."""
    seed: flag.Seed = 41
    """Decides the first weights, the order of batches and dropout. The paper uses 41, 42 and 43."""
    save_every: flag.Speed[flag.NonNegative] = 300
    """Seconds between the saves that a killed run resumes from."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto is mixed precision where the hardware gains from it."""
    keep: flag.Keep = False
    again: flag.Again = False

    def __post_init__(self) -> None:
        if not self.features and (self.mapper or self.shuffle_pictures or self.contrastive or self.switch):
            raise Refusal("--mapper, --shuffle-pictures, --contrastive and --switch need --features")
        if bool(self.val_features) != bool(self.val and self.features):
            raise Refusal("--val-features goes with --val and --features, and together they need it")


def recipe(options: Options, preset: Preset, stage: Stage) -> tuple[Task, Schedule]:
    """The task's settings and the preset's schedule. `stage.setting` gives a flag's value, or else the default."""
    task, usual = TASKS[options.task], table(preset.name, "finetune")
    n_of_20 = min(usual.pop("switch"), task.switch)
    usual["warmup"] = min(usual["warmup"], task.warmup)
    schedule = stage.settings(Schedule, usual)
    task = replace(
        task,
        contrastive=stage.setting("contrastive", task.contrastive if options.features else 0),
        switch=stage.setting("switch", switch_epoch(n_of_20, schedule.epochs)),
        tokens_in=stage.setting("tokens_in", task.tokens_in),
        tokens_out=stage.setting("tokens_out", task.tokens_out),
    )
    if task.contrastive and task.switch > (last_epoch := schedule.epochs - 1):
        raise Refusal(f"--switch {task.switch}: the last epoch is {last_epoch}; --contrastive 0 turns that loss off")
    return task, schedule


def pretrained_visual(mapper: Path, features: Features, task: Task) -> Visual:
    pretrained = Visual.read(mapper)
    features.must_be((pretrained.sizes["clip_width"],), f"{mapper} takes")
    visual = Visual(**pretrained.sizes)
    visual.mapper = pretrained.mapper
    if task.keeps_projection:  # only CommonGen does, as in the authors' scripts
        visual.projection = pretrained.projection
    return visual


def run_name(options: Options, task: Task) -> str:
    if not options.features:
        return "text only"
    if options.shuffle_pictures:
        return "shuffled pictures"
    return "prefix + contrastive" if task.contrastive else "prefix only"


@staged(writes="folder")
def main(options: Options, stage: Stage) -> None:
    # Read.
    rows = stage.rows(options.rows, need=["text", "references"])
    pretrained = stage.record(options.mapper, Pretrained) if options.mapper else None
    features = stage.features(options.features, rows, options.rows) if options.features else None
    rows = features.rows if features else rows  # a row without a picture is left out
    preset = stage.preset(options.models)  # before the validation rows are read, so that they have no say in it
    val_rows = stage.rows(options.val, need=["text", "references"]) if options.val else []
    val_features = None
    if features and options.val and options.val_features:
        val_features = stage.features(options.val_features, val_rows, options.val)
        val_features.must_be_like(features)
        val_rows = val_features.rows
    task, schedule = recipe(options, preset, stage)
    lm = stage.model("lm", options.lm or (preset.bart if task.bart else preset.gpt2))
    if features and options.mapper and pretrained:  # a mapper is trained for one CLIP and one LM
        must_match(options.mapper, "LM", pretrained.models["lm"], lm.noted)
        must_match(options.mapper, "CLIP", pretrained.models["clip"], features.record.models["clip"])
    elif features:
        stage.resolved(mapper_layers=preset.mapper_layers, mapper_activation=preset.mapper_activation)
    stage.runs_on(options.device, options.precision)
    if stage.up_to_date():
        return

    # Build.
    writer = Writer(lm)
    torch.manual_seed(options.seed)
    if features and options.mapper:
        writer.visual = pretrained_visual(options.mapper, features, task)
    elif features:
        writer.visual = Visual(features.width, writer.width, preset.mapper_layers, preset.mapper_activation)
    if features and options.shuffle_pictures:  # the control has the same weights, and the wrong pictures
        features = features.shuffled()
    examples = writer.examples(rows, task.tokens_in, task.tokens_out)
    val_examples = writer.examples(val_rows, task.tokens_in, task.tokens_out)

    # Train.
    steps = Steps(stage, schedule, len(examples), options.seed, options.save_every)
    train(writer, (examples, features), (val_examples, val_features), task, steps, stage.hardware)

    # Save.
    name, curves, switch = run_name(options, task), steps.curves(), task.switch if task.contrastive else None
    run = Run(name=name, seed=options.seed, group=stage.experiment, curves=curves, switch=switch)
    last = {loss: curve[-1][1] for loss, curve in curves.items()}
    record = Finetuned(
        task=options.task,
        contrastive=task.contrastive,
        switch=task.switch,
        shuffled=options.shuffle_pictures,
        tokens_in=task.tokens_in,
        tokens_out=task.tokens_out,
        run=run.with_pictures_by(features.record.drawn_by if features else None),
        models=features.record.models if features else {},
        val_loss=last.get("val_loss"),
        val_loss_shuffled=last.get("val_loss_shuffled"),
    )
    stage.save(record, writer.save)
    say(f"{options.out}: {name}, {len(examples)} examples, {steps.total} steps")


if __name__ == "__main__":
    cli.run(Options, main)

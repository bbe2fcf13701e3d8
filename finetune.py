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

from dataclasses import dataclass
from pathlib import Path

from mindseye.console import Refusal
from mindseye.networks.tasks import TaskName
from mindseye.stage import cli
from mindseye.stage.options import (
    Count,
    Device,
    Keep,
    Memory,
    ModelName,
    Natural,
    NonNegative,
    Positive,
    Precision,
    PresetName,
    Seed,
    Speed,
)  # fmt: skip
from mindseye.stage.stage import Stage, staged
from mindseye.stage.tuning import Tuning
lazy from mindseye.models.hardware import sent
lazy from mindseye.models.quick_training import cross_entropy, quicken
lazy from mindseye.networks.inlg import Example, Visual, Writer
lazy from mindseye.networks.validation import val_losses
lazy from mindseye.stage.steps import Steps

from tyro.conf import Positional
lazy import torch
lazy import torch.nn.functional as F
lazy from torch import Tensor, nn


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
    contrastive: NonNegative | None = None
    """lambda; 0 leaves the prefix alone. Default: 1 for activitynet, 1.5 for commongen, else 0.2."""
    switch: Natural | None = None
    """N, counting epochs from 0. Default, of 20 epochs: 10 for activitynet, 4 for commongen and pocket, else 15."""
    models: PresetName | None = None
    """The preset of models. Default: the one that the inputs were made with, else paper."""
    lm: ModelName | None = None
    """A GPT-2, BART or T5 of any size, by hub name or folder. Default: BART for commongen, else GPT-2."""
    tokens_in: Memory[Count] | None = None
    """The longest context. Default: 100 for activitynet, 150 for rocstories, 32 for commongen, 256 for custom."""
    tokens_out: Memory[Count] | None = None
    """The longest target, here and in generate.py. Default: as --tokens-in, but 64 for commongen."""
    epochs: Count | None = None
    """Passes over the rows. Default: 20; 8 for pocket."""
    batch_size: Memory[Count] | None = None
    """Examples a step. Default: 8."""
    rate: Positive | None = None
    """AdamW's peak learning rate. Default: 2e-5; 2e-4 for pocket."""
    warmup: Natural | None = None
    """Steps before the peak. Default: 400; 200 for commongen; 5 for pocket."""
    seed: Seed = 41
    """Decides the first weights, the order of batches and dropout. The paper uses 41, 42 and 43."""
    save_every: Speed[NonNegative] = 300
    """Seconds between the saves that a killed run resumes from."""
    device: Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: Precision = "auto"
    """auto is mixed precision where the hardware gains from it."""
    keep: Keep = False

    def __post_init__(self) -> None:
        if not self.features and (self.mapper or self.shuffle_pictures or self.contrastive or self.switch):
            raise Refusal("--mapper, --shuffle-pictures, --contrastive and --switch need --features")
        if bool(self.val_features) != bool(self.val and self.features):
            raise Refusal("--val-features goes with --val and --features, and together they need it")


def teacher_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """logits (targets, vocabulary) and labels (targets): neither the context nor padding is among them."""
    # Smoothing spreads a tenth of each label over the vocabulary, so that a few rows are not learnt by heart.
    return cross_entropy(logits.float(), labels, label_smoothing=0.1)  # F.cross_entropy, in less memory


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


def train(writer: Writer, tuning: Tuning, examples: list[Example], steps: Steps) -> None:
    features, task, hardware = tuning.features, tuning.task, tuning.stage.hardware
    val_examples = writer.examples(tuning.val_rows, task.tokens_in, task.tokens_out)
    writer.to(hardware.device).train()
    quicken(writer, hardware)  # the same method in less time; no need to read it
    optimiser = torch.optim.AdamW(writer.parameters(), weight_decay=0.01, fused=True)  # the LM and the mapper learn
    accelerator = hardware.accelerator()
    model, optimiser = accelerator.prepare(writer, optimiser)  # `model` is the writer, in mixed precision
    loss_weights = {"contrastive": task.contrastive}  # lambda; any other loss has weight 1

    for step in steps.resumable(optimiser):
        batch = [examples[i] for i in step.examples]
        v = None
        if features:
            v = sent(features[[example.row for example in batch]], hardware.device)  # (rows, clip_width)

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
            steps.log(**val_losses(writer, val_examples, tuning.val_features, steps.batch_size))


def first_visual(clip_width: int, width: int, mapper: Path | None, tuning: Tuning) -> Visual:
    if mapper is None:
        return Visual(clip_width, width, tuning.mapper_layers, tuning.mapper_activation)
    pretrained = Visual.read(mapper)
    visual = Visual(**pretrained.sizes)
    visual.mapper = pretrained.mapper
    if tuning.task.keeps_projection:  # only CommonGen does, as in the authors' scripts
        visual.projection = pretrained.projection
    return visual


@staged(writes="folder")
def main(options: Options, stage: Stage) -> None:
    tuning = Tuning(stage, options)  # the inputs, and the settings with their defaults filled in
    if stage.up_to_date():
        return

    writer, features, task = Writer(tuning.lm), tuning.features, tuning.task
    torch.manual_seed(options.seed)
    if features:
        writer.visual = first_visual(features.width, writer.width, options.mapper, tuning)
        if options.shuffle_pictures:  # the control has the same weights, and the wrong pictures
            tuning.features = features.shuffled()
    examples = writer.examples(tuning.rows, task.tokens_in, task.tokens_out)
    steps = Steps(stage, tuning.schedule, len(examples), options.seed, options.save_every)
    train(writer, tuning, examples, steps)
    tuning.save(writer, steps)


if __name__ == "__main__":
    cli.run(Options, main)

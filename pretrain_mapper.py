"""Teach the mapper to turn a picture into a prefix, by captioning (iNLG, Zhu et al.).

A few hundred examples cannot train a mapper from nothing. So it first learns on many captioned photographs, where the
language model (LM) sees only the prefix c = Mapper(v) and must write the caption y. The losses are finetune.py's:

    L = mean over caption tokens of -log p(y_j | c, y_<j)  +  lambda * L_contrastive

A picture has about five captions. In a large batch they come together, so c is computed once for them all
(mindseye/networks/packing.py). No caption has its own picture among the wrong ones.

Has it learnt to look? Score the validation captions again with other rows' pictures. val_loss_shuffled - val_loss is
what the right picture is worth, in nats a token. Near 0, the LM is ignoring the prefix.

    python pretrain_mapper.py train.jsonl --features f.npy --val val.jsonl --val-features v.npy --out mapper.pt

Reads rows with captions as references, and their features (any .npy with a line a row). Writes the mapper and the
projection. The LM is not kept: finetune.py starts from the stock one.
"""

from dataclasses import dataclass
from pathlib import Path

from mindseye.console import say
from mindseye.formats.records import Pretrained
from mindseye.formats.rows import Row
from mindseye.models.presets import table
from mindseye.models.schedules import MapperSchedule
from mindseye.networks.tasks import TASKS, TaskName
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.stage import Stage, staged
lazy from mindseye.formats.arrays import Features
lazy from mindseye.models import load
lazy from mindseye.models.hardware import Hardware, to_device
lazy from mindseye.models.quick_training import speed_up_training
lazy from mindseye.models.rounding import centre_logits
lazy from mindseye.networks.decoder import Decoder
lazy from mindseye.networks.inlg import Example, Visual, Writer
lazy from mindseye.networks.packing import PackingWriter, captions_together
lazy from mindseye.networks.validation import val_losses
lazy from mindseye.stage.steps import Steps

from tyro.conf import Positional
lazy import numpy as np
lazy import torch
lazy import torch.nn.functional as F
lazy from torch import Tensor


def captioning_losses(logits: Tensor, labels: Tensor, t: Tensor, v: Tensor, own_picture: Tensor) -> dict[str, Tensor]:
    """finetune.py explains both."""
    cosines = F.normalize(t.float()) @ F.normalize(v).T  # (captions, pictures)
    return {
        "teacher": F.cross_entropy(logits.float(), labels, label_smoothing=0.1),
        "contrastive": F.cross_entropy(cosines / 0.1, own_picture),
    }


def pictures_of(batch: list[Example], features: Features, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each picture once, (pictures, clip_width), and which of them is each caption's own, (captions)."""
    with_repeats = features[[example.row for example in batch]]
    v, own_picture = np.unique(with_repeats, axis=0, return_inverse=True)
    return to_device(v, device), to_device(own_picture, device)


def train(
    writer: PackingWriter, examples: list[Example], features: Features, lambda_: float, steps: Steps, hardware: Hardware
) -> None:
    centre_logits(writer.lm, hardware.dtype)  # or half precision would blur GPT-2's probabilities
    speed_up_training(writer, hardware)
    learning = [weight for weight in writer.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(learning, weight_decay=0.01, fused=True)
    accelerator = hardware.accelerator()
    model, optimiser = accelerator.prepare(writer, optimiser)  # `model` is the writer, in mixed precision
    loss_weights = {"contrastive": lambda_}  # any other loss has weight 1

    for step in steps.resumable(optimiser, writer.groups(examples)):
        batch = [examples[i] for i in step.examples]
        v, own_picture = pictures_of(batch, features, hardware.device)
        logits, labels, t = model(batch, v[own_picture])
        losses = captioning_losses(logits, labels, t, v, own_picture)
        total = sum(loss_weights.get(name, 1) * loss for name, loss in losses.items())
        accelerator.backward(total)

        accelerator.clip_grad_norm_(learning, 1.0)
        optimiser.param_groups[0]["lr"] = step.rate
        optimiser.step()
        optimiser.zero_grad()
        steps.log(**losses)


MAX_TOKENS = 64  # of a caption; COCO's average 11 words
SHOWN = 4  # captions that are printed at the end


def caption(writer: Writer, v: Tensor) -> str:
    """What the LM says of one picture, (1, clip_width), taking the likeliest token each time."""
    tokens: list[int] = []
    with torch.no_grad():
        decoder = Decoder(writer, writer.contexts([Row("", text="")], MAX_TOKENS), v.to(writer.lm.device))
        while len(tokens) < 24 and writer.tokenizer.eos_token_id not in tokens:
            token = decoder.logits.argmax(-1)
            tokens.append(int(token))
            decoder.advance(token)
    return " ".join(writer.tokenizer.decode(tokens, skip_special_tokens=True).split())


@dataclass(frozen=True)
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
    task: flag.Resolved[TaskName] = "rocstories"
    """The task that the mapper is for. It only chooses the LM: BART for commongen, else GPT-2."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the features were made with."""
    lm: flag.ModelName | None = None
    """A GPT-2, BART or T5 by hub name or folder, instead of the task's."""
    tune_lm: bool | None = None
    """Train the LM too. Default: True, as in the paper; False for BART and for pocket."""
    contrastive: flag.NonNegative = 0.2
    """lambda. The paper's is not known; this is the smallest of its tasks'."""
    epochs: flag.Count | None = None
    """Passes over all the captions. Default: 5; 1 for pocket."""
    batch_size: flag.Memory[flag.Count] | None = None
    """Captions a step. Default: 40; 16 for pocket."""
    rate: flag.Positive | None = None
    """AdamW's peak learning rate. Default: 2e-5, or 2e-4 for BART; for pocket 8e-4, or 3e-4."""
    warmup: flag.Natural | None = None
    """Steps before the peak. Default: 5000, or 50 for BART; for pocket 10, or 20."""
    seed: flag.Seed = 41
    """Decides the first weights, the order of batches and dropout."""
    save_every: flag.Speed[flag.NonNegative] = 300
    """Seconds between the saves that a killed run resumes from."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto is mixed precision where the hardware gains from it."""
    keep: flag.Keep = False
    again: flag.Again = False


@staged(writes="file")
def main(options: Options, stage: Stage) -> None:
    # Read.
    features = stage.features(options.features, stage.rows(options.rows, need=["references"]), options.rows)
    preset = stage.preset(options.models)
    val = stage.features(options.val_features, stage.rows(options.val, need=["references"]), options.val)
    val.must_be_like(features)
    layers = stage.setting("mapper_layers", preset.mapper_layers)
    activation = stage.setting("mapper_activation", preset.mapper_activation)
    lm = stage.model("lm", options.lm or (preset.bart if TASKS[options.task].bart else preset.gpt2))
    usual = table(preset.name, "pretrain_mapper")
    if stage.look_up(f"the family of {lm.revision}", lambda: load.config(lm).model_type) == "bart":
        usual |= table(preset.name, "pretrain_for_bart")
    schedule = stage.settings(MapperSchedule, usual)
    stage.runs_on(options.device, options.precision)
    if stage.up_to_date():
        return

    # Build.
    hardware = stage.hardware
    writer = PackingWriter(lm, hardware.device)
    writer.together = captions_together(features.rows, schedule.batch_size)  # how many share a prefix
    writer.lm.requires_grad_(schedule.tune_lm).train(schedule.tune_lm)  # a frozen LM has no use for dropout
    torch.manual_seed(options.seed)
    visual = writer.visual = Visual(features.width, writer.width, layers, activation).to(hardware.device)
    examples = writer.examples(features.rows, MAX_TOKENS, MAX_TOKENS)  # the contexts are empty

    # Train.
    steps = Steps(stage, schedule, len(examples), options.seed, options.save_every)
    train(writer, examples, features, options.contrastive, steps, hardware)
    val_examples = writer.eval().examples(val.rows, MAX_TOKENS, MAX_TOKENS)
    loss, loss_shuffled = val_losses(writer, val_examples, val, schedule.batch_size).values()

    # Save, and show some captions.
    clip = features.record.models["clip"]
    record = Pretrained(val_loss=loss, val_loss_shuffled=loss_shuffled, curves=steps.curves(), models={"clip": clip})
    stage.save(record, visual.save)

    for i in range(0, len(val.rows), 1 + len(val.rows) // SHOWN):
        with hardware.autocast():
            said = caption(writer, torch.tensor(val[[i]]))
        say(f'"{said}"   for the picture of   "{val.rows[i].references[0]}"')
    say(f"{options.out}: val_loss {loss:.3f}, val_loss_shuffled {loss_shuffled:.3f}")


if __name__ == "__main__":
    cli.run(Options, main)

"""Train GILL to imagine a paragraph's caption (Mitra et al., sections 3.3 and 3.4).

A frozen language model (LM) reads the paragraph and then eight learned [IMG] tokens. The mapper turns their states g
into what the renderer's text encoder would have made of the human caption, T. Only the eight and the mapper learn:

    generation_l2 = mean over rows and positions of || Mapper(g + IMG) - T ||        a norm, not its square

The paragraph needs no gradient. The LM is causal and the [IMG] tokens come last, so nothing that learns can change the
paragraph's states. We therefore read it once without autograd, keep its keys and values, and back-propagate through
eight positions instead of hundreds. The gradients are the same, and the paper's cut at 512 tokens is not needed.
Those keys and values are also the same in every epoch, so they are kept when all of them fit in --cache-gb.

    python wit_finetune.py train.jsonl --targets t.npy --val val.jsonl --val-targets v.npy --out gill.pt
    torchrun --nproc-per-node 6 wit_finetune.py ...          the same result, with each batch shared out

Reads rows, and their targets from `features.py --captions`. Writes the checkpoint of the best epoch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, batches, gather, processes, rank, say
from mindseye.formats.arrays import Features
from mindseye.formats.records import TrainedGill
from mindseye.models.presets import table
from mindseye.models.schedules import GillSchedule
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.gill_checkpoint import GillCheckpoint
from mindseye.stage.stage import Stage, staged
lazy from mindseye.models import checkpoints, load
lazy from mindseye.models.hardware import Hardware
lazy from mindseye.networks import gill
lazy from mindseye.networks.gill import GILL
lazy from mindseye.stage.steps import Steps, sum_gradients

from tyro.conf import Positional
lazy import torch
lazy import torch.nn.functional as F
lazy from torch import Tensor


def generation_l2(output: Tensor, target: Tensor) -> Tensor:
    distances = (output.float() - target).norm(dim=-1)  # (rows, 77, width) -> (rows, 77)
    return distances.mean(-1)  # (rows)


READ_TOKENS = 512  # in one pass over paragraphs. Small groups of like length waste little on padding
HELD_TOKENS = 4096  # whose keys and values one pass over [IMG] tokens attends to: 2 GB for Vicuna-7B
type Pasts = dict[int, Tensor]  # each row's keys and values


@dataclass
class Split:
    """The training or the validation rows."""

    lm: Any
    texts: list[list[int]]  # token ids
    targets: Features
    two_passes: bool = True
    kept: Pasts | None = None  # if they all fit

    def groups(self, rows: list[int], tokens: int) -> Iterator[list[int]]:
        """Longest first, as many at a time as fit in `tokens` once padded."""
        rows = sorted(rows, key=lambda i: -len(self.texts[i]))
        while rows:
            size = max(1, (tokens if self.two_passes else READ_TOKENS) // len(self.texts[rows[0]]))
            yield rows[:size]
            rows = rows[size:]

    def g(self, img: Tensor, rows: list[int]) -> Tensor:
        """The LM's states at the [IMG] tokens, (rows, 8, LM width)."""
        if not self.two_passes:
            return gill.img_hidden(self.lm, img, [self.texts[i] for i in rows])
        pasts = {} if self.kept is None else self.kept
        for group in self.groups([i for i in rows if i not in pasts], READ_TOKENS):
            fresh = gill.read_paragraphs(self.lm, [self.texts[i] for i in group])  # no gradients
            for i, past in zip(group, fresh, strict=True):
                pasts[i] = past if self.kept is None else past.cpu()
        return gill.img_hidden_after(self.lm, img, [pasts[i] for i in rows])  # with gradients


def backward(model: GILL, split: Split, batch: list[int], accelerator: Any) -> float:
    """The gradient of the batch's mean loss. Groups and processes each add their rows' share of it."""
    total = torch.zeros((), device=model.img.device)
    for group in split.groups(batch[rank() :: processes()], HELD_TOKENS):
        g = split.g(model.img, group)
        with accelerator.autocast():
            output = model(g)  # (rows, 77, 768) for Stable Diffusion 1.5
        target = torch.tensor(split.targets[group], device=g.device)
        loss = generation_l2(output, target).sum() / len(batch)
        accelerator.backward(loss)
        total += loss.detach()
    sum_gradients(accelerator, list(model.parameters()))
    return accelerator.reduce(total).item()


def validate(model: GILL, val: Split, mean: Tensor) -> dict[str, float]:
    """`mean` is the mean training target: the best guess of a model that reads nothing."""
    results = []
    for batch in batches(range(len(val.texts))[rank() :: processes()], 64, "validating"):
        for group in val.groups(batch, HELD_TOKENS):
            with torch.no_grad():
                output = model(val.g(model.img, group)).cpu()
            target = torch.tensor(val.targets[group])
            # How each departs from the mean, as one direction: (rows, width).
            guess, truth = F.normalize((output - mean).mean(1)), F.normalize((target - mean).mean(1))
            results.append((generation_l2(output, target), generation_l2(mean, target), guess, truth))
    l2, l2_of_mean, guesses, truths = (torch.cat(column) for column in zip(*gather(results), strict=True))

    found = 0  # rows whose own target is among the 10 nearest to their output
    for guess, truth in zip(guesses.split(256), truths.split(256), strict=True):
        to_own = (guess * truth).sum(1, keepdim=True)  # (rows, 1)
        nearer_than_own = (guess @ truths.T > to_own + 1e-6).sum(1)
        found += int((nearer_than_own < 10).sum())
    return {"val_l2": l2.mean().item(), "val_l2_of_mean": l2_of_mean.mean().item(), "val_recall_at_10": found / len(l2)}


def rescale(model: GILL, length: Tensor) -> None:
    """Keep the [IMG] embeddings as long as the LM's own, so that they stay inputs that it can read."""
    model.img.data = F.normalize(model.img.data) * length


def train(
    model: GILL, split: Split, val: Split, inner_rate: float, steps: Steps, hardware: Hardware, is_new: bool
) -> None:
    embeddings = split.lm.get_input_embeddings()
    every_token = torch.arange(embeddings.num_embeddings, device=hardware.device)
    usual_length = embeddings(every_token).float().norm(dim=1).mean()
    mean = torch.tensor(split.targets.mean())  # (77, width)
    mapper = model.mapper
    if is_new:
        rescale(model, usual_length)
        some = split.groups(list(range(len(split.texts)))[:32], HELD_TOKENS)
        g = torch.cat([split.g(model.img.data, group) for group in some])
        mapper.begin_as_average(usual_input=(g + model.img).mean((0, 1)), usual_output=mean.mean(0))

    # The mapper's inner layers have most of the weights. On little data they must learn slowly, or they memorise it.
    outer = {"params": [model.img, mapper.query_embs, *mapper.model.parameters()]}
    inner = {"params": [*mapper.fc.parameters(), *mapper.tfm.parameters()]}
    accelerator = hardware.accelerator()
    optimiser = accelerator.prepare(torch.optim.AdamW([outer, inner], betas=(0.9, 0.95), weight_decay=0.01, fused=True))

    for step in steps.resumable(optimiser):
        steps.log(generation_l2=backward(model.train(), split, step.examples, accelerator))

        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.param_groups[0]["lr"] = step.rate  # the paper's is constant
        optimiser.param_groups[1]["lr"] = step.rate * inner_rate
        optimiser.step()
        optimiser.zero_grad()
        rescale(model, usual_length)

        if step.ends_epoch:
            figures = validate(model.eval(), val, mean)
            steps.log(val_l2=figures["val_l2"])
            if figures["val_l2"] < steps.kept.get("best", {"val_l2": math.inf})["val_l2"]:
                steps.kept = {"best": figures | {"best_epoch": step.epoch}, "checkpoint": model.stored()}


def choose_passes(model: GILL, splits: list[Split], cache_gb: float) -> None:
    lm = splits[0].lm
    if not gill.allows_two_passes(lm, model.img):
        say("this LM has a sliding window or recurrent layers, so gradients go through the whole paragraph")
        for split in splits:
            split.two_passes = False
        return
    bytes_a_token = gill.read_paragraphs(lm, [splits[0].texts[0][:1]])[0].nbytes
    gigabytes = bytes_a_token * sum(len(text) for split in splits for text in split.texts) / 1e9
    fits = gigabytes <= cache_gb
    say(f"the paragraphs' keys and values take {gigabytes:.1f} GB, and are {'kept' if fits else 'not kept'}")
    for split in splits:
        split.kept = {} if fits else None


@dataclass(frozen=True)
class Options:
    rows: Positional[Path]
    """Training rows (.jsonl)."""
    targets: Path
    """Their captions' states, from features.py --captions or any .npy of (rows, tokens, width)."""
    val: Path
    """Validation rows."""
    val_targets: Path
    """Their captions' states."""
    out: Path
    """The checkpoint (.pt)."""
    gill: Path | None = None
    """Start from this checkpoint, ours or GILL's released one. Default: from scratch."""
    captions_alone: bool = False
    """Read each row's caption instead of its paragraph, as the original GILL was trained."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the targets were made with."""
    llm: flag.ModelName | None = None
    """A causal LM by hub name or folder. Default: the checkpoint's, else the preset's."""
    max_tokens: flag.Memory[flag.Count] | None = None
    """The most that the LM reads, the eight included. Default: 2048; 128 for pocket."""
    epochs: flag.Count | None = None
    """Passes over the rows. Default: 15; 6 for pocket."""
    batch_size: flag.Memory[flag.Count] | None = None
    """Rows a step, over all processes together. Default: 16."""
    rate: flag.Positive | None = None
    """Adam's learning rate. Default: 3e-4; 1e-3 for pocket."""
    warmup: flag.Natural | None = None
    """Steps before the full rate. Default: 0; 10 for pocket."""
    cache_gb: flag.Speed[flag.MainMemory[flag.NonNegative]] = 6
    """Main memory, in each process, for keeping the paragraphs' keys and values: all of them or none."""
    seed: flag.Seed = 0
    """Decides the first weights and the order of batches."""
    save_every: flag.Speed[flag.NonNegative] = 300
    """Seconds between the saves that a killed run resumes from."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto runs the LM in half precision where the hardware gains from it. What learns is stored in float32."""
    keep: flag.Keep = False
    again: flag.Again = False


@staged(writes="file")
def main(options: Options, stage: Stage) -> None:
    # Read.
    need = ["text", "references"]
    targets = stage.features(options.targets, stage.rows(options.rows, need), options.rows, "captions")
    preset = stage.preset(options.models)
    val_targets = stage.features(options.val_targets, stage.rows(options.val, need), options.val, "captions")
    renderer, encoder = targets.record.models["renderer"], targets.record.text_encoder
    val_targets.must_be(targets.array.shape[1:], f"those of {options.targets} are")
    if encoder and val_targets.record.text_encoder not in ("", encoder):  # an array of your own names none
        raise Refusal(f"{options.val_targets}: made with another text encoder than {options.targets} ({renderer.name})")
    schedule = stage.settings(GillSchedule, table(preset.name, "wit_finetune"))
    start = GillCheckpoint(stage, options.gill, options.llm) if options.gill else None
    if start:
        stage.resolved(width=None, layers=None)  # the checkpoint has its own
    llm = start.llm if start else stage.model("llm", options.llm or preset.llm)
    stage.runs_on(options.device, options.precision)
    if stage.up_to_date():
        return

    # Build.
    if start:
        start.must_fit(renderer.name if encoder else str(options.targets), targets.array.shape[1:], encoder)
    hardware = stage.hardware
    tokenizer, lm = load.tokenizer(llm), load.llm_body(llm, hardware, compact=False)
    max_tokens = schedule.max_tokens

    def tokenised(features: Features) -> tuple[list[list[int]], list[int]]:
        paragraphs = [row.paragraph(schedule.reads_title) for row in features.rows]
        captions = [row.references[0] for row in features.rows]
        return gill.tokenise(tokenizer, lm, captions if options.captions_alone else paragraphs, max_tokens)

    texts, lost = tokenised(targets)
    say(f"at most {max_tokens} tokens are read: {gill.token_counts(texts, lost)}")
    split, val = Split(lm, texts, targets), Split(lm, tokenised(val_targets)[0], val_targets)

    if start:
        model = start.model.to(hardware.device)
    else:
        torch.manual_seed(options.seed)
        img = gill.first_embeddings(tokenizer, lm)  # (8, LM width)
        _, tokens, out_width = targets.array.shape
        model = GILL(img.shape[1], tokens, out_width, schedule.width, schedule.layers).to(hardware.device)
        model.img.data.copy_(img)
    choose_passes(model, [split, val], options.cache_gb)

    # Train.
    steps = Steps(stage, schedule, len(texts), options.seed, options.save_every)
    train(model, split, val, schedule.inner_rate, steps, hardware, is_new=not start)

    # Save.
    best = steps.kept["best"]
    record = TrainedGill(
        text_encoder=encoder, reads_title=schedule.reads_title, max_tokens=max_tokens, cut=sum(map(bool, lost)),
        curves=steps.curves(), models={"renderer": renderer}, **best,
    )  # fmt: skip
    stage.save(record, lambda draft: checkpoints.write(steps.kept["checkpoint"] | {"ours": True}, draft))
    say(f"{options.out}: " + ", ".join(f"{name} {value:.4g}" for name, value in best.items()))


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

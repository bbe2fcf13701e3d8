"""Train GILL to imagine a paragraph's caption (Mitra et al., sections 3.3 and 3.4).

A frozen LM reads the paragraph and then eight learned [IMG] tokens. The mapper turns their states g into what the
renderer's text encoder would have made of the human caption, T. Only the eight embeddings and the mapper learn:

    generation_l2 = mean over rows and positions of || Mapper(g + IMG) - T ||        a norm, not its square

The paragraph needs no gradient. The LM is causal and the [IMG] tokens come last, so nothing that learns can change the
paragraph's states. We therefore read it once without autograd, keep its keys and values, and back-propagate through
eight positions instead of hundreds. The gradients are the same, and the paper's cut at 512 tokens is not needed.
Those keys and values are also the same in every epoch, so they are kept when all of them fit in --cache-gb.

    python wit_finetune.py train.jsonl --targets t.npy --val val.jsonl --val-targets v.npy --out gill.pt
    torchrun --nproc-per-node 6 wit_finetune.py ...          the same result, with each batch shared out

Reads rows, and their targets from `features.py --captions`. Writes the checkpoint of the best epoch.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye import cli, gill, hardware, load, records, sets, sources, training
from mindseye.arrays import Features, read_features
from mindseye.cli import Refusal, say
from mindseye.files import file_digest
from mindseye.gill import GILL, IMG_TOKENS
from mindseye.journal import batches
from mindseye.rows import read_rows

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from tyro.conf import Positional


@dataclass
class Options:
    rows: Positional[Path]
    """Training rows (.jsonl)."""
    targets: Path
    """Their captions' states, from features.py --captions."""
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
    models: cli.SetName | None = None
    """The model set. Default: that of the targets' record."""
    llm: str | None = None
    """A causal LM by hub name or folder. Default: the checkpoint's, else the set's."""
    max_tokens: int | None = None
    """The most that the LM reads, the eight included. Default: 2048; 128 for pocket."""
    epochs: int | None = None
    """Default: the set's (the paper: 15)."""
    batch_size: int | None = None
    """Rows a step, over all processes together. Default: 16."""
    rate: float | None = None
    """Adam's learning rate. Default: the set's (the paper: 3e-4)."""
    warmup: int | None = None
    """Steps before the full rate. Default: the set's."""
    cache_gb: float = 6
    """Main memory, in each process, for keeping the paragraphs' keys and values: all of them or none."""
    seed: int = 0
    """Decides the first weights and the order of batches."""
    save_every: float = 60
    """Seconds between the saves that a killed run resumes from."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: cli.Precision = "auto"
    """auto runs the LM in bfloat16 where the hardware gains from it. What learns is stored in float32."""


READ_TOKENS = 512  # in one pass over paragraphs. Small groups of like length waste little on padding
HELD_TOKENS = 4096  # whose keys and values one pass over [IMG] tokens attends to: 2 GB for Vicuna-7B
# Where several heads share keys and values, transformers would copy them for each head, and autograd keep the copies.
os.environ.setdefault("TRANSFORMERS_SDPA_FORCE_GQA", "1")


def generation_l2(output: Tensor, target: Tensor) -> Tensor:
    return (output.float() - target).norm(dim=-1).mean(-1)  # (rows, tokens, width) -> (rows)


def groups(rows: list[int], texts: list[list[int]], tokens: int) -> Iterator[list[int]]:
    """Longest first, as many at a time as fit in `tokens` once padded."""
    rows = sorted(rows, key=lambda i: -len(texts[i]))
    while rows:
        size = max(1, tokens // len(texts[rows[0]]))
        yield rows[:size]
        rows = rows[size:]


@torch.no_grad()
def read(lm: Any, texts: list[list[int]]) -> list[Tensor]:
    """The first pass: each paragraph's keys and values, (layers, 2, heads, its tokens, head width)."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    layers = lm(input_ids=ids.to(lm.device), use_cache=True).cache.layers  # padding comes last, so it needs no mask
    halves = [half for layer in layers for half in (layer.keys, layer.values)]
    return [
        torch.stack([half[i, :, : len(text)] for half in halves]).unflatten(0, (-1, 2)) for i, text in enumerate(texts)
    ]


def img_hidden(lm: Any, img: Tensor, pasts: list[Tensor]) -> Tensor:
    """The second pass, with gradients: g, (rows, 8, width). The eight tokens attend to what `read` kept."""
    from transformers import DynamicCache

    lengths = torch.tensor([past.shape[3] for past in pasts], device=img.device)[:, None]
    longest = int(lengths.max())
    cache = DynamicCache()
    for layer in range(len(pasts[0])):
        padded = torch.stack(
            [F.pad(past[layer].to(img.device), (0, 0, 0, longest - past.shape[3])) for past in pasts], 1
        )
        cache.update(padded[0], padded[1], layer)  # each (rows, heads, longest, head width)
    # A row is [paragraph, padding, IMG]. The mask hides the padding, and the positions skip it.
    mask = F.pad(torch.arange(longest, device=img.device) < lengths, (0, IMG_TOKENS), value=True)
    positions = lengths + torch.arange(IMG_TOKENS, device=img.device)
    embeds = img.to(lm.dtype).expand(len(pasts), -1, -1)
    return lm(inputs_embeds=embeds, attention_mask=mask, position_ids=positions, cache=cache).last_hidden_state


@dataclass
class Split:
    texts: list[list[int]]
    targets: Features
    kept: dict[int, Tensor] | None = None  # keys and values by row, if they all fit

    def pasts(self, lm: Any, rows: list[int]) -> list[Tensor]:
        found = {} if self.kept is None else self.kept
        for group in groups([i for i in rows if i not in found], self.texts, READ_TOKENS):
            for i, past in zip(group, read(lm, [self.texts[i] for i in group]), strict=True):
                found[i] = past if self.kept is None else past.cpu()
        return [found[i] for i in rows]


def backward(lm: Any, model: GILL, split: Split, batch: list[int], accelerator: Accelerator) -> float:
    """The gradient of the batch's mean loss. Groups and processes each add their rows' share of it."""
    total = torch.zeros((), device=accelerator.device)
    for group in groups(batch[accelerator.process_index :: accelerator.num_processes], split.texts, HELD_TOKENS):
        g = img_hidden(lm, model.img, split.pasts(lm, group))
        with accelerator.autocast():
            output = model(g)
        loss = generation_l2(output, split.targets[group].to(g.device)).sum() / len(batch)
        accelerator.backward(loss)
        total += loss.detach()
    hardware.sum_gradients(accelerator, list(model.parameters()))
    return accelerator.reduce(total).item()


def rescale(model: GILL, length: Tensor) -> None:
    """Keep the [IMG] embeddings as long as the LM's own, so that they stay inputs that it can read."""
    model.img.data = F.normalize(model.img.data) * length


@torch.no_grad()
def validate(lm: Any, model: GILL, val: Split, mean: Tensor, accelerator: Accelerator) -> dict[str, float]:
    """`mean` is the mean training target: the best guess of a model that reads nothing."""
    rows, results = list(range(len(val.texts))), []
    for batch in batches(rows[accelerator.process_index :: accelerator.num_processes], 64, "validating"):
        for group in groups(batch, val.texts, HELD_TOKENS):
            output, target = model(img_hidden(lm, model.img, val.pasts(lm, group))).cpu(), val.targets[group]
            l2 = torch.stack([generation_l2(output, target), generation_l2(mean, target)])
            results.append((l2, F.normalize((output - mean).mean(1)), F.normalize((target - mean).mean(1))))
    l2s, guesses, truths = zip(*gather_object(results), strict=True)
    own, of_mean = torch.cat(l2s, 1).mean(1).tolist()
    everyone, found = torch.cat(truths), 0
    for guess, truth in zip(guesses, truths, strict=True):  # is a row's own target among the 10 nearest?
        nearer = guess @ everyone.T > (guess * truth).sum(1, keepdim=True) + 1e-6
        found += int((nearer.sum(1) < 10).sum())
    return {"val_l2": own, "val_l2_of_mean": of_mean, "val_recall_at_10": found / len(rows)}


def train(lm: Any, model: GILL, split: Split, val: Split, record: records.Record, options: Options) -> training.Run:
    models, accelerator = sets.SETS[record["model_set"]], hardware.accelerator(options.device, options.precision)
    length = lm.get_input_embeddings().weight.float().norm(dim=1).mean()
    mean = split.targets.mean()
    if not options.gill:
        rescale(model, length)
        some = groups(list(range(len(split.texts)))[:32], split.texts, HELD_TOKENS)
        g = torch.cat([img_hidden(lm, model.img.data, split.pasts(lm, group)) for group in some])
        model.mapper.begin_as_average((g + model.img).mean((0, 1)), mean.mean(0))
    mapper = model.mapper
    outer: dict[str, Any] = {"params": [model.img, mapper.query_embs, *mapper.model.parameters()]}
    inner: dict[str, Any] = {
        "params": [*mapper.fc.parameters(), *mapper.tfm.parameters()],
        "share": models.gill_inner_rate,
    }
    optimiser = accelerator.prepare(torch.optim.AdamW([outer, inner], betas=(0.9, 0.95), weight_decay=0.01, fused=True))
    plan = training.settle(models.gill, options)
    run = training.Run(options, record, plan, len(split.texts), optimiser, accelerator.scaler)
    for step in run:
        run.log(generation_l2=backward(lm, model.train(), split, step.examples, accelerator))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        rescale(model, length)
        if step.ends_epoch:
            figures = validate(lm, model.eval(), val, mean, accelerator)
            run.log(val_l2=figures["val_l2"])
            if figures["val_l2"] < run.state.get("best", {"val_l2": np.inf})["val_l2"]:
                run.state |= {"best": figures | {"best_epoch": step.epoch}, "checkpoint": model.stored()}
    return run


def main(options: Options) -> None:
    targets = read_features(
        options.targets, read_rows(options.rows, need=["text", "references"]), options.rows, "captions"
    )
    val_targets = read_features(
        options.val_targets, read_rows(options.val, need=["text", "references"]), options.val, "captions"
    )
    records.claim(options.out, "wit_finetune")
    renderer, encoder = targets.record["models"]["renderer"], targets.record["text_encoder"]
    if val_targets.record["text_encoder"] != encoder:
        raise Refusal(
            f"{options.val_targets}: made with another text encoder than {options.targets} ({renderer['name']})"
        )
    models = sets.choose(options.models, targets.record)
    if options.gill:
        if options.gill.resolve() == options.out.resolve():
            raise Refusal(f"{options.out}: is the checkpoint to start from; choose another --out")
        model, trained = gill.read(options.gill)
        gill.must_fit(options.gill, model, trained, renderer["name"], targets.array.shape[1:], encoder)
        llm = gill.find_llm(options.gill, model, trained, options.llm)
    else:
        llm = sources.find(options.llm or models.llm, "--llm")
    paragraphs = [
        [
            row.references[0] if options.captions_alone else gill.paragraph(row, models.gill_reads_title)
            for row in t.rows
        ]
        for t in (targets, val_targets)
    ]
    inputs = (
        paragraphs,
        targets.record["digest"],
        val_targets.record["digest"],
        options.gill and file_digest(options.gill),
    )
    record = records.new(
        "wit_finetune", options, models.name, {"llm": llm.noted, "renderer": renderer}, targets.rows, models, inputs
    )
    if records.up_to_date(options.out, record):
        return

    device, max_tokens = hardware.device(options.device), options.max_tokens or models.gill_tokens
    tokenizer = load.tokenizer(llm)
    lm = load.pretrained(llm, "AutoModel", device, hardware.dtype(device, options.precision)).requires_grad_(False)
    (texts, cut), (val_texts, _) = (gill.tokenise(tokenizer, lm, side, max_tokens) for side in paragraphs)
    split, val = Split(texts, targets), Split(val_texts, val_targets)
    gigabytes = read(lm, [texts[0][:1]])[0].nbytes * sum(map(len, texts + val_texts)) / 1e9
    if gigabytes <= options.cache_gb:
        split.kept, val.kept = {}, {}
    say(f"{sum(cut)} of {len(texts)} texts are cut at {max_tokens} tokens")
    say(f"their keys and values take {gigabytes:.1f} GB, and are {'not kept' if split.kept is None else 'kept'}")
    if not options.gill:
        torch.manual_seed(options.seed)
        _, tokens, out_width = targets.array.shape
        lm_width = lm.get_input_embeddings().embedding_dim
        model = GILL(lm_width, tokens, out_width, models.gill_width, models.gill_layers)
        model.img.data = gill.first_embeddings(tokenizer, lm)

    run = train(lm, model.to(device), split, val, record, options)
    if cli.rank() == 0:
        record |= {
            "text_encoder": encoder,
            "reads_title": models.gill_reads_title,
            "max_tokens": max_tokens,
            "cut": sum(cut),
        }
        with records.publish(options.out, record | run.state["best"] | {"curves": run.curves()}) as draft:
            training.save(run.state["checkpoint"] | {"ours": True}, draft)
        run.close()
        say(f"{options.out}: " + ", ".join(f"{name} {value:.4g}" for name, value in run.state["best"].items()))


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

"""Write a text for each row with a fine-tuned model, one token at a time.

    greedy    y_j = argmax p(y | c, x, y_<j)
    nucleus   y_j is drawn from the fewest likeliest tokens whose probabilities add up to top_p
    beam      keep the k likeliest beginnings; of those that end, take the best mean log-probability

A text ends at the end token, at the task's last full stop, or at its length limit. The loops are written out here, so
a model's stored generation settings (BART forbids repeated trigrams, for one) play no part.

    python generate.py test.jsonl --model model/ --features t.npy --out texts.jsonl

Reads rows, a folder from finetune.py, and the rows' features if the model takes pictures. Writes id and text a line.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mindseye.console import Batches, Refusal, say
from mindseye.formats.files import relative, write_lines
from mindseye.formats.records import Finetuned, Generated, content
from mindseye.formats.revisions import must_match
from mindseye.formats.rows import Row, row_seed
from mindseye.formats.sentences import FULL_STOP
from mindseye.models.sources import Source
from mindseye.networks.tasks import TASKS, Task
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.stage import Stage, staged
lazy from mindseye.formats.arrays import Features
lazy from mindseye.models.hardware import Hardware, to_device
lazy from mindseye.networks.decoder import Decoder, load_writer, safe_for
lazy from mindseye.networks.inlg import Visual, Writer

from tyro.conf import Positional
lazy import numpy as np
lazy import torch
lazy from torch import Tensor


def greedy(logits: Tensor, rows: list[int]) -> Tensor:
    return logits.argmax(-1)  # (texts, vocabulary) -> (texts)


def nucleus(top_p: float, generators: list[torch.Generator], logits: Tensor, rows: list[int]) -> Tensor:
    p, tokens = logits.softmax(-1).sort(descending=True)  # each (texts, vocabulary)
    in_nucleus = p.cumsum(-1) - p < top_p  # a token is in while those before it fall short of top_p
    mass = (p * in_nucleus).cumsum(-1)

    # Each row draws from its own generator, so that its text is the same in any batch.
    draws = torch.stack([torch.rand(1, generator=generators[row]) for row in rows]).to(mass.device)  # (texts, 1)
    place = torch.searchsorted(mass, draws * mass[:, -1:])  # where the draw falls in the nucleus
    return tokens.gather(1, place)[:, 0]


type Ended = Callable[[list[int]], bool]  # is this text, as token ids, finished?
type Choose = Callable[[Tensor, list[int]], Tensor]  # (logits, which rows they belong to) -> the next token of each


def decode(decoder: Decoder, choose: Choose, ended: Ended) -> list[list[int]]:
    texts: list[list[int]] = [[] for _ in decoder.logits]
    rows = list(range(len(texts)))  # those still being written
    while True:
        tokens = choose(decoder.logits, rows)
        for row, token in zip(rows, tokens.tolist(), strict=True):
            texts[row].append(token)
        going = [i for i, row in enumerate(rows) if not ended(texts[row])]
        if not going:
            return texts
        rows = [rows[i] for i in going]
        decoder.select(going)  # a finished text leaves the batch and costs nothing more
        decoder.advance(tokens[going])


class Beam(NamedTuple):
    log_p: float
    tokens: list[int]
    row: int
    parent: int  # the place, in the decoder's batch, of the beam that it grew from

    @property
    def score(self) -> float:
        return self.log_p / len(self.tokens)  # a mean, or the shortest text would always win


def beam_search(decoder: Decoder, k: int, ended: Ended) -> list[list[int]]:
    finished: list[list[Beam]] = [[] for _ in decoder.logits]
    beams = [Beam(0.0, [], row, row) for row in range(len(finished))]
    while True:
        # Each beam offers its 2k best next tokens, so that k are left even if k of them end the text.
        best = decoder.logits.log_softmax(-1).topk(min(2 * k, decoder.logits.shape[1]))
        log_ps, tokens = best.values.tolist(), best.indices.tolist()  # each (beams, 2k)
        offers: dict[int, list[Beam]] = {beam.row: [] for beam in beams}
        for place, beam in enumerate(beams):
            for log_p, token in zip(log_ps[place], tokens[place], strict=True):
                offers[beam.row].append(Beam(beam.log_p + log_p, [*beam.tokens, token], beam.row, place))

        beams = []
        for row, offered in offers.items():
            going = []
            for rank, beam in enumerate(sorted(offered, reverse=True)[: 2 * k]):
                if not ended(beam.tokens):
                    going.append(beam)
                elif rank < k:
                    finished[row].append(beam)
            finished[row] = sorted(finished[row], key=lambda beam: -beam.score)[:k]
            # k finished texts are not enough to stop: they may be poor ones, with the best still being written.
            if len(finished[row]) < k or any(beam.score > finished[row][-1].score for beam in going):
                beams += going[:k]
        if not beams:
            return [best_first[0].tokens for best_first in finished]
        decoder.select([beam.parent for beam in beams])
        decoder.advance(to_device([beam.tokens[-1] for beam in beams], decoder.logits.device))


def text_of(tokenizer: Any, tokens: list[int], full_stops: int | None) -> tuple[str, bool]:
    """The text up to its last full stop, and whether it has reached that one."""
    text = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    ends = [stop.end() for stop in FULL_STOP.finditer(text)]  # not the dots of "Mr." or "3.5"
    if full_stops and len(ends) >= full_stops:
        return text[: ends[full_stops - 1]].strip(), True
    return text.strip(), False


def stop_rule(tokenizer: Any, full_stops: int | None, limit: int) -> Ended:
    def ended(tokens: list[int]) -> bool:
        if tokens[-1] == tokenizer.eos_token_id or len(tokens) >= limit:
            return True
        return bool(full_stops) and text_of(tokenizer, tokens, full_stops)[1]

    return ended


@dataclass(frozen=True)
class Decoding:
    name: str
    beams: int = 1
    top_p: float = 0.9
    seed: int = 0


def write(writer: Writer, rows: list[Row], v: Tensor | None, task: Task, decoding: Decoding) -> list[str]:
    ended = stop_rule(writer.tokenizer, task.full_stops, task.tokens_out)
    with torch.inference_mode():
        decoder = Decoder(writer, writer.contexts(rows, task.tokens_in), v)  # it has read [c ; x]
        if not writer.seq2seq:  # GPT-2 may take the context's last full stop for the text's, and write nothing
            line_breaks = writer.tokenizer(["\n", "\n\n"], add_special_tokens=False).input_ids
            no_beginnings = [writer.tokenizer.eos_token_id, *(ids[-1] for ids in line_breaks)]
            decoder.logits[:, no_beginnings] = -torch.inf
        match decoding.name:
            case "greedy":
                texts = decode(decoder, greedy, ended)
            case "nucleus":
                generators = [torch.Generator().manual_seed(row_seed(decoding.seed, row.id)) for row in rows]
                texts = decode(decoder, functools.partial(nucleus, decoding.top_p, generators), ended)
            case _:
                texts = beam_search(decoder, decoding.beams, ended)
    return [text_of(writer.tokenizer, tokens, task.full_stops)[0] for tokens in texts]


def texts(
    batches: Batches[tuple[Row, np.ndarray | None]], model: Source, task: Task, decoding: Decoding, hardware: Hardware
) -> Iterator[list[str]]:
    """An item is a row and its picture's features, if the model takes any."""
    hardware = safe_for(model, hardware)
    writer = load_writer(model, hardware)
    for batch in batches:
        pictures = [v for _, v in batch if v is not None]
        v = to_device(np.vstack(pictures), hardware.device) if pictures else None  # (rows, clip_width)
        with hardware.autocast():
            written = write(writer, [row for row, _ in batch], v, task, decoding)
        yield written


@dataclass(frozen=True)
class Options:
    rows: Positional[Path]
    """Rows (.jsonl) whose texts are the contexts."""
    model: Path
    """A folder from finetune.py."""
    out: Path
    """The texts (.jsonl)."""
    features: Path | None = None
    """The rows' pictures, from features.py or any .npy with a line a row; for a model trained with pictures."""
    decoding: Literal["greedy", "beam", "nucleus"] | None = None
    """Default: nucleus with --top-p; beam with --beams or for commongen; else greedy."""
    beams: flag.Count | None = None
    """k, for beam. Default: 10."""
    top_p: flag.Fraction | None = None
    """For nucleus. Default: 0.9."""
    seed: flag.Seed = 0
    """With a row's id, it decides the row's draws."""
    batch_size: flag.BatchSize = 64
    """Texts in the making at a time; each beam is one."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto is half precision where the hardware gains from it. A close choice of token may then go the other way."""
    keep: flag.Keep = False
    again: flag.Again = False

    def __post_init__(self) -> None:
        if self.beams and self.beams > 1 and (self.decoding not in (None, "beam") or self.top_p):
            raise Refusal("--beams is for --decoding beam, and goes with neither another decoding nor --top-p")
        if self.top_p and self.decoding not in (None, "nucleus"):
            raise Refusal(f"--top-p is for --decoding nucleus, not {self.decoding}")


def decoding_of(options: Options, task: Task) -> Decoding:
    if options.decoding == "nucleus" or options.top_p:
        return Decoding("nucleus", top_p=options.top_p or Decoding.top_p, seed=options.seed)
    if options.decoding == "beam" or (not options.decoding and (options.beams or task.beams) > 1):
        return Decoding("beam", beams=options.beams or 10)
    return Decoding("greedy")


def features_for(options: Options, trained: Finetuned, rows: list[Row], stage: Stage) -> Features | None:
    """The rows' pictures, if the model takes any."""
    if "clip" not in trained.models and options.features:
        raise Refusal(f"{options.model}: trained without pictures; leave out --features")
    if "clip" in trained.models and not options.features:
        raise Refusal(f"{options.model}: trained with pictures; give --features")
    if not options.features:
        return None
    features = stage.features(options.features, rows, options.rows)
    must_match(options.features, "CLIP", features.record.models["clip"], trained.models["clip"])
    stage.note("where the pictures lie", [folder_of(features, options.out), features.record.folder_digest], "any")
    return features


def folder_of(features: Features, out: Path) -> str | None:
    """Where the pictures themselves are, seen from the texts. The report shows them."""
    return features.record.folder and relative(features.path.parent / features.record.folder, out.parent)


def record_of(trained: Finetuned, features: Features | None, stage: Stage) -> Generated:
    run = replace(trained.run, group=stage.experiment, task=trained.task)
    run = run.with_pictures_by(features.record.drawn_by if features else None)
    if run.retrieved:
        run = replace(run, name=f"{run.name}, retrieved")
    left_out = features.left_out if features else {}
    record = Generated(run=run, left_out=left_out, models=trained.models, model_set=trained.model_set)
    if features and not trained.shuffled:
        return replace(record, folder=folder_of(features, stage.out), folder_digest=features.record.folder_digest)
    return record


@staged(writes="file")
def main(options: Options, stage: Stage) -> None:
    # Read.
    rows = stage.rows(options.rows, need=["text"])
    trained = stage.record(options.model, Finetuned)
    features = features_for(options, trained, rows, stage)
    stage.preset(trained.model_set)  # the model's own decides the precision, whatever made the rows or features
    stage.runs_on(options.device, options.precision)
    task = TASKS[trained.task]
    task = replace(
        task, tokens_in=trained.tokens_in or task.tokens_in, tokens_out=trained.tokens_out or task.tokens_out
    )
    decoding = decoding_of(options, task)
    stage.resolved(decoding=decoding.name, beams=decoding.beams, top_p=decoding.top_p)
    if stage.up_to_date(", 0 written now"):
        return

    # Pair each row with its picture.
    if features:
        visual = options.model / "visual.pt"
        features.must_be((Visual.read(visual).sizes["clip_width"],), f"{visual} takes")
        rows = features.rows  # a row without a picture is left out
        if trained.shuffled:  # the control is tested as it was trained
            features = features.shuffled()
    items = [(Row(row.id, row.text), features[[i]] if features else None) for i, row in enumerate(rows)]

    # Write the texts.
    model = Source(str(options.model.resolve()), "--model", content(options.model, trained.files))
    at_a_time = max(1, options.batch_size // decoding.beams)
    written = stage.each(
        texts, items, model, task, decoding, stage.hardware, batch_size=at_a_time, length=lambda item: len(item[0].text)
    )

    # Save.
    lines = [{"id": row.id, "text": text} for row, text in zip(rows, written, strict=True)]
    stage.save(record_of(trained, features, stage), lambda draft: write_lines(draft, lines))
    say(f"{options.out}: {len(rows)} texts, {stage.cache.done_now} written now ({decoding.name})")
    if empty := written.count(""):
        say(f"{empty} of the {len(rows)} texts are empty. The model needs more training: more rows, or more --epochs")


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

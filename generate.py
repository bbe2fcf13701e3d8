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
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindseye import cli, hardware, records, sources
from mindseye.arrays import read_features
from mindseye.cli import Refusal, say
from mindseye.files import digest, hidden, relative, write_lines
from mindseye.journal import Journal, batches
from mindseye.rows import read_rows, row_seed
from mindseye.tasks import TASKS
from mindseye.writer import Decoder, Visual, Writer

import torch
from torch import Tensor
from tyro.conf import Positional


@dataclass
class Options:
    rows: Positional[Path]
    """Rows (.jsonl) whose texts are the contexts."""
    model: Path
    """A folder from finetune.py."""
    out: Path
    """The texts (.jsonl)."""
    features: Path | None = None
    """The rows' pictures, from features.py; needed if the model was trained with pictures."""
    decoding: Literal["greedy", "beam", "nucleus"] | None = None
    """Default: beam for commongen or with --beams, else greedy."""
    beams: int | None = None
    """k. Default: 10, as for commongen."""
    top_p: float = 0.9
    """For nucleus."""
    seed: int = 0
    """With a row's id, it decides the row's draws."""
    batch_size: int = 64
    """Texts in the making at a time; each beam is one."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""


Ended = Callable[[list[int]], bool]


def greedy(logits: Tensor, _: list[int]) -> Tensor:
    return logits.argmax(-1)


def nucleus(top_p: float, generators: list[torch.Generator], logits: Tensor, rows: list[int]) -> Tensor:
    p, tokens = logits.softmax(-1).sort(descending=True)  # (texts, vocabulary)
    mass = (p * (p.cumsum(-1) - p < top_p)).cumsum(-1)  # a token is in while those before it fall short of top_p
    draws = torch.stack([torch.rand(1, generator=generators[row]) for row in rows]).to(mass.device)
    return tokens.gather(1, torch.searchsorted(mass, draws * mass[:, -1:]))[:, 0]


def decode(decoder: Decoder, choose: Callable[[Tensor, list[int]], Tensor], ended: Ended) -> list[list[int]]:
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


def beam_search(decoder: Decoder, k: int, ended: Ended) -> list[list[int]]:
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in decoder.logits]
    beams: list[tuple[int, float, list[int]]] = [(row, 0.0, []) for row in range(len(finished))]  # row, log p, tokens
    while True:
        # Each beam offers its 2k best next tokens, so that k are left even if k of them end the text.
        best = decoder.logits.log_softmax(-1).topk(min(2 * k, decoder.logits.shape[1]))
        offers: dict[int, list[tuple[float, int, int]]] = {}
        for parent, (steps, tokens) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            row, log_p, _ = beams[parent]
            offers.setdefault(row, []).extend((log_p + s, parent, t) for s, t in zip(steps, tokens, strict=True))
        survivors, parents = [], []
        for row, offered in offers.items():
            going = []
            for place, (log_p, parent, token) in enumerate(sorted(offered, reverse=True)[: 2 * k]):
                if not ended(text := [*beams[parent][2], token]):
                    going.append((parent, (row, log_p, text)))
                elif place < k:
                    finished[row].append((log_p / len(text), text))
            # k finished texts are not enough to stop: they may be poor ones, with the best still being written.
            finished[row] = sorted(finished[row])[-k:]
            if len(finished[row]) < k or any(log_p / len(text) > finished[row][0][0] for _, (_, log_p, text) in going):
                parents += [parent for parent, _ in going[:k]]
                survivors += [beam for _, beam in going[:k]]
        if not (beams := survivors):
            return [max(texts)[1] for texts in finished]
        decoder.select(parents)
        decoder.advance(torch.tensor([text[-1] for _, _, text in beams], device=decoder.logits.device))


def stop_rule(tokenizer: Any, full_stops: int | None, limit: int) -> Ended:
    is_stop = functools.cache(lambda token: "." in tokenizer.decode([token]))
    end = tokenizer.eos_token_id
    return lambda text: text[-1] == end or len(text) >= limit or sum(map(is_stop, text)) == full_stops


@torch.inference_mode()
def main(options: Options) -> None:
    rows, trained = read_rows(options.rows, need=["text"]), records.read(options.model, "finetune")
    records.claim(options.out, "generate")
    if ("clip" in trained["models"]) != bool(options.features):
        advice = "without pictures; leave out" if options.features else "with pictures; give"
        raise Refusal(f"{options.model}: trained {advice} --features")
    features = None
    if options.features:
        features = read_features(options.features, rows, options.rows)
        sources.must_match(options.features, "CLIP", features.record["models"]["clip"], trained["models"]["clip"])
        features = features.shuffled() if trained["shuffled"] else features
        rows = features.rows
    task = TASKS[trained["task"]]
    decoding = options.decoding or ("beam" if (options.beams or task.beams) > 1 else "greedy")
    k = (options.beams or 10) if decoding == "beam" else 1
    model = sources.find(str(options.model.resolve()), "--model")
    how = [decoding, k] + [options.top_p] * (decoding == "nucleus")
    pictures = [features.record["keys"][place] for place in features.places] if features else [""] * len(rows)
    keys = [digest(model.revision, how, options.seed, r.id, r.text, p) for r, p in zip(rows, pictures, strict=True)]

    journal = Journal(hidden(options.out, "written"))
    if todo := journal.missing(keys):
        device = hardware.device(options.device)
        writer = Writer(model, device)
        writer.visual = Visual.read(options.model / "visual.pt").to(device).eval() if features else None
        contexts, ended = (
            writer.contexts(rows, task.tokens_in),
            stop_rule(writer.tokenizer, task.full_stops, task.tokens_out),
        )
        for batch in batches(sorted(todo, key=lambda i: -len(contexts[i])), max(1, options.batch_size // k), "writing"):
            decoder = Decoder(writer, [contexts[i] for i in batch], features[batch].to(device) if features else None)
            if decoding == "beam":
                tokens = beam_search(decoder, k, ended)
            else:
                generators = [torch.Generator().manual_seed(row_seed(options.seed, rows[i].id)) for i in batch]
                choose = functools.partial(nucleus, options.top_p, generators) if decoding == "nucleus" else greedy
                tokens = decode(decoder, choose, ended)
            texts = writer.tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            journal.add({keys[i]: text.strip() for i, text in zip(batch, texts, strict=True)})

    record = records.new("generate", options, trained["model_set"], trained["models"], rows, keys)
    record["run"] = trained["run"] | {"group": digest(trained["run"]["group"], how), "task": trained["task"]}
    record["left_out"] = features.left_out if features else {}
    if options.features and features and (folder := features.record.get("folder")) and not trained["shuffled"]:
        record["folder"] = relative(options.features.parent / folder, options.out.parent)  # for the report's examples
        record["folder_digest"] = features.record["folder_digest"]
        record["run"]["drawn_by"] = features.record["drawn_by"]["name"]
    with records.publish(options.out, record) as draft:
        write_lines(draft, ({"id": row.id, "text": journal[key]} for row, key in zip(rows, keys, strict=True)))
    say(f"{options.out}: {len(rows)} texts, {len(todo)} written now ({decoding})")


if __name__ == "__main__":
    cli.run(Options, main)

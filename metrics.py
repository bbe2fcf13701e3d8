"""Score texts against their references, or pictures against the real ones.

Texts      rep_n       1 - distinct n-grams / all n-grams, for each text: how much it repeats itself
           diversity   (1 - rep_2)(1 - rep_3)(1 - rep_4)
           distinct_2  distinct bigrams / length, in words; distinct_2_chars is the same in characters
           coverage    the share of the row's concepts that the text uses
           bleu_4, cider, bertscore, mauve: how like the references it is
Pictures   clip_sim    cos(CLIP(drawn), CLIP(real)): the same content?
           lpips       distance between AlexNet's activations: the same look? Lower is better
           caption_bertscore, caption_sbert, caption_rouge_l: caption both pictures, and compare the captions

Unrelated pairs do not score 0. So a score that compares two things comes with a floor: the same, with pairs shuffled.

    python metrics.py texts.jsonl --rows test.jsonl --out scores.json
    python metrics.py pictures/ --rows rows.jsonl --out scores.json

Reads texts (id and text a line) or a folder of pictures, and their rows. Writes the scores and their settings.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Literal, get_args

from mindseye import cli, hardware, judges, load
from mindseye.cli import Refusal
from mindseye.journal import batches
from mindseye.pictures import open_picture
from mindseye.scoresheet import PictureSheet, Sheet, TextSheet, mean

import torch
import torch.nn.functional as F
from torch import Tensor
from tyro.conf import Positional

TextMetric = Literal[
    "rep_2", "rep_3", "rep_4", "diversity", "distinct_2", "distinct_2_chars",
    "coverage", "bleu_4", "cider", "bertscore", "mauve"
]  # fmt: skip
PictureMetric = Literal["clip_sim", "lpips", "caption_bertscore", "caption_sbert", "caption_rouge_l"]


@dataclass
class Options:
    source: Positional[Path]
    """Texts (.jsonl), or a folder of pictures."""
    rows: Path
    """The rows that they were made for, with references or images."""
    out: Path
    """The scores (.json)."""
    only: tuple[Literal[TextMetric, PictureMetric], ...] = ()
    """Just these. Default: all that apply, except mauve; coverage for commongen only."""
    name: str | None = None
    """What the report calls this run. Default: what its record says."""
    models: cli.SetName | None = None
    """The model set. Default: that of the source's record, else paper."""
    clip: str | None = None
    """For clip_sim: an open_clip architecture, hub name or folder."""
    lpips: str | None = None
    """For lpips: alexnet, or a file of its weights in torchvision's layout."""
    captioner: str | None = None
    """A BLIP or BLIP-2 by hub name or folder."""
    bertscore: str | None = None
    """BERTScore's encoder by hub name or folder."""
    bertscore_layer: int | None = None
    """Its layer. Default: the published one."""
    sbert: str | None = None
    """A mean-pooled sentence encoder by hub name or folder."""
    mauve: str = "openai-community/gpt2-large"
    """The GPT-2 whose states MAUVE compares."""
    batch_size: int = 16
    """Texts or pictures at a time."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""


def ngrams(items: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return [tuple(items[i : i + n]) for i in range(len(items) - n + 1)]


def rep(text: str, n: int) -> float | None:
    """A text with no n-gram has no value, and is left out of the mean."""
    grams = ngrams(text.split(), n)
    return 1 - len(set(grams)) / len(grams) if grams else None


def distinct(items: Sequence[str], n: int) -> float | None:
    return len(set(ngrams(items, n))) / len(items) if items else None


def coverage(text: str, concepts: str) -> float | None:
    """By stems, so that "dogs" covers dog and "category" does not cover cat."""
    from nltk.stem import PorterStemmer

    used, wanted = ({*map(PorterStemmer().stem, re.findall(r"\w+", words))} for words in (text, concepts))
    return len(used & wanted) / len(wanted) if wanted else None


def bertscore_f1(candidate: tuple[Tensor, Tensor], reference: tuple[Tensor, Tensor]) -> float:
    """Match each word to its nearest token on the other side. Start and end tokens can be matched, and do not count."""
    (x, x_words), (y, y_words) = candidate, reference
    if not x_words.any() or not y_words.any():
        return 0.0
    cosines = F.normalize(x) @ F.normalize(y).T  # (candidate's tokens, reference's tokens)
    precision, recall = cosines.amax(1)[x_words].mean(), cosines.amax(0)[y_words].mean()
    return float(2 * precision * recall / (precision + recall))


def sbert_cosine(candidate: tuple[Tensor, Tensor], reference: tuple[Tensor, Tensor]) -> float:
    return float(F.cosine_similarity(candidate[0].mean(0), reference[0].mean(0), dim=0))


def rouge_l(candidate: str, reference: str) -> float:
    """F1 of the longest subsequence of words that the two have in common."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    return RougeScorer(["rougeL"], tokenizer=DefaultTokenizer()).score(reference, candidate)["rougeL"].fmeasure


def lpips(drawn: list[Tensor], real: list[Tensor], weights: list[Tensor]) -> Tensor:
    """The weighted squared distance of unit activations, (pictures, channels, height, width), summed over layers."""
    layers = zip(drawn, real, weights, strict=True)
    distances = [
        (w * (F.normalize(a, eps=1e-10) - F.normalize(b, eps=1e-10)) ** 2).sum(1).mean((1, 2)) for a, b, w in layers
    ]
    return torch.stack(distances).sum(0)


def by_encoder(
    sheet: Sheet, name: str, states: judges.TextStates, texts: list[str], references: list[list[str]]
) -> None:
    """Each text against the best of its references, and against the next row's for the floor."""
    compare = sbert_cosine if name == "caption_sbert" else bertscore_f1
    baseline = states.baseline if name == "bertscore" else 0  # iNLG rescales; Mitra et al. do not
    own, floor = list[float | None](), list[float | None]()
    for batch in batches(list(range(len(texts))), 8 * sheet.batch_size, name):
        needed = {texts[i] for i in batch} | {text for i in [*batch, sheet.next(batch[-1])] for text in references[i]}
        queue, encoded = sorted(needed, key=lambda text: (len(text), text)), dict[str, Any]()  # little padding
        for start in range(0, len(queue), sheet.batch_size):
            part = queue[start : start + sheet.batch_size]
            encoded |= zip(part, states(part), strict=True)
        for i in batch:
            for values, j in ((own, i), (floor, sheet.next(i))):
                best = max((compare(encoded[texts[i]], encoded[text]) for text in references[j]), default=None)
                values.append(None if best is None else (best - baseline) / (1 - baseline))
    sheet.add(name, own, floor, settings={"layer": states.layer, "baseline": baseline})


def treebank(text: str) -> str:
    """As COCO's scorers expect: lower case, Treebank tokens, no punctuation."""
    from nltk import word_tokenize

    tokens = word_tokenize(text.lower().replace("’", "'"), preserve_line=True)
    return " ".join(token.rstrip(".") for token in tokens if re.search(r"\w", token))


def coco_score(name: str, texts: list[str], references: list[list[str]]) -> tuple[float, list[float]]:
    """Of tokenised strings: the corpus's value, which for BLEU is no mean, and each text's."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider

    pairs = dict(enumerate(references)), {i: [text] for i, text in enumerate(texts)}
    if name == "bleu_4":
        corpus, each = Bleu(4).compute_score(*pairs, verbose=0)
        return corpus[3], each[3]
    corpus, each = Cider().compute_score(*pairs)
    return float(corpus), each.tolist()


def score_texts(sheet: TextSheet, options: Options, device: torch.device) -> None:
    texts, rows = sheet.texts, sheet.rows
    human = [row.references[0] for row in rows if row.references]
    alone: dict[str, Any] = {f"rep_{n}": lambda text, n=n: rep(text, n) for n in (2, 3, 4)}
    alone |= {"distinct_2": lambda text: distinct(text.split(), 2), "distinct_2_chars": lambda text: distinct(text, 2)}

    def diversity(texts: list[str]) -> float | None:
        means = [value for n in (2, 3, 4) if (value := mean([rep(text, n) for text in texts])) is not None]
        return prod(1 - value for value in means) if len(means) == 3 else None

    for name in sheet.names:
        if name in alone:
            sheet.add(name, [alone[name](text) for text in texts], human=mean([alone[name](text) for text in human]))
        elif name == "diversity":
            sheet.add(name, score=diversity(texts), human=diversity(human))
        elif name == "coverage":
            concepts = [row.text for row in rows]
            own, floor = [*map(coverage, texts, concepts)], [*map(coverage, texts, sheet.shuffled(concepts))]
            sheet.add(
                name, own, floor, human=mean([coverage(row.references[0], row.text) for row in rows if row.references])
            )
        elif name in ("bleu_4", "cider"):
            tokens, references = [*map(treebank, texts)], [[*map(treebank, row.references)] for row in rows]
            corpus, each = coco_score(name, tokens, references)
            sheet.add(name, each, [coco_score(name, tokens, sheet.shuffled(references))[0]], score=corpus)
        elif name == "bertscore":
            states = judges.TextStates(sheet.models["bertscore"], device, True, options.bertscore_layer)
            by_encoder(sheet, name, states, texts, [row.references for row in rows])
        else:
            sheet.add(name, score=judges.mauve(sheet.models["mauve"], device, human, texts))


def score_pictures(sheet: PictureSheet, options: Options, device: torch.device) -> None:
    """One model in memory at a time. What it makes of the real pictures is kept for the next method's turn."""
    if "clip_sim" in sheet.names:
        drawn, real = sheet.look("clip", lambda source: load.clip(source, device).pictures, keep_drawn=False)
        cosines = [(torch.tensor(drawn) * torch.tensor(side)).sum(1).tolist() for side in (real, sheet.shuffled(real))]
        sheet.add("clip_sim", *cosines)

    if "lpips" in sheet.names:
        alexnet, own, floor = judges.AlexNet(sheet.models["lpips"], device), [], []
        for batch in batches(list(range(len(sheet.rows))), sheet.batch_size, "lpips"):
            ours = alexnet([open_picture(sheet.drawn[i]) for i in batch])
            theirs = alexnet([open_picture(sheet.real[i]) for i in [*batch, sheet.next(batch[-1])]])
            own += lpips(ours, [layer[:-1] for layer in theirs], alexnet.weights).tolist()
            floor += lpips(ours, [layer[1:] for layer in theirs], alexnet.weights).tolist()
        sheet.add("lpips", own, floor, settings={"pixels": 256})

    # The paper's BLIP-2 similarity. A caption keeps what a picture shows and drops how it looks.
    if "captioner" not in sheet.models:
        return
    drawn, real = sheet.look("captioner", lambda source: judges.captioner(source, device), keep_drawn=True)
    hardware.release()  # BLIP-2 is the one model too large to linger
    sheet.note(caption=drawn, reference_caption=real)
    for name, role in (("caption_bertscore", "bertscore"), ("caption_sbert", "sbert")):
        if name in sheet.names:
            states = judges.TextStates(sheet.models[role], device, role == "bertscore", options.bertscore_layer)
            by_encoder(sheet, name, states, drawn, [[caption] for caption in real])
            del states
    if "caption_rouge_l" in sheet.names:
        sheet.add("caption_rouge_l", [*map(rouge_l, drawn, real)], [*map(rouge_l, drawn, sheet.shuffled(real))])


def main(options: Options) -> None:
    pictures = options.source.is_dir()
    known = get_args(PictureMetric if pictures else TextMetric)
    if wrong := [name for name in options.only if name not in known]:
        raise Refusal(f"--only {wrong[0]}: {options.source} can be scored by {', '.join(known)}")
    sheet = (PictureSheet if pictures else TextSheet)(
        options, [name for name in known if name in (options.only or known)]
    )
    if sheet.up_to_date():
        return
    torch.backends.cudnn.allow_tf32 = False  # on by default, and only as fine as float16
    if isinstance(sheet, PictureSheet):
        score_pictures(sheet, options, hardware.device(options.device))
    else:
        score_texts(sheet, options, hardware.device(options.device))
    sheet.write()


if __name__ == "__main__":
    cli.run(Options, main)

"""Score texts against their references, or pictures against the real ones.

Texts      rep_n       1 - distinct n-grams / all n-grams, for each text: how much it repeats itself
           diversity   (1 - rep_2)(1 - rep_3)(1 - rep_4)
           distinct_2  distinct bigrams / length, in words; distinct_2_chars is the same in characters
           coverage    the share of the row's concepts that the text uses
           bleu_4, cider, bertscore, meteor, mauve: how like the references it is
Pictures   clip_sim    cos(CLIP(drawn), CLIP(real)): the same content?
           lpips       distance between AlexNet's activations: the same look? Lower is better
           caption_bertscore, caption_sbert, caption_rouge_l: caption both pictures, and compare the captions

Unrelated pairs do not score 0. So a score that compares two things comes with a floor: the same, with pairs shuffled.

    python metrics.py texts.jsonl --rows test.jsonl --out scores.json
    python metrics.py pictures/ --rows rows.jsonl --out scores.json

Reads texts or a folder of pictures, and their rows. Writes the scores, each row's own, and their settings.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

from mindseye.console import Batches
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.scoring import Pairs, PicturePairs, Score, TextPairs, mean
from mindseye.stage.stage import Stage, staged
lazy from mindseye.formats.arrays import stacked
lazy from mindseye.formats.pictures import open_picture
lazy from mindseye.models.hardware import Hardware, release
lazy from mindseye.networks import corpus_scores
lazy from mindseye.networks.clip import Clip
lazy from mindseye.networks.encoders import SentenceEncoder, Tokens
lazy from mindseye.networks.scorers import AlexNet, BertScoreEncoder, Captioner, Scorer, bertscore_settings

from tyro.conf import Positional
lazy import torch
lazy import torch.nn.functional as F
lazy from nltk.stem import PorterStemmer
lazy from rouge_score.rouge_scorer import RougeScorer
lazy from rouge_score.tokenizers import DefaultTokenizer
lazy from torch import Tensor


def shuffled[T](values: list[T]) -> list[T]:
    """For the floor: each row gets the next row's value. The rows come in a random order, so that one is unrelated."""
    return values[1:] + values[:1]


# ---- Of one text


def ngrams(items: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return [tuple(items[i : i + n]) for i in range(len(items) - n + 1)]


def rep(text: str, n: int) -> float | None:
    """A text with no n-gram has no value, and is left out of the mean."""
    grams = ngrams(text.split(), n)
    return 1 - len(set(grams)) / len(grams) if grams else None


def distinct(items: Sequence[str], n: int) -> float | None:
    return len(set(ngrams(items, n))) / len(items) if items else None


OF_A_TEXT: dict[str, Callable[[str], float | None]] = {  # to add a score, add a line
    "rep_2": lambda text: rep(text, 2),
    "rep_3": lambda text: rep(text, 3),
    "rep_4": lambda text: rep(text, 4),
    "distinct_2": lambda text: distinct(text.split(), 2),
    "distinct_2_chars": lambda text: distinct(text, 2),
}


def diversity(texts: list[str]) -> float | None:
    reps = [mean([rep(text, n) for text in texts]) for n in (2, 3, 4)]
    return None if None in reps else prod(1 - (value or 0) for value in reps)


# ---- Of a pair


def coverage(text: str, concepts: str) -> float | None:
    """By stems, so that "dogs" covers dog and "category" does not cover cat."""
    stem = PorterStemmer().stem
    used = {stem(word) for word in re.findall(r"\w+", text)}
    wanted = {stem(word) for word in re.findall(r"\w+", concepts)}
    return len(used & wanted) / len(wanted) if wanted else None


def rouge_l(candidate: str, reference: str) -> float:
    """F1 of the longest subsequence of words that the two have in common."""
    return RougeScorer(["rougeL"], tokenizer=DefaultTokenizer()).score(reference, candidate)["rougeL"].fmeasure


def bertscore_f1(candidate: Tokens, reference: Tokens) -> float:
    """Match each word to its nearest token on the other side. Start and end tokens can be matched, and do not count."""
    if not candidate.is_word.any() or not reference.is_word.any():
        return 0.0
    cosines = F.normalize(candidate.states) @ F.normalize(reference.states).T  # (candidate's tokens, reference's)
    precision = cosines.amax(1)[candidate.is_word].mean()  # how much of the candidate is in the reference
    recall = cosines.amax(0)[reference.is_word].mean()  # and the other way round
    return float(2 * precision * recall / (precision + recall))


def sbert_cosine(candidate: Tokens, reference: Tokens) -> float:
    return float(F.cosine_similarity(candidate.states.mean(0), reference.states.mean(0), dim=0))


def lpips(drawn: list[Tensor], real: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Each list has an entry a layer. Activations are (pictures, channels, height, width)."""
    distances = []
    for a, b, weight in zip(drawn, real, weights, strict=True):
        difference = F.normalize(a, eps=1e-10) - F.normalize(b, eps=1e-10)  # at each place, of unit vectors
        by_place = (weight * difference**2).sum(1)  # the weights were fitted to people's judgements
        distances.append(by_place.mean((1, 2)))
    return torch.stack(distances).sum(0)  # (pictures)


# ---- Each model's work, a batch at a time. One model is in memory at a time.

Compared = tuple[str, list[str], list[str]]  # a text, its references, and an unrelated row's


def comparisons(batches: Batches[Compared], scorer: Scorer, layer: int | None) -> Iterator[list[tuple[float, float]]]:
    """BERTScore at that layer, or S-BERT without one: against the best of each list of references."""
    source, device = scorer.source, scorer.device
    encoder = BertScoreEncoder(source, device, layer) if layer else SentenceEncoder(source, device)
    compare = bertscore_f1 if layer else sbert_cosine
    for batch in batches:
        needed = [one for text, own, unrelated in batch for one in (text, *own, *unrelated)]
        tokens = dict(zip(needed, encoder(needed, scorer.batch_size), strict=True))
        values = []
        for text, own, unrelated in batch:
            score = max(compare(tokens[text], tokens[reference]) for reference in own)
            floor = max(compare(tokens[text], tokens[reference]) for reference in unrelated)
            values.append((score, floor))
        yield values


def vectors(batches: Batches[Path], scorer: Scorer) -> Iterator[list[bytes]]:
    clip = Clip(scorer.source, Hardware(scorer.device))
    for paths in batches:
        yield [v.numpy().tobytes() for v in clip.pictures([open_picture(path) for path in paths])]


def distances(batches: Batches[tuple[Path, Path, Path]], scorer: Scorer) -> Iterator[list[tuple[float, float]]]:
    alexnet = AlexNet(scorer.source, scorer.device)
    for batch in batches:
        drawn, real, unrelated = alexnet.of_files(*zip(*batch, strict=True))
        own, floor = lpips(drawn, real, alexnet.weights), lpips(drawn, unrelated, alexnet.weights)
        yield list(zip(own.tolist(), floor.tolist(), strict=True))


def captions(batches: Batches[Path], scorer: Scorer) -> Iterator[list[str]]:
    """A caption keeps what a picture shows and drops how it looks."""
    captioner = Captioner(scorer.source, scorer.device)
    for paths in batches:
        yield captioner([open_picture(path) for path in paths])
    del captioner
    release(collect=False)  # BLIP-2 is too large to linger


# ---- Of all rows


def by_encoder(role: str, texts: list[str], references: list[list[str]], pairs: Pairs) -> Score:
    """`role` is bertscore or sbert."""
    scorer = pairs.scorers[role]
    layer, baseline = (
        (None, 0.0) if role == "sbert" else bertscore_settings(scorer.source, pairs.options.bertscore_layer)
    )
    if pairs.kind == "pictures":  # iNLG rescales BERTScore so that unrelated sentences get 0; Mitra et al. do not
        baseline = 0.0
    items = list(zip(texts, references, shuffled(references), strict=True))
    values = pairs.stage.each(comparisons, items, scorer, layer, batch_size=8 * scorer.batch_size)
    each = [(score - baseline) / (1 - baseline) for score, _ in values]
    floors = [(floor - baseline) / (1 - baseline) for _, floor in values]
    return Score(each, floor=mean(floors), settings={"layer": layer, "baseline": baseline} if layer else {})


def score_text(name: str, pairs: TextPairs) -> Score:
    texts, references = pairs.texts, [row.references for row in pairs.rows]
    human = [own[0] for own in references if own]
    if metric := OF_A_TEXT.get(name):
        return Score([metric(text) for text in texts], human=mean([metric(text) for text in human]))
    if name == "diversity":
        reps = {f"rep_{n}": [rep(text, n) for text in texts] for n in (2, 3, 4)}
        return Score(overall=diversity(texts), human=diversity(human), columns=dict(reps))
    if name == "coverage":
        concepts = [row.text for row in pairs.rows]
        floor = mean([*map(coverage, texts, shuffled(concepts), strict=True)])
        by_people = mean([coverage(row.references[0], row.text) for row in pairs.rows if row.references])
        return Score([*map(coverage, texts, concepts, strict=True)], floor=floor, human=by_people)
    if name == "bertscore":
        return by_encoder("bertscore", texts, references, pairs)
    if name == "mauve":
        gpt2 = pairs.scorers["mauve"]
        return Score(overall=corpus_scores.mauve(gpt2.source, gpt2.device, human, texts))

    own, unrelated = corpus_scores.tokenised(texts, references), corpus_scores.tokenised(texts, shuffled(references))
    if name == "meteor":
        overall, floor = corpus_scores.meteor(own, unrelated)
        return Score(overall=overall, floor=floor)
    scorer = corpus_scores.bleu if name == "bleu_4" else corpus_scores.cider
    overall, each = scorer(own)
    counts = {"bleu_counts": corpus_scores.bleu_counts(own)} if name == "bleu_4" else {}  # for report.py's interval
    return Score(each, overall, floor=scorer(unrelated)[0], columns=dict(counts))


def of_both[T](work: Callable[..., Iterator[list[T]]], role: str, pairs: PicturePairs) -> tuple[list[T], list[T]]:
    """Of the drawn pictures, and of the real ones. `shared` lets the next method's run find the real ones done."""
    scorer = pairs.scorers[role]
    results = pairs.stage.shared.each(work, pairs.drawn + pairs.real, scorer, batch_size=scorer.batch_size)
    return results[: len(pairs.drawn)], results[len(pairs.drawn) :]


def score_pictures(name: str, pairs: PicturePairs) -> Score:
    if name == "clip_sim":
        drawn, real = of_both(vectors, "clip", pairs)
        cosines = (stacked(drawn) * stacked(real)).sum(1)  # (rows); the vectors have length 1
        unrelated = (stacked(drawn) * stacked(shuffled(real))).sum(1)
        return Score(cosines.tolist(), floor=float(unrelated.mean()))
    if name == "lpips":
        alexnet, items = pairs.scorers["lpips"], list(zip(pairs.drawn, pairs.real, shuffled(pairs.real), strict=True))
        each, floors = zip(*pairs.stage.each(distances, items, alexnet, batch_size=alexnet.batch_size), strict=True)
        return Score(each, floor=mean(floors), settings={"pixels": 256})

    if "caption" not in pairs.columns:  # the paper's "BLIP-2 similarity" compares the same captions in three ways
        pairs.columns["caption"], pairs.columns["reference_caption"] = of_both(captions, "captioner", pairs)
    said, reference = list(pairs.columns["caption"]), list(pairs.columns["reference_caption"])
    if name == "caption_rouge_l":
        floor = mean([*map(rouge_l, said, shuffled(reference), strict=True)])
        return Score([*map(rouge_l, said, reference, strict=True)], floor=floor)
    return by_encoder(name.removeprefix("caption_"), said, [[one] for one in reference], pairs)


FOR_TEXTS = [*OF_A_TEXT, "diversity", "coverage", "bleu_4", "cider", "meteor", "bertscore", "mauve"]
FOR_PICTURES = ["clip_sim", "lpips", "caption_bertscore", "caption_sbert", "caption_rouge_l"]


@dataclass(frozen=True)
class Options:
    source: Positional[Path]
    """Texts (.jsonl, or .txt with a text a line); or a folder of pictures, ours or any named by row id."""
    rows: Path
    """The rows that they were made for, with references or images."""
    out: Path
    """The scores (.json)."""
    only: tuple[str, ...] = ()
    """Just these scores. Default: all that apply, except meteor and mauve; coverage for commongen only."""
    also: tuple[str, ...] = ()
    """These as well as the default ones, such as meteor (it needs Java) and mauve."""
    name: str | None = None
    """What the report calls this run. Default: what its record says, else its file's name."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the source was made with, else paper."""
    clip: flag.ModelName | None = None
    """For clip_sim: an open_clip architecture, hub name or folder."""
    lpips: flag.ModelName | None = None
    """For lpips: alexnet, or a file of its weights in torchvision's layout."""
    captioner: flag.ModelName | None = None
    """BLIP, BLIP-2, or a chat model that sees, such as SmolVLM; by hub name or folder."""
    bertscore: flag.ModelName | None = None
    """BERTScore's encoder by hub name or folder."""
    bertscore_layer: flag.Count | None = None
    """Its layer. Default: the one that BERTScore's authors chose for that model."""
    sbert: flag.ModelName | None = None
    """A mean-pooled sentence encoder by hub name or folder."""
    mauve: flag.ModelName = "openai-community/gpt2-large"
    """The GPT-2 whose states MAUVE compares."""
    batch_size: flag.BatchSize = 16
    """Texts or pictures at a time."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    keep: flag.Keep = False
    again: flag.Again = False


@staged(writes="file")
def main(options: Options, stage: Stage) -> None:
    """Pair each output with its row, and give each wanted score all the pairs."""
    is_folder = options.source.is_dir()
    pairs = PicturePairs(stage, options, FOR_PICTURES) if is_folder else TextPairs(stage, options, FOR_TEXTS)
    if pairs.up_to_date():
        return

    torch.backends.cudnn.allow_tf32 = False  # on by default, and only as fine as float16
    if isinstance(pairs, PicturePairs):
        pairs.save({name: score_pictures(name, pairs) for name in pairs.names})
    else:
        pairs.save({name: score_text(name, pairs) for name in pairs.names})


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

"""The scores that are best left to their published code: BLEU, CIDEr, METEOR and MAUVE. Each needs all rows at once."""

import contextlib
import io

from mindseye.formats.treebank import treebank
from mindseye.models.sources import Source
from mindseye.networks.scorers import last_states

import torch
lazy from mauve import compute_mauve
lazy from pycocoevalcap.bleu.bleu import Bleu
lazy from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
lazy from pycocoevalcap.cider.cider import Cider
lazy from pycocoevalcap.meteor.meteor import Meteor

Tokenised = tuple[dict[int, list[str]], dict[int, list[str]]]


def tokenised(texts: list[str], references: list[list[str]]) -> Tokenised:
    """As pycocoevalcap wants them: references first, by number."""
    by_row = {i: [treebank(reference) for reference in own] for i, own in enumerate(references)}
    return by_row, {i: [treebank(text)] for i, text in enumerate(texts)}


def bleu(pairs: Tokenised) -> tuple[float, list[float]]:
    """The share of 1- to 4-grams that a reference has too, with a penalty for being short. Overall, and by row."""
    overall, each = Bleu(4).compute_score(*pairs, verbose=0)
    return overall[3], each[3]


def bleu_counts(pairs: Tokenised) -> list[list[int]]:
    """For each row: 1- to 4-grams matched, the same written, its length, and the nearest reference's length."""
    references, texts = pairs
    rows = [cook_test(texts[i][0], cook_refs(references[i]), eff="closest") for i in texts]
    return [[*row["correct"], *row["guess"], row["testlen"], row["reflen"]] for row in rows]


def cider(pairs: Tokenised) -> tuple[float, list[float]]:
    """The cosine between n-gram counts, where an n-gram that many rows' references have counts for little."""
    overall, each = Cider().compute_score(*pairs)
    return float(overall), each.tolist()


def meteor(*corpora: Tokenised) -> list[float]:
    """Words matched by form, stem, synonym or paraphrase, with a penalty for another order. It starts Java."""
    scorer = Meteor()
    return [scorer.compute_score(*pairs)[0] for pairs in corpora]


def mauve(gpt2: Source, device: torch.device, human: list[str], texts: list[str]) -> float:
    """How far the two sets of texts overlap as distributions, once GPT-2's states of them are clustered."""
    states = last_states(gpt2, device, human + texts)
    with contextlib.redirect_stdout(io.StringIO()):
        return float(compute_mauve(p_features=states[: len(human)], q_features=states[len(human) :]).mauve)

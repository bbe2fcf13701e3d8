"""Which photographs go into an article, and where. It is retrieve.py's idea, with both sides still to be chosen."""

from mindseye.articles.article import Passage
from mindseye.formats.sentences import sentences
from mindseye.networks.clip import MOST_SENTENCES, Clip
from mindseye.networks.photos import Photos

import numpy as np

TEMPERATURE = 0.015  # of the cosines; CLIP was trained at 0.01
OUT_OF_ORDER = 0.02  # the chance that a photograph does not follow the one taken before it
CROWDED = 0.04  # in cosine: what a passage loses for each photograph that it has


def fit(clip: Clip, photos: Photos, passages: list[Passage]) -> np.ndarray:
    """(photographs, passages). What a paragraph is about counts as much as one thing that it mentions."""
    texts = [passage.wish or passage.text for passage in passages]
    parts = [(sentences(text) or [text])[:MOST_SENTENCES] for text in texts]
    whole = photos.vectors @ clip.texts(texts).numpy().T
    by_sentence = photos.vectors @ clip.texts([sentence for own in parts for sentence in own]).numpy().T
    by_passage = np.split(by_sentence, np.cumsum([len(own) for own in parts])[:-1], axis=1)
    merit = (whole + np.stack([own.max(1) for own in by_passage], axis=1)) / 2
    return merit - 0.75 * merit.mean(0)  # some paragraphs are near to every photograph


def select(
    merit: np.ndarray, photos: Photos, count: int, used: set[int], crowd: np.ndarray, must: bool = True
) -> list[int]:
    """One at a time, the photograph that fits any passage best. `crowd` counts the pictures that each passage has.

    Near-duplicates come only when nothing else is left, and then only if there `must` be `count`.
    """
    handicap, crowd, chosen = np.zeros(len(merit)), crowd.astype(float), list[int]()

    def use(photo: int) -> None:
        handicap[photos.alike(photos, photo)] += 10
        handicap[photo] = np.inf

    for photo in used:
        use(photo)
    for _ in range(count):
        left = merit - handicap[:, None] - CROWDED * crowd
        photo, passage = np.unravel_index(left.argmax(), left.shape)
        if handicap[photo] and not must:
            break
        chosen.append(int(photo))
        use(chosen[-1])
        crowd[passage] += 1
    return chosen


def in_order(evidence: np.ndarray) -> np.ndarray:
    """`evidence` is (photographs, passages), in the order taken. Returns the chance of each place, given all of them.

    People mostly tell things in the order that they happened. So the places form a hidden Markov chain, in which each
    photograph is at or somewhat after the last one's place. Forward-backward gives its posterior.
    """
    photographs, places = evidence.shape
    ahead = np.arange(places) - np.arange(places)[:, None]  # (from, to)
    usual_step = max(places / photographs, 1)
    step = np.where(ahead >= 0, np.exp(-ahead.clip(0) / usual_step), 0)
    step = (1 - OUT_OF_ORDER) * step / step[0].sum() + OUT_OF_ORDER / places

    forward, backward = np.zeros_like(evidence), np.ones_like(evidence)
    backward[-1] = step[:, -1]  # the chain starts from the article's beginning, and leads on to its end
    for i in range(photographs):
        forward[i] = evidence[i] * (forward[i - 1] @ step if i else step[0])
        forward[i] /= forward[i].sum()
    for i in reversed(range(photographs - 1)):
        backward[i] = step @ (evidence[i + 1] * backward[i + 1])
        backward[i] /= backward[i].sum()
    return forward * backward / (forward * backward).sum(1, keepdims=True)


def welcome(passage: Passage) -> float:
    """How readily people put a photograph after such a paragraph, whatever it says."""
    readiness = min(len(passage.text.split()), 60) ** 0.5
    if passage.text.endswith(":"):  # "Here is the result:"
        readiness *= 3
    if passage.indent:  # in a list or a quotation
        readiness *= 0.3
    return readiness


def place(
    merit: np.ndarray, taken: list[str | None], passages: list[Passage], crowd: np.ndarray, apart: bool
) -> list[int]:
    """A passage for each photograph. A whole folder makes galleries, while a chosen few are kept `apart`."""
    chance = np.exp((merit - merit.max(1, keepdims=True)).astype(float) / TEMPERATURE)
    chance *= [welcome(passage) for passage in passages]
    chance /= chance.sum(1, keepdims=True)
    timed = sorted((i for i, time in enumerate(taken) if time), key=lambda i: str(taken[i]))
    if len(timed) > 1:
        chance[timed] = in_order(chance[timed])

    places, crowd = [0] * len(chance), crowd.astype(float)
    for i in np.argsort(-chance.max(1)):  # the surest first
        places[i] = int((chance[i] * np.exp(-CROWDED * crowd / TEMPERATURE)).argmax())
        crowd[places[i]] += apart
    return places

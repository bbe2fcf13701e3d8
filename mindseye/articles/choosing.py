"""Which passages get a drawn picture, and which of a passage's prompts is taken."""

import math
import re
from collections.abc import Callable

from mindseye.articles.article import Passage
lazy from mindseye.models import hardware
lazy from mindseye.networks.encoders import SentenceEncoder

lazy import numpy as np

SHORTLIST = 8  # passages of each stretch that the sentence encoder reads
# Model-written. The way from the second list to the first, in the space of meanings, leads to things that can be seen.
SHOWS = [
    "A red barn stands in a snowy field under tall pines.",
    "Steam rises from a copper pot on the wooden table.",
    "A heron waits in the shallow river below the stone bridge.",
    "The old truck is parked outside a brick warehouse at sunset.",
    "Children fly a kite on the beach, and a dog runs through the waves.",
    "A circuit board with wires and a small screen lies on the workbench.",
]
TELLS = [
    "Thanks for reading, and let me know what you think in the comments.",
    "We argued about it for an hour, and neither of us would admit to being wrong.",
    "There are several reasons for this, and each depends on the assumptions that one makes.",
    "I wondered whether it had been the right decision, and what I should say to her.",
    "The rate rose by twelve per cent, according to the committee's report.",
    "In the next section I will explain what this means in general.",
]

LITTLE_WORDS = r"\b(?:of|in|on|at|to|for|with|from|by|near|into|over|under|behind|and)\b"
Appeal = Callable[[list[Passage]], list[float]]


def usual_count(passages: list[Passage]) -> int:
    return max(1, round(math.sqrt(sum(len(passage.text.split()) for passage in passages)) / 10))


def worth(passage: Passage) -> float:
    """What can be told without a model: a paragraph of ordinary words that stands by itself is worth more."""
    fullness = min(len(passage.text.split()), 25) / 25
    leads_into_code = passage.text.endswith(":")
    return fullness * passage.plain**3 * 0.5 ** (leads_into_code + bool(passage.indent) + 8 * passage.pictured)


def concreteness(sbert: str, device: str, passages: list[Passage]) -> list[float]:
    """For each passage a factor, which is large if there is something in it to see."""
    encoder = SentenceEncoder(sbert, hardware.device(device))
    direction = encoder.meanings(SHOWS).mean(0) - encoder.meanings(TELLS).mean(0)
    return (10 * encoder.meanings([passage.text for passage in passages]) @ direction).exp().tolist()


def spread(passages: list[Passage], count: int, appeal: Appeal | None = None) -> list[Passage]:
    """Cut the prose into `count` equal stretches, and take for each the best passage in or near it."""
    if count >= len(passages) or count < 1:
        return passages[:count]
    middles = np.array([passage.position + len(passage.text.split()) / 2 for passage in passages])
    stretch = (passages[-1].position + len(passages[-1].text.split())) / count
    distance = np.abs(middles / stretch - np.arange(0.5, count)[:, None])  # (stretches, passages)
    merit = np.array([worth(passage) for passage in passages]) / (1 + (1.5 * distance) ** 4)
    if appeal:
        read = np.unique(np.argsort(-merit)[:, :SHORTLIST])
        factor = np.zeros(len(passages))
        factor[read] = appeal([passages[i] for i in read])
        merit *= factor * (distance < 1.5) + 1e-9  # however much there is to see, it must be near
    chosen: list[int] = []
    for row in merit:
        row[chosen] = -1
        chosen.append(int(row.argmax()))
    return [passages[i] for i in sorted(chosen)]


def more(taken: list[Passage], count: int, passages: list[Passage], appeal: Appeal | None) -> list[Passage]:
    """`count` further passages, as far as can be from those that are `taken`."""
    positions = {passage.position for passage in taken}
    free = [passage for passage in passages if passage.position not in positions]
    wanted = spread(free, count + len(taken), appeal if count < len(free) else None)
    return sorted(wanted, key=lambda one: -min((abs(one.position - at) for at in positions), default=0))[:count]


def subject(prompt: str) -> set[str]:
    """The words that name what a prompt shows, without where it is."""
    thing = re.split(LITTLE_WORDS, prompt.rpartition(": ")[2].lower())[0]
    words = {word.removesuffix("s") for word in re.findall(r"[^\W\d]{3,}", thing)}
    return words - {"the", "little", "small", "large", "old"}


def freshest(prompts: list[str], others: list[str]) -> str:
    """The first prompt whose subject no other picture has, else the first."""
    shown = {word for other in others for word in subject(other)}
    return min(prompts, key=lambda prompt: bool(subject(prompt) & shown))

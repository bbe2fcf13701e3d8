"""Which passages get a picture, and finding them again after the writer has been at the article."""

import difflib
import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable

from mindseye.articles.article import Passage
from mindseye.articles.plan import Place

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

Appeal = Callable[[list[Passage]], list[float]]


def usual_count(passages: list[Passage]) -> int:
    return max(1, round(math.sqrt(sum(len(passage.text.split()) for passage in passages)) / 10))


def worth(passage: Passage) -> float:
    """What can be told without a model: a paragraph of ordinary words that stands by itself is worth more."""
    fullness = min(len(passage.text.split()), 25) / 25
    leads_into_code = passage.text.endswith(":")
    return fullness * passage.plain**3 * 0.5 ** (leads_into_code + bool(passage.indent) + 8 * passage.pictured)


def concreteness(sbert: str, device: str) -> Appeal:
    """For each passage a factor, which is large if there is something in it to see."""

    def appeal(passages: list[Passage]) -> list[float]:
        from mindseye.models import hardware
        from mindseye.networks.encoders import SentenceEncoder

        encoder = SentenceEncoder(sbert, hardware.device(device))
        direction = encoder.meanings(SHOWS).mean(0) - encoder.meanings(TELLS).mean(0)
        return (10 * encoder.meanings([passage.text for passage in passages]) @ direction).exp().tolist()

    return appeal


def spread(passages: list[Passage], count: int, appeal: Appeal | None = None) -> list[Passage]:
    """Cut the prose into `count` equal stretches, and take for each the best passage in or near it."""
    if count >= len(passages) or count < 1:
        return passages[: max(count, 0)]
    positions = [passage.position for passage in passages]
    stretch = (positions[-1] + len(passages[-1].text.split())) / count
    cuts = [0]  # each stretch gets at least one passage
    for i in range(1, count + 1):
        cuts.append(min(max(bisect_left(positions, i * stretch), cuts[-1] + 1), len(passages) - (count - i)))

    shortlists = []
    for i in range(count):
        middle, near = (i + 0.5) * stretch, range(cuts[max(i - 1, 0)], cuts[min(i + 2, count)])
        distance = {j: abs(positions[j] + len(passages[j].text.split()) / 2 - middle) / stretch for j in near}
        merit = {j: worth(passages[j]) / (1 + (1.5 * distance[j]) ** 4) for j in near}
        shortlists.append({j: merit[j] for j in sorted(merit, key=lambda j: -merit[j])[:SHORTLIST]})
    read = sorted({j for shortlist in shortlists for j in shortlist})
    factor = dict(zip(read, appeal([passages[j] for j in read]) if appeal else [1.0] * len(read), strict=True))

    chosen: set[int] = set()
    for shortlist in shortlists:
        free = {j: merit * factor[j] for j, merit in shortlist.items() if j not in chosen}
        chosen.add(
            max(free, key=lambda j: free[j]) if free else next(j for j in range(len(passages)) if j not in chosen)
        )
    return [passages[j] for j in sorted(chosen)]


def recognise(places: dict[str, Place], passages: list[Passage]) -> dict[str, Passage]:
    """Each place's passage by id, even where the writer has reworded it. Only photographs may share one."""
    exact = {(passage.key, passage.twin): passage for passage in passages}
    in_use_first = sorted(places.items(), key=lambda item: not item[1].in_use)
    found: dict[str, Passage] = {}
    taken: dict[Passage, tuple[str, int]] = {}

    def take(id: str, place: Place, passage: Passage | None) -> None:
        owner = (place.passage, place.twin)
        if passage and (passage not in taken or (place.is_photo and taken[passage] == owner)):
            found[id], taken[passage] = passage, owner

    for id, place in in_use_first:
        take(id, place, exact.get((place.passage, place.twin)))
    lost = [(id, place) for id, place in in_use_first if id not in found]
    having = defaultdict(list)  # a word -> the passages that have it
    for passage in passages if lost else []:
        for word in set(passage.key.split()):
            having[word].append(passage)
    for id, place in lost:
        words = place.passage.split()
        rarest = sorted(having.keys() & set(words), key=lambda word: (len(having[word]), word))[:12]
        likely = Counter(passage for word in rarest for passage in having[word][:200]).most_common(5)
        likeness = {
            p: difflib.SequenceMatcher(None, words[:300], p.key.split()[:300], False).ratio() for p, _ in likely
        }
        for passage in sorted(likeness, key=lambda p: -likeness[p]):
            same_kind = place.passage.startswith("[picture: ") == (passage.marker is not None)
            if id not in found and same_kind and likeness[passage] >= 0.6:
                take(id, place, passage)
    return found


def distance(passage: Passage, positions: list[int]) -> float:
    """In words, to the nearest of some sorted positions."""
    i = bisect_left(positions, passage.position)
    return min((abs(passage.position - position) for position in positions[max(i - 1, 0) : i + 1]), default=math.inf)


def fewer(kept: dict[str, Passage], count: int, passages: list[Passage], edited: set[str]) -> dict[str, Passage]:
    """Those that the writer has edited stay longest, and then those that are best spread."""
    wanted = [passage.position for passage in spread(passages, count)]
    staying = sorted(kept, key=lambda id: (id not in edited, distance(kept[id], wanted)))[:count]
    return {id: kept[id] for id in staying}


def more(taken: list[Passage], count: int, passages: list[Passage], appeal: Appeal) -> list[Passage]:
    """`count` further passages. Earlier choices stand, so that one edit moves no other picture."""
    positions = sorted(passage.position for passage in taken)
    free = [passage for passage in passages if distance(passage, positions) > 0]
    wanted = spread(free, count + len(taken), appeal if count < len(free) else None)
    return sorted(wanted, key=lambda passage: -distance(passage, positions))[:count]


LITTLE_WORDS = r"\b(?:of|in|on|at|to|for|with|from|by|near|into|over|under|behind|and)\b"


def subject(prompt: str) -> set[str]:
    """The words that name what a prompt shows, without where it is."""
    thing = re.split(LITTLE_WORDS, prompt.rpartition(": ")[2].lower())[0]
    return {word.removesuffix("s") for word in re.findall(r"[^\W\d]{3,}", thing)} - {
        "the",
        "little",
        "small",
        "large",
        "old",
    }


def freshest_first(prompts: list[str], shown: set[str]) -> list[str]:
    """A prompt whose subject another picture has goes to the end of the list."""
    return sorted(prompts, key=lambda prompt: bool(subject(prompt) & shown))

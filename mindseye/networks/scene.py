"""`wit_images.py --method scene`: our own way from a long text to a prompt, with no training.

The paper asks for a summary, and gets dates, scores and names that no one can draw. Instead:

1. Ask for one thing that a picture could show, and where it is, after worked examples.
2. Favour the text's own words while decoding, each once. A small LLM otherwise copies the examples, or loops.
3. Try several first words. The first word names the subject, and the likeliest is often not the best.
4. Rank the answers by how near their meaning is to the text's, with a lean towards things and away from ideas.
"""

import copy
import re
from collections.abc import Callable, Iterator

from mindseye.console import Batches
from mindseye.formats.rows import Row
from mindseye.formats.sentences import FULL_STOP
from mindseye.models.forking import fork
from mindseye.models.hardware import Hardware, release
from mindseye.models.sources import Source
from mindseye.networks.encoders import SentenceEncoder
from mindseye.networks.llm import LLM, ChosenLLM, one_sentence

import torch
import torch.nn.functional as F
from torch import Tensor

QUESTION = "Name one thing in this text that a picture could show, and where it is."
EXAMPLES = [  # model-written: a topic, a text and the answer
    (
        "Harrow Point Light, History",
        "Parliament granted the money in 1871 after three wrecks. The tower was lit in 1874.",
        "A lighthouse on a coast.",
    ),
    (
        "Lesser marsh warbler",
        "The species was described in 1823. It breeds in reeds and winters in Africa.",
        "A warbler in reeds.",
    ),
    (
        "Valdorra, Economy",
        "Exports rose by 12% after 2004. Most income is from olive oil, pressed in the hills.",
        "A press for olive oil.",
    ),
]
THINGS = ["building", "animal", "machine", "tool", "vehicle", "landscape", "food", "furniture", "person", "plant"]
IDEAS = ["concept", "system", "feature", "method", "idea", "process", "language", "history", "model", "rule"]
CANDIDATES = 6
TOKENS = 10  # of each
FAVOUR = 3.0  # added to the logit of a word of the text
USED = -2.0  # and of a word already written


def prompts(rows: list[Row], llm: ChosenLLM, sbert: Source, each: Callable[..., list[list[str]]]) -> list[list[str]]:
    """For each row its prompt, and then the runners-up. `each` is the Stage's."""
    rows = [
        Row(row.id, row.text, row.title, row.heading) for row in rows
    ]  # nothing else is read, so nothing else counts
    found = each(scenes, rows, llm, batch_size=1)
    best_first = each(rankings, list(zip(rows, found, strict=True)), sbert, Hardware(llm.hardware.device))
    return without_repeats(rows, best_first)


def scenes(batches: Batches[Row], llm: ChosenLLM) -> Iterator[list[list[str]]]:
    asked = Scenes(llm.load())
    for batch in batches:
        yield [asked.of(row) for row in batch]


def rankings(batches: Batches[tuple[Row, list[str]]], sbert: Source, hardware: Hardware) -> Iterator[list[list[str]]]:
    release()  # the LLM's memory
    encoder = SentenceEncoder(sbert, hardware.device)
    for batch in batches:
        yield [ranked(encoder, row, found) for row, found in batch]


def topic(row: Row) -> str:
    return ", ".join(part.strip()[:200] for part in (row.title, row.heading) if part.strip())


def question(llm: LLM, topic: str, text: str) -> list[int]:
    """The examples, the question, and the answer's first word: "A"."""
    worked = [(f"{about}\n{example}\n{QUESTION}", answer) for about, example, answer in EXAMPLES]
    return llm.encode(f"{topic}\n{text}\n{QUESTION}", worked, begun="A")


class Scenes:
    @torch.no_grad()
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        # Every question begins with the same examples, so the LLM reads them once.
        one, other = question(llm, "", ""), question(llm, "x", "y")
        shared = next(i for i in range(len(one)) if one[i] != other[i])
        self.opening = one[: shared - 1]  # the last of these tokens may merge with what follows it
        self.after_opening = llm.lm(input_ids=self.tensor(self.opening), use_cache=True, logits_to_keep=1).cache

    def tensor(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=self.llm.lm.device)

    @torch.no_grad()
    def candidates(self, topic: str, text: str) -> list[str]:
        lm, tokenizer = self.llm.lm, self.llm.tokenizer
        rest = question(self.llm, topic, text)[len(self.opening) :]
        output = lm(input_ids=self.tensor(rest), cache=copy.deepcopy(self.after_opening), logits_to_keep=1)
        logits = output.logits[0, -1].float()  # (vocabulary), for the word after "A"

        own_words = " ".join(re.findall(r"[^\W\d]+", f"{topic} {topic.lower()} {text}"))
        favour = torch.zeros_like(logits)
        favour[tokenizer(f" {own_words}.", add_special_tokens=False).input_ids] = FAVOUR

        # The candidates part ways here, and are then written side by side as one batch.
        written = (logits + favour).topk(CANDIDATES).indices[:, None]  # (candidates, tokens so far)
        fork(output.cache, CANDIDATES, lm.device)
        for _ in range(TOKENS - 1):
            logits = lm(input_ids=written[:, -1:], cache=output.cache).logits[:, -1]
            bonus = favour.expand(CANDIDATES, -1).scatter(1, written, USED)
            written = torch.cat([written, (logits + bonus).argmax(1, keepdim=True)], dim=1)

        answers = [self.llm.control_tokens.sub("\n", answer) for answer in tokenizer.batch_decode(written)]
        return list(dict.fromkeys(filter(None, map(first_phrase, answers))))

    def of(self, row: Row) -> list[str]:
        """Empty if the LLM says nothing."""
        # Nothing is cut: a long text is read in parts, and then the notes on its parts are read.
        about, text = topic(row), row.text
        while len(parts := self.llm.split(text, question(self.llm, about, ""))) > 1:
            text = ". ".join(note for part in parts for note in self.candidates(about, part)[:2])
        return self.candidates(about, text)


def ranked(sbert: SentenceEncoder, row: Row, scenes: list[str]) -> list[str]:
    """The scenes as prompts, the best first."""
    if not scenes:
        return []
    # A title names the subject. A heading alone, such as "Directions", names nothing that can be drawn.
    subject = topic(row) if row.title.strip() else ""
    prompts = [f"{subject}: {scene}" if subject else scene for scene in scenes]

    nearness = sbert.meanings(prompts) @ sbert.meanings([row.text, subject or row.text]).sum(0)  # (candidates)
    ideas_to_things = F.normalize(sbert.meanings(THINGS).mean(0) - sbert.meanings(IDEAS).mean(0), dim=0)
    concreteness = sbert.meanings(scenes) @ ideas_to_things
    is_bare = torch.tensor([" " not in prompt for prompt in prompts])  # "dough" makes a poor picture
    merit = nearness + concreteness - 0.3 * is_bare
    return [prompts[i] for i in merit.argsort(descending=True)]


LINKS = (
    r"(?:a|an|the|and|or|of|in|on|at|to|for|with|from|by|near|into|over|under|as|during|between|against|his|her|its)"
)


def first_phrase(answer: str) -> str:
    """Up to the first comma or verb. If TOKENS ran out before that, up to the last phrase that is whole."""
    phrase, *rest = re.split(r"[,;:(]| (?:is|was|are|were|has|that|which|who|where)\b", one_sentence(answer))
    if not rest and "\n" not in answer and not FULL_STOP.search(answer + " "):
        phrase = re.sub(rf"(?: {LINKS})+(?: (?!{LINKS}\b)\S*)*$| \S*$", "", phrase, count=1)
    return re.sub(rf"(?: {LINKS})+$", "", phrase.strip(" ."))


def without_repeats(rows: list[Row], by_row: list[list[str]]) -> list[list[str]]:
    """A prompt that an earlier row of the same page has taken goes to the end of the list."""
    taken: set[tuple[str, str]] = set()
    reordered = []
    for row, prompts in zip(rows, by_row, strict=True):
        reordered.append(sorted(prompts, key=lambda prompt: (row.title, prompt) in taken))
        taken.update((row.title, prompt) for prompt in reordered[-1][:1])
    return reordered

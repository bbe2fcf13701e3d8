"""`wit_images.py --method scene`: our own way from a long text to a prompt, with no training.

The paper asks for a summary, and gets dates, scores and names that no one can draw. Instead:

1. Ask for one thing that a picture could show, and where it is, after worked examples.
2. Favour the text's own words while decoding, each once. A small LLM otherwise copies the examples, or loops.
3. Try several first words. The first word names the subject, and the likeliest is often not the best.
4. Put the title and heading in front, and keep the candidate whose meaning is nearest to the topic's plus the text's,
   with a lean towards things and away from ideas.
"""

import re

from mindseye.chat import Chat, one_sentence
from mindseye.judges import TextStates
from mindseye.rows import Row

import torch
import torch.nn.functional as F
from torch import Tensor

QUESTION = "Name one thing in this text that a picture could show, and where it is."
EXAMPLES = [  # model-written
    (
        Row(
            "",
            "Parliament granted the money in 1871 after three wrecks. The tower was lit in 1874.",
            "Harrow Point Light",
            "History",
        ),
        "A lighthouse on a coast.",
    ),
    (
        Row("", "The species was described in 1823. It breeds in reeds and winters in Africa.", "Lesser marsh warbler"),
        "A warbler in reeds.",
    ),
    (
        Row(
            "",
            "Exports rose by 12% after 2004. Most income is from olive oil, pressed in the hills.",
            "Valdorra",
            "Economy",
        ),
        "A press for olive oil.",
    ),
]
THINGS = ["building", "animal", "machine", "tool", "vehicle", "landscape", "food", "furniture", "person", "plant"]
IDEAS = ["concept", "system", "feature", "method", "idea", "process", "language", "history", "model", "rule"]
CANDIDATES, TOKENS = 6, 10
FAVOUR, USED = 3.0, -2.0  # added to the logit of a word of the text, and of a word already written


def topic(row: Row) -> str:
    return ", ".join(part.strip()[:200] for part in (row.title, row.heading) if part.strip())


def encode(llm: Chat, row: Row, text: str) -> list[int]:
    """The examples, the question, and the answer's first word: "A"."""
    examples = [(f"{topic(example)}\n{example.text}\n{QUESTION}", answer) for example, answer in EXAMPLES]
    return llm.encode(f"{topic(row)}\n{text}\n{QUESTION}", examples, begun="A")


@torch.no_grad()
def candidates(llm: Chat, rows: list[Row], texts: list[str]) -> list[list[str]]:
    ids, mask = llm.padded([encode(llm, row, text) for row, text in zip(rows, texts, strict=True)])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    read = llm.lm(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1)
    favour = torch.zeros_like(read.logits[:, -1], dtype=torch.float32)  # (rows, vocabulary)
    for i, (row, text) in enumerate(zip(rows, texts, strict=True)):
        words = " ".join(re.findall(r"[^\W\d]+", f"{topic(row)} {topic(row).lower()} {text}"))
        favour[i, llm.tokenizer(f" {words}.", add_special_tokens=False).input_ids] = FAVOUR

    found = []
    for first in (read.logits[:, -1] + favour).topk(CANDIDATES).indices.T:
        written = first[:, None]  # (rows, tokens so far)
        for step in range(1, TOKENS):
            seen = {"attention_mask": F.pad(mask, (0, step), value=1), "position_ids": positions[:, -1:] + step}
            logits = llm.lm(input_ids=written[:, -1:], cache=read.cache, **seen).logits[:, -1]
            written = torch.cat([written, (logits + favour.scatter(1, written, USED)).argmax(1, keepdim=True)], 1)
        read.cache.crop(1 - TOKENS)  # back to the end of the question, which is read only once
        found.append([first_clause(llm.controls.split(text)[0]) for text in llm.tokenizer.batch_decode(written)])
    return [list(filter(None, row)) for row in zip(*found, strict=True)]


def first_clause(answer: str) -> str:
    clause = re.split(r"[,;:(]| (?:is|was|that|which) ", one_sentence(answer))[0].strip(" .")
    return re.sub(r"(?: (?:a|an|the|and|of|in|on|at|to|for|with|from|by))+$", "", clause)  # where TOKENS cut it


def meanings(sbert: TextStates, texts: list[str]) -> Tensor:
    return F.normalize(torch.stack([states.mean(0) for states, _ in sbert(texts)]))


def scenes(llm: Chat, sbert: TextStates, rows: list[Row], texts: list[str]) -> list[str]:
    """A prompt for each row, from a text that fits the LLM's window. Empty if the LLM says nothing."""
    chosen, concrete = [], F.normalize(meanings(sbert, THINGS).mean(0) - meanings(sbert, IDEAS).mean(0), dim=0)
    for row, text, found in zip(rows, texts, candidates(llm, rows, texts), strict=True):
        prompts = [f"{topic(row)}: {scene}" if topic(row) else scene for scene in found] or [""]
        goal = meanings(sbert, [text, topic(row) or text]).sum(0)
        merit = meanings(sbert, prompts) @ goal + 0.3 * meanings(sbert, found or [""]) @ concrete
        chosen.append(prompts[int(merit.argmax())])
    return chosen

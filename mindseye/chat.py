"""Putting a question to any causal LM in the form that it was trained on, and tidying what it answers."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from mindseye import load
from mindseye.cli import Refusal
from mindseye.sources import Source

import torch
from torch import Tensor

Format = Literal["auto", "plain", "vicuna", "chat"]
LEAST_ROOM = 56  # tokens of text in a question: the notes on a text's parts must be shorter than the text

VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


class Chat:
    def __init__(self, source: Source, format: Format, device: torch.device, dtype: torch.dtype) -> None:
        self.tokenizer = load.tokenizer(source)
        self.format = detect(source, self.tokenizer) if format == "auto" else format
        if self.format == "chat" and not self.tokenizer.chat_template:
            raise Refusal(f"{source.name}: has no chat template; use --llm-format plain or vicuna")
        self.lm = load.pretrained(source, "AutoModelForCausalLM", device, dtype)
        self.pad = self.tokenizer.eos_token_id  # many have no pad token, and the mask hides it anyway
        controls = {*self.tokenizer.all_special_tokens}
        controls |= {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        self.controls = re.compile("|".join(map(re.escape, controls)))

    def encode(self, question: str, examples: Sequence[tuple[str, str]] = (), begun: str = "") -> list[int]:
        """`examples` are worked questions and answers. `begun` is the start of the answer."""
        question = self.controls.sub(" ", question)  # an article that quotes "</s>" does not end the turn
        if self.format == "chat":
            turns = [turn for pair in examples for turn in pair] + [question]
            messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        elif self.format == "vicuna":  # whether its tokenizer has a template depends on the revision
            shown = "".join(f"USER: {asked} ASSISTANT: {answer}</s>" for asked, answer in examples)
            text = f"{VICUNA_SYSTEM} {shown}USER: {question} ASSISTANT:"
        else:  # a base model only continues, so the text ends where the answer would begin
            shown = "".join(f"{asked}\nCaption: {answer}\n\n" for asked, answer in examples)
            text = f"{shown}{question}\nCaption:"
        text += " " * (bool(begun) and not text[-1].isspace()) + begun
        return self.tokenizer(text, add_special_tokens=self.format != "chat").input_ids

    def padded(self, questions: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Ids and their mask. Padding goes on the left, so that every row's answer starts in the same column."""
        width = max(map(len, questions))
        ids = torch.tensor([[self.pad] * (width - len(q)) + q for q in questions], device=self.lm.device)
        return ids, torch.tensor([[0] * (width - len(q)) + [1] * len(q) for q in questions], device=self.lm.device)

    def split(self, text: str, window: int, question: list[int]) -> list[str]:
        """All of `text`, in parts that each fit in the window together with the rest of the question."""
        room = window - len(question) - 4  # tokens may merge differently at the seams
        if room < LEAST_ROOM:
            raise Refusal(f"a window of {window} tokens leaves too little for the text; raise --max-tokens")
        spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        cuts = [0, *(start for start, _ in spans[room::room]), len(text)]
        return [text[start:end] for start, end in pairwise(cuts)]


def detect(source: Source, tokenizer: Any) -> Format:
    name = Path(source.name).name
    if (config := Path(source.name) / "config.json").is_file():
        name += json.loads(config.read_bytes()).get("_name_or_path", "")
    return "vicuna" if "vicuna" in name.lower() else "chat" if tokenizer.chat_template else "plain"


PREAMBLE = re.compile(
    r"^(?:(?:sure|certainly|of course|okay|ok|absolutely)\s*[!,.:]+"
    r"|here(?:'s|’s| is| are)\b[^:\n]*:"
    r"|[^:\n.]{0,40}\b(?:caption|summary|sentence|answer|scene|picture)\s*:"
    r"|(?:[-•>]+|\d\.)\s)\s*",
    re.IGNORECASE,
)
# A full stop after an initial or a title does not end a sentence.
SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Sr|No|vs|Co|ca))(?<!\b(?:Mrs|Gen|Inc|Ltd|Rev))[.!?][\"”’']?(?=\s+[\"“‘]?[A-Z]|\s*$)"
)


def one_sentence(answer: str) -> str:
    """The first sentence that says something, without thinking aloud, politeness, Markdown or quotes. May be empty."""
    answer = re.sub(r"(?s)^.*</think>|<think>.*$|[*`]|(?m:^#+ )", "", answer).strip()
    while preamble := PREAMBLE.match(answer):
        answer = answer[preamble.end() :]
    line = answer.partition("\n")[0]
    if end := SENTENCE_END.search(line):
        line = line[: end.end()]
    line = " ".join(re.sub('["“”]', "", line).split()).strip("'‘’")
    return line if re.search(r"\w", line) else ""

"""Putting a question to a large language model (LLM) in the form that it was trained on, and tidying its answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from mindseye.console import Refusal
from mindseye.formats.sentences import sentences
from mindseye.models import load, sources
from mindseye.models.hardware import CPU, Hardware
from mindseye.models.sources import Source

import torch
from torch import Tensor

Format = Literal["auto", "plain", "vicuna", "chat"]
ANSWER_TOKENS = 60  # one sentence, and room for a "Sure! Here is..." before it
LEAST_ROOM = 56  # tokens of text in a question: the notes on a text's parts must be shorter than the text

VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

# How a model that reasons aloud opens its thoughts, and how it would close them if it had none.
THOUGHTS = {
    "<think>": "\n\n</think>\n\n",
    "<thought>": "\n\n</thought>\n\n",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel|>": "final<|message|>",
}


class LLM:
    def __init__(
        self, source: Source | str, format: Format = "auto", hardware: Hardware = CPU, max_tokens: int = 2048
    ) -> None:
        source = sources.find(source, "--llm")
        self.tokenizer = load.tokenizer(source)
        self.format = detect_format(source, self.tokenizer) if format == "auto" else format
        if self.format == "chat" and not self.tokenizer.chat_template:
            raise Refusal(f"{source.name}: has no chat template; use --llm-format plain or vicuna")
        self.lm = load.llm(source, hardware)
        self.window = min(max_tokens, load.context_length(self.lm) - ANSWER_TOKENS)  # the longest question
        self.pad = self.tokenizer.eos_token_id  # many have no pad token, and the mask hides it anyway

        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.control_tokens = re.compile("|".join(map(re.escape, {*self.tokenizer.all_special_tokens, *added})))
        self.thought = ""  # so far, for the question that finds it out
        if self.format == "chat":
            self.thought = self.opens_thought()

    @torch.no_grad()
    def opens_thought(self) -> str:
        """The mark with which it starts to think though told not to, at its template's bidding or unbidden."""
        ids = self.encode("Describe a harbour in one sentence.")
        question = self.tokenizer.decode(ids).rstrip()
        if marks := [mark for mark in THOUGHTS if question.endswith(mark)]:
            return marks[0]
        asked, said = len(ids), ""
        while said not in THOUGHTS and any(mark.startswith(said) for mark in THOUGHTS) and len(ids) < asked + 16:
            logits = self.lm(torch.tensor([ids], device=self.lm.device), logits_to_keep=1).logits
            ids.append(int(logits[0, -1].argmax()))
            said = self.tokenizer.decode(ids[asked:]).strip()
        return said if said in THOUGHTS else ""

    def encode(self, question: str, examples: Sequence[tuple[str, str]] = (), begun: str = "") -> list[int]:
        """`examples` are worked questions and answers. `begun` is the start of the answer."""
        question = self.control_tokens.sub(" ", question)  # an article that quotes "</s>" does not end the turn
        if self.format == "chat":
            messages = []
            for asked, answer in examples:
                messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
            messages.append({"role": "user", "content": question})
            settings = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            text = self.tokenizer.apply_chat_template(messages, **settings)
            if self.thought:  # shown as over, since the thinking would outlast ANSWER_TOKENS
                text = re.sub(rf"{re.escape(self.thought)}\s*$", "", text) + self.thought + THOUGHTS[self.thought]
        elif self.format == "vicuna":  # whether its tokenizer has a template depends on the revision
            shown = "".join(f"USER: {asked} ASSISTANT: {answer}</s>" for asked, answer in examples)
            text = f"{VICUNA_SYSTEM} {shown}USER: {question} ASSISTANT:"
        else:  # a base model only continues, so the text ends where the answer would begin
            shown = "".join(f"{asked}\nCaption: {answer}\n\n" for asked, answer in examples)
            text = f"{shown}{question}\nCaption:"
        if begun:
            text += begun if text[-1].isspace() else f" {begun}"
        return self.tokenizer(text, add_special_tokens=self.format != "chat").input_ids  # a template has its own

    def padded(self, questions: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Ids and their mask. Padding goes on the left, so that every row's answer starts in the same column."""
        width = max(map(len, questions))
        ids = [[self.pad] * (width - len(question)) + question for question in questions]
        mask = [[0] * (width - len(question)) + [1] * len(question) for question in questions]
        return torch.tensor(ids, device=self.lm.device), torch.tensor(mask, device=self.lm.device)

    def split(self, text: str, question: list[int]) -> list[str]:
        """All of `text`, in parts that each fit in the window together with the rest of the question."""
        room = self.window - len(question) - 4  # tokens may merge differently at the seams
        if room < LEAST_ROOM:
            raise Refusal(f"a window of {self.window} tokens leaves too little for the text; raise --max-tokens")
        spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        cuts = [0, *(start for start, _ in spans[room::room]), len(text)]  # in characters
        return [text[start:end] for start, end in pairwise(cuts)]


@dataclass(frozen=True)
class ChosenLLM:
    """All that decides an LLM's answer, apart from the question."""

    source: Source
    format: Format
    hardware: Hardware
    max_tokens: int
    batch_size: int = field(compare=False)

    def load(self) -> LLM:
        return LLM(self.source, self.format, self.hardware, self.max_tokens)

    def load_body(self) -> tuple[Any, Any]:
        """For GILL: the tokenizer, and the model without its output layer."""

        def check(_: Any, __: Any, output: Any) -> None:
            if not output.last_hidden_state.isfinite().all():
                raise Refusal(f"{self.source.name}: its states are NaN or infinite; use --precision float32")

        tokenizer, lm = load.tokenizer(self.source), load.llm_body(self.source, self.hardware)
        lm.register_forward_hook(check)
        return tokenizer, lm


def detect_format(source: Source, tokenizer: Any) -> Format:
    if sources.is_vicuna(source):
        return "vicuna"
    return "chat" if tokenizer.chat_template else "plain"


# What an answer says before it says anything.
PREAMBLE = re.compile(
    r"""^(?:
      (?:sure|certainly|of\ course|okay|ok|absolutely)\s*[!,.:]+
    | here(?:'s|’s|\ is|\ are)\b [^:\n]* :                                          # Here is a caption:
    | [^:\n.]{0,80} \b(?:caption|summary|sentence|answer)s?\b [^:\n.]{0,120} :        # The caption for the image is:
    | [^:\n.]{0,40} \b(?:scene|picture|image) \s* :
    | (?:the|a|an|this)\ (?:\w+\ ){0,2}caption\b [^"“:\n.]{0,120}? \ (?:is|be|reads),?\ (?=\S)  # A good caption is
    | [^:\n]* : [ \t]* \n                                                           # any line that introduces the next
    | (?:[-•>]+|\d\.)\s                                                             # a list's bullet
    )\s*""",
    re.IGNORECASE | re.VERBOSE,
)
THINKING = re.compile(r"^.*</think>|<think>.*$", re.DOTALL)
MARKDOWN = re.compile(r"[*`]|^#+ ", re.MULTILINE)


def one_sentence(answer: str) -> str:
    """The first sentence that says something, without thinking aloud, politeness, Markdown or quotes. May be empty."""
    answer = MARKDOWN.sub("", THINKING.sub("", answer)).strip()
    while preamble := PREAMBLE.match(answer):
        answer = answer[preamble.end() :]
    first = next(iter(sentences(answer)), "")
    unquoted = " ".join(re.sub('["“”]', "", first).split()).strip("'‘’")
    return unquoted if re.search(r"\w", unquoted) else ""

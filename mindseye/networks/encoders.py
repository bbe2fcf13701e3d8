"""Models like BERT, which give each token of a text a state. They run in float32 on any device."""

from dataclasses import dataclass
from itertools import batched

from mindseye.models import load, sources
from mindseye.models.hardware import CPU, Hardware
from mindseye.models.quick_inference import speed_up_inference
from mindseye.models.sources import Source

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    states: Tensor  # (tokens, width)
    is_word: Tensor  # (tokens); False for the start and end tokens


class TokenEncoder:
    """texts -> the state of each of their tokens, at one layer of a model like BERT."""

    def __init__(self, source: Source, device: torch.device, layer: int, limit: int, lead: str = "") -> None:
        self.layer, self.limit, self.lead = layer, limit, lead
        self.tokenizer = load.tokenizer(source, may_chat=False)
        self.model = load.pretrained(source, "AutoModel", device)
        speed_up_inference(self.model, Hardware(device))
        if self.model.config.model_type in ("bert", "roberta", "deberta"):  # the later layers are never looked at
            del self.model.encoder.layer[layer:]

    @torch.no_grad()
    def __call__(self, texts: list[str], batch_size: int = 16) -> list[Tokens]:
        found = {}
        for part in batched(sorted(set(texts), key=lambda text: (len(text), text)), batch_size):  # little padding
            batch = self.tokenizer(
                [self.lead + text.strip() if text.strip() else "" for text in part],
                padding=True, padding_side="right", truncation=True, max_length=self.limit,
                split_special_tokens=True, return_special_tokens_mask=True, return_tensors="pt",
            )  # fmt: skip
            is_word = batch.pop("special_tokens_mask") == 0
            lengths = batch.attention_mask.sum(1).tolist()
            layers = self.model(**batch.to(self.model.device), output_hidden_states=True).hidden_states
            states = layers[self.layer].cpu()  # (texts, longest, width)
            for i, (text, length) in enumerate(zip(part, lengths, strict=True)):
                found[text] = Tokens(states[i, :length], is_word[i, :length])
        return [found[text] for text in texts]


class SentenceEncoder(TokenEncoder):
    """Sentence-BERT: trained so that the mean of a text's last states says what it means."""

    def __init__(self, source: Source | str, device: torch.device = CPU.device) -> None:
        source = sources.find(source, "--sbert")
        config = load.config(source)
        super().__init__(source, device, config.num_hidden_layers, limit=384 if config.model_type == "mpnet" else 256)

    def meanings(self, texts: list[str]) -> Tensor:
        """(texts, width), each of length 1."""
        return F.normalize(torch.stack([tokens.states.mean(0) for tokens in self(texts)]))

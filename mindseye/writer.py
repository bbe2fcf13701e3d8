"""iNLG's network: a language model that reads a visual prefix before its text.

c_1..20  = Mapper(v)
LM input = [c ; token embeddings]          for BART or T5, the encoder's input
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindseye import load
from mindseye.cli import Refusal, say
from mindseye.rows import Row
from mindseye.sources import Source

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

PICTURE_TOKENS, PREFIX = 10, 20


class Mapper(nn.Module):
    """ClipCap's: the picture becomes 10 tokens, 20 learned ones attend to them, and those 20 are the prefix."""

    def __init__(self, clip_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.spread = nn.Linear(clip_width, PICTURE_TOKENS * width)
        self.queries = nn.Parameter(torch.randn(PREFIX, width))
        block: dict[str, Any] = dict(nhead=8, dim_feedforward=2 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, **block) for _ in range(layers)))

    def forward(self, v: Tensor) -> Tensor:
        picture = self.spread(v).view(len(v), PICTURE_TOKENS, -1)  # (rows, clip_width) -> (rows, 10, width)
        x = torch.cat([picture, self.queries.expand(len(v), -1, -1)], dim=1)  # (rows, 30, width)
        return self.blocks(x)[:, PICTURE_TOKENS:]  # (rows, 20, width)


class Visual(nn.Module):
    """What iNLG adds to an LM: the mapper into it, and the projection from its states back to CLIP's space."""

    def __init__(self, clip_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.sizes = {"clip_width": clip_width, "width": width, "layers": layers}
        self.mapper = Mapper(clip_width, width, layers)
        self.projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, clip_width))

    def stored(self) -> dict[str, Any]:
        return {"sizes": self.sizes, "state_dict": {key: value.cpu() for key, value in self.state_dict().items()}}

    @classmethod
    def read(cls, path: Path) -> "Visual":
        stored = load.checkpoint(path)
        if "sizes" not in stored:
            raise Refusal(f"{path}: not a mapper from pretrain_mapper.py")
        load.fill(visual := cls(**stored["sizes"]), stored["state_dict"], path)
        return visual


@dataclass(slots=True)
class Example:
    row: int
    context: list[int]
    target: list[int]


class Writer(nn.Module):
    def __init__(self, source: Source, device: torch.device) -> None:
        super().__init__()
        self.seq2seq = load.config(source).is_encoder_decoder
        self.tokenizer = load.tokenizer(source)
        self.lm = load.pretrained(source, "AutoModelForSeq2SeqLM" if self.seq2seq else "AutoModelForCausalLM", device)
        self.width = self.lm.get_input_embeddings().embedding_dim
        self.visual: Visual | None = None  # None is the text-only baseline

    def contexts(self, rows: list[Row], limit: int) -> list[list[int]]:
        """The same for training and decoding. A long context loses its start, which is furthest from the target."""
        self.tokenizer.truncation_side = "left"
        return self.tokenise([row.text.strip() for row in rows], limit, "contexts", special=True)

    def examples(self, rows: list[Row], tokens_in: int, tokens_out: int) -> list[Example]:
        """One for each reference of each row."""
        contexts = self.contexts(rows, tokens_in)
        owners = [i for i, row in enumerate(rows) for _ in row.references]
        texts = [reference.strip() for row in rows for reference in row.references]
        if not self.seq2seq:  # the target goes on from the context, so its first word needs a space
            texts = [" " * (text[0] not in ",.;:!?'") + text for text in texts]
        self.tokenizer.truncation_side = "right"
        targets = self.tokenise(texts, tokens_out, "targets", special=self.seq2seq)
        end = [] if self.seq2seq else [self.tokenizer.eos_token_id]  # BART's tokenizer has added its own
        return [Example(i, contexts[i], (ids + end)[:tokens_out]) for i, ids in zip(owners, targets, strict=True)]

    def tokenise(self, texts: list[str], limit: int, what: str, special: bool) -> list[list[int]]:
        ids, cut = [], 0
        for start in range(0, len(texts), 1024):
            batch = self.tokenizer(
                texts[start : start + 1024],
                add_special_tokens=special,
                split_special_tokens=True,
                truncation=True,
                max_length=limit,
            )
            ids += batch.input_ids
            cut += sum(len(row) == limit for row in batch.input_ids)
        if cut:
            say(f"{cut} {what} reach the limit of {limit} tokens and are cut there")
        return ids

    def padded(self, rows: list[list[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        """Ids and their mask. Id 0 is a real token ("!" for GPT-2), so only the mask says what is padding."""
        ids = [torch.tensor(row, dtype=torch.long) for row in rows]
        mask = pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side=side)
        return pad_sequence(ids, batch_first=True, padding_side=side).to(self.lm.device), mask.to(self.lm.device)

    def embed(self, rows: list[list[int]], v: Tensor | None, side: str = "right") -> tuple[Tensor, Tensor]:
        """[c ; token embeddings], (rows, 20 + tokens, width), and its mask."""
        ids, mask = self.padded(rows, side)
        x = self.lm.get_input_embeddings()(ids)
        if self.visual is None:
            return x, mask
        return torch.cat([self.visual.mapper(v), x], dim=1), nn.functional.pad(mask, (PREFIX, 0), value=1)

    def forward(self, batch: list[Example], v: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Logits (targets, vocabulary) and labels at the target positions only; and t, (rows, clip_width)."""
        lengths = [len(example.target) for example in batch]
        if self.seq2seq:
            x, mask = self.embed([example.context for example in batch], v)
            ids, scored = self.padded([[self.lm.config.decoder_start_token_id, *e.target[:-1]] for e in batch])
            decoder = {"decoder_input_ids": ids}
        else:
            x, mask = self.embed([example.context + example.target[:-1] for example in batch], v)
            # Position j predicts token j + 1, so a row's last len(target) positions predict its target.
            first = mask.sum(1, keepdim=True) - torch.tensor(lengths, device=x.device)[:, None]
            scored, decoder = mask * (torch.arange(x.shape[1], device=x.device) >= first), {}

        # The output layer is a third of GPT-2's work. Caught on their way into it, the last layer's states are
        # cut down to the scored positions, in whatever family of model.
        states: list[Tensor] = []

        def keep_scored(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            states.append(inputs[0][scored.bool()])  # (rows, positions, width) -> (targets, width)
            return states[0]

        with self.lm.get_output_embeddings().register_forward_pre_hook(keep_scored):
            logits = self.lm(inputs_embeds=x, attention_mask=mask, use_cache=False, **decoder).logits
        labels = torch.tensor([token for example in batch for token in example.target], device=x.device)
        if self.visual is None:
            return logits, labels, None
        return logits, labels, self.visual.projection(torch.stack([row.mean(0) for row in states[0].split(lengths)]))


class Decoder:
    """A batch of texts being written. The cache holds what the LM has read, so each new token costs one position."""

    def __init__(self, writer: Writer, contexts: list[list[int]], v: Tensor | None) -> None:
        self.lm, self.seq2seq = writer.lm, writer.seq2seq
        self.cache: Any = None
        # GPT-2 goes on from the last column, so it pads left. BART's encoder counts positions from the first.
        x, self.mask = writer.embed(contexts, v, "right" if self.seq2seq else "left")
        if self.seq2seq:
            self.encoded = self.lm.get_encoder()(inputs_embeds=x, attention_mask=self.mask).last_hidden_state
            self.advance(torch.full((len(x),), self.lm.config.decoder_start_token_id, device=x.device))
        else:
            self.read(inputs_embeds=x, position_ids=(self.mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=1)

    def read(self, **inputs: Any) -> None:
        out = self.lm(**inputs, attention_mask=self.mask, cache=self.cache, use_cache=True)
        self.cache, self.logits = out.cache, out.logits[:, -1]  # (texts, vocabulary), for the next token

    def select(self, texts: list[int]) -> None:
        """Go on with these texts only. One may be named twice, when a beam forks."""
        if texts != list(range(len(self.mask))):
            index = torch.tensor(texts, device=self.mask.device)
            self.cache.reorder_cache(index)
            self.mask = self.mask[index]
            if self.seq2seq:
                self.encoded = self.encoded[index]

    def advance(self, tokens: Tensor) -> None:
        if self.seq2seq:
            self.read(decoder_input_ids=tokens[:, None], encoder_outputs=(self.encoded,))
        else:
            self.mask = nn.functional.pad(self.mask, (0, 1), value=1)
            self.read(input_ids=tokens[:, None], position_ids=self.mask.sum(1, keepdim=True) - 1)

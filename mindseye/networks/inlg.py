"""iNLG's network: a language model (LM) that reads a picture before its text.

c        = Mapper(v)                    CLIP's vector v of the picture becomes 20 vectors, the prefix
LM input = [c ; token embeddings]       to the LM they are 20 more words; for BART or T5, its encoder reads them
t        = Projection(mean state)       what the LM wrote, taken back into CLIP's space
"""

import unicodedata
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, listed, say
from mindseye.formats.rows import Row
from mindseye.models import checkpoints, load, sources
from mindseye.models.hardware import CPU, to_device
from mindseye.models.sources import Source

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

PICTURE_TOKENS = 10
PREFIX = 20
Prediction = tuple[Tensor, Tensor, Tensor | None]  # logits, labels and t


class Mapper(nn.Module):
    """ClipCap's: the picture becomes 10 tokens, 20 learned ones attend to them, and those 20 are the prefix."""

    def __init__(self, clip_width: int, width: int, layers: int, activation: str) -> None:
        super().__init__()
        self.spread = nn.Linear(clip_width, PICTURE_TOKENS * width)
        self.queries = nn.Parameter(torch.randn(PREFIX, width))
        block: dict[str, Any] = dict(nhead=8, dim_feedforward=2 * width, dropout=0.0, batch_first=True, norm_first=True)
        block["activation"] = activation
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, **block) for _ in range(layers)))

    def forward(self, v: Tensor) -> Tensor:
        picture = self.spread(v).view(len(v), PICTURE_TOKENS, -1)  # (rows, clip_width) -> (rows, 10, width)
        queries = self.queries.expand(len(v), -1, -1)  # (rows, 20, width), the same for every picture
        x = self.blocks(torch.cat([picture, queries], dim=1))  # (rows, 30, width)
        return x[:, PICTURE_TOKENS:]  # (rows, 20, width)


class Visual(nn.Module):
    """What iNLG adds to an LM: the mapper into it, and the projection from its states back to CLIP's space."""

    def __init__(self, clip_width: int, width: int, layers: int, activation: str = "relu") -> None:
        super().__init__()
        self.sizes: dict[str, Any] = dict(clip_width=clip_width, width=width, layers=layers, activation=activation)
        self.mapper = Mapper(clip_width, width, layers, activation)
        nonlinearity = {"relu": nn.ReLU(), "gelu": nn.GELU()}[activation]
        self.projection = nn.Sequential(nn.Linear(width, width), nonlinearity, nn.Linear(width, clip_width))

    def save(self, path: Path) -> None:
        tensors = {key: value.cpu() for key, value in self.state_dict().items()}
        checkpoints.write({"sizes": self.sizes, "state_dict": tensors}, path)

    @classmethod
    def read(cls, path: Path | str) -> Visual:
        stored = checkpoints.read(Path(path))
        if "sizes" not in stored:
            raise Refusal(f"{path}: not a mapper from pretrain_mapper.py")
        with torch.device("meta"):  # no random weights, since they are about to be replaced
            visual = cls(**stored["sizes"])
        checkpoints.fill(visual.to_empty(device="cpu"), stored["state_dict"], Path(path))
        return visual.eval()


@dataclass(frozen=True, slots=True)
class Example:
    row: int  # whose picture goes with it
    context: list[int]  # token ids
    target: list[int]


class Writer(nn.Module):
    """A pretrained LM, its tokenizer, and the visual parts. With `visual` None it is the text-only baseline."""

    def __init__(
        self, source: Source | str, device: torch.device = CPU.device, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        source = sources.find(source, "--lm")
        self.seq2seq = load.config(source).is_encoder_decoder  # BART and T5 are; GPT-2 is a decoder alone
        self.tokenizer = load.tokenizer(source, may_chat=False)
        kind = "AutoModelForSeq2SeqLM" if self.seq2seq else "AutoModelForCausalLM"
        self.lm = load.pretrained(source, kind, device, dtype)
        self.width = self.lm.get_input_embeddings().embedding_dim
        self.visual: Visual | None = None

    @property
    def prefix(self) -> int:
        return PREFIX if self.visual else 0

    def save(self, folder: Path) -> None:
        self.lm.float().save_pretrained(folder)  # in whatever precision it was trained
        self.tokenizer.save_pretrained(folder)
        if self.visual:
            self.visual.save(folder / "visual.pt")

    def embed(self, rows: list[list[int]], v: Tensor | None, side: str = "right") -> tuple[Tensor, Tensor]:
        """[c ; token embeddings], and a mask that is 0 on padding."""
        ids, mask = self.padded(rows, side)  # (rows, tokens)
        words = self.lm.get_input_embeddings()(ids)  # (rows, tokens, width)
        if self.visual is None:
            return words, mask
        prefix = self.visual.mapper(v)  # (rows, 20, width)
        return torch.cat([prefix, words], dim=1), F.pad(mask, (PREFIX, 0), value=1)

    def forward(self, batch: list[Example], v: Tensor | None) -> Prediction:
        """Teacher forcing: the LM is shown the true target so far, and predicts each next token.

        Returns logits (targets, vocabulary) and labels (targets), for all rows' target tokens end to end;
        and t, (rows, clip_width).
        """
        if self.seq2seq:
            x, mask = self.embed([example.context for example in batch], v)
            start = self.lm.config.decoder_start_token_id
            shifted, _ = self.padded([[start, *example.target[:-1]] for example in batch])
            inputs = {"inputs_embeds": x, "attention_mask": mask, "decoder_input_ids": shifted}
            firsts = [0 for _ in batch]
        else:
            x, _ = self.embed([example.context + example.target[:-1] for example in batch], v)
            inputs = {"inputs_embeds": x}  # no mask: the padding is on the right, and no position looks that way
            # Position j predicts token j + 1, so the context's last position predicts the target's first token.
            firsts = [self.prefix + len(example.context) - 1 for example in batch]
        scored = [(i, firsts[i] + j) for i, example in enumerate(batch) for j in range(len(example.target))]
        return self.predict(batch, inputs, scored)

    def predict(self, batch: list[Example], inputs: dict[str, Tensor], scored: list[tuple[int, int]]) -> Prediction:
        """`scored` has, for each target token, the sequence and the position that predict it."""
        sequences, positions = to_device(scored, self.lm.device).T

        # The output layer is a third of GPT-2's work. So a hook catches the last layer's states on their way into
        # it, and lets only the scored positions through.
        caught: list[Tensor] = []

        def keep_scored(_: nn.Module, states: tuple[Tensor]) -> Tensor:
            caught.append(states[0][sequences, positions])  # (rows, positions, width) -> (targets, width)
            return caught[0]

        with self.lm.get_output_embeddings().register_forward_pre_hook(keep_scored):
            logits = self.lm(**inputs, use_cache=False).logits
        labels = to_device([token for example in batch for token in example.target], self.lm.device)
        if self.visual is None:
            return logits, labels, None

        by_example = caught[0].split([len(example.target) for example in batch])
        mean_states = torch.stack([states.mean(0) for states in by_example])  # (rows, width)
        return logits, labels, self.visual.projection(mean_states)

    # ---- Text to token ids

    def contexts(self, rows: list[Row], limit: int) -> list[list[int]]:
        """The same for training and decoding. A long context loses its start, which is furthest from the target."""
        self.tokenizer.truncation_side = "left"
        return self.tokenise([row.text.strip() for row in rows], limit, "contexts", special=True)

    def examples(self, rows: list[Row], tokens_in: int, tokens_out: int) -> list[Example]:
        """One for each reference of each row."""
        positions = PREFIX + (max(tokens_in, tokens_out) if self.seq2seq else tokens_in + tokens_out)
        if positions > load.context_length(self.lm):
            raise Refusal(f"--tokens-in and --tokens-out need {positions} positions, which is more than this LM has")
        contexts = self.contexts(rows, tokens_in)
        owners = [i for i, row in enumerate(rows) for _ in row.references]
        texts = [reference.strip() for row in rows for reference in row.references]
        if not self.seq2seq:  # the target goes on from the context, so its first word needs a space
            texts = [text if text[0] in ",.;:!?'" else f" {text}" for text in texts]
        self.tokenizer.truncation_side = "right"
        targets = self.tokenise(texts, tokens_out, "targets", special=self.seq2seq)
        if not self.seq2seq:  # BART's and T5's tokenizers have added their own end token
            targets = [[*target, self.tokenizer.eos_token_id][:tokens_out] for target in targets]
        return [Example(i, contexts[i], target) for i, target in zip(owners, targets, strict=True)]

    def tokenise(self, texts: list[str], limit: int, what: str, special: bool) -> list[list[int]]:
        ids = []
        for part in batched(texts, 1024):
            # split_special_tokens: a text that quotes "</s>" does not end there.
            settings = {"add_special_tokens": special, "split_special_tokens": True}
            ids += self.tokenizer(part, truncation=True, max_length=limit, **settings).input_ids
        if cut := sum(len(row) == limit for row in ids):
            say(f"{cut} {what} reach the limit of {limit} tokens and are cut there")
        self.name_unknown(texts, what)
        return ids

    def name_unknown(self, texts: list[str], what: str) -> None:
        """GPT-2 and BART can spell anything. T5 has no token for {, < or ő."""
        characters = sorted({one for text in texts for one in unicodedata.normalize("NFC", text)})
        spelt = self.tokenizer(characters or [""], add_special_tokens=False).input_ids
        if unknown := [one for one, ids in zip(characters, spelt, strict=False) if self.tokenizer.unk_token_id in ids]:
            say(f"this LM cannot read or write these characters of the {what}: {listed(unknown, most=30)}. BART can")

    def padded(self, rows: list[list[int]], side: str = "right") -> tuple[Tensor, Tensor]:
        """Ids and their mask. Id 0 is a real token ("!" for GPT-2), so only the mask says what is padding."""
        unpadded = [torch.tensor(row, dtype=torch.long) for row in rows]
        ids = pad_sequence(unpadded, batch_first=True, padding_side=side)
        mask = pad_sequence([torch.ones_like(row) for row in unpadded], batch_first=True, padding_side=side)
        return to_device(ids, self.lm.device), to_device(mask, self.lm.device)

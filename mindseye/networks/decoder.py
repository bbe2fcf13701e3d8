"""Running a trained writer a token at a time."""

from pathlib import Path
from typing import Any

from mindseye.models import load
from mindseye.models.hardware import Hardware, to_device
from mindseye.models.quick_inference import speed_up_inference
from mindseye.models.rounding import centre_logits, round_matrices
from mindseye.models.sources import Source
from mindseye.networks.inlg import Visual, Writer

import torch
import torch.nn.functional as F
from torch import Tensor


def safe_for(model: Source, hardware: Hardware) -> Hardware:
    """T5 overflows in float16, which is the half precision of Macs and older GPUs."""
    overflows = hardware.dtype == torch.float16 and "t5" in load.config(model).model_type
    return Hardware(hardware.device) if overflows else hardware


def load_writer(model: Source, hardware: Hardware) -> Writer:
    """From a folder of finetune.py's, for writing only. Call it under `hardware.autocast()`."""
    if load.config(model).is_encoder_decoder:
        writer = Writer(model, hardware.device, hardware.dtype)
    else:  # as in training, GPT-2's layer norms stay in float32, and its logits are centred before they are rounded
        writer = Writer(model, hardware.device)
        centre_logits(writer.lm.requires_grad_(False), hardware.dtype)
        round_matrices(writer.lm, hardware.dtype)
    speed_up_inference(writer.lm, hardware, few_tokens=True)
    if (visual := Path(model.name, "visual.pt")).exists():
        writer.visual = Visual.read(visual).to(hardware.device, hardware.dtype)
    return writer


class Decoder:
    """A batch of texts being written. `logits`, (texts, vocabulary), are those of each text's next token.

    The cache holds the keys and values of what the LM has read, so each new token costs one position.
    """

    def __init__(self, writer: Writer, contexts: list[list[int]], v: Tensor | None) -> None:
        self.lm, self.seq2seq = writer.lm, writer.seq2seq
        self.cache: Any = None
        self.rows = list(range(len(contexts)))  # the context of each text
        if self.seq2seq:
            x, self.mask = writer.embed(contexts, v, side="right")  # BART's encoder counts positions from the left
            self.encoded = self.lm.get_encoder()(inputs_embeds=x, attention_mask=self.mask).last_hidden_state
            self.advance(torch.full((len(x),), self.lm.config.decoder_start_token_id, device=x.device))
        else:
            x, self.mask = writer.embed(contexts, v, side="left")  # GPT-2 goes on from the last column
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)  # padding takes up none
            self.read(inputs_embeds=x, position_ids=positions, logits_to_keep=1)

    def read(self, **inputs: Any) -> None:
        output = self.lm(**inputs, attention_mask=self.mask, cache=self.cache, use_cache=True)
        self.cache = output.cache
        self.logits = output.logits[:, -1].float()

    def advance(self, tokens: Tensor) -> None:
        """Append one token to each text."""
        if self.seq2seq:
            self.read(decoder_input_ids=tokens[:, None], encoder_outputs=(self.encoded,))
        else:
            self.mask = F.pad(self.mask, (0, 1), value=1)
            self.read(input_ids=tokens[:, None], position_ids=self.mask.sum(1, keepdim=True) - 1)

    def select(self, texts: list[int]) -> None:
        """Go on with these texts only. One may be named twice, when a beam forks."""
        if texts == list(range(len(self.mask))):
            return
        index, rows = to_device(texts, self.mask.device), [self.rows[text] for text in texts]
        if self.seq2seq and rows == self.rows:  # beams have only swapped places with others of the same context
            self.cache.self_attention_cache.reorder_cache(index)
            return
        self.cache.reorder_cache(index)
        self.mask, self.rows = self.mask[index], rows
        if self.seq2seq:
            self.encoded = self.encoded[index]

"""Running a trained writer a token at a time."""

from pathlib import Path
from typing import Any

from mindseye.models import load
from mindseye.models.hardware import CPU, Hardware, sent
from mindseye.models.quick_inference import quicken
from mindseye.models.sources import Source
from mindseye.networks.inlg import Visual, Writer

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def safe_for(model: Source, hardware: Hardware) -> Hardware:
    """T5 overflows in float16, which is the half precision of Macs and older GPUs."""
    overflows = hardware.dtype == torch.float16 and "t5" in load.config(model).model_type
    return Hardware(hardware.device) if overflows else hardware


def load_writer(model: Source, hardware: Hardware) -> Writer:
    """From a folder of finetune.py's, for writing only. Call it under `hardware.autocast()`."""
    writer, is_half = Writer(model, hardware.device, hardware.dtype), hardware.dtype != torch.float32
    if is_half and not writer.seq2seq:
        keep_logits_fine(writer.lm, model)
    quicken(writer.lm, hardware, pack=is_half)  # in float32, packed copies would raise the peak of memory
    if (visual := Path(model.name, "visual.pt")).exists():
        writer.visual = Visual.read(visual).to(hardware.device, hardware.dtype)
    return writer


def keep_logits_fine(lm: Any, model: Source) -> None:
    """GPT-2's logits are all near -100, where bfloat16 counts in halves.

    Taking the mean word from each word moves them all by the same amount, towards 0, and changes no probability.
    That, and the layer norms that make them so large, need the weights as they were before rounding.
    """
    exact = load.pretrained(model, "AutoModelForCausalLM", CPU.device).requires_grad_(False)
    words = exact.get_output_embeddings().weight
    lm.get_output_embeddings().weight = nn.Parameter((words - words.mean(0)).to(lm.device, lm.dtype))
    for name, norm in exact.named_modules():
        if isinstance(norm, nn.LayerNorm):
            lm.get_submodule(name).float().load_state_dict(norm.state_dict())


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
        index, rows = sent(texts, self.mask.device), [self.rows[text] for text in texts]
        if self.seq2seq and rows == self.rows:  # beams have only swapped places with others of the same context
            self.cache.self_attention_cache.reorder_cache(index)
            return
        self.cache.reorder_cache(index)
        self.mask, self.rows = self.mask[index], rows
        if self.seq2seq:
            self.encoded = self.encoded[index]

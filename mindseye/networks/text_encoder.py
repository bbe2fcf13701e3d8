"""The renderer's text encoder alone. Its states are what GILL learns to imitate."""

import hashlib

from mindseye.formats.files import digest
from mindseye.models import load, sources
from mindseye.models.hardware import CPU
from mindseye.models.sources import Source

import torch
from torch import Tensor


class TextEncoder:
    def __init__(self, renderer: Source | str, device: torch.device = CPU.device) -> None:
        self.tokenizer, self.model = load.text_encoder(sources.find_renderer(renderer), device)
        self.shape = (self.tokenizer.model_max_length, self.model.config.hidden_size)  # (77, 768) for SD 1.5

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> Tensor:
        """(texts, tokens, width), exactly as the pipeline encodes a prompt."""
        batch = self.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt").to(self.model.device)
        mask = batch.attention_mask if getattr(self.model.config, "use_attention_mask", False) else None
        return self.model(batch.input_ids, attention_mask=mask)[0].cpu()

    def fingerprint(self) -> str:
        """Of the weights, so that a copy under another name passes and a fine-tuned twin does not."""
        matrices = (weight.detach().half().cpu().numpy() for weight in self.model.parameters() if weight.ndim == 2)
        return digest(sorted(hashlib.sha256(matrix.tobytes()).hexdigest() for matrix in matrices))

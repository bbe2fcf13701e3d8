"""CLIP (Radford et al., 2021): two encoders, trained so that a picture and its caption point the same way.

    similarity(picture, text) = cos(CLIP(picture), CLIP(text))

Every vector here has length 1 unless it says otherwise, so a cosine is a dot product.
"""

from itertools import batched

from mindseye.formats.sentences import sentences
from mindseye.models import load, sources
from mindseye.models.hardware import CPU, Hardware
from mindseye.models.quick_inference import speed_up_inference
from mindseye.models.sources import Source

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

MOST_SENTENCES = 24  # of one text; a longer one is sampled evenly
TEXTS_AT_A_TIME = 8


class Clip:
    def __init__(self, source: Source | str, hardware: Hardware = CPU) -> None:
        # `preprocess` resizes the short side, crops the centre and normalises: a picture -> (3, 224, 224).
        self.model, self.preprocess, self.tokenizer = load.clip(sources.find_clip(source), hardware)
        self.hardware, self.device = hardware, hardware.device
        for name, part in self.model.named_children():  # texts are read in float32
            speed_up_inference(part, hardware if name == "visual" else Hardware(hardware.device))

    @torch.no_grad()
    def pixels(self, pixels: Tensor) -> Tensor:
        """(pictures, 3, 224, 224) -> (pictures, width), not normalised."""
        with self.hardware.autocast():
            return self.model.encode_image(pixels.to(self.device)).float().cpu()

    def pictures(self, pictures: list[Image.Image]) -> Tensor:
        pixels = torch.stack([self.preprocess(picture) for picture in pictures])
        return F.normalize(self.pixels(pixels))

    @torch.no_grad()
    def texts(self, texts: list[str]) -> Tensor:
        """(texts, width). CLIP reads 77 tokens, about 55 words, and drops the rest."""
        vectors: dict[str, Tensor] = {}
        for part in batched(sorted(set(texts), key=lambda text: (len(text), text)), TEXTS_AT_A_TIME):
            vectors.update(zip(part, self.tokens(self.tokenizer(part).to(self.device)).cpu(), strict=True))
        return F.normalize(torch.stack([vectors[text] for text in texts]))

    def tokens(self, ids: Tensor) -> Tensor:
        """A text's vector is the state at its end token. That cannot see the padding after it, so we skip it."""
        model = self.model
        if getattr(model, "text_pool_type", None) != "argmax" or not isinstance(model.text_projection, Tensor):
            return model.encode_text(ids)  # not OpenAI's kind of text encoder
        ends = ids.argmax(1)  # (texts); the end token has the highest id
        n = int(ends.max()) + 1
        x = model.token_embedding(ids[:, :n]) + model.positional_embedding[:n]  # (texts, n, width)
        x = model.ln_final(model.transformer(x, attn_mask=model.attn_mask[:n, :n]))
        return x[range(len(ids)), ends] @ model.text_projection

    def cuts(self, text: str) -> bool:
        return bool(self.tokenizer([text])[0, -1])  # a text that fits ends in padding, which is 0


def pooled(clip: Clip, title: str, text: str) -> Tensor:
    """One vector for a text longer than CLIP reads, from three views of it."""
    parts = sentences(text) or [text]
    parts = parts[:: 1 + (len(parts) - 1) // MOST_SENTENCES]
    has_title = bool(title.strip())
    views = [f"A photo of {title}.", f"{title}. {text}"] if has_title else [text, text]
    vectors = clip.texts([*views, *parts])  # (2 + sentences, width)

    subject = vectors[0] if has_title else 0  # a title names the subject; CLIP learnt from captions, so it gets one
    opening = vectors[1]  # the text as far as CLIP reads, with its words in context
    whole = F.normalize(vectors[2:].mean(0), dim=0)  # what the sentences have in common, to the very end
    return F.normalize(subject + opening + 2 * whole, dim=0)


def best_of(clip: Clip, pictures: list[Image.Image], title: str, text: str) -> int:
    """Which of several pictures is nearest to the text."""
    similarity = clip.pictures(pictures) @ pooled(clip, title, text)  # (pictures)
    return int(similarity.argmax())

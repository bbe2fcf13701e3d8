"""The pretrained models behind the scores, each reduced to one function. They run in float32 on any device."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from pathlib import Path

from mindseye import load, sources
from mindseye.cli import Refusal
from mindseye.sources import Source

import numpy as np
import torch
from PIL import Image
from torch import Tensor

# The layer that BERTScore's authors found best, by architecture and depth, so that a folder works like a hub name.
BERTSCORE_LAYERS = {
    ("deberta", 48): 40,
    ("roberta", 24): 17,
    ("roberta", 12): 10,
    ("distilbert", 6): 5,
    ("bert", 12): 9,
}
ROBERTA_LARGE_BASELINE = 0.83122575  # their mean F1 between unrelated sentences, at layer 17


class TextStates:
    """texts -> for each, the states of its tokens (tokens, width) and which of them are words."""

    def __init__(self, source: Source, device: torch.device, for_bertscore: bool, layer: int | None = None) -> None:
        config = load.config(source)
        family = (config.model_type, config.num_hidden_layers)
        self.layer = (layer or BERTSCORE_LAYERS.get(family)) if for_bertscore else config.num_hidden_layers
        if self.layer is None or self.layer > config.num_hidden_layers:
            raise Refusal(f"{source.name}: give --bertscore-layer, from 1 to {config.num_hidden_layers}")
        self.baseline = ROBERTA_LARGE_BASELINE if (*family, self.layer) == ("roberta", 24, 17) else 0.0
        # As published, RoBERTa's first word gets a space like any other. Some tokenizers state no limit of their own.
        self.space = " " * (for_bertscore and config.model_type in ("roberta", "gpt2"))
        self.limit = 512 if for_bertscore else 384 if config.model_type == "mpnet" else 256
        self.tokenizer, self.model = load.tokenizer(source), load.pretrained(source, "AutoModel", device)

    @torch.no_grad()
    def __call__(self, texts: list[str]) -> list[tuple[Tensor, Tensor]]:
        batch = self.tokenizer(
            [self.space + text.strip() if text.strip() else "" for text in texts],
            padding=True, padding_side="right", truncation=True, max_length=self.limit,
            split_special_tokens=True, return_special_tokens_mask=True, return_tensors="pt",
        )  # fmt: skip
        special, lengths = batch.pop("special_tokens_mask"), batch.attention_mask.sum(1).tolist()
        states = self.model(**batch.to(self.model.device), output_hidden_states=True).hidden_states[self.layer].cpu()
        return [(states[i, :n], special[i, :n] == 0) for i, n in enumerate(lengths)]


def captioner(source: Source, device: torch.device) -> Callable[[list[Image.Image]], list[str]]:
    processor, model = load.processor(source), load.pretrained(source, "AutoModelForImageTextToText", device)

    def caption(pictures: list[Image.Image]) -> list[str]:
        inputs = processor(images=pictures, return_tensors="pt").to(device)
        ids = model.generate(**inputs, max_new_tokens=30, do_sample=False, num_beams=1)
        return [text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)]

    return caption


def find_alexnet(name: str) -> Source:
    return Source(name, "--lpips", "IMAGENET1K_V1") if name == "alexnet" else sources.find(name, "--lpips")


class AlexNet:
    """pictures -> their activations after each of the five ReLUs. `weights` are LPIPS's, one a channel."""

    def __init__(self, source: Source, device: torch.device) -> None:
        from torchvision.models import AlexNet_Weights, alexnet

        with source.opened() as name:
            tensors = (
                AlexNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True, weights_only=True)
                if name == "alexnet"
                else load.checkpoint(Path(name))
            )
        with torch.device("meta"):
            self.layers = alexnet().features[:12]
        load.fill(self.layers.to_empty(device=device), dict(tensors), Path(name), "features.")
        learnt = load.checkpoint(
            Path(str(importlib.metadata.distribution("lpips").locate_file("lpips/weights/v0.1/alex.pth")))
        )
        self.weights = [learnt[f"lin{i}.model.1.weight"].to(device) for i in range(5)]  # (1, channels, 1, 1)
        self.device = device

    @torch.no_grad()
    def __call__(self, pictures: list[Image.Image]) -> list[Tensor]:
        squares = np.stack([np.array(picture.resize((256, 256), Image.Resampling.BICUBIC)) for picture in pictures])
        x = torch.from_numpy(squares) / 127.5 - 1  # LPIPS expects -1 to 1, and is silently wrong on 0 to 1
        x = (x - torch.tensor([-0.030, -0.088, -0.188])) / torch.tensor([0.458, 0.448, 0.450])
        x, activations = x.permute(0, 3, 1, 2).to(self.device), []
        for layer in self.layers:
            x = layer(x)
            if isinstance(layer, torch.nn.ReLU):
                activations.append(x)
        return activations


def require_mauve() -> None:
    if not importlib.util.find_spec("mauve"):
        raise Refusal('--only mauve: needs the optional, GPL-licensed package; pip install ".[mauve]" in the checkout')


@torch.no_grad()
def mauve(source: Source, device: torch.device, human: list[str], texts: list[str]) -> float:
    """The library's defaults, on its features: the state of each text's last token. An empty text is the end token."""
    from mauve import compute_mauve

    tokenizer, model = load.tokenizer(source), load.pretrained(source, "AutoModel", device)

    def last_state(text: str) -> Tensor:
        ids = tokenizer(text or tokenizer.eos_token, truncation=True, max_length=1024, return_tensors="pt").input_ids
        return model(ids.to(device)).last_hidden_state[0, -1].cpu()

    p, q = (torch.stack([last_state(text) for text in side]).numpy() for side in (human, texts))
    return float(compute_mauve(p_features=p, q_features=q).mauve)

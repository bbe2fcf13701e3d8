"""The usual way to do each job, as research code does it. benchmark.py times the stages beside these."""

from pathlib import Path
from statistics import fmean
from typing import Any

import metrics
from mindseye.models.hardware import Hardware
from mindseye.models.presets import Preset
from mindseye.networks import scorers
from mindseye.networks.clip import Clip
from mindseye.networks.encoders import SentenceEncoder
from mindseye.networks.gill import GILL, IMG_TOKENS

import lpips
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor


def gill_loss(causal_lm: Any, model: GILL, texts: list[list[int]], targets: Tensor, length: int) -> Tensor:
    """One padded pass with autograd, which also computes every position's logits."""
    ids = torch.tensor([text + [0] * (length - len(text)) for text in texts], device=targets.device)
    x = causal_lm.get_input_embeddings()(ids)
    for row, text in enumerate(texts):
        x[row, len(text) : len(text) + IMG_TOKENS] = model.img
    states = causal_lm(inputs_embeds=x, output_hidden_states=True, use_cache=False).hidden_states[-1]
    g = torch.stack([states[row, len(text) : len(text) + IMG_TOKENS] for row, text in enumerate(texts)])
    return (model(g) - targets).norm(dim=-1).mean()


@torch.no_grad()
def score_method(drawn: list[Path], real: list[Path], models: Preset, device: torch.device) -> list[float]:
    """The five scores and their floors, in batches. Nothing is kept for another method, or by LPIPS for its floor."""

    def batched(function: Any, items: list[Any]) -> list[Any]:
        return [result for start in range(0, len(items), 16) for result in function(items[start : start + 16])]

    def pixels(pictures: tuple[Image.Image, ...]) -> Tensor:
        squares = np.stack([np.array(picture.resize((256, 256), Image.Resampling.BICUBIC)) for picture in pictures])
        return torch.from_numpy(squares).permute(0, 3, 1, 2).to(device) / 127.5 - 1

    def with_floor(score: Any, ours: list[Any], theirs: list[Any]) -> list[float]:
        return [fmean(score(list(zip(ours, side, strict=True)))) for side in (theirs, theirs[1:] + theirs[:1])]

    sides = [[Image.open(path).convert("RGB") for path in paths] for paths in (drawn, real)]
    clip = Clip(models.scoring_clip, Hardware(device))
    scores = with_floor(lambda pairs: [float(a @ b) for a, b in pairs], *(batched(clip.pictures, s) for s in sides))

    distance, trunk = (
        lpips.LPIPS(pretrained=False, pnet_rand=True, verbose=False),
        scorers.AlexNet(models.lpips, device),
    )
    distance.load_state_dict(scorers.lpips_weights(), strict=False)  # PyTorch refuses the package's own call
    distance.net.load_state_dict(dict(zip(distance.net.state_dict(), trunk.layers.state_dict().values(), strict=True)))

    def distances(pairs: list[Any]) -> list[float]:
        return distance.to(device)(*map(pixels, zip(*pairs, strict=True))).flatten().tolist()

    scores += with_floor(lambda pairs: batched(distances, pairs), *sides)

    caption = scorers.Captioner(models.captioner, device)
    captions = [batched(caption, side) for side in sides]
    encoders = scorers.BertScoreEncoder(models.caption_bertscore, device), SentenceEncoder(models.sbert, device)
    for states, compare in zip(encoders, (metrics.bertscore_f1, metrics.sbert_cosine), strict=True):
        scores += with_floor(
            lambda pairs, f=compare: [f(*pair) for pair in pairs], *(batched(states, c) for c in captions)
        )
    return scores + with_floor(lambda pairs: [metrics.rouge_l(*pair) for pair in pairs], *captions)


@torch.no_grad()
def index_photos(model: Any, preprocess: Any, paths: list[Path], hardware: Hardware) -> Tensor:
    """open_clip's own example, in one batch."""
    pixels = torch.stack([preprocess(Image.open(path)) for path in paths])
    with hardware.autocast():
        return F.normalize(model.encode_image(pixels.to(hardware.device)).float().cpu())

"""The pretrained models behind the scores, each reduced to one call. They run in float32 on any device."""

import importlib.metadata
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindseye.console import Refusal
from mindseye.formats.pictures import open_picture
from mindseye.models import checkpoints, load, sources
from mindseye.models.hardware import CPU
from mindseye.models.sources import Source
from mindseye.networks.encoders import TokenEncoder

import numpy as np
import torch
from PIL import Image
from torch import Tensor
lazy from torchvision.models import AlexNet_Weights, alexnet

# The layer that BERTScore's authors found best, by architecture and depth, so that a folder works like a hub name.
BERTSCORE_LAYERS = {
    ("deberta", 48): 40,
    ("roberta", 24): 17,
    ("roberta", 12): 10,
    ("distilbert", 6): 5,
    ("bert", 12): 9,
}
ROBERTA_LARGE_BASELINE = 0.83122575  # their mean F1 between unrelated sentences, at layer 17
LPIPS_SHA256 = "df73285e35b22355a2df87cdb6b70b343713b667eddbda73e1977e0c860835c0"  # of alex.pth in lpips 0.1.4


@dataclass(frozen=True)
class Scorer:
    """A model, found and not yet loaded. Only which one it is decides a score."""

    source: Source
    device: torch.device = field(compare=False)
    batch_size: int = field(compare=False)


def usual_layer(source: Source) -> int | None:
    config = load.config(source)
    return BERTSCORE_LAYERS.get((config.model_type, config.num_hidden_layers))


def bertscore_settings(source: Source, layer: int | None) -> tuple[int, float]:
    """The layer to compare, and the baseline that is published for it, or 0."""
    config = load.config(source)
    family = (config.model_type, config.num_hidden_layers)
    layer = layer or usual_layer(source)
    if layer is None or layer > config.num_hidden_layers:
        raise Refusal(f"{source.name}: give --bertscore-layer, from 1 to {config.num_hidden_layers}")
    return layer, ROBERTA_LARGE_BASELINE if (*family, layer) == ("roberta", 24, 17) else 0.0


class BertScoreEncoder(TokenEncoder):
    def __init__(self, source: Source | str, device: torch.device = CPU.device, layer: int | None = None) -> None:
        source = sources.find(source, "--bertscore")
        # As published, RoBERTa's first word gets a space like any other. Some tokenizers state no limit of their own.
        lead = " " if load.config(source).model_type in ("roberta", "gpt2") else ""
        super().__init__(source, device, bertscore_settings(source, layer)[0], limit=512, lead=lead)


# Left in, these words would be shared by any two captions, and raise every score.
LEAD_IN = re.compile(
    r"^(?:in|on) (?:this|the) [\w ]{0,40}?(?:image|picture|photo(?:graph)?),? "
    r"(?:(?:we|i|you) can see |there (?:is|are) )?"
    r"|^(?:this|the) (?:image|picture|photo(?:graph)?) (?:shows|depicts|features|contains|is) ",
    re.IGNORECASE,
)


class Captioner:
    """pictures -> a caption each. BLIP and BLIP-2 caption unasked. A chat model, such as SmolVLM, must be asked."""

    def __init__(self, source: Source | str, device: torch.device = CPU.device, opening: str = "") -> None:
        """A chat model's answer is begun for it with `opening`."""
        source = sources.find(source, "--captioner")
        self.processor = load.processor(source)
        self.model = load.pretrained(source, "AutoModelForImageTextToText", device)
        self.question = None
        if getattr(self.processor, "chat_template", None):
            content = [{"type": "image"}, {"type": "text", "text": "Describe this image in one short sentence."}]
            messages = [{"role": "user", "content": content}]
            self.question = self.processor.apply_chat_template(messages, add_generation_prompt=True) + opening
            self.processor.image_processor.do_image_splitting = False  # else each picture is read as 17 tiles

    def at_full_stop(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """A stopping criterion for generate(). Its own stop_strings does not work with every tokenizer."""
        return torch.tensor(["." in last for last in self.processor.batch_decode(ids[:, -1:])], device=ids.device)

    @torch.no_grad()
    def __call__(self, pictures: list[Image.Image], **search: Any) -> list[str]:
        """Greedy, unless `search` has other settings for the model's generate()."""
        if self.question:
            asked = {"text": [self.question] * len(pictures), "images": [[picture] for picture in pictures]}
            inputs = self.processor(**asked, padding=True, padding_side="left", return_tensors="pt")
        else:
            inputs = self.processor(images=pictures, return_tensors="pt")
        search = {"max_new_tokens": 30, "do_sample": False, "num_beams": 1} | search
        ids = self.model.generate(**inputs.to(self.model.device), **search)
        if not self.question:
            return [text.strip() for text in self.processor.batch_decode(ids, skip_special_tokens=True)]
        answers = self.processor.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [LEAD_IN.sub("", answer.strip()) for answer in answers]


def lpips_weights() -> dict[str, Tensor]:
    shipped = importlib.metadata.distribution("lpips").locate_file("lpips/weights/v0.1/alex.pth")
    return checkpoints.read_known(Path(str(shipped)), LPIPS_SHA256)


class AlexNet:
    """pictures -> their activations after each of the five ReLUs. `weights` are LPIPS's, one a channel."""

    def __init__(self, source: Source | str, device: torch.device = CPU.device) -> None:
        with sources.find_alexnet(source).opened() as name:
            if name == "alexnet":
                tensors = dict(AlexNet_Weights.IMAGENET1K_V1.get_state_dict(check_hash=True, weights_only=True))
            else:
                tensors = checkpoints.read(Path(name))
        architecture = alexnet  # imported here, outside the block
        with torch.device("meta"):  # no random weights, since they are about to be replaced
            self.layers = architecture().features[:12]
        checkpoints.fill(self.layers.to_empty(device=device), tensors, Path(name), "features.")

        learnt = lpips_weights()
        self.weights = [learnt[f"lin{i}.model.1.weight"].to(device) for i in range(5)]  # each (1, channels, 1, 1)
        self.device = device

    @torch.no_grad()
    def __call__(self, pictures: list[Image.Image]) -> list[Tensor]:
        squares = np.stack([np.array(picture.resize((256, 256), Image.Resampling.BICUBIC)) for picture in pictures])
        x = torch.from_numpy(squares) / 127.5 - 1  # LPIPS expects -1 to 1, and is silently wrong on 0 to 1
        x = (x - torch.tensor([-0.030, -0.088, -0.188])) / torch.tensor([0.458, 0.448, 0.450])  # as AlexNet was trained
        x = x.permute(0, 3, 1, 2).to(self.device)  # (pictures, 3, 256, 256)
        activations = []
        for layer in self.layers:
            x = layer(x)
            if isinstance(layer, torch.nn.ReLU):
                activations.append(x)
        return activations

    def of_files(self, *columns: Sequence[Path]) -> list[list[Tensor]]:
        """The activations for each list of files. A file that is named several times is looked at once."""
        place = {path: i for i, path in enumerate(dict.fromkeys(path for column in columns for path in column))}
        layers = self([open_picture(path) for path in place])
        return [[layer[[place[path] for path in column]] for layer in layers] for column in columns]


@torch.no_grad()
def last_states(source: Source, device: torch.device, texts: list[str]) -> np.ndarray:
    """MAUVE's features: GPT-2's state at each text's last token, (texts, width). An empty text is the end token."""
    tokenizer, model = load.tokenizer(source), load.pretrained(source, "AutoModel", device)
    states = []
    for text in texts:
        ids = tokenizer(text or tokenizer.eos_token, truncation=True, max_length=1024, return_tensors="pt").input_ids
        states.append(model(ids.to(device)).last_hidden_state[0, -1].cpu())
    return torch.stack(states).numpy()

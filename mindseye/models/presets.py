"""The three presets of --models. They are data: a script runs the same code for each."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    rate: float
    warmup: int  # steps
    decay: bool = True  # after the warm-up the rate falls linearly to 0

    def with_flags(self, **flags: Any) -> "Schedule":
        """A flag that was left out is None, and changes nothing."""
        return replace(self, **{name: value for name, value in flags.items() if value is not None})


@dataclass(frozen=True)
class Preset:
    name: str
    llm: str
    renderer: str
    clip: str  # makes features, and picks the best of N
    scoring_clip: str
    gpt2: str
    bart: str
    captioner: str
    caption_bertscore: str
    text_bertscore: str
    sbert: str
    lpips: str
    batch_size: int  # pictures or LLM prompts at a time
    # picture -> text
    mapper_layers: int
    pretrain: Schedule
    pretrain_tunes_lm: bool
    finetune: Schedule  # a task may shorten the warm-up
    # long text -> picture
    gill: Schedule
    gill_inner_rate: float  # of the mapper's inner layers, as a share of the rate
    gill_width: int
    gill_layers: int
    gill_tokens: int
    gill_reads_title: bool


PAPER = Preset(
    name="paper",
    llm="lmsys/vicuna-7b-v1.5",
    renderer="stable-diffusion-v1-5/stable-diffusion-v1-5",
    clip="ViT-B-32-quickgelu",
    scoring_clip="ViT-L-14-quickgelu",
    gpt2="openai-community/gpt2",
    bart="facebook/bart-base",
    captioner="Salesforce/blip2-opt-2.7b",  # the paper names no checkpoint
    caption_bertscore="microsoft/deberta-xlarge-mnli",
    text_bertscore="FacebookAI/roberta-large",
    sbert="sentence-transformers/all-mpnet-base-v2",
    lpips="alexnet",
    batch_size=4,
    mapper_layers=8,
    pretrain=Schedule(epochs=5, batch_size=40, rate=2e-5, warmup=5000),  # a guess: iNLG's were not released
    pretrain_tunes_lm=True,
    finetune=Schedule(epochs=20, batch_size=8, rate=2e-5, warmup=400),
    gill=Schedule(epochs=15, batch_size=16, rate=3e-4, warmup=0, decay=False),  # Mitra et al., section 4.3
    gill_inner_rate=1.0,
    gill_width=512,
    gill_layers=4,
    gill_tokens=2048,
    gill_reads_title=False,
)
LAPTOP = replace(
    PAPER,
    name="laptop",
    llm="Qwen/Qwen3-1.7B",
    renderer="SimianLuo/LCM_Dreamshaper_v7",
    scoring_clip="ViT-B-32-quickgelu",
    captioner="Salesforce/blip-image-captioning-base",
    caption_bertscore="FacebookAI/roberta-base",
    text_bertscore="FacebookAI/roberta-base",
    batch_size=2,
    gill_reads_title=True,
)
POCKET = Preset(
    name="pocket",
    llm="HuggingFaceTB/SmolLM2-135M-Instruct",
    renderer="pocket:diffusion",
    clip="pocket:clip",
    scoring_clip="pocket:clip",
    gpt2="distilbert/distilgpt2",
    bart="facebook/bart-base",
    captioner="pocket:blip2",
    caption_bertscore="distilbert/distilbert-base-uncased",
    text_bertscore="distilbert/distilbert-base-uncased",
    sbert="sentence-transformers/all-MiniLM-L6-v2",
    lpips="pocket:untrained-alexnet",
    batch_size=8,
    mapper_layers=2,
    pretrain=Schedule(epochs=1, batch_size=16, rate=3e-4, warmup=20),
    pretrain_tunes_lm=False,
    finetune=Schedule(epochs=4, batch_size=8, rate=1e-4, warmup=5),
    gill=Schedule(epochs=6, batch_size=16, rate=1e-3, warmup=10),
    gill_inner_rate=0.01,  # at the full rate they learn a thousand rows by heart
    gill_width=512,
    gill_layers=1,
    gill_tokens=128,
    gill_reads_title=True,
)
PRESETS = {preset.name: preset for preset in (PAPER, LAPTOP, POCKET)}

# Steps and guidance belong to a renderer, whichever preset it is used with, and are looked up by the last part of its
# name. Any other renderer keeps its pipeline's defaults.
SAMPLING = {
    "stable-diffusion-v1-5": (50, 7.5),
    "LCM_Dreamshaper_v7": (4, 8.0),
    "pocket:diffusion": (8, 1.5),
    "sd-turbo": (1, 0.0),
    "sdxl-turbo": (1, 0.0),
}
RELEASED_GILL_LLM = "facebook/opt-6.7b"

"""The three model sets. They are data: a stage runs the same code for each."""

from dataclasses import dataclass, replace

from mindseye.records import Record


@dataclass(frozen=True)
class Training:
    epochs: int
    batch_size: int
    rate: float
    warmup: int  # steps
    decay: bool = True  # after the warm-up the rate falls linearly to 0


@dataclass(frozen=True)
class ModelSet:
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
    pretrain: Training
    pretrain_tunes_lm: bool
    finetune: Training  # a task may shorten the warm-up
    # long text -> picture
    gill: Training
    gill_inner_rate: float  # of the mapper's inner layers, as a share of the rate
    gill_width: int
    gill_layers: int
    gill_tokens: int
    gill_reads_title: bool


PAPER = ModelSet(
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
    pretrain=Training(epochs=5, batch_size=40, rate=2e-5, warmup=5000),  # a guess: iNLG's were not released
    pretrain_tunes_lm=True,
    finetune=Training(epochs=20, batch_size=8, rate=2e-5, warmup=400),
    gill=Training(epochs=15, batch_size=16, rate=3e-4, warmup=0, decay=False),  # Mitra et al., section 4.3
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
POCKET = ModelSet(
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
    pretrain=Training(epochs=1, batch_size=16, rate=3e-4, warmup=20),
    pretrain_tunes_lm=False,
    finetune=Training(epochs=4, batch_size=8, rate=1e-4, warmup=5),
    gill=Training(epochs=6, batch_size=16, rate=1e-3, warmup=10),
    gill_inner_rate=0.01,  # at the full rate they learn a thousand rows by heart
    gill_width=512,
    gill_layers=1,
    gill_tokens=128,
    gill_reads_title=True,
)
SETS = {models.name: models for models in (PAPER, LAPTOP, POCKET)}

# Steps and guidance belong to a renderer, whichever set it is used with. Any other keeps its pipeline's defaults.
SAMPLING = {PAPER.renderer: (50, 7.5), LAPTOP.renderer: (4, 8.0), POCKET.renderer: (8, 1.5)}
RELEASED_GILL_LLM = "facebook/opt-6.7b"


def choose(flag: str | None, *inputs: Record) -> ModelSet:
    """The set named by --models, else by the first input's record that names one, else the paper's."""
    return SETS[flag or next((record["model_set"] for record in inputs if record.get("model_set")), "paper")]

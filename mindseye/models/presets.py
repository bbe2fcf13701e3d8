"""The three presets of --models. They are data, in presets.toml: a script runs the same code for each."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def table(preset: str, part: str) -> dict[str, Any]:
    return TABLES["paper"][part] | TABLES[preset].get(part, {})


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
    alt_text: str  # describes a writer's photographs
    caption_bertscore: str
    text_bertscore: str
    sbert: str
    lpips: str
    mapper_layers: int  # of iNLG's
    mapper_activation: str
    batch_size: int  # pictures or LLM prompts at a time
    float32: bool  # what --precision auto means, whatever the hardware


PRESETS = {name: Preset(name, **table(name, "models")) for name in ("paper", "laptop", "pocket")}
PAPER, LAPTOP, POCKET = PRESETS.values()
SAMPLING: dict[str, dict[str, Any]] = {name.lower(): values for name, values in TABLES["sampling"].items()}
OPENAI_CLIPS: dict[str, str] = TABLES["openai_clips"]
RELEASED_GILL_LLM = "facebook/opt-6.7b"

"""The books of wit_images.py: the models that a method needs, the run's name, and the files of --no-draw."""

from pathlib import Path
from typing import Any

from mindseye.console import say
from mindseye.formats.files import write_lines
from mindseye.formats.records import Pictured, Run
from mindseye.models import load
from mindseye.networks.llm import ChosenLLM, detect_format, is_vicuna
from mindseye.stage.drawing import chosen_renderer
from mindseye.stage.gill_checkpoint import GillCheckpoint
from mindseye.stage.stage import Stage


class Models:
    """Those that the method needs, found and not yet loaded. A wrong name is refused before hours of work."""

    def __init__(self, stage: Stage, options: Any, writes_prompts: bool) -> None:
        self.gill = gill = GillCheckpoint(stage, options.gill, options.llm) if options.gill else None
        preset = stage.preset(options.models)
        hardware = stage.hardware(options.device, options.precision)
        if options.draw:
            self.renderer = chosen_renderer(stage, options, preset, hardware, default=gill.renderer if gill else "")
        if writes_prompts and options.method in ("zero-shot", "scene", "gill"):
            source, format = gill.llm if gill else stage.model("llm", options.llm or preset.llm), options.llm_format
            if format == "auto" or format == detect_format(source, load.tokenizer(source)):
                format = "vicuna" if is_vicuna(source) else "auto"  # a name decides this, and names do not count
            stage.resolved(llm_format=format)
            max_tokens = stage.setting("max_tokens", gill.max_tokens if gill else 2048)
            self.llm = ChosenLLM(source, format, hardware, max_tokens, options.batch_size or preset.batch_size)
        if writes_prompts and options.method == "scene":
            self.sbert = stage.model("sbert", options.sbert or preset.sbert)


def run_of(stage: Stage, options: Any, models: Models, own_prompts: int) -> Run:
    """The report calls a run by all that sets it apart from the plain method."""
    parts = [options.method, stage.sources["llm"].short_name if "llm" in stage.sources else ""]
    if options.method == "zero-shot":
        parts.append(f'"{options.instruction}"' if options.instruction else f"prompt {options.prompt}")
    if options.prompts:
        given = f"prompts from {options.prompts.name}"
        parts = [given] if own_prompts == len(stage.row_ids) else [*parts, f"{own_prompts} {given}"]
    if options.draw and (options.best_of or 1) > 1:
        parts.append(f"best of {options.best_of}")
    name = ", ".join(filter(None, [*parts, options.style, options.gill.name if options.gill else ""]))
    if models.gill:
        return Run(name=name, seed=options.seed, released=not models.gill.record, curves=models.gill.curves)
    return Run(name=name, seed=options.seed)


def save_prompts(stage: Stage, prompts: dict[str, list[str]], run: Run) -> None:
    """Pictures that the folder already has stay in it, for a later run that draws."""

    def write(draft: Path) -> None:
        write_lines(draft / "prompts.jsonl", ({"id": id, "text": own[0]} for id, own in prompts.items()))
        write_lines(draft / "runners-up.jsonl", ({"id": id, "texts": own[1:]} for id, own in prompts.items()))

    stage.save(Pictured(run=run), write)
    say(f"{stage.out / 'prompts.jsonl'}: {len(prompts)} prompts")

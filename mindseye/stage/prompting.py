"""The books of wit_images.py: the models that a method needs, the run's name, and the files of --no-draw."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, say
from mindseye.formats.files import write_lines
from mindseye.formats.records import Pictured, Run
from mindseye.models.sources import Source, is_vicuna
from mindseye.stage.drawing import ChosenRenderer, PictureFolder
from mindseye.stage.gill_checkpoint import GillCheckpoint
from mindseye.stage.stage import Stage
lazy from mindseye.models import load
lazy from mindseye.networks.llm import ChosenLLM, Format, detect_format
lazy from mindseye.networks.renderer import Job


def must_agree(options: Any) -> None:
    if (options.method == "gill") != bool(options.gill):
        raise Refusal("--method gill and --gill CHECKPOINT go together")
    if options.gill and (options.style or options.prompts or not options.draw):
        raise Refusal("--style, --prompts and --no-draw need a method that writes a prompt, and gill does not")
    if (options.instruction or options.prompt != 1) and options.method != "zero-shot":
        raise Refusal("--prompt and --instruction are for --method zero-shot")
    if options.instruction and options.prompt != 1:
        raise Refusal("--instruction replaces --prompt; give one of them")


def llm_format(stage: Stage, llm: Source, flag: Format) -> Format:
    """The same for a flag that spells out what auto would choose."""
    if is_vicuna(llm):
        return "vicuna" if flag == "auto" else flag  # a name decides this, and names do not count
    if flag == "auto":
        return flag
    usual = stage.look_up(f"the format of {llm.revision}", lambda: detect_format(llm, load.tokenizer(llm)))
    return "auto" if flag == usual else flag


class Request:
    """Only the models that the method needs are found, all at once, so a wrong name is refused before hours of work."""

    def __init__(self, stage: Stage, options: Any) -> None:
        self.stage, self.options, self.folder = stage, options, PictureFolder(stage)
        need = {"caption": "references", "title": "title"}.get(options.method, "text")
        self.rows = stage.rows(options.rows, [need])
        self.given = stage.texts(options.prompts, self.rows, options.rows)
        self.unprompted = [row for row in self.rows if row.id not in self.given]
        self.gill = gill = GillCheckpoint(stage, options.gill, options.llm) if options.gill else None
        preset = stage.preset(options.models)
        stage.runs_on(options.device, options.precision)
        if options.draw:
            self.renderer = ChosenRenderer(stage, options, preset, default=gill.renderer if gill else "")
        if self.unprompted and options.method in ("zero-shot", "scene", "gill"):
            source = gill.llm if gill else stage.model("llm", options.llm or preset.llm)
            self.format = llm_format(stage, source, options.llm_format)
            stage.resolved(llm_format=self.format)
            self.max_tokens = stage.setting("max_tokens", gill.max_tokens if gill else 2048)
            self.batch_size = options.batch_size or preset.batch_size
        if self.unprompted and options.method == "scene":
            self.sbert = stage.model("sbert", options.sbert or preset.sbert)

    def up_to_date(self) -> bool:
        return self.folder.up_to_date(", 0 drawn now")

    @property
    def llm(self) -> ChosenLLM:
        return ChosenLLM(self.stage.sources["llm"], self.format, self.stage.hardware, self.max_tokens, self.batch_size)

    @property
    def name(self) -> str:
        """The report calls a run by all that sets it apart from the plain method."""
        options, llm = self.options, self.stage.sources.get("llm")
        parts = [options.method, llm.short_name if llm else ""]
        if options.method == "zero-shot":
            parts.append(f'"{options.instruction}"' if options.instruction else f"prompt {options.prompt}")
        if options.prompts:
            given = f"prompts from {options.prompts.name}"
            parts = [*parts, f"{len(self.given)} {given}"] if self.unprompted else [given]
        if options.draw and (options.best_of or 1) > 1:
            parts.append(f"best of {options.best_of}")
        return ", ".join(filter(None, [*parts, options.style, options.gill.name if options.gill else ""]))

    def from_paragraphs(self, work: Callable[..., Any]) -> None:
        assert self.gill
        self.gill.must_fit_renderer(self.renderer.source)
        jobs = [Job(row.id, row.paragraph(self.gill.reads_title), row.title, row.text) for row in self.rows]
        run = Run(name=self.name, seed=self.options.seed, released=not self.gill.record, curves=self.gill.curves)
        self.folder.fill(work, jobs, self.renderer, self.gill.path, self.llm, run=run)

    def from_prompts(self, work: Callable[..., Any], found: list[list[str]]) -> None:
        """`found` has each unprompted row's prompt, and then any runners-up."""
        prompts = {id: [text] for id, text in self.given.items()}
        for row, own in zip(self.unprompted, found, strict=True):
            prompts[row.id] = own if any(own) else [" ".join(row.text.split()[:30])]  # better than no picture
        style = f"{self.options.style}, " if self.options.style else ""  # first, where no encoder cuts it off
        prompts = {row.id: [style + prompt for prompt in prompts[row.id]] for row in self.rows}
        run = Run(name=self.name, seed=self.options.seed)
        if self.options.draw:
            jobs = [Job(row.id, prompts[row.id][0], row.title, self.given.get(row.id, row.text)) for row in self.rows]
            return self.folder.fill(work, jobs, self.renderer, run=run)

        def write(draft: Path) -> None:
            write_lines(draft / "prompts.jsonl", ({"id": id, "text": own[0]} for id, own in prompts.items()))
            write_lines(draft / "runners-up.jsonl", ({"id": id, "texts": own[1:]} for id, own in prompts.items()))

        self.stage.save(Pictured(run=run), write)  # pictures that the folder has stay in it, for a run that draws
        say(f"{self.stage.out / 'prompts.jsonl'}: {len(prompts)} prompts")

"""Draw a picture for each long text (Mitra et al., section 3).

Stable Diffusion reads 77 tokens and wants a description; a paragraph is longer and describes nothing. Each method
bridges that gap in its own way:

    zero-shot   text --LLM--> caption --renderer--> picture       the paper's prompt, which asks for a summary
    scene       the same, but asking for something that can be drawn (ours: mindseye/networks/scene.py)
    gill        text --LLM + GILL's mapper--> the text encoder's states --renderer--> picture
    caption     the human caption: the best that this renderer can be asked to do
    truncate    the text itself, as far as the renderer reads (a control)
    title       the page's title (a control)

    python wit_images.py rows.jsonl --method zero-shot --out pictures/ --models pocket

Reads rows, and for gill a checkpoint. Writes a folder of PNG files; its index.html shows each beside its prompt.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any, Literal

from mindseye.console import Batches, Refusal, progress, say
from mindseye.formats.files import write_lines
from mindseye.formats.records import Pictured, Run
from mindseye.formats.rows import Row
from mindseye.models.sources import Source, is_vicuna
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.drawing import ChosenRenderer, PictureFolder
from mindseye.stage.gill_checkpoint import GillCheckpoint
from mindseye.stage.stage import Stage, staged
lazy from mindseye.models import load
lazy from mindseye.networks import gill, scene
lazy from mindseye.networks.llm import ANSWER_TOKENS, LLM, ChosenLLM, Format, detect_format, one_sentence
lazy from mindseye.networks.renderer import Job, Painter, Picture, Renderer

from tyro.conf import Positional
lazy import torch
lazy from torch import Tensor

PAPER_PROMPTS = {  # section 4.3
    1: "Summarize into one sentence that can be used as the caption of a corresponding image",
    2: "From this text snippet generate the best caption to describe a relevant image",
    3: "Craft a relevant image caption that represents the given text",
}


def answer(llm: LLM, questions: list[list[int]]) -> list[str]:
    ids, mask = llm.padded(questions)  # (rows, longest question)
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}  # whatever the model's own defaults are
    output = llm.lm.generate(ids, attention_mask=mask, max_new_tokens=ANSWER_TOKENS, pad_token_id=llm.pad, **greedy)
    answers = output[:, ids.shape[1] :]  # it returns the question too
    return [one_sentence(text) for text in llm.tokenizer.batch_decode(answers, skip_special_tokens=True)]


def captions(batches: Batches[str], instruction: str, chosen: ChosenLLM) -> Iterator[list[tuple[str, bool]]]:
    """Each text's caption, and whether the text was cut. A long one loses its end; the instruction is never cut."""
    llm = chosen.load()
    for texts in batches:
        parts = [llm.split(text, llm.encode(instruction)) for text in texts]
        answers = answer(llm, [llm.encode(instruction + first) for first, *_ in parts])
        yield [(caption, len(own) > 1) for caption, own in zip(answers, parts, strict=True)]


def prompts_for(rows: list[Row], options: Options, llm: ChosenLLM | None, stage: Stage) -> list[list[str]]:
    """For each row its prompt, and then any runners-up."""
    match options.method:
        case "zero-shot" if llm:
            instruction = (options.instruction or PAPER_PROMPTS[options.prompt]).rstrip(":") + ":\n\n"
            texts = [row.text for row in rows]
            said = stage.each(captions, texts, instruction, llm, batch_size=llm.batch_size, length=len)
            written, was_cut = zip(*said, strict=True)
            say(f"{len(rows)} captions; {sum(was_cut)} texts cut at the LLM's limit; {written.count('')} empty answers")
            return [[caption] for caption in written]
        case "scene" if llm:
            return scene.prompts(rows, llm, stage.sources["sbert"], stage.each)
        case "caption":
            return [row.references[:1] for row in rows]
        case "title":
            return [[row.title] for row in rows]
        case _:  # truncate: the renderer's tokenizer does the cutting
            return [[row.text] for row in rows]


# ---- From a text to the text encoder's states


def imagine(batches: Batches[Job], checkpoint: Path, llm: ChosenLLM) -> tuple[dict[str, Tensor], dict[str, bool]]:
    """GILL writes no prompt. By row id: the states that would have been made of one, and whether the text was cut."""
    tokenizer, lm = llm.load_body()
    model = gill.GILL.read(checkpoint).to(lm.device)
    states, was_cut = {}, {}
    longest_first = sorted((job for jobs in batches for job in jobs), key=lambda job: -len(job.prompt))
    for jobs in progress(list(batched(longest_first, llm.batch_size)), "reading"):
        ids, lost = gill.tokenise(tokenizer, lm, [job.prompt for job in jobs], llm.max_tokens)
        with torch.no_grad():
            g = gill.img_hidden(lm, model.img, ids)  # (rows, 8, LM width)
            output = model(g).cpu()  # (rows, 77, 768) for Stable Diffusion 1.5
        for job, own, tokens_lost in zip(jobs, output, lost, strict=True):
            states[job.id], was_cut[job.id] = own, tokens_lost > 0
    return states, was_cut


# ---- From either to a picture


def draw(pipeline: Any, conditions: list[Any], seeds: list[int], sampling: dict[str, Any]) -> Any:
    """render.py spells out what this call does. `conditions` are either prompts or their encoded states."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    with torch.inference_mode():
        if isinstance(conditions[0], str):
            return pipeline(prompt=conditions, generator=generators, output_type="np", **sampling)
        return pipeline(prompt_embeds=torch.stack(conditions), generator=generators, output_type="np", **sampling)


def pictures(batches: Batches[Job], renderer: Renderer) -> Iterator[list[Picture]]:
    painter = Painter(renderer, draw)  # it loads the renderer, and calls `draw` with each row's seed
    for jobs in batches:
        yield painter.from_prompts(jobs)


def gill_pictures(batches: Batches[Job], renderer: Renderer, file: Path, llm: ChosenLLM) -> Iterator[list[Picture]]:
    states, was_cut = imagine(batches, file, llm)  # all at once, so that the LLM is gone when the renderer loads
    painter = Painter(renderer, draw)
    for jobs in batches:
        yield painter.from_states(jobs, states, was_cut)


@dataclass(frozen=True)
class Options:
    rows: Positional[Path]
    """Rows (.jsonl) with long texts."""
    out: Path
    """The folder of pictures."""
    method: Literal["zero-shot", "scene", "gill", "caption", "truncate", "title"] = "zero-shot"
    """How a text becomes a picture: see above."""
    prompt: Literal[1, 2, 3] = 1
    """For zero-shot: which of the paper's three instructions. It reports the first."""
    instruction: str | None = None
    """For zero-shot: an instruction of your own, such as "Describe a photograph for this text"."""
    gill: Path | None = None
    """For gill: a checkpoint from wit_finetune.py, or GILL's released pretrained_ckpt.pth.tar."""
    prompts: Path | None = None
    """Texts (.jsonl of id and text) to draw for those rows instead of what the method would."""
    style: str = ""
    """Words put before every prompt, such as "pencil sketch"."""
    draw: bool = True
    """--no-draw stops at the prompts, and writes them to prompts.jsonl in the folder."""
    models: flag.PresetName | None = None
    """The preset of models. Default: the one that the checkpoint or the rows were made with, else paper."""
    llm: flag.ModelName | None = None
    """A causal LM by hub name or folder. Default: the checkpoint's, else the preset's."""
    llm_format: Literal["auto", "plain", "vicuna", "chat"] = "auto"
    """auto is Vicuna's for a model so named, else the tokenizer's chat template, else plain text."""
    sbert: flag.ModelName | None = None
    """For scene: the sentence encoder that chooses among the LLM's candidates."""
    max_tokens: flag.Memory[flag.Count] | None = None
    """The most that the LLM reads at once. Default: the checkpoint's, else 2048."""
    renderer: flag.ModelName | None = None
    """A diffusers pipeline by hub name or folder, or ofa. Default: the checkpoint's, else the preset's."""
    steps: flag.Count | None = None
    """Denoising steps. Default: the renderer's own, which is printed: 50 for paper, 4 for laptop, 8 for pocket."""
    guidance: flag.NonNegative | None = None
    """w in render.py. Default: the renderer's own, which is printed: 7.5 for paper, 8 for laptop, 1.5 for pocket."""
    size: str | None = None
    """WIDTHxHEIGHT in pixels, such as 768x512. Default: 512x512; 64x64 for pocket; any other --renderer's own."""
    best_of: flag.Count | None = None
    """Draw this many for each row, and keep the one that CLIP finds nearest to the text. Default: 1; 16 for OFA."""
    clip: flag.ModelName | None = None
    """The CLIP that chooses: an open_clip architecture, hub name or folder."""
    seed: flag.Seed = 0
    """With a row's id, it decides the row's noise: the same for every method."""
    batch_size: flag.BatchSize | None = None
    """Texts or pictures at a time. Default: 4 for paper, 2 for laptop, 8 for pocket."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: flag.Precision = "auto"
    """auto is half precision where the hardware gains from it."""
    keep: flag.Keep = False
    again: flag.Again = False

    def __post_init__(self) -> None:
        if (self.method == "gill") != bool(self.gill):
            raise Refusal("--method gill and --gill CHECKPOINT go together")
        if self.gill and (self.style or self.prompts or not self.draw):
            raise Refusal("--style, --prompts and --no-draw need a method that writes a prompt, and gill does not")
        if (self.instruction or self.prompt != 1) and self.method != "zero-shot":
            raise Refusal("--prompt and --instruction are for --method zero-shot")
        if self.instruction and self.prompt != 1:
            raise Refusal("--instruction replaces --prompt; give one of them")


def llm_format(llm: Source, asked_for: Format, stage: Stage) -> Format:
    """The same for a flag that spells out what auto would choose, so that this makes no work."""
    if is_vicuna(llm):
        return "vicuna" if asked_for == "auto" else asked_for  # its name decides this, and names do not count
    if asked_for == "auto":
        return asked_for
    usual = stage.look_up(f"the format of {llm.revision}", lambda: detect_format(llm, load.tokenizer(llm)))
    return "auto" if asked_for == usual else asked_for


def run_name(options: Options, llm: Source | None, given: int, rows: int) -> str:
    """The report calls a run by all that sets it apart from the plain method. `given` rows have --prompts."""
    parts = [options.method, llm.short_name if llm else ""]
    if options.method == "zero-shot":
        parts.append(f'"{options.instruction}"' if options.instruction else f"prompt {options.prompt}")
    if options.prompts:
        origin = f"prompts from {options.prompts.name}"
        parts = [origin] if given == rows else [*parts, f"{given} {origin}"]
    if options.draw and (options.best_of or 1) > 1:
        parts.append(f"best of {options.best_of}")
    return ", ".join(filter(None, [*parts, options.style, options.gill.name if options.gill else ""]))


def write_prompts(folder: Path, prompts: dict[str, list[str]]) -> None:
    write_lines(folder / "prompts.jsonl", ({"id": id, "text": own[0]} for id, own in prompts.items()))
    write_lines(folder / "runners-up.jsonl", ({"id": id, "texts": own[1:]} for id, own in prompts.items()))


@staged(writes="folder")
def main(options: Options, stage: Stage) -> None:
    # Read, and find the models that the method needs, so that a wrong name is refused before hours of work.
    need = {"caption": "references", "title": "title"}.get(options.method, "text")
    rows = stage.rows(options.rows, [need])
    given = stage.texts(options.prompts, rows, options.rows)
    unprompted = [row for row in rows if row.id not in given]
    checkpoint = GillCheckpoint(stage, options.gill, options.llm) if options.gill else None
    preset = stage.preset(options.models)
    stage.runs_on(options.device, options.precision)
    if options.draw:
        renderer = ChosenRenderer(stage, options, preset, default=checkpoint.renderer if checkpoint else "")
    source = None
    if unprompted and options.method in ("zero-shot", "scene", "gill"):
        source = checkpoint.llm if checkpoint else stage.model("llm", options.llm or preset.llm)
        format = llm_format(source, options.llm_format, stage)
        stage.resolved(llm_format=format)
        max_tokens = stage.setting("max_tokens", checkpoint.max_tokens if checkpoint else 2048)
    if unprompted and options.method == "scene":
        stage.model("sbert", options.sbert or preset.sbert)
    folder = PictureFolder(stage)
    if folder.up_to_date(", 0 drawn now"):
        return

    batch_size = options.batch_size or preset.batch_size
    llm = ChosenLLM(source, format, stage.hardware, max_tokens, batch_size) if source else None
    run = Run(name=run_name(options, source, len(given), len(rows)), seed=options.seed)

    # GILL: text -> states -> picture.
    if checkpoint:
        checkpoint.must_fit_renderer(renderer.source)
        jobs = [Job(row.id, row.paragraph(checkpoint.reads_title), row.title, row.text) for row in rows]
        run = replace(run, released=not checkpoint.record, curves=checkpoint.curves)
        folder.fill(gill_pictures, jobs, renderer, checkpoint.path, llm, run=run)
        return

    # The other methods: text -> prompt -> picture.
    prompts = {id: [text] for id, text in given.items()}
    for row, own in zip(unprompted, prompts_for(unprompted, options, llm, stage), strict=True):
        prompts[row.id] = own if any(own) else [" ".join(row.text.split()[:30])]  # better than no picture
    style = f"{options.style}, " if options.style else ""  # first, where no encoder cuts it off
    prompts = {row.id: [style + prompt for prompt in prompts[row.id]] for row in rows}
    if options.draw:
        jobs = [Job(row.id, prompts[row.id][0], row.title, given.get(row.id, row.text)) for row in rows]
        folder.fill(pictures, jobs, renderer, run=run)
    else:  # pictures that the folder has stay in it, for a run that draws
        stage.explain(f"{len(prompts)} prompts")
        stage.save(Pictured(run=run), lambda draft: write_prompts(draft, prompts))
        say(f"{options.out / 'prompts.jsonl'}: {len(prompts)} prompts")


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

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

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindseye.console import Refusal, batches, say
from mindseye.formats.records import Run
from mindseye.formats.rows import Row
from mindseye.models import load
from mindseye.models.hardware import Hardware, gather, release
from mindseye.models.presets import Preset
from mindseye.models.sources import Source
from mindseye.networks import gill
from mindseye.networks.llm import ANSWER_TOKENS, LLM, one_sentence
from mindseye.networks.scene import Scenes, ranked, without_repeats
from mindseye.networks.scorers import SentenceEncoder
from mindseye.stage import cli
from mindseye.stage.drawing import Job, PictureFolder, Renderer, cut_by, save_prompts
from mindseye.stage.gill_checkpoint import GillCheckpoint
from mindseye.stage.options import BatchSize, Count, Device, Memory, ModelName, NonNegative, Precision, PresetName, Seed
from mindseye.stage.stage import Stage, staged

import torch
from torch import Tensor
from tyro.conf import Positional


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
    models: PresetName | None = None
    """The preset of models. Default: the one that the checkpoint or the rows were made with, else paper."""
    llm: ModelName | None = None
    """A causal LM by hub name or folder. Default: the checkpoint's, else the preset's."""
    llm_format: Literal["auto", "plain", "vicuna", "chat"] = "auto"
    """auto is Vicuna's for a model so named, else the tokenizer's chat template, else plain text."""
    sbert: ModelName | None = None
    """For scene: the sentence encoder that chooses among the LLM's candidates."""
    max_tokens: Memory[Count] | None = None
    """The most that the LLM reads at once. Default: the checkpoint's, else 2048."""
    renderer: ModelName | None = None
    """A diffusers pipeline by hub name or folder, or ofa. Default: the checkpoint's, else the preset's."""
    steps: Count | None = None
    """Denoising steps. Default: 50 for the paper preset's renderer, 4 for laptop's, 8 for pocket's."""
    guidance: NonNegative | None = None
    """w in render.py. Default: 7.5 for the paper preset's renderer, 8 for laptop's, 1.5 for pocket's."""
    size: str | None = None
    """WIDTHxHEIGHT in pixels, such as 768x512. Default: 512x512; 64x64 for pocket."""
    best_of: Count | None = None
    """Draw this many for each row, and keep the one that CLIP finds nearest to the text. Default: 1; 16 for OFA."""
    clip: ModelName | None = None
    """The CLIP that chooses: an open_clip architecture, hub name or folder."""
    seed: Seed = 0
    """With a row's id, it decides the row's noise: the same for every method."""
    batch_size: BatchSize | None = None
    """Texts or pictures at a time. Default: 4 for paper, 2 for laptop, 8 for pocket."""
    device: Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: Precision = "auto"
    """auto is half precision where the hardware gains from it."""

    def __post_init__(self) -> None:
        if (self.method == "gill") != bool(self.gill):
            raise Refusal("--method gill and --gill CHECKPOINT go together")
        if self.gill and (self.style or self.prompts or not self.draw):
            raise Refusal("--style, --prompts and --no-draw need a method that writes a prompt, and gill does not")
        if (self.instruction or self.prompt != 1) and self.method != "zero-shot":
            raise Refusal("--prompt and --instruction are for --method zero-shot")
        if self.instruction and self.prompt != 1:
            raise Refusal("--instruction replaces --prompt; give one of them")


PAPER_PROMPTS = {  # section 4.3
    1: "Summarize into one sentence that can be used as the caption of a corresponding image",
    2: "From this text snippet generate the best caption to describe a relevant image",
    3: "Craft a relevant image caption that represents the given text",
}


# ---- From a text to a prompt


def answer(llm: LLM, questions: list[list[int]]) -> list[str]:
    ids, mask = llm.padded(questions)  # (rows, longest question)
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}  # whatever the model's own defaults are
    output = llm.lm.generate(ids, attention_mask=mask, max_new_tokens=ANSWER_TOKENS, pad_token_id=llm.pad, **greedy)
    answers = output[:, ids.shape[1] :]  # it returns the question too
    return [one_sentence(text) for text in llm.tokenizer.batch_decode(answers, skip_special_tokens=True)]


def zero_shot(rows: list[Row], options: Options, preset: Preset, hardware: Hardware, stage: Stage) -> list[str]:
    """The paper's method: ask for a caption. A text that is too long loses its end; the instruction is never cut."""
    instruction = (options.instruction or PAPER_PROMPTS[options.prompt]).rstrip(":") + ":\n\n"
    source = stage.model("llm", options.llm or preset.llm)
    texts, batch_size = [row.text for row in rows], options.batch_size or preset.batch_size
    captions = stage.cache("captions", texts, tuple[str, bool], zero_shot, [source, hardware.dtype], batch_size, len)
    if captions.todo:
        llm = LLM(source, options.llm_format, hardware, options.max_tokens or 2048)
        for batch in captions.batches():
            parts = [llm.split(text, llm.encode(instruction)) for text in batch]
            answers = answer(llm, [llm.encode(instruction + first) for first, *_ in parts])
            captions.save(batch, [(text, len(own) > 1) for text, own in zip(answers, parts, strict=True)])

    written, was_cut = zip(*captions.results(), strict=True)
    say(f"{len(rows)} captions; {sum(was_cut)} texts cut at the LLM's limit; {written.count('')} empty answers")
    return list(written)


def scenes(rows: list[Row], options: Options, preset: Preset, hardware: Hardware, stage: Stage) -> list[list[str]]:
    """Our method. The LLM names several things in each text that a picture could show."""
    source = stage.model("llm", options.llm or preset.llm)
    found = stage.cache("scenes", rows, list[str], scenes, [source, hardware.dtype], batch_size=1)
    if found.todo:
        asked = Scenes(LLM(source, options.llm_format, hardware, options.max_tokens or 2048))
        for batch in found.batches():
            found.save(batch, [asked.of(row) for row in batch])
    return found.results()


def best_first(
    rows: list[Row], found: list[list[str]], sbert: Source, hardware: Hardware, stage: Stage
) -> list[list[str]]:
    """A sentence encoder then ranks them."""
    prompts = stage.cache("ranked", list(zip(rows, found, strict=True)), list[str], best_first, [sbert], batch_size=16)
    if prompts.todo:
        release()
        encoder = SentenceEncoder(sbert, hardware.device)
        for batch in prompts.batches():
            prompts.save(batch, [ranked(encoder, row, own) for row, own in batch])
    return without_repeats(rows, prompts.results())


def prompts_for(rows: list[Row], options: Options, preset: Preset, hardware: Hardware, stage: Stage) -> list[list[str]]:
    """For each row its prompt, and then any runners-up."""
    match options.method:
        case "zero-shot":
            found = [[caption] for caption in zero_shot(rows, options, preset, hardware, stage)]
        case "scene":
            sbert = stage.model("sbert", options.sbert or preset.sbert)
            found = best_first(rows, scenes(rows, options, preset, hardware, stage), sbert, hardware, stage)
        case "caption":
            found = [row.references[:1] for row in rows]
        case "title":
            found = [[row.title] for row in rows]
        case _:  # truncate: the renderer's tokenizer does the cutting
            found = [[row.text] for row in rows]
    # Where the LLM said nothing, the text's first words are better than no picture.
    return [own if any(own) else [" ".join(row.text.split()[:30])] for row, own in zip(rows, found, strict=True)]


# ---- From a prompt, or from GILL's states, to a picture


@torch.inference_mode()
def draw(pipeline: Any, condition: dict[str, Any], seeds: list[int], sampling: dict[str, Any]) -> Any:
    """render.py spells out what this call does. `condition` is either the prompts or their encoded states."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return pipeline(**condition, generator=generators, output_type="np", **sampling)


def from_prompts(jobs: list[Job], renderer: Renderer, stage: Stage) -> PictureFolder:
    pictures = PictureFolder(stage, jobs, renderer, code=from_prompts)
    if pictures.todo:
        release()  # the LLM and the renderer are never in memory together
        pipeline = renderer.load()
        for batch in pictures.candidates(cut_by(pipeline)):  # a blank picture comes round again, with the next seed
            condition = {"prompt": [candidate.job.prompt for candidate in batch]}
            pictures.save(batch, draw(pipeline, condition, [candidate.seed for candidate in batch], renderer.sampling))
    return pictures


@torch.no_grad()
def imagine(checkpoint: GillCheckpoint, jobs: list[Job], max_tokens: int, renderer: Renderer) -> dict[str, Tensor]:
    """GILL writes no prompt. It makes the states that the text encoder would have made of one, here by row id."""
    states, lost = dict[str, Tensor](), list[int]()
    if jobs:
        tokenizer, lm = load.tokenizer(checkpoint.llm), load.llm_body(checkpoint.llm, renderer.hardware)
        model = checkpoint.model.to(lm.device)
        for batch in batches(sorted(jobs, key=lambda job: -len(job.prompt)), renderer.batch_size, "reading"):
            ids, lost_now = gill.tokenise(tokenizer, lm, [job.prompt for job in batch], max_tokens)
            g = gill.img_hidden(lm, model.img, ids)  # (rows, 8, LM width)
            if not g.isfinite().all():
                raise Refusal(f"{checkpoint.llm.name}: its states are NaN or infinite; use --precision float32")
            output = model(g).cpu()  # (rows, 77, 768) for Stable Diffusion 1.5
            states.update(zip([job.id for job in batch], output, strict=True))
            lost += lost_now
    say(f"{sum(map(bool, gather(lost)))} of the texts read now were cut before the [IMG] tokens")
    return states


def from_gill(
    rows: list[Row], checkpoint: GillCheckpoint, renderer: Renderer, options: Options, stage: Stage
) -> PictureFolder:
    encoder = gill.TextEncoder(renderer.source)
    checkpoint.must_fit(renderer.source.name, encoder.shape, encoder.fingerprint())
    max_tokens = options.max_tokens or checkpoint.max_tokens
    jobs = [Job(row.id, row.paragraph(checkpoint.reads_title), row.title, row.text) for row in rows]
    uses = [checkpoint.path, checkpoint.llm, max_tokens]
    pictures = PictureFolder(stage, jobs, renderer, code=from_gill, uses=uses, also=[gill.GILL])
    states = imagine(checkpoint, pictures.todo, max_tokens, renderer)
    if pictures.todo:
        release()
        pipeline = renderer.load()
        for batch in pictures.candidates(is_cut=lambda _: False):
            embeds = torch.stack([states[candidate.job.id] for candidate in batch]).to(pipeline.device)
            seeds = [candidate.seed for candidate in batch]
            pictures.save(batch, draw(pipeline, {"prompt_embeds": embeds}, seeds, renderer.sampling))
    return pictures


def run_name(options: Options, stage: Stage, own_prompts: int, rows: int) -> str:
    """What the report calls this run: all that sets it apart from the plain method."""
    parts = [options.method, Path(stage.models["llm"].name).name if "llm" in stage.models else ""]
    if options.method == "zero-shot":
        parts.append(f'"{options.instruction}"' if options.instruction else f"prompt {options.prompt}")
    if options.prompts:
        given = f"prompts from {options.prompts.name}"
        parts = [given] if own_prompts == rows else [*parts, f"{own_prompts} {given}"]
    if options.draw and (options.best_of or 1) > 1:
        parts.append(f"best of {options.best_of}")
    return ", ".join(filter(None, [*parts, options.style, options.gill.name if options.gill else ""]))


@staged(writes="folder")
def main(options: Options, stage: Stage) -> None:
    rows = stage.rows(options.rows, need=[{"caption": "references", "title": "title"}.get(options.method, "text")])
    given = stage.texts(options.prompts, rows, options.rows)
    checkpoint = GillCheckpoint(stage, options.gill, options.llm) if options.gill else None
    preset = stage.preset(options.models)
    hardware = stage.hardware(options.device, options.precision)
    if checkpoint:
        renderer = Renderer(stage, options, preset, hardware, default=checkpoint.renderer)
        pictures = from_gill(rows, checkpoint, renderer, options, stage)
        name = run_name(options, stage, 0, len(rows))
        return pictures.finish(
            Run(name=name, seed=options.seed, released=not checkpoint.record, curves=checkpoint.curves)
        )

    # The renderer is found first, so that a wrong name is refused before the LLM's hours of work.
    drawing = Renderer(stage, options, preset, hardware) if options.draw else None
    prompts = {id: [text] for id, text in given.items()}
    if rest := [row for row in rows if row.id not in given]:
        prompts.update(zip([row.id for row in rest], prompts_for(rest, options, preset, hardware, stage), strict=True))
    style = f"{options.style}, " if options.style else ""  # first, where no encoder cuts it off
    run = Run(name=run_name(options, stage, len(given), len(rows)), seed=options.seed)
    if not drawing:
        return save_prompts(stage, {row.id: [style + prompt for prompt in prompts[row.id]] for row in rows}, run)

    jobs = [Job(row.id, style + prompts[row.id][0], row.title, given.get(row.id, row.text)) for row in rows]
    from_prompts(jobs, drawing, stage).finish(run)


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

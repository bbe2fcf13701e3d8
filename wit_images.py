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
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Literal

from mindseye.console import Batches, progress, say
from mindseye.formats.rows import Row
from mindseye.stage import cli
from mindseye.stage.options import (
    BatchSize,
    Count,
    Device,
    Keep,
    Memory,
    ModelName,
    NonNegative,
    Precision,
    PresetName,
    Seed,
)  # fmt: skip
from mindseye.stage.prompting import Request, must_agree
from mindseye.stage.stage import Stage, staged
lazy from mindseye.networks import gill, scene
lazy from mindseye.networks.llm import ANSWER_TOKENS, LLM, ChosenLLM, one_sentence
lazy from mindseye.networks.renderer import Job, Painter, Picture, Renderer

from tyro.conf import Positional
lazy import torch
lazy from torch import Tensor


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
    """Denoising steps. Default: the renderer's own, which is printed: 50 for paper, 4 for laptop, 8 for pocket."""
    guidance: NonNegative | None = None
    """w in render.py. Default: the renderer's own, which is printed: 7.5 for paper, 8 for laptop, 1.5 for pocket."""
    size: str | None = None
    """WIDTHxHEIGHT in pixels, such as 768x512. Default: 512x512; 64x64 for pocket; any other --renderer's own."""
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
    keep: Keep = False

    def __post_init__(self) -> None:
        must_agree(self)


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


def captions(batches: Batches[str], instruction: str, chosen: ChosenLLM) -> Iterator[list[tuple[str, bool]]]:
    """Each text's caption, and whether the text was cut. A long one loses its end; the instruction is never cut."""
    llm = chosen.load()
    for texts in batches:
        parts = [llm.split(text, llm.encode(instruction)) for text in texts]
        answers = answer(llm, [llm.encode(instruction + first) for first, *_ in parts])
        yield [(caption, len(own) > 1) for caption, own in zip(answers, parts, strict=True)]


def prompts_for(rows: list[Row], options: Options, request: Request, stage: Stage) -> list[list[str]]:
    """For each row its prompt, and then any runners-up."""
    match options.method:
        case "zero-shot":
            instruction = (options.instruction or PAPER_PROMPTS[options.prompt]).rstrip(":") + ":\n\n"
            texts, llm = [row.text for row in rows], request.llm
            said = stage.each(captions, texts, instruction, llm, batch_size=llm.batch_size, length=len)
            written, was_cut = zip(*said, strict=True)
            say(f"{len(rows)} captions; {sum(was_cut)} texts cut at the LLM's limit; {written.count('')} empty answers")
            return [[caption] for caption in written]
        case "scene":
            return scene.prompts(rows, request.llm, request.sbert, stage.each)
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


@staged(writes="folder")
def main(options: Options, stage: Stage) -> None:
    request = Request(stage, options)  # the rows, and the models that the method needs
    if request.up_to_date():
        return
    if options.gill:  # text -> states -> picture
        request.from_paragraphs(gill_pictures)
    else:  # text -> prompt -> picture
        rows = request.unprompted  # all of them, unless --prompts has some
        request.from_prompts(pictures, prompts_for(rows, options, request, stage) if rows else [])


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

"""Draw a picture for each long text (Mitra et al., section 3).

Stable Diffusion reads 77 tokens and wants a description; a paragraph is longer and describes nothing. Each method
bridges that gap in its own way:

    zero-shot   text --LLM--> caption --renderer--> picture       the paper's prompt, which asks for a summary
    scene       the same, but asking for something that can be drawn, with worked examples (ours)
    gill        text --LLM + GILLMapper--> the text encoder's states --renderer--> picture
    caption     the human caption: the paper's reference row
    truncate    the text itself, as far as the renderer reads (a control)
    title       the page's title (a control)

    python wit_images.py rows.jsonl --method zero-shot --out pictures/ --models pocket

Reads rows, and for gill a checkpoint. Writes a folder of PNG files, with index.jsonl and record.json.
"""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils import gather_object
from torch import Tensor
from tyro.conf import Positional

from mindseye import chat, cli, gill, hardware, load, records, sets, sources
from mindseye.chat import Chat, one_sentence
from mindseye.cli import Refusal, say
from mindseye.drawing import Easel, Job
from mindseye.files import digest, file_digest
from mindseye.journal import Journal, batches
from mindseye.rows import Row, read_rows


@dataclass
class Options:
    rows: Positional[Path]
    """Rows (.jsonl) with long texts."""
    out: Path
    """The folder of pictures."""
    method: Literal["zero-shot", "scene", "gill", "caption", "truncate", "title"] = "zero-shot"
    """See above."""
    prompt: Literal[1, 2, 3] = 1
    """For zero-shot: which of the paper's prompts. It reports the first."""
    gill: Path | None = None
    """For gill: a checkpoint from wit_finetune.py, or GILL's released pretrained_ckpt.pth.tar."""
    prompts: Path | None = None
    """Texts (.jsonl of id and text) to draw for those rows instead of what the method would."""
    style: str = ""
    """Words put before every prompt, such as "pencil sketch"."""
    models: cli.SetName | None = None
    """The model set. Default: that of the checkpoint's or the rows' record, else paper."""
    llm: str | None = None
    """A causal LM by hub name or folder. Default: the checkpoint's, else the set's."""
    llm_format: chat.Format = "auto"
    """auto is Vicuna's for a model so named, else the tokenizer's chat template, else plain text."""
    max_tokens: int | None = None
    """The most that the LLM reads at once. Default: the checkpoint's, else 2048."""
    renderer: str | None = None
    """As in render.py. Default: the checkpoint's, else the set's."""
    steps: int | None = None
    """Denoising steps. Default: what suits the renderer."""
    guidance: float | None = None
    """The guidance scale. Default: what suits the renderer."""
    best_of: int | None = None
    """Draw N a row and keep the one that CLIP finds nearest to the row's text. Default: 1, or 16 for OFA."""
    clip: str | None = None
    """The CLIP that chooses: an open_clip architecture, hub name or folder."""
    seed: int = 0
    """With a row's id, it decides the row's noise: the same for every method."""
    batch_size: int | None = None
    """Texts or pictures at a time. Default: the set's."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    precision: cli.Precision = "auto"
    """auto is half precision where the hardware gains from it."""


PAPER_PROMPTS = {  # section 4.3
    1: "Summarize into one sentence that can be used as the caption of a corresponding image",
    2: "From this text snippet generate the best caption to describe a relevant image",
    3: "Craft a relevant image caption that represents the given text",
}
ANSWER_TOKENS = 60  # one sentence, and room for a "Sure! Here is..." before it

SCENE_EXAMPLES = [  # model-written: title, heading, text, answer
    (
        "Harrow Point Light", "History",
        "Parliament granted 4,000 pounds in 1871 after three wrecks. The granite tower was lit in 1874 and automated in 1989.",
        "A granite lighthouse on a rocky coast.",
    ),
    (
        "Lesser marsh warbler", "",
        "The species was described in 1823 and has two subspecies. It breeds in reed beds and winters south of the Sahara.",
        "A small brown warbler perched in a reed bed.",
    ),
    (
        "Valdorra", "Economy",
        "Exports rose by 12% between 2004 and 2010. Most of the income is from olive oil, pressed by cooperatives in the hills.",
        "Olive groves and an oil press in the hills.",
    ),
    (
        "The Long Winter", "",
        "Nobody had come by midnight, and she supposed that nobody would. She lit the lantern and went out to the stable.",
        "A woman with a lantern outside a stable at night.",
    ),
]  # fmt: skip


def zero_shot_question(row: Row, text: str, prompt: int) -> str:
    return f"{PAPER_PROMPTS[prompt]}:\n\n{text}"


def scene_question(row: Row, text: str) -> str:
    topic = ", ".join(part[:200] for part in (row.title, row.heading) if part)
    return f"Topic: {topic}\nText: {text}\nWhat does a picture for this text show? Name one concrete thing and its setting."


def scene_examples() -> chat.Examples:
    return [
        (scene_question(Row("", "", title, heading), text), scene) for title, heading, text, scene in SCENE_EXAMPLES
    ]


def answer(llm: Chat, questions: list[list[int]]) -> list[str]:
    """Greedy, batched and cached. Padding goes on the left, so that every row's answer starts in the same column."""
    width, pad = max(map(len, questions)), llm.tokenizer.eos_token_id
    ids = torch.tensor([[pad] * (width - len(q)) + q for q in questions], device=llm.lm.device)
    mask = torch.tensor([[0] * (width - len(q)) + [1] * len(q) for q in questions], device=llm.lm.device)
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}  # whatever the model's own defaults are
    out = llm.lm.generate(ids, attention_mask=mask, max_new_tokens=ANSWER_TOKENS, pad_token_id=pad, **greedy)
    return [one_sentence(text) for text in llm.tokenizer.batch_decode(out[:, width:], skip_special_tokens=True)]


def describe(llm: Chat, rows: list[Row], options: Options) -> list[dict[str, Any]]:
    """A caption for each row, and whether its text was cut."""
    scene = options.method == "scene"
    window = min(options.max_tokens or 2048, llm.lm.config.max_position_embeddings - ANSWER_TOKENS)

    def encode(row: Row, text: str) -> list[int]:
        if scene:
            return llm.encode(scene_question(row, text), scene_examples())
        return llm.encode(zero_shot_question(row, text, options.prompt), [])

    def parts(row: Row, text: str) -> list[str]:
        room = window - len(encode(row, "")) - 4  # tokens may merge differently at the seams
        if room < (3 * ANSWER_TOKENS if scene else 1):
            raise Refusal(f"a window of {window} tokens is too small for --method {options.method}; raise --max-tokens")
        return llm.split(text, room)

    texts = [parts(row, row.text) for row in rows]
    for i, row in enumerate(rows):
        # The paper cuts a long text. scene reads each part, and then reads its own notes on them.
        while scene and len(texts[i]) > 1:
            texts[i] = parts(row, " ".join(answer(llm, [encode(row, part)])[0] for part in texts[i]))
    answers = answer(llm, [encode(row, text[0]) for row, text in zip(rows, texts, strict=True)])
    return [{"caption": caption, "cut": len(text) > 1} for caption, text in zip(answers, texts, strict=True)]


def captions(rows: list[Row], source: sources.Source, options: Options, easel: Easel) -> list[str]:
    """Ask the LLM about the rows that it has not yet been asked about."""
    wording = (SCENE_EXAMPLES, scene_question(Row("", ""), "")) if options.method == "scene" else options.prompt
    asked = (source.revision, wording, options.llm_format, options.max_tokens, options.precision)
    keys = [digest(asked, row.title, row.heading, row.text) for row in rows]
    journal = Journal(options.out / ".captions")
    if todo := sorted(journal.missing(keys, shared_out=True), key=lambda i: -len(rows[i].text)):  # little padding
        llm = Chat(source, options.llm_format, easel.device, easel.dtype)
        for batch in batches(todo, easel.batch_size, "captions"):
            described = describe(llm, [rows[i] for i in batch], options)
            journal.add({keys[i]: result for i, result in zip(batch, described, strict=True)})
        del llm
    easel.processes.wait_for_everyone()
    journal.reload()
    results = [journal[key] for key in keys]
    cut, empty = sum(result["cut"] for result in results), sum(not result["caption"] for result in results)
    say(f"{len(rows)} captions; {cut} texts cut at the LLM's limit; {empty} empty answers replaced by the text's start")
    return [r["caption"] or " ".join(row.text.split()[:30]) for row, r in zip(rows, results, strict=True)]


@torch.no_grad()
def imagine(
    model: gill.GILL, source: sources.Source, jobs: list[Job], max_tokens: int, easel: Easel
) -> dict[str, Tensor]:
    """GILL's stand-in for the text encoder's states, by row id."""
    states, cuts = {}, 0
    if jobs:
        tokenizer, lm = load.tokenizer(source), load.pretrained(source, "AutoModel", easel.device, easel.dtype)
        model.to(easel.device)
        for batch in batches(sorted(jobs, key=lambda job: -len(job.prompt)), easel.batch_size, "reading"):
            ids, cut = gill.tokenise(tokenizer, lm, [job.prompt for job in batch], max_tokens)
            output = model(gill.img_hidden(lm, model.img, ids))  # (rows, 77, 768) for Stable Diffusion 1.5
            states |= {job.id: row for job, row in zip(batch, output.cpu(), strict=True)}
            cuts += sum(cut)
    say(f"{sum(gather_object([cuts]))} of the texts read now were cut before the [IMG] tokens")
    return states


def draw(states: dict[str, Tensor], pipeline: Any, jobs: list[Job], seeds: list[int], sampling: dict[str, Any]) -> Any:
    """render.py explains this call. GILL enters it after the text encoder, and all else is the same."""
    condition: dict[str, Any] = {"prompt": [job.prompt for job in jobs]}
    if states:
        condition = {"prompt_embeds": torch.stack([states[job.id] for job in jobs]).to(pipeline.device)}
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return pipeline(**condition, generator=generators, output_type="np", **sampling)


def from_words(rows: list[Row], options: Options, models: sets.ModelSet) -> None:
    given = {row.id: row.text for row in read_rows(options.prompts, need=["text"])} if options.prompts else {}
    if unknown := sorted(given.keys() - {row.id for row in rows}):
        raise Refusal(f"{options.prompts}: id {unknown[0]!r} is not in {options.rows}")
    easel = Easel(options, models)
    llm = sources.find(options.llm or models.llm, "--llm") if options.method in ("zero-shot", "scene") else None
    record = begin(rows, options, models, easel, llm, [(row.title, row.heading, row.references) for row in rows], given)

    rest = [row for row in rows if row.id not in given]
    if llm:
        written = captions(rest, llm, options, easel)
        hardware.release()  # the LLM and the renderer are never in memory together
    elif options.method == "caption":
        written = [row.references[0] for row in rest]
    else:
        written = [row.title if options.method == "title" else row.text for row in rest]
    prompts = {row.id: prompt for row, prompt in zip(rest, written, strict=True)} | given
    style = f"{options.style}, " if options.style else ""  # first, where no encoder cuts it off
    jobs = [Job(row.id, style + prompts[row.id], given.get(row.id, gill.paragraph(row, True))) for row in rows]
    easel.fill(todo := easel.missing(jobs), functools.partial(draw, {}))
    easel.finish(jobs, len(todo), record)


def from_gill(rows: list[Row], options: Options, path: Path, prepared: records.Record) -> None:
    model, trained = gill.read(path)
    models = sets.choose(options.models, trained, prepared)
    options.renderer = options.renderer or trained.get("models", {}).get("renderer", {}).get("name")
    easel, llm = Easel(options, models), gill.find_llm(path, model, trained, options.llm)
    encoder = load.text_encoder(easel.renderer, torch.device("cpu"))
    gill.must_fit(path, model, trained, easel.renderer.name, encoder.shape, encoder.fingerprint())
    max_tokens = options.max_tokens or trained.get("max_tokens", 2048)
    origin = digest(file_digest(path), llm.revision, max_tokens)
    texts = [gill.paragraph(row, trained.get("reads_title", False)) for row in rows]
    jobs = [Job(row.id, text, gill.paragraph(row, True), origin) for row, text in zip(rows, texts, strict=True)]
    record = begin(rows, options, models, easel, llm, origin, texts)
    record["run"]["name"] += f", {path.name}"
    record["run"] |= {"checkpoint": origin, "released": not trained, "curves": trained.get("curves")}

    states = imagine(model, llm, todo := easel.missing(jobs), max_tokens, easel)
    hardware.release()
    easel.fill(todo, functools.partial(draw, states))
    easel.finish(jobs, len(todo), record)


def begin(
    rows: list[Row], options: Options, models: sets.ModelSet, easel: Easel, llm: sources.Source | None, *inputs: Any
) -> records.Record:
    used = easel.models | ({"llm": llm.noted} if llm else {})
    easel.begin(record := records.new("wit_images", options, models.name, used, rows, *inputs))
    name = [options.method, Path(llm.name).name if llm else "", f"best of {easel.best_of}" * (easel.best_of > 1)]
    return record | {"run": {"name": ", ".join(filter(None, name)), "seed": options.seed}}


def main(options: Options) -> None:
    if (options.method == "gill") != bool(options.gill):
        raise Refusal("--method gill and --gill CHECKPOINT go together")
    if options.gill and (options.style or options.prompts):
        raise Refusal("--style and --prompts need a method that writes a prompt, and gill does not")
    rows = read_rows(options.rows, need=[{"caption": "references", "title": "title"}.get(options.method, "text")])
    records.claim(options.out, "wit_images", folder=True)
    prepared = records.read(options.rows, "prepare", optional=True)
    if options.gill:
        from_gill(rows, options, options.gill, prepared)
    else:
        from_words(rows, options, sets.choose(options.models, prepared))


if __name__ == "__main__":
    cli.run(Options, main, shares_work=True)

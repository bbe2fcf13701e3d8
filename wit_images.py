"""Draw a picture for each long text (Mitra et al., section 3).

Stable Diffusion reads 77 tokens and wants a description; a paragraph is longer and describes nothing. Each method
bridges that gap in its own way:

    zero-shot   text --LLM--> caption --renderer--> picture       the paper's prompt, which asks for a summary
    scene       the same, but asking for something that can be drawn (ours: mindseye/scene.py)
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

from mindseye import chat, cli, gill, hardware, load, records, scene, sets, sources
from mindseye.chat import Chat, one_sentence
from mindseye.cli import Refusal, say
from mindseye.drawing import Easel, Job
from mindseye.files import digest, file_digest
from mindseye.journal import Journal, batches
from mindseye.judges import TextStates
from mindseye.rows import Row, read_rows
from mindseye.sources import Source

import torch
from accelerate.utils import gather_object
from torch import Tensor
from tyro.conf import Positional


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
    sbert: str | None = None
    """For scene: the sentence encoder that chooses among the LLM's candidates."""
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


def answer(llm: Chat, questions: list[list[int]]) -> list[str]:
    """Greedy, batched and cached."""
    ids, mask = llm.padded(questions)
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}  # whatever the model's own defaults are
    out = llm.lm.generate(ids, attention_mask=mask, max_new_tokens=ANSWER_TOKENS, pad_token_id=llm.pad, **greedy)
    return [one_sentence(text) for text in llm.tokenizer.batch_decode(out[:, ids.shape[1] :], skip_special_tokens=True)]


def zero_shot(llm: Chat, rows: list[Row], window: int, prompt: int) -> list[tuple[str, bool]]:
    """A caption for each row, and whether its text was cut to fit the window."""
    instruction = f"{PAPER_PROMPTS[prompt]}:\n\n"
    parts = [llm.split(row.text, window, llm.encode(instruction)) for row in rows]
    answers = answer(llm, [llm.encode(instruction + text[0]) for text in parts])
    return [(caption, len(text) > 1) for caption, text in zip(answers, parts, strict=True)]


def scenes(llm: Chat, sbert: TextStates, rows: list[Row], window: int) -> list[tuple[str, bool]]:
    """Nothing is cut: a long text is read in parts, and then the notes on its parts are read."""
    texts = []
    for row in rows:
        text = row.text
        while len(parts := llm.split(text, window, scene.encode(llm, row, ""))) > 1:
            text = ". ".join(note for part in parts for note in scene.candidates(llm, [row], [part])[0][:2])
        texts.append(text)
    return [(prompt, False) for prompt in scene.scenes(llm, sbert, rows, texts)]


def captions(rows: list[Row], used: dict[str, Source], options: Options, easel: Easel) -> list[str]:
    """Ask the LLM about the rows that it has not yet been asked about."""
    wording = file_digest(Path(scene.__file__)) if options.method == "scene" else PAPER_PROMPTS[options.prompt]
    revisions = [model.revision for model in used.values()]
    asked = revisions, wording, options.llm_format, options.max_tokens, options.precision
    keys = [digest(asked, row.title, row.heading, row.text) for row in rows]
    journal = Journal(options.out / ".captions")
    if todo := sorted(journal.missing(keys, shared_out=True), key=lambda i: -len(rows[i].text)):  # little padding
        llm = Chat(used["llm"], options.llm_format, easel.device, easel.dtype)
        sbert = TextStates(used["sbert"], easel.device, for_bertscore=False) if "sbert" in used else None
        window = min(options.max_tokens or 2048, llm.lm.config.max_position_embeddings - ANSWER_TOKENS)
        for batch in batches(todo, easel.batch_size, "captions"):
            some = [rows[i] for i in batch]
            results = scenes(llm, sbert, some, window) if sbert else zero_shot(llm, some, window, options.prompt)
            journal.add({keys[i]: result for i, result in zip(batch, results, strict=True)})
    easel.processes.wait_for_everyone()
    journal.reload()
    written, cut = [journal[key][0] for key in keys], sum(journal[key][1] for key in keys)
    say(f"{len(rows)} captions; {cut} texts cut at the LLM's limit; {written.count('')} empty answers")
    return [caption or " ".join(row.text.split()[:30]) for row, caption in zip(rows, written, strict=True)]


@torch.no_grad()
def imagine(model: gill.GILL, source: Source, jobs: list[Job], max_tokens: int, easel: Easel) -> dict[str, Tensor]:
    """GILL's stand-in for the text encoder's states, by row id."""
    states, cuts = dict[str, Tensor](), 0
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
    used = {"llm": sources.find(options.llm or models.llm, "--llm")} if options.method in ("zero-shot", "scene") else {}
    if options.method == "scene":
        used["sbert"] = sources.find(options.sbert or models.sbert, "--sbert")
    record = begin(
        rows, options, models, easel, used, [(row.title, row.heading, row.references) for row in rows], given
    )

    rest = [row for row in rows if row.id not in given]
    if used:
        written = captions(rest, used, options, easel)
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
    record = begin(rows, options, models, easel, {"llm": llm}, origin, texts)
    record["run"]["name"] += f", {path.name}"
    record["run"] |= {"released": not trained, "curves": trained.get("curves")}

    states = imagine(model, llm, todo := easel.missing(jobs), max_tokens, easel)
    hardware.release()
    easel.fill(todo, functools.partial(draw, states))
    easel.finish(jobs, len(todo), record)


def begin(
    rows: list[Row], options: Options, models: sets.ModelSet, easel: Easel, used: dict[str, Source], *inputs: Any
) -> records.Record:
    noted = easel.models | {role: model.noted for role, model in used.items()}
    easel.begin(record := records.new("wit_images", options, models.name, noted, rows, *inputs))
    llm, best_of = Path(used["llm"].name).name if used else "", f"best of {easel.best_of}" if easel.clip else ""
    return record | {"run": {"name": ", ".join(filter(None, [options.method, llm, best_of])), "seed": options.seed}}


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

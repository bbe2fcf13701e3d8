"""See what a trained model imagines for a sentence of yours, and what it then writes.

It runs the three stages that a test row goes through, with the models that the training pictures were made with:

    render.py (or retrieve.py)  ->  features.py  ->  generate.py

    python imagine.py "The keeper climbed the tower and lit the lamp." --model model/

Reads a folder from finetune.py. Prints the text, and writes index.html, which shows it beside the picture, in --out.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from mindseye.console import Refusal, say
from mindseye.formats import records
from mindseye.formats.files import relative, write_lines, write_text
from mindseye.formats.folders import Entry, read_index
from mindseye.formats.rows import read_rows
from mindseye.pages import contact_sheet
from mindseye.stage import cli
from mindseye.stage import options as flag

from tyro.conf import Positional


@dataclass(frozen=True)
class Options:
    sentence: Positional[str]
    """The context, in quotes."""
    model: Path
    """A folder from finetune.py."""
    out: Path = Path("out/imagined")
    """The folder for the picture, the text and the page."""
    renderer: flag.ModelName | None = None
    """A diffusers pipeline by hub name or folder, or ofa. Default: the one that drew the training pictures."""
    photos: Path | None = None
    """Find the picture in this folder of photographs instead of drawing it."""
    seed: flag.Seed = 0
    """Another seed imagines another picture."""
    device: flag.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""
    keep: flag.Keep = False
    again: flag.Again = False


def main(options: Options) -> None:
    flag.check_ranges(options)
    if not options.sentence.strip():
        raise Refusal("the sentence is empty")
    trained, out = records.read(options.model, records.Finetuned), options.out
    if "clip" in trained.models and trained.run.retrieved and not (options.photos or options.renderer):
        raise Refusal(f"{options.model}: trained on retrieved photographs; give --photos, or a --renderer")
    if trained.models.get("clip") == records.UNKNOWN:
        raise Refusal(f"{options.model}: trained on an array of your own, so no encoder here can make its features")
    records.claim(out, "imagine", folder=True)
    out.mkdir(parents=True, exist_ok=True)
    records.write(out, records.Record(stage="imagine", complete=True))
    rows, pictures, features, texts = (out / name for name in ("row.jsonl", "picture", "features.npy", "text.jsonl"))
    write_lines(rows, [{"text": options.sentence}])

    def run(script: str, source: Path, *flags: str) -> None:
        keep = "--keep" if options.keep else "--no-keep"
        again = "--again" if options.again else "--no-again"
        cli.run_within(script, [str(source.absolute()), *flags, f"--device={options.device}", keep, again])

    shown, with_picture = Entry("1", "", None, status="this model reads text only"), []
    if "clip" in trained.models:
        preset, clip = f"--models={trained.model_set}", f"--clip={trained.models['clip'].name}"
        if options.photos:
            pictures = out / "photograph"
            run("retrieve", rows, preset, clip, f"--photos={options.photos}", f"--out={pictures}")
        else:
            renderer = options.renderer or trained.run.drawn_by
            flags = [f"--renderer={renderer}"] if renderer else []
            run("render", rows, preset, *flags, f"--seed={options.seed}", f"--out={pictures}")
        run("features", pictures, clip, f"--out={features}")
        shown = replace(shown, file=relative(pictures / str(read_index(pictures)[0].file), out))
        with_picture = [f"--features={features}"]
    run("generate", rows, f"--model={options.model}", *with_picture, f"--out={texts}")

    text = read_rows(texts)[0].text
    write_text(out / "index.html", contact_sheet([replace(shown, id=options.sentence, prompt=text)]))
    say(f"\n{options.sentence}\n  -> {text}")
    say(f"It imagined {out / shown.file}; {out / 'index.html'} shows both." if shown.file else f"({shown.status})")


if __name__ == "__main__":
    cli.run(Options, main)

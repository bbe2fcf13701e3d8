"""Redraw the tutorials' figures in docs/figures, from real runs.

    python tools/figures.py --mapper mapper.pt

It first runs the tutorials' own commands, which do only what is missing. The mapper is the study's, which was
pretrained on real photographs (docs/study/README.md); without it, that figure is left as it is.
"""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pretrain_mapper
import render
import report
from mindseye.formats import records
from mindseye.formats.folders import read_index
from mindseye.formats.rows import read_rows
from mindseye.formats.runs import common_ids, grouped, read_runs
from mindseye.models import load, sources
from mindseye.models.hardware import CPU
from mindseye.networks.clip import Clip
from mindseye.networks.decoder import load_writer
from mindseye.networks.inlg import Visual, Writer
from mindseye.stage.cli import run_script

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image, ImageDraw, ImageFont, ImageOps

ROOT = Path(__file__).resolve().parent.parent
FIGURES = ROOT / "docs/figures"
FONT = ImageFont.load_default(14)
Cell = tuple[str, Image.Image, str]  # a heading, a picture, and the words under it
STUDY = {"words": "A caption from two of its words", "commongen": "CommonGen, three seeds"}
RUNGS = {  # a run's name -> its label and colour
    "text only": ("Text alone", "#555"),
    "shuffled pictures": ("iNLG with another row's picture", "#555"),
    "prefix only": ("A retrieved picture, as a prefix only", "#1f6fb2"),
    "prefix + contrastive": ("iNLG with a retrieved picture", "#1f6fb2"),
    "own pictures": ("iNLG with the row's own photograph", "#2b8a3e"),
}


@dataclass(frozen=True)
class Options:
    mapper: Path | None = None
    """From pretrain_mapper.py, on captioned photographs, with a frozen language model."""
    commands: bool = True
    """--no-commands takes what they wrote in out/ as it is."""


def sheet(name: str, rows: list[list[Cell]], side: int = 112, lines: int = 0, top: str = "") -> None:
    """Rows of pictures, with room for `lines` of words under each."""
    width, height = side + 20, side + 34 + 17 * lines
    columns = max(map(len, rows))
    heading = textwrap.wrap(top, columns * width // 7)
    start = 18 * len(heading) + 8
    figure = Image.new("RGB", (columns * width + 10, start + len(rows) * height), "white")
    pen = ImageDraw.Draw(figure)
    pen.multiline_text((10, 4), "\n".join(heading), "black", FONT)
    for i, row in enumerate(rows):
        for j, (title, picture, words) in enumerate(row):
            x, y = 10 + j * width, start + i * height
            pen.text((x, y + 4), title, "black", FONT)
            figure.paste(ImageOps.fit(picture.convert("RGB"), (side, side)), (x, y + 24))
            under = textwrap.wrap(words, width // 7, max_lines=lines or None, placeholder=" ...")
            pen.multiline_text((x, y + side + 28), "\n".join(under), "#555", FONT, spacing=3)
    figure.save(FIGURES / f"{name}.png", optimize=True)


@torch.inference_mode()
def denoising() -> None:
    pipeline = load.pipeline(sources.find_renderer("pocket:diffusion"), CPU)

    def steps(w: float) -> list[Image.Image]:
        generators = [torch.Generator().manual_seed(0)]
        noise = render.starting_noise(pipeline, generators, {})
        codes = [noise, *render.denoise(pipeline, ["Lava pours from the crater."], noise, 8, w, generators)]
        return [Image.fromarray((255 * render.to_pixels(pipeline, z).images[0]).astype(np.uint8)) for z in codes]

    by_step = [(f"step {i}" if i else "noise", picture, "") for i, picture in enumerate(steps(1.5))]
    sheet("denoising", [by_step, [(f"w = {w}", steps(w)[-1], "") for w in (1, 1.5, 2, 3, 5, 7.5, 15)]], side=80)


@torch.no_grad()
def switch(runs: Path) -> None:
    """The cosines between eight test rows' texts and their pictures, without the contrastive loss and with it."""
    rows = read_rows(runs / "data/test.jsonl")[1::10]
    v = torch.tensor(np.load(runs / "test.npy")[1::10])
    tables = {}
    for title, name in (("Prefix only", "prefix-41"), ("Prefix + contrastive", "contrastive-41")):
        writer = load_writer(sources.find(str((runs / name).resolve())), CPU)
        _, _, t = writer(writer.examples(rows, 100, 100), v)
        tables[title] = (F.normalize(t) @ F.normalize(v).T).numpy()

    pictures = [
        Image.open(runs / "test.pictures" / str(entry.file)) for entry in read_index(runs / "test.pictures")[1::10]
    ]
    endings = [row.references[0] for row in rows]
    figure = Image.new("RGB", (900, 410), "white")
    pen = ImageDraw.Draw(figure)
    for left, (title, table) in zip((140, 530), tables.items(), strict=True):
        pen.text((left, 4), title, "black", FONT)
        for i, picture in enumerate(pictures):
            figure.paste(picture.resize((36, 36)), (left + 44 * i + 4, 26))
            pen.text((134, 87 + 42 * i), "... " + endings[i].partition("look at ")[2], "black", FONT, anchor="rm")
            for j, value in enumerate(table[i]):
                shade = int(255 * (1 - np.clip(value, 0, 1)))
                box = (left + 44 * j, 66 + 42 * i, left + 44 * j + 42, 106 + 42 * i)
                pen.rectangle(box, (shade, (shade + 255) // 2, 255), "black" if i == j else "#ddd")
                pen.text((box[0] + 21, box[1] + 20), f"{value:.2f}", "black", FONT, anchor="mm")
    figure.save(FIGURES / "switch.png", optimize=True)


def curves(name: str, by_label: dict[str, list[list[float]]], switch: int | None = None) -> None:
    """All on one pair of axes."""
    figure = Image.new("RGB", (720, 270), "white")
    pen = ImageDraw.Draw(figure)
    epochs, most = (max(point[axis] for curve in by_label.values() for point in curve) for axis in (0, 1))

    def at(epoch: float, loss: float) -> tuple[float, float]:
        return 45 + 440 * epoch / epochs, 235 - 220 * loss / most

    pen.line([at(0, most), at(0, 0), at(epochs, 0)], "#999")
    for loss in (0, most / 2, most):
        pen.text((40, at(0, loss)[1]), f"{loss:.1f}", "black", FONT, anchor="rm")
    for epoch in range(round(epochs) + 1):
        pen.text((at(epoch, 0)[0], 240), str(epoch) if epoch else "epochs: 0", "black", FONT, anchor="ma")
    if switch is not None:
        pen.line([at(switch, 0), at(switch, most)], "#999")
        pen.text(at(switch + 0.05, most), "the switch", "#555", FONT)
    for i, ((label, curve), colour) in enumerate(
        zip(by_label.items(), ("#1f6fb2", "#2b8a3e", "#7b4fa3", "#c8501e"), strict=False)
    ):
        pen.line([at(*point) for point in curve], colour, 2)
        pen.text((505, 20 + 22 * i), label, colour, FONT)
    figure.save(FIGURES / f"{name}.png", optimize=True)


def losses(inlg: Path, wit: Path) -> None:
    names = ("text", "shuffled", "prefix", "contrastive")
    runs = [records.read(inlg / f"{name}-41", records.Finetuned).run for name in names]
    by_label = {f"val_loss: {run.name}": (run.curves or {})["val_loss"] for run in runs}
    by_label["val_loss: shuffled pictures"] = (runs[1].curves or {})["val_loss_shuffled"]  # as that run is tested
    curves("inlg-losses", by_label, runs[-1].switch)
    gill = records.read(wit / "on-paragraphs-default.pt", records.TrainedGill)
    ends = gill.curves["val_l2"][-1][0]
    curves("gill-losses", gill.curves | {"val_l2_of_mean": [[0, gill.val_l2_of_mean], [ends, gill.val_l2_of_mean]]})


def ladder() -> None:
    """Each of the study's runs against text alone. It is drawn at twice its size, to be sharp in the README."""
    figure, font = Image.new("RGB", (1640, 900), "white"), ImageFont.load_default(28)
    pen, y = ImageDraw.Draw(figure), 30

    def x(gain: float) -> float:
        return 1190 + 1900 * gain

    for task, title in STUDY.items():
        runs = read_runs(sorted((ROOT / "docs/study" / task).glob("*.scores.json")))
        groups, ids = {group.name.partition(",")[0]: group for group in grouped(runs)}, common_ids(runs)
        pen.text((20, y), title, "black", font, anchor="lm", stroke_width=0.5)
        pen.text((660, y), "CIDEr", "#555", font, anchor="rm")
        pen.text((x(0), y), "minus text alone, with the 95% interval", "#555", font, anchor="mm")
        for name in filter(groups.__contains__, RUNGS):
            y += 54
            label, colour = RUNGS[name]
            pen.text((50, y), label, colour, font, anchor="lm")
            pen.text((660, y), f"{report.estimate(groups[name], 'cider', ids).mean:.3f}", colour, font, anchor="rm")
            pen.line([(x(0), y - 27), (x(0), y + 27)], "#bbb", 2)
            gain = report.paired_difference(groups[name], groups["text only"], "cider", ids)
            assert gain.mean is not None and gain.interval
            pen.line([(x(end), y) for end in gain.interval], colour, 4)
            pen.circle((x(gain.mean), y), 9, colour)
        for tick in (-0.2, -0.1, 0, 0.1, 0.2):
            pen.text((x(tick), y + 50), f"{tick:+}" if tick else "0", "#555", font, anchor="mm")
        y += 130
    figure.crop((0, 0, figure.width, y - 50)).save(FIGURES / "ladder.png", optimize=True)


def methods(runs: Path) -> None:
    folders = {"caption": "caption", "truncate": "truncate", "zero-shot": "zero-shot-default"}
    folders |= {"scene": "scene", "gill": "gill-tuned-default"}
    row = read_rows(runs / "data/test.jsonl")[0]
    cells = [("the real picture", Image.open(str(row.image)), "")]
    for method, folder in folders.items():
        entry = read_index(runs / folder)[0]
        cells.append(
            (method, Image.open(runs / folder / str(entry.file)), "(no words)" if method == "gill" else entry.prompt)
        )  # type: ignore[arg-type]
    sheet("methods", [cells], lines=6, top=f"Title: {row.title}. Text: {row.text}")  # type: ignore[list-item]


@torch.no_grad()
def captions(mapper: Path) -> None:
    models = records.read(mapper, records.Pretrained).models
    clip, writer = Clip(models["clip"].name), Writer(models["lm"].name)
    writer.visual = Visual.read(mapper)
    names = ["astronaut", "camera", "cat", "coffee", "rocket"]
    photographs = [Image.open(ROOT / f"examples/photos/{name}.jpg").convert("RGB") for name in names]
    v = clip.pixels(torch.stack([clip.preprocess(photograph) for photograph in photographs]))
    said = [pretrain_mapper.caption(writer.eval(), one[None]) for one in v]
    sheet("captions", [[("", picture, words) for picture, words in zip(photographs, said, strict=True)]], 150, lines=4)


def main(options: Options) -> None:
    FIGURES.mkdir(exist_ok=True)
    wit, inlg = Path("out/wit"), Path("out/activitynet")
    for page in sorted(ROOT.glob("docs/tutorial-*.md")) if options.commands else ():
        lesson = page.read_text().partition("## Exercises")[0]
        commands = re.findall(r"(?m)^python (\w+)\.py (.*)", lesson.replace("\\\n", ""))
        for script, arguments in commands:
            if "out/own" not in arguments:  # those need a table of the reader's
                run_script(script, shlex.split(arguments))
    denoising()
    switch(inlg)
    losses(inlg, wit)
    methods(wit)
    ladder()
    if options.mapper:
        captions(options.mapper)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))

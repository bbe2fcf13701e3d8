"""Bring a data set from its published form to rows: an id, a text, references and perhaps an image.

    SET          SOURCE                          text                          references
    activitynet  HellaSwag's .jsonl              the context                   the true ending
    rocstories   the .csv                        title and first sentence      sentences 2 to 5
    commongen    the .jsonl                      the concepts                  all their sentences
    coco         captions_*.json, and --images   (none)                        a picture's captions
    vist         *.story-in-sequence.json, too   (none)                        a picture's sentences
    wit          the .tsv.gz shards of a split   the section or the page       the caption
    table        your own CSV, TSV or .jsonl     --text-column                 --reference-column
    pocket       a task, or wit                  small data of our own, written to a folder

    python prepare.py rocstories stories.csv --fraction 0.01 --seed 41 --out train.jsonl
    python prepare.py pocket rocstories --out data/

Writes rows (.jsonl), and says what it kept and what it dropped.
"""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from mindseye.console import Refusal, say
from mindseye.datasets import readers, wikimedia, wit
from mindseye.datasets.output import corrected_by_hand, held_path, is_kept, save_rows, write_rows
from mindseye.datasets.readers import Dropped, Found
from mindseye.datasets.splits import few_shot, held_out
from mindseye.formats import records
from mindseye.formats.files import locked
from mindseye.formats.rows import Row, to_rows
from mindseye.pocket import data as pocket_data
from mindseye.stage import cli
from mindseye.stage import options as flag
from mindseye.stage.stage import Stage

from tyro.conf import Positional

Split = tuple[Iterable[Row], Iterable[Row] | None]  # the rows, and those held out


def read(options: Options, dropped: Dropped) -> Found:
    path = options.source[0]
    if options.set == "table":
        return readers.table(path, dropped, options.text_column, options.reference_column)
    if options.images:
        return readers.captioned(options.set, path, options.images, dropped)
    by_set = {"activitynet": readers.activitynet, "rocstories": readers.rocstories, "commongen": readers.commongen}
    return by_set[options.set](path, dropped)


def from_file(options: Options, dropped: Dropped) -> Split:
    found = list(read(options, dropped))
    rows = to_rows(found, options.images or options.source[0].parent)
    unchecked = rows if options.set == "table" else []  # the other readers have looked for their pictures
    if lost := [row.image for row in unchecked if row.image and not os.path.isfile(row.image)]:
        say(f"{len(lost):,} rows name a picture that is not there, such as {lost[0]}; --images gives their folder")
    held: set[str] = set()
    if options.hold_out:
        held = held_out(rows, [fields.get("family", "") for _, fields in found], options.hold_out)
    rest = [row for row in rows if row.id not in held]
    kept = few_shot(rest, options.fraction, options.seed)
    dropped["outside --fraction"] = len(rest) - len(kept)
    return kept, [row for row in rows if row.id in held] if held else None


def from_shards(options: Options, dropped: Dropped) -> Split:
    cache = options.out.parent / ".wikimedia"
    client = wikimedia.Wikimedia(options.contact or "", cache, options.wikipedia, options.wikidata, options.mirror)

    def drawable(entries: Iterable[wit.Entry]) -> Iterable[wit.Entry]:
        return wit.of_drawable_types(entries, client, dropped) if options.instance_filter else entries

    def as_rows(entries: Iterable[wit.Entry]) -> Iterable[Row]:
        if options.download:
            return wit.with_pictures(entries, client, options.out.with_suffix(".images"), dropped)
        return (entry.row for entry in entries)

    entries: Iterable[wit.Entry] = wit.entries(options.source, dropped)
    if not options.hold_out:  # sampling first saves look-ups
        sample = drawable(wit.sampled(entries, options.fraction, options.seed, dropped))
        return as_rows(wit.first(sample, options.limit and math.ceil(options.limit * options.fraction))), None
    entries = list(wit.first(drawable(entries), options.limit))
    pictures = [entry.image_url.partition("//")[2] for entry in entries]
    held = held_out([entry.row for entry in entries], pictures, options.hold_out)
    rest = wit.sampled(
        (entry for entry in entries if entry.row.id not in held), options.fraction, options.seed, dropped
    )
    return as_rows(rest), as_rows(entry for entry in entries if entry.row.id in held)


def pocket(options: Options, stage: Stage) -> None:
    task, preset = str(options.source[0]), stage.model_set
    if task not in pocket_data.TASKS:
        raise Refusal(f"{task}: no such task; choose from {', '.join(pocket_data.TASKS)}")

    def write(draft: Path) -> None:
        for name, rows in pocket_data.make(task, draft, options.out).items():
            file = draft / f"{name}.jsonl"
            record, _ = write_rows(file, options.out / file.name, rows, stage, preset, name)
            records.write(
                file, replace(record, complete=True, bytes=records.size(file, []), content=records.content(file, []))
            )
            say(f"{options.out / file.name}: {len(rows)} rows")

    stage.save(records.Prepared(model_set=preset), write)


@dataclass(frozen=True)
class Options:
    set: Positional[Literal["wit", "coco", "vist", "activitynet", "rocstories", "commongen", "table", "pocket"]]
    """See above."""
    source: Positional[list[Path]]
    """The published file; for wit, one or more shards; for pocket, the task."""
    out: Path
    """The rows (.jsonl); for pocket, a folder."""
    images: Path | None = None
    """The folder of photographs, for coco and vist. For table, the default is the table's own folder."""
    text_column: str | None = None
    """For table: the column that is the text. Default: text. Columns id, title, heading and image are used too."""
    reference_column: str | None = None
    """For table: the column that a model should learn to write. Default: caption, or references."""
    fraction: flag.Fraction = 1.0
    """Keep this share of the rows. iNLG's few-shot runs keep 0.01."""
    seed: flag.Seed = 41
    """Decides which rows --fraction keeps."""
    hold_out: flag.Count | None = None
    """First set up to this many rows aside in STEM.held.jsonl: the same for any seed, and unlike the rest."""
    models: flag.PresetName | None = None
    """A preset of models for the later stages to use."""
    limit: flag.Count | None = None
    """For wit: stop reading once this many rows have passed the filters. --fraction keeps its share of them."""
    instance_filter: bool = True
    """For wit: drop people, cities, films and the paper's other types, by asking Wikipedia and Wikidata."""
    download: bool = True
    """For wit: fetch the reference pictures into STEM.images/. Only test rows need them."""
    contact: flag.Private[str] | None = None
    """For wit: your e-mail address or web page. Wikimedia wants one in every request."""
    mirror: flag.Private[str] | None = None
    """For wit: a mirror of upload.wikimedia.org to fetch pictures from."""
    wikipedia: flag.Speed[str] = wikimedia.WIKIPEDIA
    """For wit: English Wikipedia's API."""
    wikidata: flag.Speed[str] = wikimedia.WIKIDATA
    """For wit: Wikidata's API."""
    keep: flag.Keep = False
    again: flag.Again = False

    def __post_init__(self) -> None:
        if not self.source or (len(self.source) > 1 and self.set != "wit"):
            raise Refusal(f"prepare.py {self.set} takes one SOURCE{' or more' if self.set == 'wit' else ''}")
        if (self.text_column or self.reference_column) and self.set != "table":
            raise Refusal("--text-column and --reference-column are for prepare.py table")
        if (self.set in ("coco", "vist")) != bool(self.images) and self.set != "table":
            raise Refusal("--images, the folder of photographs, goes with coco and vist, which need it, and with table")
        if self.images and not self.images.is_dir():
            raise Refusal(f"{self.images}: no such folder")
        if self.limit and self.set != "wit":
            raise Refusal("--limit is for prepare.py wit; --fraction keeps a share of any set")
        if self.set == "pocket" and (self.hold_out or self.fraction < 1):
            raise Refusal("--hold-out and --fraction are not for prepare.py pocket, which writes its own splits")
        if self.set == "wit" and (self.instance_filter or self.download) and not self.contact:
            raise Refusal(
                "--contact: Wikimedia wants your e-mail address or web page (or --no-instance-filter --no-download)"
            )


def main(options: Options) -> None:
    flag.check_ranges(options)
    is_pocket = options.set == "pocket"
    if not is_pocket and {options.out.resolve(), held_path(options.out).resolve()} & {
        p.resolve() for p in options.source
    }:
        raise Refusal(f"{options.out}: is the source, or its held-out file is; choose another --out")
    with locked(options.out):
        stage = Stage(options, main, options.out, folder=is_pocket)
        stage.note("the source", str(options.source[0]) if is_pocket else options.source)
        stage.model_set = options.models or ("pocket" if is_pocket else None)
        stage.resolved(models=stage.model_set)
        if corrected_by_hand(stage) or is_kept(stage):
            return
        if is_pocket:
            return pocket(options, stage)
        dropped = Dropped()
        rows, held = from_shards(options, dropped) if options.set == "wit" else from_file(options, dropped)
        save_rows(stage, rows, held, dropped, options.models)


if __name__ == "__main__":
    cli.run(Options, main)

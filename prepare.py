"""Bring a data set from its published form to rows: an id, a text, references and perhaps an image.

    SET          SOURCE                          text                          references
    activitynet  HellaSwag's .jsonl              the context                   the true ending
    rocstories   the .csv                        title and first sentence      sentences 2 to 5
    commongen    the .jsonl                      the concepts                  all their sentences
    coco         captions_*.json, and --images   (none)                        a picture's captions
    vist         *.story-in-sequence.json, too   (none)                        a picture's sentences
    wit          the .tsv.gz shards of a split   the section or the page       the caption
    table        your own CSV, TSV or .jsonl     columns text, title, caption and image
    pocket       a task, or wit                  small data of our own, written to a folder

    python prepare.py rocstories stories.csv --fraction 0.01 --seed 41 --out train.jsonl
    python prepare.py pocket rocstories --out data/

Writes rows (.jsonl), and says what it kept and what it dropped.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mindseye import cli, records, wikimedia, wit
from mindseye.cli import Refusal, say
from mindseye.files import digest, file_digest, read_text, write_lines
from mindseye.pocket import data as pocket_data
from mindseye.rows import MAX_FILE_MEGABYTES, Row, read_objects, row_seed, to_rows
from mindseye.tables import read_table

from tyro.conf import Positional


@dataclass
class Options:
    set: Positional[Literal["wit", "coco", "vist", "activitynet", "rocstories", "commongen", "table", "pocket"]]
    """See above."""
    source: Positional[list[Path]]
    """The published file; for wit, one or more shards; for pocket, the task."""
    out: Path
    """The rows (.jsonl); for pocket, a folder."""
    images: Path | None = None
    """For coco and vist: the folder of photographs."""
    fraction: float = 1.0
    """Keep this share of the rows. iNLG's few-shot runs keep 0.01."""
    seed: int = 41
    """Decides which rows --fraction keeps."""
    hold_out: int | None = None
    """First set this many rows aside in STEM.held.jsonl, for any seed the same. A video or title is never split."""
    models: cli.SetName | None = None
    """A model set for the later stages to use."""
    instance_filter: bool = True
    """For wit: drop people, cities, films and the paper's other types, by asking Wikipedia and Wikidata."""
    download: bool = True
    """For wit: fetch the reference pictures into STEM.images/. Only test rows need them."""
    contact: str | None = None
    """For wit: your e-mail address or web page. Wikimedia wants one in every request."""
    mirror: str | None = None
    """For wit: a mirror of upload.wikimedia.org to fetch pictures from."""
    wikipedia: str = wikimedia.WIKIPEDIA
    """For wit: English Wikipedia's API."""
    wikidata: str = wikimedia.WIKIDATA
    """For wit: Wikidata's API."""


Dropped = Counter[str]


@contextmanager
def expecting(where: object, layout: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise Refusal(f"{where}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
        cause = f"no {error} field" if isinstance(error, KeyError) else "a value of another kind"
        raise Refusal(f"{where}: {cause}; expected {layout}") from None


def tidy(text: str) -> str:
    return " ".join(text.split())


def activitynet(path: Path, dropped: Dropped) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, item in read_objects(path):
        with expecting(where, "HellaSwag's rows"):
            if not item["source_id"].startswith("activitynet~"):
                dropped["not from ActivityNet"] += 1
            elif item.get("label") in (None, ""):
                dropped["no label, as in HellaSwag's test split"] += 1
            else:
                id, ending = f"{item['source_id']}#{item['ind']}", item["endings"][int(item["label"])]
                yield where, {"id": id, "text": tidy(item["ctx"]), "references": [tidy(ending)]}


def rocstories(path: Path, dropped: Dropped) -> Iterator[tuple[str, dict[str, Any]]]:
    columns = ["storyid", "storytitle", *(f"sentence{n}" for n in range(1, 6))]
    for where, cells in read_table(path, columns):
        id, title, first, *rest = (tidy(cells[name]) for name in columns)
        if first and all(rest):
            yield where, {"id": id, "text": f"{title}. {first}" if title else first, "references": [" ".join(rest)]}
        else:
            dropped["fewer than five sentences"] += 1


def commongen(path: Path, dropped: Dropped) -> Iterator[tuple[str, dict[str, Any]]]:
    sentences: dict[str, list[str]] = defaultdict(list)  # a concept set is scored against all its sentences
    for where, item in read_objects(path):
        with expecting(where, "CommonGen's rows"):
            scene = item.get("scene", [])  # the test split has none
            sentences[tidy(item["concept_set"])] += map(tidy, [scene] if isinstance(scene, str) else scene)
    for concepts, references in sentences.items():
        yield (
            str(path),
            {"id": concepts, "text": re.sub(r"_[NV]\b", "", concepts).replace("#", " "), "references": references},
        )


def table(path: Path, dropped: Dropped) -> Iterator[tuple[str, dict[str, Any]]]:
    lines: Iterable[tuple[str, dict[str, Any]]]
    lines = read_objects(path) if path.suffix.lower() in (".jsonl", ".json", ".ndjson") else read_table(path, ["text"])
    for where, item in lines:
        if item.get("text") == "" and not item.get("image"):
            dropped["no text and no image"] += 1
        else:
            yield where, {"references": item.get("caption")} | item


def captioned(kind: str, path: Path, images: Path, dropped: Dropped) -> list[Row]:
    """COCO and VIST: a row a photograph."""
    files = {file.stem: file for file in images.iterdir()}
    captions: dict[str, list[str]] = defaultdict(list)
    with expecting(path, "COCO's captions" if kind == "coco" else "VIST's story-in-sequence"):
        data = json.loads(read_text(path, MAX_FILE_MEGABYTES))
        if kind == "coco":
            stems = {str(image["id"]): Path(image["file_name"]).stem for image in data["images"]}
            pairs = [(note["image_id"], note["caption"]) for note in data["annotations"]]
        else:  # each annotation comes in a list of its own
            pairs = [
                (note["photo_flickr_id"], note.get("original_text") or note["text"]) for (note,) in data["annotations"]
            ]
            stems = {str(id): str(id) for id, _ in pairs}
        for id, caption in pairs:
            if caption.strip():
                captions[str(id)].append(tidy(caption))
    rows = [Row(id, "", references=texts, image=files.get(stems.get(id, ""))) for id, texts in captions.items()]
    dropped[f"photograph not in {images}"] += sum(not row.image for row in rows)
    return [row for row in rows if row.image]


def wit_rows(options: Options, dropped: Dropped) -> Iterator[Row]:
    def sampled(
        entries: Iterable[wit.Entry],
    ) -> Iterator[wit.Entry]:  # a stream has no length to take an exact share of
        for entry in entries:
            if row_seed(options.seed, entry.row.id) < options.fraction * 2**31:
                yield entry
            else:
                dropped["outside --fraction"] += 1

    if (options.instance_filter or options.download) and not options.contact:
        raise Refusal(
            "--contact: Wikimedia wants your e-mail address or web page (or use --no-instance-filter --no-download)"
        )
    contact, options.contact = options.contact or "", None  # records get passed around, so it stays out of them
    cache = options.out.parent / ".wikimedia"
    client = wikimedia.Wikimedia(contact, cache, options.wikipedia, options.wikidata, options.mirror)
    entries = sampled(wit.entries(options.source, dropped))
    if options.instance_filter:
        entries = wit.of_drawable_types(entries, client, dropped)
    if options.download:
        entries = wit.with_pictures(entries, client, options.out.with_suffix(".images"), dropped)
    return (entry.row for entry in entries)


def hold_out(rows: list[Row], count: int) -> tuple[list[Row], list[Row]]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.title or (row.id.partition("#")[0] if row.id.startswith("activitynet~") else row.id)].append(row)
    held: set[str] = set()
    for name in sorted(groups, key=digest):
        if len(held) + len(groups[name]) <= count:
            held |= {row.id for row in groups[name]}
    if not 0 < len(held) < len(rows):
        raise Refusal(f"--hold-out {count}: cannot be set aside from {len(rows)} rows in {len(groups)} groups")
    return [row for row in rows if row.id not in held], [row for row in rows if row.id in held]


def few_shot(rows: list[Row], fraction: float, seed: int) -> list[Row]:
    drawn = set(
        sorted((row.id for row in rows), key=lambda id: digest(seed, id))[: max(1, round(fraction * len(rows)))]
    )
    return [row for row in rows if row.id in drawn]


def write(out: Path, rows: Iterable[Row], options: Options, dropped: Dropped, *inputs: Any) -> None:
    record: records.Record = {}
    with records.publish(out, record) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        words = 0

        def written() -> Iterator[Row]:  # a row at a time: WIT's are never all in memory
            nonlocal words
            for row in rows:
                file.write(json.dumps(row.stored(out.parent), ensure_ascii=False) + "\n")
                words += len(row.text.split())
                yield row

        record |= records.new("prepare", options, options.models, {}, written(), inputs) | {"dropped": +dropped}
        reasons = [f"{count:,} dropped: {why}" for why, count in record["dropped"].items()]
        if not (kept := len(record["ids"])):
            raise Refusal(f"{options.source[0]}: no row is left ({'; '.join(reasons) or 'it has none'})")
    say("\n  ".join([f"{out}: {kept:,} rows kept, with {words / kept:.1f} words of text on average", *reasons]))


def pocket(task: str, options: Options) -> None:
    if task not in (tasks := [*pocket_data.WRITERS, "wit"]):
        raise Refusal(f"{task}: no such task; choose from {', '.join(tasks)}")
    options.models = options.models or "pocket"
    records.claim(options.out, "prepare", folder=True)
    with records.publish(options.out, records.new("prepare", options, options.models, {}, [], task)) as draft:
        draft.mkdir()
        for name, rows in (files := pocket_data.make(task, draft, options.out)).items():
            write_lines(draft / f"{name}.jsonl", (row.stored(options.out) for row in rows))
            records.write(
                draft / f"{name}.jsonl", records.new("prepare", options, options.models, {}, rows), complete=True
            )
    say(f"{options.out}: " + ", ".join(f"{name}.jsonl ({len(rows)} rows)" for name, rows in files.items()))


def main(options: Options) -> None:
    if not options.source or (len(options.source) > 1 and options.set != "wit"):
        raise Refusal(f"prepare.py {options.set} takes one SOURCE" + " or more" * (options.set == "wit"))
    path, dropped, held_path = options.source[0], Dropped(), options.out.with_suffix(".held.jsonl")
    if options.set == "pocket":
        return pocket(str(path), options)
    for out in [options.out] + [held_path] * bool(options.hold_out):
        if any(out.resolve() == source.resolve() for source in options.source):
            raise Refusal(f"{out}: is the source; choose another --out")
        records.claim(out, "prepare")
    inputs = [file_digest(source) for source in options.source]

    rows: Iterable[Row]
    if options.set == "wit":
        rows = wit_rows(options, dropped)
    elif options.set in ("coco", "vist"):
        if not options.images:
            raise Refusal(f"prepare.py {options.set} needs --images, the folder of photographs")
        rows = captioned(options.set, path, options.images, dropped)
    else:
        read = {"activitynet": activitynet, "rocstories": rocstories, "commongen": commongen, "table": table}[
            options.set
        ]
        rows = to_rows(read(path, dropped), path.parent)
    if options.hold_out:
        rows, held = hold_out(list(rows), options.hold_out)
        write(held_path, held, options, Dropped(), inputs)
    if options.set != "wit":
        everything = list(rows)
        rows = few_shot(everything, options.fraction, options.seed)
        dropped["outside --fraction"] = len(everything) - len(rows)
    write(options.out, rows, options, dropped, inputs)


if __name__ == "__main__":
    cli.run(Options, main)

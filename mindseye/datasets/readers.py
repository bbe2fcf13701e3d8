"""A reader for each published data set, and one for a table of your own. Whatever is not kept is counted."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindseye.console import Refusal, listed, say
from mindseye.formats.folders import named_by_id, picture_files
from mindseye.formats.pictures import SUFFIXES
from mindseye.formats.rows import MAX_FILE_MEGABYTES, read_objects
from mindseye.formats.tables import column, has_a_layout, read_table
from mindseye.formats.text import parse_json, read_text

Dropped = Counter[str]
# A row's fields, after the place to name in a message. Rows with the same `family` stay on one side of a split.
Found = Iterator[tuple[str, dict[str, Any]]]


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


def as_list(value: Any) -> list[Any]:
    if value in (None, ""):
        return []
    return value if isinstance(value, list) else [value]


def name_unused(path: Path, columns: set[str]) -> None:
    if columns:
        say(f"{path}: columns not used: {listed(sorted(columns), most=20)}")


def activitynet(path: Path, dropped: Dropped) -> Found:
    for where, item in read_objects(path):
        with expecting(where, "HellaSwag's rows"):
            if not item["source_id"].startswith("activitynet~"):
                dropped["not from ActivityNet"] += 1
            elif item.get("label") in (None, ""):
                dropped["no label, as in HellaSwag's test split"] += 1
            else:
                video, ending = item["source_id"], dict(enumerate(item["endings"]))[int(item["label"])]
                id = f"{video}#{item['ind']}"
                yield where, {"id": id, "text": tidy(item["ctx"]), "references": [tidy(ending)], "family": video}


def rocstories(path: Path, dropped: Dropped) -> Found:
    columns, unused = ["storyid", "storytitle", *(f"sentence{n}" for n in range(1, 6))], set[str]()
    for where, cells in read_table(path, [columns], [], dropped):
        unused |= cells.keys() - set(columns)
        id, title, first, *rest = (tidy(cells[name]) for name in columns)
        if first and all(rest):
            text = f"{title}. {first}" if title else first
            yield where, {"id": id, "text": text, "references": [" ".join(rest)], "family": title}
        else:
            dropped["fewer than five sentences"] += 1
    name_unused(path, unused)


def commongen(path: Path, dropped: Dropped) -> Found:
    """Its authors' files have `concept_set` and `scene`. The hub's have `concepts`, and `target` or `references`."""
    sentences: dict[str, list[str]] = defaultdict(list)  # a concept set is scored against all its sentences
    first_order, unused = dict[str, str](), set[str]()
    for where, item in read_objects(path):
        unused |= item.keys() - {"concept_set", "concepts", "scene", "target", "references"}
        with expecting(where, "CommonGen's rows"):
            if "concepts" in item and "concept_set" not in item:
                words = re.findall(r"[^\s,#]+", " ".join(as_list(item["concepts"])))
                concepts = first_order.setdefault("#".join(sorted(words)), "#".join(words))  # each line shuffles them
            else:
                concepts = tidy(item["concept_set"])
            dropped["joined to an earlier row of the same concepts"] += concepts in sentences
            own = as_list(item.get("scene")) + as_list(item.get("references"))  # the test split has none
            own += [target for target in as_list(item.get("target")) if target not in own]
            sentences[concepts] += map(tidy, own)
    name_unused(path, unused)
    for concepts, references in sentences.items():
        words = re.sub(r"_[NV]\b", "", concepts).split("#")
        family = " ".join(sorted(words))
        yield str(path), {"id": concepts, "text": " ".join(words), "references": references, "family": family}


def table(path: Path, dropped: Dropped, text_column: str | None, reference_column: str | None) -> Found:
    text = column(text_column or "text")
    usual = [name for name in ("references", "caption") if name != text]
    references = [column(reference_column)] if reference_column else usual
    others = [name for name in ("id", "title", "heading", "image") if name != text and name not in references]
    layouts = [list(dict.fromkeys([text, *references])) if reference_column else [text]]
    if not text_column:  # captioned pictures need no text
        layouts += [["image", name] for name in references]
    if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
        items = [(where, by_column(where, item)) for where, item in read_objects(path)]
        present = dict.fromkeys(name for _, item in items for name in item)
        if not has_a_layout(present, layouts):
            raise Refusal(f"{path}: expected the fields {', '.join(layouts[0])}, but found: {', '.join(present)}")
    else:
        items = list(read_table(path, layouts, [*references, *others], dropped))

    rows = []
    for where, item in items:
        fields = {name: item.get(name) for name in others} | {"text": item.get(text)}
        fields["references"] = [one for name in references for one in as_list(item.get(name))]
        if fields["text"] is None or not str(fields["text"]).strip():
            fields["text"] = ""
        if fields["text"] == "" and not fields.get("image"):
            dropped["no text and no image"] += 1
        else:
            rows.append((where, fields))
    name_unused(path, {name for _, item in items for name in item} - {text, *references, *others})
    return a_row_a_picture(rows, text in references, dropped)


def a_row_a_picture(lines: list[tuple[str, dict[str, Any]]], text_is_caption: bool, dropped: Dropped) -> Found:
    """Lines of one picture that differ only in their captions are one row. The first gives its id and its text."""
    rows: dict[str, tuple[str, dict[str, Any]]] = {}
    for where, fields in lines:
        only_captions = text_is_caption or fields["text"] == ""  # then an id numbers the captions
        telling = ["image", "title", "heading"] if only_captions else ["image", "title", "heading", "id", "text"]
        key = repr([fields.get(name) for name in telling]) if fields.get("image") and fields["references"] else where
        if key in rows:
            rows[key][1]["references"] += fields["references"]
            dropped["joined to an earlier row of the same picture"] += 1
        else:
            rows[key] = (where, fields)
    yield from rows.values()


def by_column(where: str, item: dict[str, Any]) -> dict[str, Any]:
    fields = {column(name): value for name, value in item.items()}
    if len(fields) < len(item):
        raise Refusal(f"{where}: two of its keys differ only in spaces, hyphens or underscores")
    return fields


def coco_files(names: dict[str, str], images: Path) -> dict[str, Path]:
    """The file that each `file_name` names. That may begin with the folder's own name, or leave out a subfolder."""
    paths = {id: Path(name.replace("\\", "/")) for id, name in names.items()}
    found = {}
    for id, path in paths.items():
        inside = [path, Path(*path.parts[1:])] if path.parts[:1] == (images.resolve().name,) else [path]
        if files := [images / one for one in inside if one.suffix.lower() in SUFFIXES and (images / one).is_file()]:
            found[id] = files[0]
    if bare := [id for id, path in paths.items() if id not in found and len(path.parts) == 1]:
        by_name, claimed = defaultdict(list), set(found.values())
        for file in picture_files(images):
            by_name[file.name].append(file)
        for id in bare:
            if len(files := [file for file in by_name[paths[id].name] if file not in claimed]) > 1:
                raise Refusal(f"{images}: {names[id]} could be {files[0]} or {files[1]}")
            if files:
                found[id] = files[0]
    return found


def captioned(kind: str, path: Path, images: Path, dropped: Dropped) -> Found:
    """COCO and VIST: a row a photograph."""
    captions: dict[str, list[str]] = defaultdict(list)
    with expecting(path, "COCO's captions" if kind == "coco" else "VIST's story-in-sequence"):
        data = parse_json(read_text(path, MAX_FILE_MEGABYTES), parse_constant=lambda _: None)
        if kind == "coco":
            names: dict[str, str] = {}
            for image in data["images"]:
                if names.setdefault(str(image["id"]), image["file_name"]) != image["file_name"]:
                    raise Refusal(f"{path}: image id {image['id']} is given to two files")
            pairs = [(str(note["image_id"]), note["caption"]) for note in data["annotations"]]
            files = coco_files(names, images)
        else:  # each annotation comes in a list of its own
            notes = [note for (note,) in data["annotations"]]
            pairs = [(str(note["photo_flickr_id"]), note.get("original_text") or note["text"]) for note in notes]
            names = {id: id for id, _ in pairs}
            files = named_by_id(images, list(names))
        for id, caption in pairs:
            if (caption or "").strip():
                captions[id].append(tidy(caption))
            else:
                dropped["an empty caption"] += 1

    dropped["a photograph without a caption"] += len(names.keys() - captions.keys())
    for id, references in captions.items():
        if id in files:
            yield str(path), {"id": id, "text": "", "references": references, "image": str(files[id].absolute())}
        else:
            dropped[
                f"photograph not in {images.name}" if id in names else "captions of an image that is not listed"
            ] += 1

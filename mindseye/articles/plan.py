"""What illustrate.py remembers of an article, in STEM.prompts.txt.json. All of it stays until the writer acts."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindseye.articles import settings as remembered
from mindseye.articles.layout import Layout
from mindseye.articles.settings import DECIDE_A_PICTURE, Settings
from mindseye.console import Refusal, say
from mindseye.formats.files import digest, hidden, whole, write_text
from mindseye.formats.folders import read_index
from mindseye.formats.records import FORMAT

import msgspec

AS_IT_STANDS = "as it stands"  # in place of a digest that an earlier version did not store


@dataclass
class Place:
    """Where a picture goes, and what was suggested for it."""

    passage: str  # its key
    twin: int = 0
    is_photo: bool = False
    in_use: bool = True
    suggested: list[str] = field(default_factory=list)  # a prompt, or a photograph's name; then the runners-up
    suggested_for: str = ""  # a digest of what that came from
    offered: list[str] = field(default_factory=list)  # what the prompts file may say without having been edited
    alts: dict[str, str] = field(default_factory=dict)  # for each suggested photograph, the sentence nearest to it


@dataclass
class Made:
    file: str
    id: str
    alts: list[str] = field(default_factory=list)  # that we have written for it


@dataclass
class Plan:
    format: int = FORMAT
    stage: str = "illustrate"
    article: list[str] = field(default_factory=list)  # digests of where it lies: from here, and on the machine
    settings: Settings = Settings()
    planned_for: str = ""  # a digest of what the places were chosen from
    places: dict[str, Place] = field(default_factory=dict)
    made: dict[str, Made] = field(default_factory=dict)  # by a digest of what decided the picture
    photos: dict[str, str] = field(default_factory=dict)  # name -> content, for when the folder is out of reach
    written: list[str] = field(default_factory=list)  # digests of the copy and the page, as we wrote them


def picture_key(id: str, prompt: str, take: int, settings: Settings) -> str:
    """Neither the code nor a model's revision is in it, so that no upgrade draws a writer's picture again."""
    return digest(id, prompt, take, settings.of(DECIDE_A_PICTURE))


def save(plan: Plan, layout: Layout) -> None:
    write_text(layout.plan, json.dumps(msgspec.to_builtins(plan), ensure_ascii=False) + "\n")


def read(layout: Layout) -> Plan | None:
    path = layout.plan if layout.plan.exists() else layout.file("illustrated.md.json")
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise Refusal(f"{path}: format {stored['format']} needs a newer mindseye")
        return msgspec.convert(stored, Plan) if path == layout.plan else from_record(stored, layout)
    except (ValueError, TypeError, KeyError, msgspec.ValidationError):
        raise Refusal(f"{path}: damaged, or not a mindseye record") from None


def from_record(record: dict[str, Any], layout: Layout) -> Plan:
    """Version 0.1 kept a record beside the copy, and had wit_images.py draw straight into STEM.pictures."""
    values = {
        name: value for name, value in record["options"].items() if name in remembered.NAMES and value is not None
    }
    for role in set(remembered.MODELS) & set(values):  # a folder was given from wherever that command ran
        name = record["models"].get(role, {}).get("name", values[role])
        if Path(name).is_absolute() and values[role] != "ofa":
            values[role] = remembered.written("photos", name, layout.root)
    plan = Plan(settings=Settings(**values), planned_for=AS_IT_STANDS, written=record["written"])
    for id, passage in record["passages"].items():
        offered = [prompt for owner, prompt in record["suggested"] if owner == id]
        plan.places[id] = Place(passage, 0, False, id in record["ids"], offered[-1:], AS_IT_STANDS, offered)
    for entry in read_index(layout.originals) if (layout.originals / "index.jsonl").exists() else []:
        prompt = " ".join(entry.prompt.removeprefix(f"{plan.settings.style}, ").split())
        if entry.file:
            plan.made[picture_key(entry.id, prompt, 1, plan.settings)] = Made(entry.file, entry.id, [prompt])
    return plan


def clear_old_records(layout: Layout) -> None:
    """Once the plan has taken them over. They held paths of the machine."""
    if (record := layout.file("illustrated.md.json")).exists():
        own = [
            layout.originals / "record.json",
            *layout.originals.glob(".drawn.*"),
            *layout.originals.glob(".captions.*"),
        ]
        for file in (*own, hidden(layout.originals, "rows.jsonl"), hidden(layout.originals, "edits.jsonl"), record):
            file.unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    """A file that is there is never replaced."""
    if not target.exists():
        with whole(target) as draft:
            shutil.copyfile(source, draft)


def carry_over(earlier: Layout, layout: Layout) -> Plan | None:
    """The first run in place goes on from the copy's prompts and pictures."""
    if not (plan := read(earlier)):
        return None
    for made in plan.made.values():
        if (earlier.originals / made.file).exists():
            copy_file(earlier.originals / made.file, layout.originals / made.file)
    if earlier.prompts.exists():
        copy_file(earlier.prompts, layout.prompts)
    say(f"Going on from {earlier.prompts}. That file, its .json and the illustrated copy and page are no longer used.")
    plan.article = []
    return plan

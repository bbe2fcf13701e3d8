"""Prompts and pictures for an article, from wit_images.py. It works in MINDSEYE_CACHE; its results are copied out."""

import re
import shutil
import unicodedata
from pathlib import Path

from mindseye.articles import choosing
from mindseye.articles.article import Passage
from mindseye.articles.layout import Layout
from mindseye.articles.plan import AS_IT_STANDS, Made, Plan, copy_file
from mindseye.articles.settings import DECIDE_A_PICTURE, DECIDE_A_PROMPT, meant
from mindseye.formats.files import cache_folder, digest, write_lines
from mindseye.formats.folders import NoPicture, read_index
from mindseye.formats.rows import read_objects
from mindseye.stage.cli import run_script


def file_name(words: str, key: str, suffix: str) -> str:
    plain = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode().lower()
    return "-".join([*re.findall(r"[a-z0-9]{1,20}", plain)[:6], key[:8]]) + suffix


class Drawer:
    def __init__(self, plan: Plan, layout: Layout, machine: list[str]) -> None:
        """`machine` has the flags that are not remembered, such as --device."""
        self.plan, self.layout, self.machine = plan, layout, machine
        self.folder = cache_folder() / "articles" / digest(layout.plan.resolve())

    def wit_images(self, passages: dict[str, Passage], out: str, settings: tuple[str, ...], *flags: str) -> None:
        # No title: every passage shares it, so it would make every picture alike.
        rows = [{"id": id, "text": p.text or p.marker, "heading": p.heading} for id, p in passages.items()]
        write_lines(self.folder / "rows.jsonl", rows)
        values = {name: meant(name, value, self.layout.root) for name, value in self.plan.settings.of(settings).items()}
        given = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value not in (None, "")]
        run_script(
            "wit_images", [str(self.folder / "rows.jsonl"), f"--out={self.folder / out}", *given, *flags, *self.machine]
        )

    def suggest(self, chosen: dict[str, Passage], edited: dict[str, str]) -> None:
        """A prompt for each place that has none yet, or whose passage has changed."""
        places, due = self.plan.places, {}
        for id, passage in chosen.items():
            place, source = places[id], digest(passage.key, self.plan.settings.of(DECIDE_A_PROMPT))
            if place.suggested_for == AS_IT_STANDS and place.suggested:
                place.suggested_for = source
            elif passage.marker:
                place.suggested, place.suggested_for = [passage.marker], source
            elif place.suggested_for != source and id not in edited:
                due[id] = source
        if not due:
            return
        self.wit_images({id: chosen[id] for id in due}, "prompts", (*DECIDE_A_PROMPT, "precision"), "--no-draw")
        best = {line["id"]: line["text"] for _, line in read_objects(self.folder / "prompts/prompts.jsonl")}
        others = {line["id"]: line["texts"] for _, line in read_objects(self.folder / "prompts/runners-up.jsonl")}
        standing = [edited.get(id) or places[id].suggested[0] for id in chosen if id not in due]
        shown = {word for prompt in standing for word in choosing.subject(prompt)}
        for id, source in due.items():
            prompts = choosing.freshest_first([" ".join(text.split()) for text in (best[id], *others[id])], shown)
            places[id].suggested, places[id].suggested_for = prompts[:3], source
            shown |= choosing.subject(prompts[0])

    def draw(self, due: dict[str, tuple[str, Passage, str, int]]) -> str | None:
        """`due` has, by each picture's key: its id, passage, prompt and take. If none comes out, returns why."""
        row_ids = {key: id if take == 1 else f"{id} take {take}" for key, (id, _, _, take) in due.items()}
        write_lines(self.folder / "wanted.jsonl", ({"id": row_ids[key], "text": due[key][2]} for key in due))
        try:
            passages = {row_ids[key]: due[key][1] for key in due}
            self.wit_images(passages, "pictures", DECIDE_A_PICTURE, f"--prompts={self.folder / 'wanted.jsonl'}")
        except SystemExit as stop:
            if not isinstance(stop.__context__, NoPicture):
                raise
            return str(stop.code).rpartition("pictures: ")[2]
        for (key, (id, _, prompt, _)), entry in zip(due.items(), read_index(self.folder / "pictures"), strict=True):
            if entry.file:
                made = self.plan.made.setdefault(key, Made(file_name(prompt.rpartition(": ")[2], key, ".png"), id))
                copy_file(Path(self.folder, "pictures", entry.file), self.layout.originals / made.file)
        return None

    def tidy(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

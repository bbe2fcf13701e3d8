"""Prompts and pictures for an article, from wit_images.py. It works in MINDSEYE_CACHE, so nothing is made twice."""

import re
from collections import Counter
from collections.abc import Collection
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from mindseye.articles import choosing
from mindseye.articles.article import Article, Passage
from mindseye.articles.pictures import Picture, stem_for, stem_of
from mindseye.console import Refusal, say
from mindseye.formats.files import cache_folder, digest, file_digest, write_lines
from mindseye.formats.folders import NoPicture, read_index
from mindseye.formats.rows import read_objects
from mindseye.models.presets import PRESETS
from mindseye.stage.cli import run_within

FOR_BOTH = ("models", "precision", "device", "batch_size")
FOR_PROMPTS = ("method", "llm", "sbert")
FOR_PICTURES = ("style", "renderer", "size", "steps", "guidance", "best_of")


def wit_images(options: Any, rows: list[dict[str, str]], names: tuple[str, ...], *flags: str) -> Path:
    """Hands on the options of those `names`, and returns the output."""
    out = cache_folder() / "articles" / digest(options.article.resolve(), names)
    write_lines(file := out.with_suffix(".jsonl"), rows)
    values = {name.replace("_", "-"): getattr(options, name) for name in (*FOR_BOTH, *names)}
    given = [f"--{name}={value}" for name, value in values.items() if value not in (None, "")]
    run_within("wit_images", [str(file), f"--out={out}", *given, *flags, "--keep" if options.keep else "--no-keep"])
    return out


def plan(options: Any, article: Article, marked: list[Passage], more: int) -> list[tuple[Passage, str]]:
    """A prompt for each marker, and for `more` passages."""
    passages = article.passages()
    appeal = partial(choosing.concreteness, options.sbert or PRESETS[options.models].sbert, options.device)
    taken = marked + [passage for passage in passages if passage.has_picture]
    places = sorted(marked + (choosing.more(taken, more, passages, appeal) if more else []), key=lambda one: one.line)
    prompts = {place: place.wish for place in places}
    if due := [place for place in places if not place.wish]:
        # No title: every passage shares it, so it would make every picture alike.
        rows = [{"id": str(i), "text": place.text, "heading": place.heading} for i, place in enumerate(due)]
        out = wit_images(options, rows, FOR_PROMPTS, "--no-draw")
        answers = zip(due, read_objects(out / "prompts.jsonl"), read_objects(out / "runners-up.jsonl"), strict=True)
        for place, (_, best), (_, others) in answers:
            shown = [*re.findall(r"!\[([^][]*)", article.text), *prompts.values()]
            prompts[place] = " ".join(choosing.freshest([best["text"], *others["texts"]], shown).split())
    return list(prompts.items())


def make(options: Any, planned: list[tuple[Passage, str]], there: Collection[str]) -> list[Picture]:
    """The same words and seed give the same picture. One that is `there` comes again only at a marker's words."""
    due, twins, pictures = {}, Counter[str](), []
    for place, prompt in planned:
        twins[prompt] += 1
        due[digest(prompt, twins[prompt])[:8]] = (place, prompt)
    seeds, stems = count(options.seed), set(map(stem_of, there))
    while due:
        rows, flags = [{"id": id, "text": due[id][1]} for id in due], ("--method=truncate", f"--seed={next(seeds)}")
        try:
            out = wit_images(options, rows, (*FOR_PICTURES, "clip"), *flags)
        except SystemExit as stop:
            if not isinstance(stop.__context__, NoPicture):
                raise
            advice = "try other words, another --seed, or --precision float32"
            raise Refusal(f"{options.article}: every picture came out blank; {advice}") from None
        for entry in read_index(out):
            place, prompt = due.pop(entry.id)
            if not entry.file:
                say(f'{options.article}, line {place.line + 1}: no picture of "{prompt}": {entry.status}')
            elif (stem := stem_for(file_digest(out / entry.file))) in stems and not place.wish:
                due[entry.id] = (place, prompt)
                stems.remove(stem)  # so the loop ends even if a renderer takes no notice of its seed
            else:
                pictures.append(Picture(place, entry.prompt, prompt, f"{stem}.png", (out / entry.file).read_bytes()))
    return pictures

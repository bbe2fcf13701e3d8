"""Illustrate an article: choose the passages worth a picture, draw each, and put the pictures in a copy.

    python illustrate.py article.md --models pocket

Reads Markdown or plain text, and never changes it. Writes beside it, or in --out:

    STEM.illustrated.md     the article with picture lines added
    STEM.illustrated.html   the same as one self-contained page
    STEM.pictures/          the pictures, drawn by wit_images.py
    STEM.prompts.txt        the prompts: edit one and run the same command, and only that picture changes
"""

import difflib
import hashlib
import math
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from mindseye import cli, page, prompt_file, records
from mindseye.article import Article, Passage
from mindseye.cli import Refusal, say
from mindseye.files import digest, file_digest, hidden, write_lines, write_text
from mindseye.pictures import read_folder
from mindseye.rows import Row

from tyro.conf import Positional


@dataclass
class Options:
    article: Positional[Path]
    """Markdown, or plain text (.txt)."""
    out: Path | None = None
    """The folder to write in. Default: the article's."""
    pictures: int | None = None
    """How many. Default: 3 for 1,000 words, 10 for 10,000."""
    style: str = ""
    """One look for all the pictures, such as "pencil sketch"."""
    models: cli.SetName = "laptop"
    """pocket draws pictograms in seconds; laptop and paper use Stable Diffusion."""
    method: Literal["scene", "zero-shot", "truncate"] = "scene"
    """How a passage becomes a prompt: see wit_images.py."""
    llm: str | None = None
    """A causal LM by hub name or folder, instead of the set's."""
    sbert: str | None = None
    """The sentence encoder that chooses among the LLM's scenes, instead of the set's."""
    renderer: str | None = None
    """A diffusers pipeline by hub name or folder, or ofa, instead of the set's."""
    best_of: int | None = None
    """Draw N for each passage and keep the one that CLIP finds nearest to it."""
    clip: str | None = None
    """The CLIP that chooses, instead of the set's."""
    seed: int = 0
    """Another seed gives other pictures."""
    batch_size: int | None = None
    """Pictures at a time. Default: the set's."""
    device: cli.Device = "auto"
    """auto is CUDA, else MPS, else the CPU."""

    def beside(self, suffix: str) -> Path:
        return (self.out or self.article.parent) / f"{self.article.stem}.{suffix}"

    @property
    def output(self) -> Path:
        return self.beside("illustrated.md")


PASSED_ON = ("method", "models", "style", "llm", "sbert", "renderer", "best_of", "clip", "seed", "batch_size", "device")


def worth(passage: Passage) -> float:
    """A guess at how much there is to draw: more in a full paragraph of ordinary words that stands by itself."""
    fullness = min(len(passage.text.split()), 60) / 60
    leads_into_code = passage.text.endswith(":")
    return fullness * passage.plain**3 * 0.5 ** (leads_into_code + bool(passage.indent) + 2 * passage.pictured)


def spread(passages: list[Passage], count: int) -> list[Passage]:
    """Cut the prose into `count` equal stretches, and take from each the best passage near its middle."""
    stretch = (passages[-1].position + len(passages[-1].text.split())) / count
    free, chosen = {passage.line: (passage, worth(passage)) for passage in passages}, []
    for i in range(count):
        middle = (i + 0.5) * stretch
        best, _ = max(free.values(), key=lambda p: p[1] / (1 + (1.5 * (p[0].position - middle) / stretch) ** 4))
        chosen.append(free.pop(best.line)[0])
    return chosen


def recognise(earlier: dict[str, str], passages: list[Passage]) -> dict[str, Passage]:
    """Find the last run's passages again, by id, even where the writer has reworded them."""
    found, free = {}, list(passages)
    for least in (1.0, 0.6):
        for id, text in earlier.items():
            if id not in found:
                texts = [tuple(passage.text.split()) for passage in free]
                if match := difflib.get_close_matches(tuple(text.split()), texts, n=1, cutoff=least):
                    found[id] = free.pop(texts.index(tuple(match[0])))
    return found


def choose(passages: list[Passage], count: int, kept: dict[str, Passage], edited: set[str]) -> dict[str, Passage]:
    """`count` passages by id, in reading order. Earlier choices stand, so that one edit moves no other picture."""
    wanted, chosen = spread(passages, count), dict(kept)

    def distance(passage: Passage, others: list[Passage]) -> float:
        return min((abs(passage.position - other.position) for other in others), default=0)

    while len(chosen) > count:
        del chosen[max(chosen, key=lambda id: (id not in edited, distance(chosen[id], wanted)))]
    while len(chosen) < count:
        taken = list(chosen.values())
        passage = max(wanted, key=lambda p: distance(p, taken)) if kept else wanted[len(chosen)]
        ids = (digest(passage.text, twin)[:8] for twin in range(count + 1))
        chosen[next(id for id in ids if id not in chosen)] = passage
    return dict(sorted(chosen.items(), key=lambda item: item[1].line))


def draw(rows: list[Row], edits: dict[str, str], options: Options) -> None:
    folder = options.beside("pictures")
    rows_file, edits_file = hidden(folder, "rows.jsonl"), hidden(folder, "edits.jsonl")
    write_lines(rows_file, (row.stored(folder) for row in rows))
    arguments = [str(rows_file), f"--out={folder}"]
    arguments += [f"--{name.replace('_', '-')}={value}" for name in PASSED_ON if (value := getattr(options, name))]
    if given := [{"id": row.id, "text": edits[row.id]} for row in rows if row.id in edits]:
        write_lines(edits_file, given)
        arguments.append(f"--prompts={edits_file}")
    say(shlex.join(["mindseye", "wit_images", *arguments]))
    if status := subprocess.run([sys.executable, Path(__file__).with_name("wit_images.py"), *arguments]).returncode:
        sys.exit(status if status > 0 else "wit_images was killed, perhaps for lack of memory: lower --batch-size.")


def write(files: dict[Path, str], record: records.Record, old: records.Record, out: Path) -> None:
    """The record goes first and vouches for both the old files and the new, so that a kill strands neither."""
    record["written"] = [hashlib.sha256(text.encode()).hexdigest()[:16] for text in files.values()]
    both = {key: [*old.get(key, []), *record[key]] for key in ("written", "suggested")}
    records.write(out, record | both, complete=False)
    for path, text in files.items():
        write_text(path, text)
    records.write(out, record, complete=True)


def main(options: Options) -> None:
    article = Article.read(options.article)
    if not (passages := article.passages()):
        raise Refusal(f"{options.article}: has no paragraph of prose to illustrate")
    markdown, html, prompts_path, folder = map(
        options.beside, ("illustrated.md", "illustrated.html", "prompts.txt", "pictures")
    )
    old = records.peek(markdown)
    for path in (markdown, html):
        if path.exists() and file_digest(path) not in old.get("written", []):
            raise Refusal(f"{path}: edited by hand or made by something else; move it away, or choose another --out")
    records.claim(folder, "wit_images", folder=True)
    edits = {
        id: text for id, text in prompt_file.read(prompts_path).items() if [id, text] not in old.get("suggested", [])
    }

    words = sum(len(passage.text.split()) for passage in passages)
    count = min(options.pictures or max(1, round(math.sqrt(words) / 10)), len(passages))
    if options.pictures and count < options.pictures:
        say(f"{options.article} has only {count} paragraphs of prose")
    chosen = choose(passages, count, recognise(old.get("passages", {}), passages), set(edits))
    # No title: every passage shares it, so it would make every picture alike.
    rows = [Row(id, passage.text, heading=passage.heading) for id, passage in chosen.items()]
    draw(rows, edits, options)

    drawn, index = read_folder(folder)
    prompts = {entry["id"]: " ".join(entry["prompt"].removeprefix(f"{options.style}, ").split()) for entry in index}
    addresses = {entry["id"]: quote(f"{folder.name}/{entry['file']}") for entry in index if entry["file"]}
    alt = {id: re.sub(r"([][\\<>*_`&~|$^])", r"\\\1", prompt) for id, prompt in prompts.items()}  # words, not markup
    pictures = [(chosen[id], f"![{alt[id]}]({address})") for id, address in addresses.items()]
    files = {addresses[entry["id"]]: folder / entry["file"] for entry in index if entry["file"]}

    texts = {row.id: row.text for row in rows}
    record = records.new("illustrate", options, options.models, drawn["models"], rows, file_digest(options.article))
    record["passages"] = {id: text for id, text in old.get("passages", {}).items() if id in edits} | texts
    record["suggested"] = [[id, prompt] for id, prompt in prompts.items() if id not in edits]
    written = {
        markdown: article.with_pictures(pictures),
        html: page.article_page(article, article.body_with_pictures(pictures), options.article.parent, files),
        prompts_path: prompt_file.text(prompts | edits, texts),
    }
    write(written, record, old, markdown)
    say(f"{len(pictures)} pictures in {html}\nTo change one, edit {prompts_path} and run this again.")


if __name__ == "__main__":
    cli.run(Options, main)

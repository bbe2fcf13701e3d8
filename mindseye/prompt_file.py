"""The file of prompts that a writer edits: one `id: prompt` a line, under the start of its passage."""

import re
import textwrap
from pathlib import Path

from mindseye.cli import Refusal
from mindseye.files import read_lines

HEADER = """\
# Change the words after an id and run the same command: only that picture is drawn again.
# Delete a line to get the model's prompt back. Lines that begin with # are written anew by each run.
"""


def read(path: Path) -> dict[str, str]:
    prompts: dict[str, str] = {}
    if not path.exists() or not path.read_bytes().strip():
        return prompts
    id = None
    for number, line in enumerate(read_lines(path, max_megabytes=5), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            id = None
        elif found := re.match(r"\s*([0-9a-f]{8})\s*:(.*)", line):
            if (id := found[1]) in prompts:
                raise Refusal(f"{path}, line {number}: id {id} is repeated")
            prompts[id] = found[2]
        elif id:  # an editor wrapped the line
            prompts[id] += " " + line
        else:
            raise Refusal(f"{path}, line {number}: expected an id, a colon and a prompt")
    return {id: " ".join(prompt.split()) for id, prompt in prompts.items() if prompt.strip()}


def text(prompts: dict[str, str], passages: dict[str, str]) -> str:
    """A prompt without a passage is an edit that is kept in case its passage comes back."""
    notes = {id: textwrap.shorten(passage, 110, placeholder=" ...") for id, passage in passages.items()}
    return HEADER + "".join(f"\n# {notes.get(id, '(not in use)')}\n{id}: {prompt}\n" for id, prompt in prompts.items())

"""How often does `illustrate.py --photos` put a photograph where the post's author did?

    python tools/blog_placement.py blogs/

Each blogs/AUTHOR/POST/ has article.md without its pictures, photos/, and truth.json: for each photograph its `file`,
and the `line` of the text, from 0, that it followed. A place is the number of paragraphs before it.
"""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

from mindseye.stage.cli import run_script

import numpy as np
import tyro


def place(before: str) -> int:
    """A paragraph has 8 words or more, and is no heading."""
    paragraphs = re.split(r"\n\s*\n", re.sub(r"(?m)^[ >]*<!-- picture: .* -->$", "", before))
    return sum(len(text.split()) >= 8 and not text.strip().startswith("#") for text in paragraphs)


def errors(post: Path, out: Path) -> list[int]:
    truth, lines = json.loads((post / "truth.json").read_bytes()), (post / "article.md").read_text().split("\n")
    flags = [f"--photos={post / 'photos'}", f"--pictures={len(truth)}", f"--out={out}", "--no-draw"]
    with contextlib.redirect_stdout(io.StringIO()):
        run_script("illustrate", [str(post / "article.md"), *flags])
    copy = (out / "article.illustrated.md").read_text()
    ours = {
        marker[1]: place(copy[: marker.start()]) for marker in re.finditer(r"(?m)^[ >]*<!-- picture: (.*) -->", copy)
    }
    return [abs(ours.get(one["file"], 1000) - place("\n".join(lines[: one["line"] + 1]))) for one in truth]


def main(blogs: Path, /) -> None:
    by_author: dict[str, list[int]] = {}
    for truth in sorted(blogs.glob("*/*/truth.json")):
        with tempfile.TemporaryDirectory() as out:
            by_author.setdefault(truth.parts[-3], []).extend(errors(truth.parent, Path(out)))
    for name, own in [*by_author.items(), ("all", sum(by_author.values(), []))]:
        exact, near = np.mean(np.equal(own, 0)), np.mean(np.less(own, 2))
        print(f"{name:14}{len(own):4} photographs: exact {exact:.3f}, within one {near:.3f}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)

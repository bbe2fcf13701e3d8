"""Lay out the data of the study in docs/study/: Flickr8k's photographs three ways, and CommonGen's dev set in two.

    python tools/study_data.py images/ Flickr8k.token.txt commongen.dev.jsonl --out study/data

pool/, captions.json          the photographs that the mapper learns from, and that pictures are retrieved from
words.{train,tune,test}.jsonl write a caption from two of its words. No tune or test photograph is in the pool
commongen.{tune,test}.jsonl   every third concept set, and the others
"""

import json
import random
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from mindseye.formats.files import file_digest, write_lines
from mindseye.formats.text import read_text

import tyro

TEST, TUNE = 600, 400  # photographs
FUNCTION_WORDS = """
    the and are with his her its their for from into onto out off over under through near next while that who has have
    another other some one two three four down along around behind across front each there they them this being
"""


def two_words(caption: str) -> str:
    """In alphabetical order, which says nothing of the sentence."""
    words = sorted(set(re.findall(r"[a-z]{3,}", caption.lower())) - set(FUNCTION_WORDS.split()))
    return " ".join(sorted(random.Random(caption).sample(words, 2))) if len(words) > 1 else ""


def main(images: Path, tokens: Path, dev: Path, /, out: Path) -> None:
    captions = defaultdict(list)
    for line in read_text(tokens, 100).splitlines():
        key, caption = line.split("\t")  # NAME.jpg#0, and a caption with a space before its punctuation
        captions[key.partition("#")[0]].append(re.sub(r" ([.,;!?]|'s\b)", r"\1", caption.strip()))

    by_content = {file_digest(images / name): name for name in sorted(captions) if (images / name).exists()}
    names = sorted(by_content.values())
    random.Random(0).shuffle(names)
    test, tune, pool = names[:TEST], names[TEST : TEST + TUNE], names[TEST + TUNE :]
    for folder, own in (("pool", pool), ("unseen", test + tune)):
        (out / folder).mkdir(parents=True, exist_ok=True)
        for name in own:
            shutil.copyfile(images / name, out / folder / name)

    listed = [{"id": name, "file_name": name} for name in pool]
    notes = [{"image_id": name, "caption": caption} for name in pool for caption in captions[name]]
    (out / "captions.json").write_text(json.dumps({"images": listed, "annotations": notes}))

    # A training row is one caption. A test row has its first caption's words, and is scored against all five.
    rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for name in pool:
        for n, caption in enumerate(captions[name]):
            row = {"id": f"{name}#{n}", "text": two_words(caption), "references": [caption], "image": f"pool/{name}"}
            rows["train"].append(row)
    for split, own in (("tune", tune), ("test", test)):
        for name in own:
            text = two_words(captions[name][0])
            rows[split].append({"id": name, "text": text, "references": captions[name], "image": f"unseen/{name}"})
    for split, found in rows.items():
        write_lines(out / f"words.{split}.jsonl", [row for row in found if row["text"]])

    sets = [json.loads(line) for line in read_text(dev, 100).splitlines()]
    write_lines(out / "commongen.tune.jsonl", sets[::3])
    write_lines(out / "commongen.test.jsonl", [one for i, one in enumerate(sets) if i % 3])


if __name__ == "__main__":
    tyro.cli(main)

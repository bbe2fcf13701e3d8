"""Copy files of scores into docs/study/, without the data sets' texts. report.py still opens them.

    python tools/study_scores.py out/words/*.scores.json --out docs/study/words

A row is named for the folder and its place, so that the report refuses to pair two tasks' rows.
"""

import json
from pathlib import Path

import tyro

KEPT = ("cider", "coverage", "bleu_counts")  # of a row; the report's intervals need these


def main(files: list[Path], /, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for file in files:
        scores = json.loads(file.read_bytes(), parse_float=lambda number: round(float(number), 4))
        assert not scores["left_out"], "a number must mean the same row in every file"
        numbered = enumerate(scores["rows"], start=1)  # in place of their ids, which in CommonGen are their texts
        scores["rows"] = [{"id": f"{out.name}-{n}"} | {key: row[key] for key in KEPT} for n, row in numbered]
        (out / file.name).write_text(json.dumps(scores, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    tyro.cli(main)

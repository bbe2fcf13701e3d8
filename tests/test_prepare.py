import json
from pathlib import Path

import pytest
from conftest import lines, photograph, refused, run, stored, write_rows

CLEAN = 'title,text,caption\nCafé,"One, two; ""three""\nfour",A cup\nB,Five,\n'
EXPECTED = [
    {"id": "1", "text": 'One, two; "three"\nfour', "title": "Café", "references": ["A cup"]},
    {"id": "2", "text": "Five", "title": "B"},
]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        'My table;;\n\n Title ;TEXT;Caption\nCafé;"One, two; ""three""\nfour";A cup\n;;\nB;Five\n'.encode(),
        'title\ttext\tcaption\t\nCafé\t"One, two; ""three""\nfour"\tA cup\t\nB\tFive\t\t'.encode(),
    ],
    ids=range(5),
)
def test_a_table_as_people_save_it(content):
    Path("my é.csv").write_bytes(content)
    run("prepare table 'my é.csv' --out rows.jsonl")
    assert lines("rows.jsonl") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,body\na,b", "t.csv: expected the columns text, but found: name,body"),
        ("title,text\na,b, c", "t.csv, line 2: 3 fields under 2 columns"),
        ('title,text\na,"b\nc,d', "t.csv, line 2: a broken quote"),
        ("id,text\n1,a\n1,b", "t.csv, line 3: id '1' is repeated"),
        ("text,Text,title\na,b,c", "t.csv, line 1: the column text is repeated"),
        ("title,text\n", "t.csv: no row is left"),
    ],
)
def test_a_bad_table_costs_no_earlier_rows(content, message):
    Path("t.csv").write_text(CLEAN)
    run(command := "prepare table t.csv --out rows.jsonl")
    Path("t.csv").write_text(content)
    assert refused(command).startswith(message) and lines("rows.jsonl") == EXPECTED


def test_images_are_found_from_the_rows_folder():
    write_rows("t.jsonl", [{"text": "a", "caption": "b", "image": photograph("p.png", 0)}])
    run("prepare table t.jsonl --out deep/rows.jsonl")
    assert lines("deep/rows.jsonl") == [{"id": "1", "text": "a", "references": ["b"], "image": "../p.png"}]
    assert "is the source" in refused("prepare table t.jsonl --out t.jsonl")


def test_the_seed_draws_the_few_shot_rows_and_not_the_held_out_ones():
    write_rows("t.jsonl", [{"text": str(i), "title": str(i // 2)} for i in range(120)])
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run(f"prepare table t.jsonl --hold-out 20 --fraction 0.1 --seed {seed} --out {name}.jsonl")
    assert lines("a.jsonl") == lines("b.jsonl") != lines("c.jsonl") and lines("a.held.jsonl") == lines("c.held.jsonl")
    assert (len(lines("a.jsonl")), len(lines("a.held.jsonl"))) == (10, 20)
    assert not {row["title"] for row in lines("a.jsonl")} & {row["title"] for row in lines("a.held.jsonl")}


def test_vist_has_a_row_a_photograph():
    Path("photos").mkdir()
    photograph("photos/17.jpg", 0)
    notes = [("17", "A fair."), ("18", "Lost."), ("17", "We  went.")]
    Path("v.json").write_text(
        json.dumps(
            {"annotations": [[{"photo_flickr_id": id, "original_text": t, "text": t.lower()}] for id, t in notes]}
        )
    )
    run("prepare vist v.json --images photos --out rows.jsonl")
    assert lines("rows.jsonl") == [
        {"id": "17", "text": "", "references": ["A fair.", "We went."], "image": "photos/17.jpg"}
    ]
    assert stored("rows.jsonl.json")["dropped"] == {"photograph not in photos": 1}
    assert "expected COCO's captions" in refused("prepare coco v.json --images photos --out x.jsonl")


def test_activitynet_takes_the_true_ending():
    row = {"ind": 1, "ctx": "A man sits. he", "endings": ["flies.", "waves."], "label": 1, "source_id": "activitynet~v"}
    write_rows("h.jsonl", [row, row | {"source_id": "wikihow~2"}, row | {"ind": 2, "label": ""}])
    run("prepare activitynet h.jsonl --out rows.jsonl")
    assert lines("rows.jsonl") == [{"id": "activitynet~v#1", "text": "A man sits. he", "references": ["waves."]}]
    write_rows("h.jsonl", [row, {"source_id": "activitynet~w", "label": 0}])
    assert refused("prepare activitynet h.jsonl --out rows.jsonl").startswith("h.jsonl, line 2: no 'ind' field")


@pytest.mark.parametrize(
    ("source", "rows", "references"),
    [
        ("activitynet {}/activitynet/hellaswag_val_sample.jsonl", 913, 913),
        ("rocstories {}/rocstories/ROCStories_val.csv", 5000, 5000),
        ("commongen {}/commongen/commongen.dev.jsonl", 993, 4018),
        ("coco {0}/coco/annotations/captions_val2017.json --images {0}/coco/val2017", 438, 2190),
        ("table {}/wit/pictured.csv", 241, 241),
    ],
)
def test_the_real_samples(shared, source, rows, references):
    run(f"prepare {source.format(shared / 'data')} --out rows.jsonl")
    found = lines("rows.jsonl")
    assert (len(found), sum(len(row["references"]) for row in found)) == (rows, references)
    assert all(Path(row["image"]).is_file() for row in found if "image" in row)
    assert not any("_N" in row["text"] for row in found)


@pytest.mark.parametrize("task", ["activitynet", "rocstories", "commongen", "wit"])
def test_pocket_data_keeps_test_contexts_out_of_training(task):
    run(f"prepare pocket {task} --out d")
    assert not {row["text"] for row in lines("d/train.jsonl")} & {row["text"] for row in lines("d/test.jsonl")}
    assert stored("d/train.jsonl.json")["model_set"] == "pocket"

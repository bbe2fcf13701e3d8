import csv
import json
from pathlib import Path

from mindseye import pocket

import pytest
from conftest import HARD, edit, lines, photograph, refused, run, stored, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st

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


def test_a_pasted_tables_fence_is_no_row():
    Path("t.csv").write_text("Here it is:\n\n```csv\ntext,title\nOne,A\n```\n\n")
    run("prepare table t.csv --out rows.jsonl")
    assert [row["text"] for row in lines("rows.jsonl")] == ["One"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,body\na,b", "t.csv: expected the columns text, but found: name,body"),
        ("title,text\na,b, c", "t.csv, line 2: 3 fields under 2 columns"),
        ('title,text\na,"b\nc,d', "t.csv, line 2: a broken quote"),
        ("id,text\n1,a\n1,b", "t.csv, line 3: id '1' is repeated"),
        ("text,Text,title\na,b,c", "t.csv, line 1: the column text is repeated"),
        ("title,text\n", "t.csv: no row is left"),
        ("```\ntext,title\na,b\n```\nThat is all.", "t.csv, line 4: text follows"),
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
    assert refused("prepare activitynet h.jsonl --out rows.jsonl").startswith("h.jsonl, line 2: no 'endings' field")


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
    seen = [sentence for subject in pocket.subjects() for sentence in subject.sentences]
    assert not any(sentence in row["text"] for row in lines("d/test.jsonl") for sentence in seen)
    assert stored("d/train.jsonl.json")["model_set"] == "pocket"


@pytest.mark.parametrize(
    ("name", "count", "found"),
    [
        ("header_category.csv", 5, ""),
        ("header_in_prose.csv", 4, ""),
        ("dialogue.tsv", None, '"Stop," she said.'),
        ("one_stray_byte.csv", None, "café’s"),
        ("nan.jsonl", 2, "A boat on a lake."),
    ],
)
def test_hard_tables_that_can_be_read(name, count, found):
    run(f"prepare table {HARD}/tables/{name} --out rows.jsonl")
    rows = lines("rows.jsonl")
    assert count in (None, len(rows)) and any(found in row["text"] for row in rows) and "nan" not in str(rows).lower()


@pytest.mark.parametrize(("name", "cause"), [("trailing_comma.csv", "column with no name"), ("quotes.tsv", "quote")])
def test_hard_tables_that_cannot(name, cause):
    message = refused(f"prepare table {HARD}/tables/{name} --out rows.jsonl")
    assert f"{name}, line " in message and cause in message


def test_what_was_assumed_or_not_used_is_said(capsys):
    run(f"prepare table {HARD}/tables/enc_mac_roman.csv --out rows.jsonl")
    assert "Windows-1252 is assumed" in capsys.readouterr().out
    Path("t.csv").write_text("Story Idea,Author,The Story,text\nA dog,me,It ran.,x\n,you,Lost.,y\n")
    run("prepare table t.csv --text-column 'story idea' --reference-column the_story --out rows.jsonl")
    said = capsys.readouterr().out
    assert lines("rows.jsonl") == [{"id": "1", "text": "A dog", "references": ["It ran."]}]
    assert "not used: author, text" in said and "1 dropped: no text" in said


CELL = st.text(st.sampled_from('ab é,;|"\t\n'), max_size=12).map(str.strip)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_no_row_of_a_table_is_lost_or_invented(cells, separator, quoting):
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([("title", "text"), *cells, ("last", "row")])
    try:
        run("prepare table t.csv --out rows.jsonl")
    except SystemExit as stop:  # only a cell whose lines could each be a row is ambiguous
        assert (
            "takes in the rows below" in stop.code
            and any(separator in cell.partition("\n")[2] for row in cells for cell in row if "\n" in cell)
            or any("\n" in title for title, _ in cells)
        )
        return
    assert [(row.get("title", ""), row["text"]) for row in lines("rows.jsonl")[:-1]] == [row for row in cells if row[1]]
    assert len(lines("rows.jsonl")) + sum(stored("rows.jsonl.json")["dropped"].values()) == len(cells) + 1


@pytest.mark.parametrize("name", ["nested", "flat"])
def test_coco_rows_get_the_file_that_is_named(name):
    run(f"prepare coco {HARD}/coco/{name}.json --images {HARD}/coco/{name} --out rows.jsonl")
    named = [
        (HARD / "coco" / name / image["file_name"]).resolve() for image in stored(f"{HARD}/coco/{name}.json")["images"]
    ]
    assert [Path(row["image"]).resolve() for row in lines("rows.jsonl")] == named


@pytest.mark.parametrize("source", ["table {}/same_picture.csv", "rocstories {}/titles.csv"])
def test_twins_are_never_split(source):
    assert "stay together" in refused(f"prepare {source.format(HARD / 'tables')} --hold-out 1 --out rows.jsonl")


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(0, 40)] * 4), min_size=6, max_size=12))
def test_nothing_is_on_both_sides_of_a_split(numbers):
    rows = [
        {"text": f"t{a}", "title": f"T{b}", "caption": f"c{c}", "image": photograph(f"{i}.png", d)}
        for i, (a, b, c, d) in enumerate(numbers)
    ]
    write_rows("t.jsonl", [*rows, "one by itself"])
    run("prepare table t.jsonl --hold-out 4 --out r.jsonl")

    def parts(path):
        return {Path(v).read_bytes() if key == "image" else str(v) for row in lines(path) for key, v in row.items()}

    assert (
        not parts("r.jsonl") & parts("r.held.jsonl") and len(lines("r.jsonl") + lines("r.held.jsonl")) == len(rows) + 1
    )


def test_a_held_file_does_not_outlive_its_split_and_corrections_stay(capsys):
    write_rows("t.jsonl", ["one", "two", "three"])
    run("prepare table t.jsonl --hold-out 1 --out r.jsonl")
    run(command := "prepare table t.jsonl --out r.jsonl")
    assert not list(Path().glob("r.held*")) and "is removed" in capsys.readouterr().out
    edit("r.jsonl", "two", "2wo")
    run(command)
    assert "edited since" in refused(f"{command} --fraction 0.5") and lines("r.jsonl")[1]["text"] == "2wo"


KITE = ["A kite flies over the beach.", "She flies her kite on the beach."]


@pytest.mark.parametrize(("name", "references"), [("hub", [KITE, ["He slices bread with a knife."]]), ("gem", [KITE])])
def test_commongen_as_the_hub_exports_it(name, references):
    run(f"prepare commongen {HARD}/tables/commongen-{name}.jsonl --out rows.jsonl")
    assert [row["references"] for row in lines("rows.jsonl")] == references
    assert lines("rows.jsonl")[0]["text"] == "kite fly beach"


def test_commongens_concepts_in_any_order_are_one_row_and_a_target_counts_once(capsys):
    first = {"concepts": ["kite", "fly"], "target": KITE[0], "references": KITE}
    write_rows("t.jsonl", [first, {"concepts": ["fly", "kite"], "target": "Kites fly.", "sentence": "Unread."}])
    run("prepare commongen t.jsonl --out rows.jsonl")
    assert [row["references"] for row in lines("rows.jsonl")] == [[*KITE, "Kites fly."]]
    assert "not used: sentence" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", ["", "--reference-column caption", "--text-column caption --reference-column caption"]
)
def test_a_line_for_each_caption_makes_a_row_for_each_picture(flags):
    run(f"prepare table {HARD}/tables/captions.csv {flags} --out rows.jsonl")
    assert [(Path(row["image"]).name, row["references"]) for row in lines("rows.jsonl")] == [
        ("red.jpg", ["A red square .", "A plain red picture ."]),
        ("blue.jpg", ["A blue square .", "A plain blue picture ."]),
    ]


def test_captions_may_be_numbered_and_apart_and_their_pictures_elsewhere(capsys):
    Path("t.csv").write_text("id,image,caption\n1,red.jpg,A\n2,blue.jpg,B\n3,red.jpg,C\n")
    run("prepare table t.csv --out rows.jsonl")
    assert "2 rows name a picture that is not there, such as red.jpg" in capsys.readouterr().out
    run(f"prepare table t.csv --images {HARD}/tables/img --out rows.jsonl")
    assert [row["references"] for row in lines("rows.jsonl")] == [["A", "C"], ["B"]]
    assert all(Path(row["image"]).is_file() for row in lines("rows.jsonl"))


@pytest.mark.parametrize("content", [b"text\none\rtwo\nthree\n", b"title,text\r\na,one\rb,two\r\nc,three\r\n"])
def test_a_lone_cr_makes_no_row_of_a_table(content):
    Path("t.csv").write_bytes(content)
    message = refused("prepare table t.csv --out rows.jsonl")
    assert message.startswith("t.csv, line 2: ") and "lone carriage return" in message
    for end in (b"\r", b"\r\r\n"):
        Path("t.csv").write_bytes(end.join([b"text", b"one", b'"two\rlines"', b""]))
        run("prepare table t.csv --out rows.jsonl")
        assert [row["text"].split() for row in lines("rows.jsonl")] == [["one"], ["two", "lines"]]


def test_the_real_commongen_reads_the_same_in_the_hubs_layout(shared):
    published = shared / "data/commongen/commongen.dev.jsonl"
    sets = [one for one in lines(published) if one["concept_set"] != "cut_V#hair_N#style_N"]  # untagged, it has a twin
    write_rows("own.jsonl", sets)
    words = [[concept[:-2] for concept in one["concept_set"].split("#")] for one in sets]
    pairs = zip(words, sets, strict=True)
    write_rows("hub.jsonl", [{"concepts": own, "target": target} for own, one in pairs for target in one["scene"]])
    for name in ("own", "hub"):
        run(f"prepare commongen {name}.jsonl --out {name}.rows.jsonl")
    own, hub = ([(row["text"], row["references"]) for row in lines(f"{name}.rows.jsonl")] for name in ("own", "hub"))
    assert own == hub

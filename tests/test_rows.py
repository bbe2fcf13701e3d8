import json
from pathlib import Path

from mindseye.console import Refusal
from mindseye.formats import records
from mindseye.formats.files import write_lines, write_text
from mindseye.formats.rows import Row, read_rows, shuffled_partners
from mindseye.formats.store import Store

import pytest
from conftest import refused
from hypothesis import given
from hypothesis import strategies as st

WORDS = st.text(min_size=1).filter(str.strip)


@given(st.lists(st.tuples(st.text(), st.text(), st.lists(WORDS, max_size=2)), min_size=1, max_size=5))
def test_rows_come_back_as_they_were_written(values):
    rows = [Row(f"r{i}", text, title, "", references) for i, (text, title, references) in enumerate(values)]
    write_lines(Path("rows.jsonl"), (row.stored(Path()) for row in rows))
    assert read_rows(Path("rows.jsonl")) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_rows_as_people_save_them(encoding):
    Path("r.jsonl").write_bytes(
        '\r\n{"ID": 7, " Text": "café – naïve"}\r\r{"text": "b", "references": "c"}'.encode(encoding)
    )
    assert read_rows(Path("r.jsonl")) == [Row("7", "café – naïve"), Row("2", "b", references=["c"])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "b"', "not valid JSON"),
        ('{"id": 1, "text": "b"}', "id '1' is repeated"),
        ('{"words": "b"}', "no text field (found words)"),
        ('{"text": " "}', "no text"),
        ('{"text": ["b"]}', "text must be text"),
        ('{"text": "\\ud800"}', "not valid JSON"),
        ("[1]", "expected one object"),
        (json.dumps({"text": "b" * 1_000_000}), "longer than the limit"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_before_any_model_is_sought(line, cause):
    Path("r.jsonl").write_text('{"text": "a"}\n' + line)
    assert refused("render r.jsonl --renderer ./none --out p").startswith(f"r.jsonl, line 2: {cause}")
    assert not Path("p").exists()


@given(st.sets(st.text(), min_size=2))
def test_shuffling_gives_each_row_another_rows_partner(ids):
    partners = shuffled_partners(list(ids))
    assert sorted(partners) == list(range(len(ids))) and all(i != partner for i, partner in enumerate(partners))


def test_a_failed_write_leaves_the_old_file():
    write_text(Path("a"), "old")
    with pytest.raises(ZeroDivisionError):
        write_lines(Path("a"), ({"x": 1 / n} for n in (1, 0)))
    assert Path("a").read_text() == "old" and [path.name for path in Path().iterdir()] == ["a"]


def test_a_store_survives_a_torn_line():
    Store(Path("j")).add({"a": 1})
    with open("j.0", "a") as file:
        file.write('\n{"b": ')
    Store(Path("j")).add({"c": 3})
    assert Store(Path("j")) == {"a": 1, "c": 3}


def test_a_newer_format_is_refused():
    Path("f.npy").touch()
    Path("f.npy.json").write_text(json.dumps({"format": records.FORMAT + 1, "stage": "features"}))
    with pytest.raises(Refusal, match="newer mindseye"):
        records.read(Path("f.npy"), records.Encoded)

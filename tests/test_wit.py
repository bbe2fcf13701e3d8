"""prepare.py wit, against a loopback server that answers as Wikimedia does."""

import csv
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from mindseye.datasets import wikimedia, wit

import pytest
from conftest import HARD, lines, photograph, refused, run, stored
from hypothesis import given, settings
from hypothesis import strategies as st

UPLOAD = "https://upload.wikimedia.org/wikipedia/commons/a/ab"
ITEMS = {"Douglas Adams": "Q42", "Los Angeles": "Q65", "Deleted": "Q6"}
OFFLINE = "--no-instance-filter --no-download"


def shard(*rows):
    usual = dict(zip(wit.COLUMNS, ["en", f"{UPLOAD}/ok.jpg", "Puffin", "", "A caption", "The page.", ""], strict=True))
    with gzip.open("s.tsv.gz", "wt", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*usual, "original_width"], delimiter="\t")
        writer.writeheader()
        writer.writerows(usual | {"original_width": 900} | row for row in rows)


@pytest.fixture
def server(shared, monkeypatch):
    recorded = {name.stem: json.loads(name.read_bytes()) for name in (shared / "data/wikidata").glob("*.json")}
    entities = recorded["wbgetentities-Q6-Q42-P31"]["entities"] | recorded["wbgetentities-Los-Angeles"]["entities"]
    human = entities["Q42"]["claims"]["P31"][0]
    bird = {"claims": {"P31": [human | {"rank": "deprecated"}, {"mainsnak": {"snaktype": "somevalue"}}]}}
    jpeg = Path(photograph("real.jpg", 0)).read_bytes()
    state = SimpleNamespace(requests=[], faults=[], slept=[], maxlag=recorded["error-maxlag-full"])

    def answer(path, query):
        if state.faults and (fault := state.faults.pop(0)):
            return fault
        if path == "/wikipedia":
            titles = query["titles"].split("|")
            steps = {"normalized": [{"from": "lA", "to": "LA"}], "redirects": [{"from": "LA", "to": "Los Angeles"}]}
            pages = [
                {"title": t, "pageprops": {"wikibase_item": ITEMS.get(t, "Q999")}}
                for t in [*titles, "Los Angeles"]
                if t not in ("Gone", "lA")
            ]
            return (
                200,
                {},
                {"query": steps | {"pages": {"-1": {"title": "Gone", "missing": ""}} | dict(enumerate(pages))}},
            )
        if path == "/wikidata":
            return 200, {}, {"entities": {id: entities.get(id, bird) for id in query["ids"].split("|")}}
        elsewhere = {"Location": f"http://localhost:{http.server_port}/500px-ok.jpg"}  # this server, by another name
        replies = {
            "ok": (200, {}, jpeg),
            "ok2": (200, {}, jpeg),
            "broken": (500, {}, b""),
            "failing": (429, {}, b"Too many thumbnail requests for failing image"),
            "huge": (200, {}, jpeg + bytes(9000)),
            "moved": (302, elsewhere, b""),
        }
        return replies.get(path.rpartition("px-")[2].removesuffix(".jpg"), (404, {}, b""))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            state.requests.append((address.path, query := dict(parse_qsl(address.query)), self.headers["User-Agent"]))
            status, headers, body = answer(address.path, query)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    http = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(
        wikimedia, "time", SimpleNamespace(sleep=state.slept.append, monotonic=lambda: 0, time=lambda: 0)
    )
    monkeypatch.setattr(wikimedia, "MAX_BYTES", 9000)
    url = f"http://127.0.0.1:{http.server_port}"
    state.command = f"prepare wit s.tsv.gz --out r.jsonl --contact me@example.org --wikipedia {url}/wikipedia --wikidata {url}/wikidata --mirror {url}"
    yield state
    http.shutdown()
    http.server_close()


def test_the_text_filters():
    caption = "caption_reference_description"
    shard(
        {},
        {},
        {"language": "fr"},
        {caption: ""},
        {caption: "Sa\u0303o Paulo"},
        {"context_page_description": ""},
        {caption: "“A”\xa0– b", "context_section_description": '"The"\n\tsection.'},
    )
    run(f"prepare wit s.tsv.gz {OFFLINE} --out r.jsonl")
    assert [row["text"] for row in lines("r.jsonl")] == ["The page.", '"The"\n\tsection.']
    assert list(stored("r.jsonl.json")["dropped"].values()) == [1] * 5
    Path("s.tsv.gz").write_bytes(Path("s.tsv.gz").read_bytes()[:-20])
    assert (
        refused(f"prepare wit s.tsv.gz {OFFLINE} --out r.jsonl").startswith("s.tsv.gz: cut short")
        and len(lines("r.jsonl")) == 2
    )
    assert refused("prepare wit s.tsv.gz --out r.jsonl").startswith("--contact")


def test_the_real_rows(shared):
    folder = shared / "data/wit"
    run(
        f"prepare wit {folder}/wit_en_1250_relaid.tsv {folder}/original_rows/train_2rows.tsv {folder}/original_rows/kaggle_train_2rows.tsv {OFFLINE} --out r.jsonl"
    )
    dropped = stored("r.jsonl.json")["dropped"]
    assert dropped["not English"] == 3 and len(lines("r.jsonl")) + sum(dropped.values()) == 1254


def test_types_are_looked_up_in_batches_through_redirects_and_only_once(server):
    shard(
        *(
            {"page_title": title}
            for title in ["Douglas Adams", "lA", "Gone", "Deleted", *(f"Bird {i} & co" for i in range(60))]
        )
    )
    server.faults = [None, (200, {"Retry-After": "17"}, server.maxlag)]
    run(f"{server.command} --no-download")
    assert len(lines("r.jsonl")) == 60 and list(stored("r.jsonl.json")["dropped"].values()) == [2, 2]
    assert [len(query["titles"].split("|")) for _, query, _ in server.requests if "titles" in query] == [50, 14]
    assert all(
        query["maxlag"] == "5" and "mindseye/0.1 (me@example.org) requests/" in agent
        for _, query, agent in server.requests
    )
    assert "me@example.org" not in Path("r.jsonl.json").read_text()
    assert 17 in server.slept and min(server.slept[1:]) >= 0.3
    server.requests.clear()
    run(f"{server.command} --no-download")
    assert not server.requests and len(lines("r.jsonl")) == 60


@pytest.mark.parametrize(
    "fault", [(503, {}, b""), (200, {}, b"<html>"), (200, {}, {"error": {"code": "x"}}), (200, {}, {"entities": {}})]
)
def test_a_failed_look_up_never_passes_as_keep(server, fault):
    shard({"page_title": "Douglas Adams"}, {})
    server.faults = [None] + [fault] * 9
    assert "/wikidata: " in refused(f"{server.command} --no-download") and not Path("r.jsonl").exists()
    server.faults = []
    run(f"{server.command} --no-download")
    assert [row["title"] for row in lines("r.jsonl")] == ["Puffin"]


def test_downloads_skip_retry_count_and_resume(server):
    shard(
        *({"image_url": f"{UPLOAD}/{name}.jpg"} for name in ("ok", "dead", "failing", "huge", "moved")),
        {"image_url": "file:///a/b/c/d/ok.jpg"},
    )
    server.faults = [(429, {"Retry-After": "40"}, b"")]
    run(f"{server.command} --no-instance-filter")
    (row,) = lines("r.jsonl")
    assert (
        Path(row["image"]).read_bytes() == Path("real.jpg").read_bytes() and len(list(Path("r.images").iterdir())) == 1
    )
    assert stored("r.jsonl.json")["dropped"] == {"dead picture link": 5} and 40 in server.slept
    assert server.requests[0][0] == "/wikipedia/commons/thumb/a/ab/ok.jpg/500px-ok.jpg" and len(server.requests) == 6
    run(f"{server.command} --no-instance-filter")
    assert len(server.requests) == 6 and lines("r.jsonl") == [row]


def test_thumbnail_names():
    assert wikimedia.thumbnail(f"{UPLOAD}/A.svg", 90).endswith("/thumb/a/ab/A.svg/500px-A.svg.png")
    assert wikimedia.thumbnail(f"{UPLOAD}/A.TIF", 900).endswith("/A.TIF/lossy-page1-500px-A.TIF.jpg")
    assert wikimedia.thumbnail(f"{UPLOAD}/A.webp", 900).endswith("/A.webp/500px-A.webp.png")
    name = "%C3%A9" * 78  # with its ending, 160 bytes
    assert wikimedia.thumbnail(f"{UPLOAD}/{name}.JPG", 900).endswith(f"/500px-{name}.JPG")
    assert wikimedia.thumbnail(f"{UPLOAD}/{name}s.JPG", 900).endswith("s.JPG/500px-thumbnail.jpg")
    assert wikimedia.thumbnail(f"{UPLOAD}/A.jpg", 300) == "/wikipedia/commons/a/ab/A.jpg"
    assert wikimedia.thumbnail(f"{UPLOAD}/A.jpg".replace(".org", ".org.example"), 900) is None
    assert len(wikimedia.EXCLUDED_TYPES) == 45


def test_a_picture_that_cannot_be_rendered_does_not_block_the_rest(server):
    shard(*({"image_url": f"{UPLOAD}/{name}.jpg"} for name in ("broken", "ok")))
    run(f"{server.command} --no-instance-filter")
    assert len(lines("r.jsonl")) == 1 and stored("r.jsonl.json")["dropped"] == {wikimedia.NOT_SERVED: 1}


def test_a_maintenance_page_marks_no_link_dead(server):
    shard(*({"image_url": f"{UPLOAD}/{name}.jpg"} for name in ("ok", "ok2")))
    server.faults = [None] + [(200, {}, b"<html>Back soon")] * 50
    assert "not a picture" in refused(f"{server.command} --no-instance-filter")
    server.faults = []
    run(f"{server.command} --no-instance-filter")
    assert len(lines("r.jsonl")) == 2


def test_an_hour_of_lag_is_waited_out(server):
    shard({})
    server.faults = [None] + [(200, {"Retry-After": "5"}, server.maxlag)] * 70
    run(f"{server.command} --no-download")
    assert len(lines("r.jsonl")) == 1 and sum(server.slept) > 3600


def test_a_stray_quote_in_a_shard_swallows_no_row():
    run(f"prepare wit {HARD}/tables/wit_stray_quote.tsv {OFFLINE} --out r.jsonl")
    assert [row["text"] for row in lines("r.jsonl")] == ['"Unclosed quote starts here.', "Two.", "Three.", "Four."]


@settings(max_examples=40)
@given(
    st.lists(
        st.text(st.sampled_from('ab "\n\t'), max_size=10).map(lambda text: f"{text}.".strip()), min_size=1, max_size=6
    )
)
def test_no_row_of_a_shard_is_lost_or_invented(texts):
    shard(*({"page_title": str(i), "context_section_description": text} for i, text in enumerate(texts)))
    run(f"prepare wit s.tsv.gz {OFFLINE} --out r.jsonl")
    assert [row["text"] for row in lines("r.jsonl")] == texts


def test_the_held_rows_are_the_same_for_any_seed_and_fraction():
    shard(
        *(
            {
                "page_title": f"P{i}",
                "image_url": f"{UPLOAD}/{i // 2}.jpg",
                "caption_reference_description": f"C{i}",
                "context_page_description": f"T{i}",
            }
            for i in range(40)
        )
    )
    for seed in (1, 2):
        run(f"prepare wit s.tsv.gz {OFFLINE} --hold-out 6 --fraction 0.5 --seed {seed} --out {seed}.jsonl")
    assert lines("1.held.jsonl") == lines("2.held.jsonl") and lines("1.jsonl") != lines("2.jsonl")
    assert len({int(row["title"][1:]) // 2 for row in lines("1.held.jsonl")}) == 3  # two rows share each picture


@pytest.mark.parametrize(("flags", "count"), [("", 10), ("--fraction 0.5", 5), ("--hold-out 3", 7)])
def test_reading_stops_at_the_limit_which_counts_rows_that_pass(flags, count):
    rows = [
        {"page_title": f"T{i}", "context_page_description": f"Page {i}.", "caption_reference_description": f"C{i}"}
        | {"image_url": f"{UPLOAD}/{i}.jpg", "language": "en" if i % 2 else "fr"}
        for i in range(60)
    ]
    shard(*rows)
    Path("unread.tsv.gz").write_text("damaged")
    run(f"prepare wit s.tsv.gz unread.tsv.gz {OFFLINE} --limit 10 {flags} --out r.jsonl")
    assert len(lines("r.jsonl")) == count

import re
from html.parser import HTMLParser
from pathlib import Path

import illustrate
from mindseye import page
from mindseye.article import Article

import pytest
from conftest import photograph
from hypothesis import given
from hypothesis import strategies as st

PROSE = "The old harbour lies behind a wall of granite, and fishing boats shelter there from the gales of winter."
NOT_PROSE = [
    "# A heading",
    f"```\n# not a heading\n\n{PROSE}\n```",
    f"~~~\n{PROSE}\n~~~",
    f"| a | b |\n|---|---|\n| {PROSE} | x |",
    f"<!--\n\n{PROSE}\n\n-->",
    "* * *",
    "[name]: https://example.org",
    "![a picture](theirs.png)",
]
BLOCKS = [
    *NOT_PROSE,
    PROSE,
    PROSE.replace(", ", ",\n"),
    f"> {PROSE}",
    f"1. {PROSE}\n2. {PROSE}",
    "Short\u2028one.",
    "== Part ==",
]
OURS = re.compile(r"(\r?\n)?\r?\n[ >]*!\[ours\]\(x\.png\)")


@given(
    st.lists(st.sampled_from(BLOCKS), min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["\n", "\n\n"]),
    st.booleans(),
    st.booleans(),
)
def test_taking_our_lines_out_gives_back_the_source(blocks, end, gap, final_newline, plain):
    source = (gap.join(blocks) + "\n" * final_newline).replace("\n", end)
    article = Article(source, plain)
    pictures = [(passage, "![ours](x.png)") for passage in article.passages()]
    assert OURS.sub("", article.with_pictures(pictures)) == source
    assert article.markdown.render(article.body_with_pictures(pictures)).count('src="x.png"') == len(pictures)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.data())
def test_any_number_of_pictures_up_to_the_paragraphs(lengths, data):
    passages = Article("\n\n".join("word " * n + "end." for n in lengths), False).passages()
    count = data.draw(st.integers(1, len(lengths)))
    assert len({p.line for p in illustrate.choose(passages, count, {}, set()).values()}) == count


@pytest.mark.parametrize(
    "front", [f"---\ntitle: 'Ports'\nabout: {PROSE}\n---", f'+++\ntitle = "Ports"\n\nabout = "{PROSE}"\n+++']
)
def test_only_prose_is_a_passage(front):
    blocks = [
        front,
        *NOT_PROSE,
        "The only prose.",
        "## References",
        PROSE,
        "### Books",
        PROSE,
        "## Sources",
        f"Low, A. (1999). {PROSE}",
    ]
    article = Article("\n\n".join(blocks), False)
    assert [passage.text for passage in article.passages()] == ["The only prose."]
    assert Article(f"{front}\n{PROSE}", False).title == "Ports"


def test_plain_text_may_be_wrapped_or_a_paragraph_a_line():
    wrapped = Article("Ports\n\n    " + PROSE.replace(", ", ",\n") + "\n\n" + PROSE, True)
    assert (wrapped.title, [p.text for p in wrapped.passages()]) == ("Ports", [PROSE] * 2)
    long = f"{PROSE} {PROSE}"
    unwrapped = Article(f"{long}\n== Boats ==\n{long}\n{long}\n\nReferences\n\n{long}", True)
    assert [(p.heading, p.line) for p in unwrapped.passages()] == [("", 0), ("Boats", 2), ("Boats", 3)]


def test_pictures_are_spread_through_the_document():
    passages = Article("\n\n".join([PROSE * 3] * 10 + [PROSE] * 60), False).passages()
    quarters = [4 * p.position // (passages[-1].position + 20) for p in illustrate.spread(passages, 4)]
    assert quarters == [0, 1, 2, 3]


def test_nothing_in_an_article_can_run_or_leak():
    Path("site").mkdir()
    photograph("site/inside.png", 0), photograph("outside.png", 1)
    source = (
        "# <script>x()</script>\n\n<script>x()</script>\n\nText <img src=x onerror=x()> [a](javascript:x()) "
        '[b](JaVa&#115;cript:x()) <javascript:x()> [fine](other.md)\n\n!["><script>](inside.png) ![](../outside.png)'
    )
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(page.article_page(Article(source, False), source, Path("site"), {}))
    assert {name for name, _ in tags} == {"html", "meta", "title", "style", "h1", "pre", "p", "a", "img"}
    assert [found["href"] for name, found in tags if name == "a"] == ["other.md"]
    assert [found["src"][:14] for name, found in tags if name == "img"] == ["data:image/png", "../outside.png"]

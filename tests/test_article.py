"""Reading an article, and its page. No model is needed."""

import base64
import io
import re
import shutil
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

from mindseye.articles import choosing, matching
from mindseye.articles.article import Article, marker_line, read_source
from mindseye.articles.layout import Layout
from mindseye.articles.page import article_page

import numpy as np
import pytest
from conftest import HARD, photograph
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

PROSE = "The old harbour lies behind a wall of granite, and fishing boats shelter there from the gales of winter."
OPAQUE = [
    f"```\n# not a heading\n\n{PROSE}\n```",
    f"~~~\n{PROSE}\n~~~",
    f"$$\nx\n=\n\n{PROSE}\n$$",
    f"\\begin{{align}}\n\n{PROSE}\n\n\\end{{align}}",
    f"{{% highlight c %}}\n\n{PROSE}\n\n# x\n{{% endhighlight %}}",
    f'{{{{< note a="b" >}}}}\n\n{PROSE}\n\n{{{{< /note >}}}}',
    f"::: {{.callout}}\n::: inner\n{PROSE}\n:::\n\n{PROSE}\n:::",
    f"<Tabs on={{() => 1}}>\n\n{PROSE}\n\n</Tabs>",
    f"export const note = {{\n text: '{PROSE}' }}",
]
HIDDEN = [
    "<!--\n\nSECRET\n\n-->",
    "{%- comment -%}\n\nSECRET\n\n{%- endcomment -%}",
    "{/* SECRET\n\nSECRET */}",
    "{{/* SECRET */}}",
    "{::comment}\nSECRET\n{:/comment}",
    "<div hidden>\n\nSECRET\n\n</div>",
    "{% if x %}\n<!-- SECRET -->\n{% endif %}",
]
NOT_PROSE = [
    "# A heading",
    f"| a | b |\n|---|---|\n| {PROSE} | x |",
    "* * *",
    "[name]: https://example.org",
    "![a picture](theirs.png)",
    *OPAQUE,
    *HIDDEN,
]
BLOCKS = [
    *NOT_PROSE,
    PROSE,
    PROSE.replace(", ", ",\n"),
    f"> {PROSE}",
    f"1. {PROSE}\n2. {PROSE}",
    "Short\u2028one.",
    "== Part ==",
    f"{PROSE} <!-- SECRET\n\nSECRET -->",
]
MD, TXT = Path("a.md"), Path("a.txt")


def hard(name):
    return Article(read_source(HARD / "articles" / name), HARD / "articles" / name)


def page_of(article):
    return article_page(article, Layout(article.path))


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.feed(page)
    return tags


def embedded(page):
    return [base64.b64decode(content) for content in re.findall(r'src="data:[^,]+,([^"]+)"', page)]


@given(
    st.lists(st.sampled_from(BLOCKS), min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
    st.sampled_from([MD, TXT]),
)
def test_our_lines_show_and_taking_them_out_gives_back_the_source(blocks, end, final_newline, path):
    source = ("\n\n".join(blocks) + "\n" * final_newline).replace("\n", end)
    article = Article(source, path)
    pictures = [(passage, "![ours](x.png)") for passage in article.passages()]
    illustrated = article.with_lines(pictures)
    assert re.sub(r"\r?\n(\r?\n|[ >]+)!\[ours\]\(x.png\)", "", illustrated) == source
    planned = Article(article.with_lines([(passage, "<!-- picture -->") for passage, _ in pictures]), path)
    drawn = planned.with_lines([(place, "![ours](x.png)") for place in planned.marked(planned.passages())])
    assert drawn.split() == illustrated.split()
    page = page_of(Article(illustrated, MD))
    assert page.count('src="x.png"') == len(pictures) and "SECRET" not in page + str(pictures)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.data())
def test_any_number_of_pictures_up_to_the_paragraphs(lengths, data):
    passages = Article("\n\n".join("word " * n + "end." for n in lengths), MD).passages()
    count = data.draw(st.integers(1, len(lengths)))
    first = choosing.spread(passages, data.draw(st.integers(0, count)))
    assert len({p.line for p in first + choosing.more(first, count - len(first), passages, None)}) == count


@pytest.mark.parametrize(
    "front",
    [
        f"\n---\ntitle: 'Ports' # SECRET\nabout: {PROSE}\n---",
        f'+++\ntitle = "Ports"\n\nabout = "{PROSE}"\n+++',
        f'{{\n  "title": "Ports",\n"about": "{PROSE}"\n}}',
    ],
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
    article = Article("\n\n".join(blocks), MD)
    assert [(passage.heading, passage.text) for passage in article.passages()] == [("", "The only prose.")]
    assert Article(f"{front}\n{PROSE}", MD).title == "Ports"


@pytest.mark.parametrize(
    ("front", "title"),
    [
        ("---\ncover:\n  title: Nested\n---", "a"),
        ("---\ntitle: >\n  1984 and\n  after\n---", "1984 and after"),
        ("---\ntitle: [unclosed\n---", "a"),
        ("Title: Ports: a history\nDate: 2020", "Ports: a history"),
    ],
)
def test_the_title_is_a_top_level_key(front, title):
    assert Article(f"{front}\n\n{PROSE}", MD).title == title


def test_percent_signs_hide_text_only_in_a_vault():
    source = f"Begin with %%time here.\n\n{PROSE}\n\nOr with %%bash there."
    assert len(Article(source, MD).passages()) == 3
    Path(".obsidian").mkdir()
    assert PROSE not in page_of(Article(source, MD))


@pytest.mark.parametrize("between", ["", "## Map", "| a |\n|-|", "```\nx\n```", "* * *", "*A caption*"])
def test_a_picture_is_next_to_a_paragraph_only_with_nothing_between(between):
    above, below = Article("\n\n".join([PROSE, between, "![](own.png)", between, PROSE]), MD).passages()
    assert above.pictured == below.pictured == (not between)


def test_code_and_prices_are_not_taken_for_comments_or_maths():
    source = "Write `<!--` or `%%` to begin one.\n\n```\n<!-- shown -->\n```\n\nIt costs $5, or $$ to the locals.\n\nThe end is here."
    assert len(Article(source, MD).passages()) == 3 and "shown" in page_of(Article(source, MD))


@pytest.mark.parametrize(
    "name", ["html-comments.md", "obsidian-comment.md", "liquid-comment.md", "front-matter-after-blank.md"]
)
def test_private_text_reaches_neither_the_page_nor_a_prompt(name):
    shutil.copytree(HARD / "articles", "vault"), Path("vault/.obsidian").mkdir()
    article = Article(read_source(Path("vault", name)), Path("vault", name))
    page = page_of(article)
    assert article.passages() and not re.search(
        "SECRET|landlord|check the date|fishing boat", page + str(article.passages())
    )
    assert all(b"SECRET" not in content and not Image.open(io.BytesIO(content)).getexif() for content in embedded(page))
    assert name != "html-comments.md" or ("Visible note." in page and len(embedded(page)) == 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("jekyll-highlight.md", [("", "Every"), ("", "So")]),
        ("display-math.md", [("Why a hull floats", "The"), ("Why a hull floats", "A")]),
        ("gutenberg.txt", [("", "Later")]),
        ("quarto.qmd", [("Harbour", "The"), ("Harbour", "The")]),
        ("one-stray-byte.md", [("", "The"), ("", "It")]),
    ],
)
def test_the_passages_of_hard_articles(name, expected):
    assert [(passage.heading, passage.text.split()[0]) for passage in hard(name).passages()] == expected


@pytest.mark.parametrize("name", ["photo-html.md", "photo-hugo.md", "photo-obsidian.md"])
def test_the_writers_own_picture_counts_in_any_notation(name):
    assert [passage.heading for passage in choosing.spread(hard(name).passages(), 1)] == ["Orchard"]
    assert 'src="boat.jpg"' in page_of(hard(name))


def test_the_page_shows_every_kind_of_picture_and_all_of_a_deep_list():
    assert len(embedded(page_of(hard("own-pictures/post.md")))) == 5
    assert "THE END" in page_of(hard("deep-list.md"))
    Path("map.svg").write_text(
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:i="i" i:file="SECRET"><metadata>SECRET</metadata><g/></svg>'
    )
    inline = base64.b64encode((HARD / "articles/house.jpg").read_bytes()).decode()
    contents = embedded(page_of(Article(f'![](map.svg) <img src="data:image/jpeg;base64,{inline}">', MD)))
    assert len(contents) == 2 and not any(b"SECRET" in content for content in contents)


def test_plain_text_may_be_wrapped_or_a_paragraph_a_line():
    wrapped = Article("Ports\n\n    " + PROSE.replace(", ", ",\n") + "\n\n" + PROSE, TXT)
    assert (wrapped.title, [p.text for p in wrapped.passages()]) == ("Ports", [PROSE] * 2)
    long = f"{PROSE} {PROSE}"
    unwrapped = Article(f"{long}\n== Boats ==\n{long}\n{long}\n\nReferences\n\n{long}", TXT)
    assert [(p.heading, p.line) for p in unwrapped.passages()] == [("", 0), ("Boats", 2), ("Boats", 3)]


def test_pictures_are_spread_through_the_document():
    passages = Article("\n\n".join([PROSE * 3] * 10 + [PROSE] * 60), MD).passages()
    quarters = [4 * p.position // (passages[-1].position + 20) for p in choosing.spread(passages, 4)]
    assert quarters == [0, 1, 2, 3]


@pytest.mark.download
def test_something_to_show_beats_a_long_argument():
    argument = (
        "Then my brother rang, and we argued about money for an hour, and he said that I never listen, and I said the same of him. "
        * 2
    )
    source = f"{argument}\n\nIn the morning the tent stood in thick fog by the lake.\n\nThanks for reading, and please subscribe so that you hear when the next part of this story is out."
    appeal = partial(choosing.concreteness, "sentence-transformers/all-MiniLM-L6-v2", "cpu")
    (chosen,) = choosing.spread(Article(source, MD).passages(), 1, appeal)
    assert "tent" in chosen.text


def test_a_subject_is_not_drawn_twice():
    others = ["Down the hole: white rabbit with a watch"]
    assert choosing.freshest(["rabbits in a field", "key on a table"], others) == "key on a table"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Text.\n<!-- picture -->\n---", "Text.\n\nP\n\n---"),
        ("One <!-- picture --> and\ntwo. <!-- picture -->\n", "One  and\ntwo. \n\nP\n\nP\n"),
        ("Text.\r\n\r\n<!-- picture: a\r\nkite -->\r\n", "Text.\r\n\r\nP\r\n"),
        ("| a |\n|-|\n| <!-- picture: a --> |\n| b |", "| a |\n|-|\n|  |\n| b |\n\nP"),
        ("1. Text.\n\n    %% picture: a %%\n2. More.", "1. Text.\n\n    P\n2. More."),
        ("> Text.\n> {/* picture: a */}", "> Text.\n> P"),
        (code := "Text `<!-- picture -->` here.\n\n    <!-- picture -->\n\n```\n<!-- picture -->\n```", code),
    ],
)
def test_a_picture_takes_its_markers_place(source, expected):
    Path(".obsidian").mkdir()
    article = Article(source, MD)
    assert article.with_lines([(place, "P") for place in article.marked(article.passages())]) == expected


@pytest.mark.parametrize("path", [MD, Path("a.mdx")])
def test_no_words_can_end_their_marker(path):
    article = Article(marker_line("a ---> b **/} {{ c }}", path), path)
    assert len(article.markers) == 1 and not "".join(article.body).strip() and "{{" not in article.source


def test_stray_brackets_are_text_and_links_are_links():
    article = Article("![[[[ ^[ [a [b [c]] d](e.md) and [^1]\n\n[^1]: A note.", MD)
    assert article.tokens[1].children[0].content == "![[[[ ^[ " and page_of(article).count("<a ") == 3


def test_the_order_taken_settles_what_clip_cannot():
    merit = np.array([[0, 0, 0, 0, 0, 0.1, 0, 0], [0, 0.1, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0.03, 0, 0, 0, 0.035]])
    places = Article(f"{PROSE}\n\n" * 8, MD).passages(), np.zeros(8), False
    assert matching.place(merit, [None] * 3, *places) == [5, 1, 7]
    assert matching.place(merit, ["2020-03", "2020-01", "2020-02"], *places) == [5, 1, 3]


def test_nothing_in_an_article_can_run_or_leak():
    Path("site").mkdir()
    photograph("site/inside.png", 0), photograph("outside.png", 1)
    source = (
        "# <script>x()</script>\n\n<script>x()</script>\n\nText <img src=x onerror=x()> [a](javascript:x()) "
        '<a href="data:text/html,x">b</a> [fine](other.md)\n\n<figure><img src="inside.png"></figure>\n\n![](../outside.png)'
    )
    tags = tags_of(page_of(Article(source, Path("site/a.md"))))
    assert {name for name, _ in tags} == {"html", "meta", "title", "style", "h1", "p", "a", "img", "figure"}
    assert [found["href"] for _, found in tags if "href" in found] == ["other.md"] and "onerror" not in str(tags)
    assert [found["src"][:14] for name, found in tags if name == "img"] == [
        "x",
        "data:image/png",
        "../outside.png",
    ]

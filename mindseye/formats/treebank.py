"""Words as COCO's scorers see them: the Penn Treebank's tokens, in lower case, less most punctuation.

COCO's own tokeniser is Stanford's, which needs Java. The tests hold this one to it.
"""

import re

ABBREVIATIONS = (
    "mr mrs ms dr prof st mt jr sr gen col capt lt sgt rev inc ltd co corp bros vs etc ave blvd rd ft "
    "jan feb aug sep sept oct nov dec"
)
TOKEN = re.compile(
    rf"""
      (?:[a-z]\.){{2,}}                                    # u.s.
    | (?:{"|".join(ABBREVIATIONS.split())})\.(?![a-z])     # mr.
    | [a-z]\.(?=\s)                                        # an initial
    | [^\W\d_]+?(?=n't\b) | n't\b | '(?:s|m|d|re|ve|ll|em|\d0s)\b | 'n' | \bcan(?=not\b)
    | \b(?:gon|wan)(?=na\b) | \bgot(?=ta\b) | \b(?:gim|lem)(?=me\b)
    | \b(?:[dlo]'[^\W\d_]{{2,}}|ma'am)(?:-\w+)*            # o'clock
    | [^\W\d_]\w*(?:[.!?][^\W\d_]\w*)+                     # a stop with no space after it stays inside
    | \d*(?:[.,:]\d+)+(?:-\w+)*                            # 3.5, 1,000, 10:30
    | \w+(?:[-/]\w+)*
    | [?!]+ | \S
    """,
    re.VERBOSE,
)
PUNCTUATION = set("'`\".?!,:;-–—…“”‘«»")
BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}  # COCO leaves them in


def treebank(text: str) -> str:
    tokens = TOKEN.findall(re.sub(r"\.{2,}", " ", text.lower().replace("’", "'")))
    return " ".join(BRACKETS.get(token, token) for token in tokens if token not in PUNCTUATION)

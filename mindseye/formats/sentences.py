"""Where English sentences end."""

import re

TITLES = "Mr Mrs Ms Dr Prof St Mt Jr Sr Gen Col Capt Lt Sgt Rev Inc Ltd Co vs ca approx"
NO_ABBREVIATION = r"(?<!\b[A-HJ-Z])(?<!\.[a-zA-Z])" + "".join(rf"(?<!\b{title})" for title in TITLES.split())
CLOSERS = r"[\"”’')]*"

# Not the dot of "Mr.", "J. Smith", "e.g." or "3.5". After a digit, only what follows can tell.
FULL_STOP = re.compile(rf"(?<!\.){NO_ABBREVIATION}(?<!\d)\.+{CLOSERS}(?=\s|$)|(?<=\d)\.+{CLOSERS}(?=\s)")
SENTENCE_END = re.compile(rf"(?:{NO_ABBREVIATION}\.|[!?]){CLOSERS}(?=\s+[\"“‘]?[A-Z]|\s*$)")


def sentences(text: str) -> list[str]:
    marked = SENTENCE_END.sub(lambda end: end.group() + "\n", text)
    return [line.strip() for line in marked.split("\n") if line.strip()]

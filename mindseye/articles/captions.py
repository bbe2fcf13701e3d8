"""A photograph's alt text: the caption that its owner stored in it, else a captioning model's sentence."""

import html
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindseye.console import batches, say
from mindseye.formats.files import cache_folder, digest, file_digest
from mindseye.formats.pictures import Unreadable, opened, reduced
from mindseye.formats.store import Store
from mindseye.formats.text import AS_WINDOWS
from mindseye.models import sources
from mindseye.models.presets import PRESETS
lazy from mindseye.models import hardware
lazy from mindseye.networks.scorers import Captioner

from PIL import ExifTags, IptcImagePlugin

OPENING = " A photograph of"  # left to itself, the model lists "trees, grass and the sky", or invents what signs say
# The likeliest whole sentence. It is short, and the longer the model goes on, the more it invents.
SEARCH = {"num_beams": 4, "length_penalty": 0.0, "no_repeat_ngram_size": 3}
# It miscounts. And in "A photograph of a man is hanging on a wall", the verb belongs to the opening.
DOUBTFUL = re.compile(r"^(?:\d+|three|four|five|six) |(?: that| which)? is \w+(?:ed|en|ing|own|ible)\b[^.]*")
XMP = rb"<\w+:(?:AltTextAccessibility|description)\b[^>]*>\s*<rdf:Alt\b[^>]*>\s*<rdf:li\b[^>]*>([^<]*)"
BOILERPLATE = re.compile(  # of cameras and apps. Of single words, Heron is a caption, and ASCII, cof and IMG_42 are not
    r"""(?ix) digital\ ?(still\ ?)?camera | camera\ pictures | \bDSC\b | DCIM | ^<.*>$ | ^VLUU | Maker: | ^LEAD\ Tech
    | ^(created|processed|made|edited|shot)\ (with|by|on)\b | ^my\ beautiful\ picture | \.jpe?g$
    | ^(default|untitled|screenshot|picture|image|\W*)$ | ^(?!(?-i:[A-Z][a-z]+\W?$))[!-~]+$"""
)


def embedded_caption(path: Path) -> str:
    """From XMP, IPTC or EXIF, in that order."""
    found: list[Any] = []
    with suppress(Unreadable), opened(path) as stored:
        found += re.findall(XMP, stored.info.get("xmp") or b"")
        found.append((IptcImagePlugin.getiptcinfo(stored) or {}).get((2, 120)))  # type: ignore[arg-type]
        found.append(str(stored.getexif().get(ExifTags.Base.ImageDescription, "")).encode("latin-1", "replace"))
    texts = [one.decode(errors="surrogateescape").translate(AS_WINDOWS) for one in found if isinstance(one, bytes)]
    texts = [" ".join(html.unescape(text).partition("\0")[0].split()) for text in texts]
    return next((text for text in texts if not BOILERPLATE.search(text)), "")


def alt_texts(paths: list[Path], options: Any) -> list[str]:
    own = {path: embedded_caption(path) for path in paths}
    if all(own.values()):
        return [own[path] for path in paths]
    model = sources.find(options.captioner or PRESETS[options.models].alt_text, "--captioner")
    said = Store(cache_folder() / "alt-texts" / digest(model.revision, OPENING, SEARCH, DOUBTFUL.pattern))
    if due := [path for path in own if not own[path] and file_digest(path) not in said]:
        say(f"Describing {len(due)} photographs that have no caption, with {model.name}")
        captioner = Captioner(model, hardware.device(options.device), OPENING)
        for (path,) in batches(due, 1, "describing"):
            (answer,) = captioner([reduced(path, 1024)], stopping_criteria=[captioner.at_full_stop], **SEARCH)
            text = DOUBTFUL.sub("", answer)
            said.add({file_digest(path): text[:1].upper() + text[1:]})
    return [own[path] or said[file_digest(path)] for path in paths]

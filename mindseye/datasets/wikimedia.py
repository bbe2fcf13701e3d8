"""Asking Wikipedia and Wikidata what a page is about, and fetching thumbnails, within Wikimedia's rules for robots."""

import io
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from itertools import batched
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from mindseye.console import Refusal, say
from mindseye.formats.files import digest, whole
from mindseye.formats.pictures import Unreadable, open_picture
from mindseye.formats.store import Store

lazy import requests

WIKIPEDIA = "https://en.wikipedia.org/w/api.php"
WIKIDATA = "https://www.wikidata.org/w/api.php"
PICTURE_HOSTS = ("upload.wikimedia.org", "thumb.wikimedia.org")
BATCH = 50  # the most titles or ids in one request
PAUSE = 0.35  # seconds between requests: the limit is 200 a minute
BACK_OFF = 5  # seconds after a slow or refused request
TRIES = 6
LONGEST_LAG = 6 * 3600  # seconds that Wikidata's lag is waited out
UNPROVEN = 3  # pictures that may fail before any has come. More is taken for an outage
DEAD, NOT_SERVED = "dead picture link", "picture not served this time; the same command asks again"
WIDTH = 500  # one of the few widths that thumbnails are served at
LONGEST_NAME = 160  # bytes; MediaWiki does not repeat a longer name in its thumbnail's
CONVERTED = {"svg": "{}.png", "webp": "{}.png", "tif": "lossy-page1-{}.jpg", "tiff": "lossy-page1-{}.jpg"}
MAX_BYTES = 20_000_000
BYTES_A_SECOND = 25_000_000 / 8

# The paper's Appendix B. Its "meta-organization" has no known id. Labels drift, so only the ids are matched.
EXCLUDED_TYPES = {
    5: "human", 17524420: "aspect of history", 4120211: "regional organization", 7210356: "political organization",
    1048835: "political territorial entity", 170156: "confederation", 3623811: "economic union",
    484652: "international organization", 245065: "intergovernmental organization", 11424: "film", 24856: "film series",
    5398426: "television series", 8261: "novel", 1667921: "novel series", 7725634: "literary work", 3305213: "painting",
    15727816: "painting series", 5185279: "poem", 1021645: "office building", 570116: "tourist attraction",
    11303: "skyscraper", 1440300: "observation tower", 2319498: "landmark", 162875: "mausoleum", 381885: "tomb",
    811979: "architectural structure", 179700: "statue", 1802963: "mansion", 2114972: "presidential palace",
    860861: "sculpture", 220659: "archaeological artifact", 3186692: "calendar year", 19828: "leap year",
    13366104: "even number", 21199: "natural number", 13366129: "odd number", 50707: "composite number",
    23442: "island", 6256: "country", 515: "city", 200250: "metropolis", 1549591: "big city",
    2223653: "terrorist attack", 217327: "suicide attack", 175331: "demonstration",
}  # fmt: skip


class Busy(Exception):
    """Worth asking again."""


class Faulty(Busy):
    """The server answered, but with an error or an error page. The fault may lie with this one picture."""


class Lagging(Busy):
    """The database is behind, as it can be for an hour. That is no failure."""


def retry_after(reply: requests.Response) -> float:
    value = reply.headers.get("Retry-After", "0")
    return int(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time.time()


def thumbnail(url: str, width: int) -> str | None:
    """The path of a picture's thumbnail, or of the original if that is no wider. None if it is not Wikimedia's."""
    address = urlsplit(url)
    parts = address.path.split("/")  # "", wikipedia, commons, a, ab, NAME
    if address.netloc not in PICTURE_HOSTS or len(parts) != 6 or ".." in parts:
        return None
    name, kind = parts[5], parts[5].rpartition(".")[2].lower()
    if 0 < width <= WIDTH and kind != "svg":
        return address.path
    if len(unquote_to_bytes(name)) > LONGEST_NAME:
        name = f"thumbnail.{kind}"
    return "/".join([*parts[:3], "thumb", *parts[3:], CONVERTED.get(kind, "{}").format(f"{WIDTH}px-{name}")])


class Wikimedia:
    """One request at a time. Answers are kept in `cache`, so that no run asks twice."""

    def __init__(self, contact: str, cache: Path, wikipedia: str, wikidata: str, mirror: str | None) -> None:
        self.wikipedia, self.wikidata = wikipedia, wikidata
        self.site = (mirror or f"https://{PICTURE_HOSTS[0]}").rstrip("/")
        self.origins = {urlsplit(self.site)[:2], *(("https", host) for host in PICTURE_HOSTS)}
        self.session = requests.Session()
        self.session.headers["User-Agent"] = f"mindseye/0.1 ({contact}) requests/{requests.__version__}"
        self.types = Store(cache / f"types-{digest(wikipedia, wikidata)}")
        self.gone = Store(cache / f"gone-{digest(self.site)}")  # only what the server has plainly said it lacks
        self.not_served: set[str] = set()  # in this run
        self.served: str | None = None  # a picture that is known to be there
        self.ready_at = 0.0

    def patiently(
        self, url: str, read: Callable[[requests.Response], Any], params: dict[str, Any] | None = None
    ) -> Any:
        """`read` the reply. If the server stays busy or out of reach, stop: no answer is not an answer."""
        failures, lagged = 0, 0.0
        while True:
            time.sleep(max(0, self.ready_at - time.monotonic()))
            wait = BACK_OFF * 2**failures
            try:
                with self.session.get(url, params=params, timeout=60, stream=True, allow_redirects=False) as reply:
                    wait = max(wait, retry_after(reply))
                    slow = params and reply.elapsed.total_seconds() > 1
                    self.ready_at = time.monotonic() + (BACK_OFF if slow else PAUSE)
                    # The thumbnailer gives up on a file after four failures, and says so with a rate limit's status.
                    if reply.status_code == 429 and b"failing image" not in next(reply.iter_content(2**16), b""):
                        raise Busy("HTTP 429")
                    if reply.status_code >= 500:
                        raise Faulty(f"HTTP {reply.status_code}")
                    return read(reply)
            except (Busy, requests.RequestException, ValueError) as error:
                if isinstance(error, Lagging) and lagged < LONGEST_LAG:
                    if not lagged:
                        say(f"{url}: the database is lagging; waiting for it")
                    wait = max(wait, min(lagged, 60))
                    lagged += wait
                else:
                    failures += 1
                self.ready_at = time.monotonic() + wait
                if failures == TRIES:
                    cause = str(error) if isinstance(error, Busy) else type(error).__name__
                    advice = "the same command goes on from here"
                    raise Refusal(f"{url}: no answer after {TRIES} tries ({cause}); {advice}") from error

    def ask(self, api: str, part: str, **params: Any) -> dict[str, Any]:
        def read(reply: requests.Response) -> dict[str, Any]:
            if reply.status_code != 200:
                raise Refusal(f"{api}: HTTP {reply.status_code}")
            answer = reply.json()
            if (error := answer.get("error", {})).get("code") in ("maxlag", "ratelimited"):  # sent with status 200
                raise (Lagging if error["code"] == "maxlag" else Busy)(error["code"])
            if error or part not in answer:
                raise Refusal(f"{api}: {error.get('info', f'the reply has no {part}')}")
            return answer[part]

        return self.patiently(api, read, params | {"format": "json", "maxlag": 5})

    def look_up(self, titles: list[str]) -> None:
        """Put in `types` what each page is an instance of (P31): None for a page that is gone or has no item."""
        new = sorted({title for title in titles if title not in self.types})
        self.types.update({title: None for title in new if "|" in title})  # no page is so named; it splits a request
        for batch in batched([title for title in new if "|" not in title], BATCH):
            pages = {"action": "query", "prop": "pageprops", "ppprop": "wikibase_item", "redirects": 1}
            query = self.ask(self.wikipedia, "query", **pages, titles="|".join(batch))
            renamed = {step["from"]: step["to"] for step in query.get("normalized", []) + query.get("redirects", [])}
            item_of = {
                p.get("title"): p.get("pageprops", {}).get("wikibase_item") for p in query.get("pages", {}).values()
            }
            items = {title: item_of.get(follow(title, renamed)) for title in batch}
            ids = "|".join(sorted({item for item in items.values() if item}))
            entities = (
                self.ask(self.wikidata, "entities", action="wbgetentities", props="claims", ids=ids) if ids else {}
            )
            if unanswered := [item for item in items.values() if item and item not in entities]:
                raise Refusal(f"{self.wikidata}: the reply lacks {unanswered[0]}")
            self.types.add({title: instance_of(entities[item]) if item else None for title, item in items.items()})

    def download(self, url: str, width: int, folder: Path) -> Path | str:
        """The picture's file, or why there is none."""
        path = thumbnail(url, width)
        if path is None or path in self.gone:
            return DEAD
        kind = path.rpartition(".")[2].lower()
        file = folder / f"{digest(path)}.{kind if kind in ('png', 'gif', 'webp') else 'jpg'}"
        if file.exists():
            self.served = self.served or (self.site + path if width else None)
            return file
        if path in self.not_served:
            return NOT_SERVED
        try:
            content = self.fetch(address := self.site + path)
            if content is None and not width and (original := thumbnail(url, 1)) != path:  # too narrow to have one?
                content = self.fetch(address := f"{self.site}{original}")
        except Refusal as refusal:
            # Is it this picture, or the whole site? One that is known to be there can tell.
            if not isinstance(refusal.__cause__, Faulty) or (not self.served and len(self.not_served) == UNPROVEN):
                raise
            if self.served:
                self.fetch(self.served)
            self.not_served.add(path)
            return NOT_SERVED
        if content is None:
            self.gone.add({path: True})
            return DEAD
        with whole(file) as draft:
            draft.write_bytes(content)
        self.served = address
        return file

    def fetch(self, url: str, hops: int = 3) -> bytes | None:
        """A picture that opens, or None if the server has none to give."""

        def read(reply: requests.Response) -> bytes | None:
            if reply.is_redirect:
                target = urljoin(url, reply.headers["Location"])
                return self.fetch(target, hops - 1) if hops and urlsplit(target)[:2] in self.origins else None
            if reply.status_code in (401, 403):  # about us, not about the picture
                raise Refusal(f"{url}: HTTP {reply.status_code}; check --contact")
            if reply.status_code in (400, 404, 410, 414, 415, 429, 451):
                return None
            content = bytearray()
            for chunk in reply.iter_content(2**16):
                content += chunk
                if len(content) > MAX_BYTES:
                    return None
            self.ready_at += len(content) / BYTES_A_SECOND
            try:
                open_picture(io.BytesIO(content))
            except Unreadable:  # a maintenance page may come with status 200
                raise Faulty(f"HTTP {reply.status_code}, and not a picture") from None
            return bytes(content)

        return self.patiently(url, read)


def follow(title: str, renamed: dict[str, str]) -> str:
    for _ in renamed:  # bounded, since redirects can loop
        title = renamed.get(title, title)
    return title


def instance_of(entity: dict[str, Any]) -> list[int] | None:
    if "missing" in entity:  # its value is "", so test for the key
        return None
    claims = [claim for claim in (entity.get("claims") or {}).get("P31", []) if claim.get("rank") != "deprecated"]
    return [c["mainsnak"]["datavalue"]["value"]["numeric-id"] for c in claims if c["mainsnak"]["snaktype"] == "value"]

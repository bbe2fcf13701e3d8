"""One pass over an article: what the writer has said so far, and the steps from there to the illustrated files."""

import codecs
import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mindseye.articles import choosing, prompt_file
from mindseye.articles import plan as plans
from mindseye.articles.article import Article, OurLine, Passage, read_source
from mindseye.articles.drawn import Drawer
from mindseye.articles.found import Finder, short
from mindseye.articles.layout import Layout, beside
from mindseye.articles.page import Shown, article_page
from mindseye.articles.plan import AS_IT_STANDS, Place, Plan, copy_file, picture_key
from mindseye.articles.prompt_file import Wish
from mindseye.articles.settings import DECIDE_A_PROMPT, Settings, checked, meant, path_for, token_for, with_flags
from mindseye.console import Refusal, say
from mindseye.formats.files import digest, file_digest, relative, write_lines, write_text
from mindseye.models.presets import PRESETS


@dataclass(frozen=True)
class Picture:
    id: str
    passage: Passage
    prompt: str  # or a photograph's name
    take: int
    alt: str
    key: str


def markdown_words(text: str) -> str:
    """Words, and not markup. No escape keeps braces from Liquid, or %% from Obsidian."""
    plain = re.sub("%+", "%", text.replace("{", "(").replace("}", ")"))
    return re.sub(r"([][\\<>*_`&~|$^])", r"\\\1", plain)


class Draft:
    def __init__(self, layout: Layout, flags: dict[str, Any]) -> None:
        self.layout, self.device, self.batch_size = layout, flags["device"], flags["batch_size"]
        source = read_source(layout.article)
        self.plan = (
            plans.read(layout)
            or (plans.carry_over(beside(layout.article), layout) if layout.in_place else None)
            or Plan()
        )
        self.as_read = self.writers_files()
        self.mark = "\ufeff" if self.as_read[0].startswith(codecs.BOM_UTF8) else ""
        if layout.in_place and (self.mark + source).encode() != self.as_read[0]:
            raise Refusal(
                f"{layout.article}: --in-place needs UTF-8, so that nothing else in it changes; save it as that"
            )
        self.article = Article(source, layout.article, {made.file for made in self.plan.made.values()})
        self.passages = self.article.passages()
        self.marked = self.article.marked(self.passages)
        if not self.passages and not self.marked:
            raise Refusal(f"{layout.article}: has no paragraph of prose to illustrate")
        self.claim()

        said, before = prompt_file.read(layout.prompts), self.plan.settings
        remembered = before if self.plan.written else Settings()  # a first run that failed may have had a wrong flag
        if said.settings:
            remembered = checked(said.settings, layout.prompts)
        settings = self.plan.settings = with_flags(remembered, flags, layout.root, layout.prompts)
        self.folder_changed = settings.photos != before.photos
        self.count_changed = settings.pictures != before.pictures or self.folder_changed
        self.wishes = {id: self.edits_in(id, wish) for id, wish in said.wishes.items()}
        for place in self.plan.places.values():
            if place.suggested_for == AS_IT_STANDS and settings.of(DECIDE_A_PROMPT) != before.of(DECIDE_A_PROMPT):
                place.suggested_for = ""
        given = meant("images", settings.images, layout.root)
        self.images = layout.images(Path(given) if given else None)
        layout.must_be_served(self.images, settings.link)

        machine = [f"--device={self.device}", *([f"--batch-size={self.batch_size}"] if self.batch_size else [])]
        self.drawer = Drawer(self.plan, layout, [*machine, "--keep" if flags["keep"] else "--no-keep"])
        self.finder = Finder(self.plan, layout, self.device, self.batch_size, flags["keep"])
        self.chosen: dict[str, Passage] = {}

    def writers_files(self) -> tuple[bytes, bytes]:
        prompts = self.layout.prompts
        return self.layout.article.read_bytes(), prompts.read_bytes() if prompts.exists() else b""

    def edits_in(self, id: str, wish: Wish) -> Wish:
        place = self.plan.places.get(id)
        return replace(wish, prompt="") if place and wish.prompt in place.offered else wish

    def claim(self) -> None:
        """Refuse to write over another article's files, or over a copy that was edited."""
        layout, plan = self.layout, self.plan
        here = [digest(relative(layout.article, layout.work)), token_for(layout.article)]
        if plan.places and not set(here) & set(plan.article):
            earlier = path_for(plan.article[-1]) if plan.article else None
            in_use = {id: place for id, place in plan.places.items() if place.in_use}
            is_familiar = 2 * len(choosing.recognise(in_use, self.passages + self.marked)) >= len(in_use)
            is_beside = not plan.article and (
                layout.in_place or layout.work.resolve() == layout.article.parent.resolve()
            )
            if (earlier and earlier.exists() and earlier.parent.parent.exists()) or not (is_familiar or is_beside):
                raise Refusal(f"{layout.prompts}: belongs to another article of that name; choose another --out")
        plan.article = here
        for path in [layout.page] if layout.in_place else [layout.illustrated, layout.page]:
            if path.exists() and file_digest(path) not in (*plan.written, file_digest(layout.article)):
                raise Refusal(
                    f"{path}: edited by hand or made by something else; move it away, or choose another --out"
                )

    # ---- Where

    def choose(self) -> None:
        plan, settings = self.plan, self.plan.settings
        is_photo, edited = bool(settings.photos), {id for id, wish in self.wishes.items() if wish != Wish()}
        own_kind = {id: place for id, place in plan.places.items() if place.is_photo == is_photo}
        if is_photo and self.folder_changed:  # what the new folder lacks is chosen anew
            names = {id: self.wish(id).prompt or place.suggested[0] for id, place in own_kind.items()}
            plan.places = {
                id: place for id, place in plan.places.items() if id not in names or self.finder.file(names[id])
            }
            own_kind = {id: place for id, place in own_kind.items() if id in plan.places}
        found = choosing.recognise(own_kind, self.passages + self.marked)
        at_markers = {id: passage for id, passage in found.items() if passage.marker is not None}
        kept = {id: passage for id, passage in found.items() if passage.marker is None}
        standing = {id: passage for id, passage in kept.items() if own_kind[id].in_use}
        new_markers = [passage for passage in self.marked if passage not in at_markers.values()]

        # Marked places count towards the number, but one that is marked later pushes no picture out.
        total = settings.pictures or choosing.usual_count(self.passages)
        count = max(0, total - len(self.marked))
        planned_for = digest([passage.key for passage in self.passages], total, settings.photos)
        if not self.count_changed:
            count = min(max(count, len(standing)), total)
        may_have_more = is_photo and settings.pictures  # photographs may have been added to the folder
        if plan.planned_for in (planned_for, AS_IT_STANDS) and standing and not (self.count_changed or may_have_more):
            count = len(standing)
        if not is_photo and count > len(self.passages):
            say(f"{self.layout.article} has only {len(self.passages)} paragraphs of prose")
        if len(standing) >= count:
            kept = standing
        if len(kept) > count:
            kept = choosing.fewer(kept, count, self.passages, edited)
        self.chosen = kept | at_markers

        for passage, place in self.new_places(count - len(kept), new_markers):
            ids = (digest(passage.key, twin, *place.suggested[:1])[:8] for twin in range(10**6))
            id = next(id for id in ids if id not in self.chosen and (id not in plan.places or id not in edited))
            self.chosen[id], plan.places[id] = passage, place
        self.chosen = dict(sorted(self.chosen.items(), key=lambda item: item[1].line))
        for id, place in plan.places.items():
            place.in_use = id in self.chosen
            if place.in_use:
                place.passage, place.twin = self.chosen[id].key, self.chosen[id].twin
        plan.planned_for = planned_for

    def new_places(self, count: int, markers: list[Passage]) -> list[tuple[Passage, Place]]:
        settings, taken = self.plan.settings, list(self.chosen.values())
        if settings.photos and (count or markers):
            used = [self.wish(id).prompt for id in self.chosen] + [
                self.plan.places[id].suggested[0] for id in self.chosen
            ]
            return self.finder.add(count, markers, self.passages, taken, used, self.article.text)
        sbert = meant("sbert", settings.sbert, self.layout.root) if count else None
        appeal = choosing.concreteness(sbert or PRESETS[settings.models].sbert, self.device)
        more = choosing.more(taken + markers, count, self.passages, appeal) if count else []
        return [(passage, Place(passage.key, passage.twin)) for passage in markers + more]

    # ---- What

    def wish(self, id: str) -> Wish:
        return self.wishes.get(id, Wish())

    def suggest(self) -> None:
        if not self.plan.settings.photos:
            self.drawer.suggest(self.chosen, {id: wish.prompt for id, wish in self.wishes.items() if wish.prompt})
        for id in self.chosen:
            place = self.plan.places[id]
            place.offered = list(dict.fromkeys(place.offered + place.suggested[:1]))
        made = {made.file: made for made in self.plan.made.values()}
        for line in self.article.ours:  # alt text that was changed in the article itself
            if line.alt and line.alt not in made[line.file].alts:
                self.wishes[made[line.file].id] = replace(self.wish(made[line.file].id), alt=line.alt)
        plans.save(self.plan, self.layout)
        plans.clear_old_records(self.layout)

    def pictures(self) -> list[Picture]:
        found: dict[str, Picture] = {}
        # The writer's own choices come first, so that a photograph which they moved leaves its old place.
        for id in sorted(self.chosen, key=lambda id: not self.wish(id).prompt):
            wish, place, passage = self.wish(id), self.plan.places[id], self.chosen[id]
            if wish.is_none:
                continue
            if not place.is_photo:
                prompt = wish.prompt or place.suggested[0]
                key = picture_key(id, prompt, wish.take, self.plan.settings)
                found[key] = Picture(id, passage, prompt, wish.take, wish.alt or prompt, key)
                continue
            turn = (wish.take - 1) % len(place.suggested)
            names = [wish.prompt] if wish.prompt else place.suggested[turn:] + place.suggested[:turn]
            if name := next((name for name in names if self.finder.content(name) not in found), None):
                key = self.finder.content(name)
                found[key] = Picture(
                    id, passage, name, wish.take, wish.alt or place.alts.get(name) or short(passage.text or name), key
                )
            else:
                say(f"{self.layout.prompts}: {id} gets no photograph, since {names[0]} is in another place")
        order = {id: i for i, id in enumerate(self.chosen)}
        return sorted(found.values(), key=lambda picture: order[picture.id])

    def original(self, picture: Picture) -> Path | None:
        made = self.plan.made.get(picture.key)
        if made and (self.images / made.file).exists():
            copy_file(self.images / made.file, self.layout.originals / made.file)
        return self.layout.originals / made.file if made and (self.layout.originals / made.file).exists() else None

    def make(self) -> None:
        pictures = self.pictures()
        due = [picture for picture in pictures if not self.original(picture)]
        if self.plan.settings.photos:
            for picture in due:
                self.finder.copy(picture.key, picture.id, picture.prompt, picture.alt)
        elif due:
            complaint = self.drawer.draw({p.key: (p.id, p.passage, p.prompt, p.take) for p in due})
            if complaint and len(due) == len(pictures):
                self.write(with_pictures=False)
                raise Refusal(f"{self.layout.prompts}: {complaint}")
            if complaint:
                say(f"{self.layout.prompts}: {complaint}")
        plans.save(self.plan, self.layout)

    # ---- The files

    def prompts_text(self) -> str:
        text = prompt_file.settings_text(self.plan.settings.chosen())
        for id, passage in self.chosen.items():
            suggested = self.plan.places[id].suggested
            wish = replace(self.wish(id), prompt=self.wish(id).prompt or suggested[0])
            text += prompt_file.picture_text(id, passage.text, wish, [one for one in suggested if one != wish.prompt])
        unused = {id: wish for id, wish in self.wishes.items() if id not in self.chosen and wish != Wish()}
        return text + "".join(prompt_file.picture_text(id, None, wish, []) for id, wish in unused.items())

    def illustrated(self) -> tuple[dict[Path, str], int]:
        """The article with its picture lines, and the page; and how many pictures they have."""
        layout, settings = self.layout, self.plan.settings
        owners = {made.file: made.id for made in self.plan.made.values()}
        standing = {owners[line.file]: line for line in reversed(self.article.ours)}
        added, replaced, shown, index = list[tuple[Passage, str]](), dict[OurLine, str](), [], []
        for picture in self.pictures():
            if not (original := self.original(picture)):
                continue
            made, alt = self.plan.made[picture.key], markdown_words(picture.alt)
            copy_file(original, file := self.images / made.file)
            made.id, made.alts = picture.id, list(dict.fromkeys([*made.alts, re.sub(r"\\(.)", r"\1", alt)]))
            prompt = f"{settings.style}, {picture.prompt}" if settings.style and not settings.photos else picture.prompt
            index.append({"id": picture.id, "prompt": prompt, "file": made.file, "alt": picture.alt})
            line = f"![{alt}]({layout.address(file, settings.link)})"
            if picture.id in standing:
                replaced[standing[picture.id]] = line
                shown.append(Shown(standing[picture.id].line, picture.alt, file))
            elif made.file not in self.article.text:  # else the writer has put it into a figure of their own
                added.append((picture.passage, line))
                shown.append(Shown(picture.passage.line, picture.alt, file))
        write_lines(layout.originals / "index.jsonl", index)
        folders = [layout.article.parent, *([layout.site.published] if layout.site else [])]
        text = (self.mark if layout.in_place else "") + self.article.with_pictures(added, replaced)
        return {layout.illustrated: text, layout.page: article_page(self.article, shown, folders)}, len(index)

    def write(self, with_pictures: bool) -> bool:
        """False, with nothing written, if the writer saved the article or the prompts in the meantime."""
        layout, plan = self.layout, self.plan
        files, count = self.illustrated() if with_pictures else ({}, len(self.pictures()))
        # The plan goes first and vouches for both the old files and the new, so that a kill strands neither.
        digests = [hashlib.sha256(text.encode()).hexdigest()[:16] for text in files.values()]
        plan.written = list(dict.fromkeys(plan.written + digests))
        plans.save(plan, layout)
        self.claim()
        if self.writers_files() != self.as_read:
            return False
        for path, text in ({layout.prompts: self.prompts_text()} | files).items():
            if not path.exists() or path.read_bytes() != text.encode():
                write_text(path, text)
        plan.written = digests or plan.written
        for id, place in plan.places.items():
            place.offered = [] if self.wish(id).prompt else place.suggested[:1]
        plans.save(plan, layout)
        self.drawer.tidy()
        if with_pictures:
            say(f"{count} pictures in {layout.illustrated} and {layout.page}")
            say(f"To change one, edit {layout.prompts} and run this again.")
        else:
            say(f"{count} pictures are planned in {layout.prompts}")
            say("Read or edit it, and run this again without --no-draw.")
        return True

"""The writer's own photographs for an article: planning which go where, and copying them without their metadata."""

import re
import textwrap
import unicodedata
from pathlib import Path
from urllib.parse import unquote

from mindseye.articles import choosing
from mindseye.articles.article import Passage
from mindseye.articles.drawn import file_name
from mindseye.articles.layout import Layout
from mindseye.articles.page import LONGEST
from mindseye.articles.plan import Made, Place, Plan
from mindseye.articles.settings import meant
from mindseye.console import Refusal, say
from mindseye.formats.files import digest, file_digest, whole
from mindseye.formats.folders import picture_files
from mindseye.formats.pictures import reduced
from mindseye.models.presets import PRESETS

MOST_PASSAGES = 500  # that CLIP reads; of a longer article, an even spread


def tidy(name: str) -> str:
    """A file's name as it comes back from the prompts file."""
    return " ".join(unicodedata.normalize("NFC", name.encode(errors="replace").decode()).replace("\\", "/").split())


def short(text: str) -> str:
    return textwrap.shorten(text[:400], 150, placeholder=" ...")


class Finder:
    def __init__(self, plan: Plan, layout: Layout, device: str, batch_size: int | None, keep: bool) -> None:
        self.plan, self.layout, self.device, self.batch_size, self.keep = plan, layout, device, batch_size, keep

    @property
    def folder(self) -> Path:
        return Path(meant("photos", self.plan.settings.photos, self.layout.root))

    def name(self, path: Path) -> str:
        return tidy(path.relative_to(self.folder).as_posix())

    def file(self, name: str) -> Path | None:
        """By its path from the folder, or by its name alone."""
        if (self.folder / name).is_file() and ".." not in Path(name).parts and not Path(name).is_absolute():
            return self.folder / name
        wanted = tidy(name).strip('"')
        files = picture_files(self.folder) if self.folder.is_dir() else []
        fitting = [file for file in files if f"/{self.name(file)}".lower().endswith(f"/{wanted}".lower())]
        if len(fitting) > 1:
            raise Refusal(f"{self.layout.prompts}: {name} could be {self.name(fitting[0])} or {self.name(fitting[1])}")
        return fitting[0] if fitting else None

    def content(self, name: str) -> str:
        if file := self.file(name):
            self.plan.photos[name] = file_digest(file)
        elif self.plan.photos.get(name) not in self.plan.made:
            raise Refusal(f"{self.layout.prompts}: there is no photograph {name} in {self.folder}")
        return self.plan.photos[name]

    def add(
        self,
        count: int,
        marked: list[Passage],
        passages: list[Passage],
        taken: list[Passage],
        used: list[str],
        own_text: str,
    ) -> list[tuple[Passage, Place]]:
        """A photograph for each marked place, and `count` more. `taken` passages and `used` photographs have theirs."""
        from mindseye.articles import matching
        from mindseye.models import hardware, sources
        from mindseye.networks.photos import Eye
        from mindseye.stage.library import Library, in_folder

        import numpy as np

        settings = self.plan.settings
        clip = sources.find_clip(meant("clip", settings.clip, self.layout.root) or PRESETS[settings.models].clip)
        say(f"illustrate: on {(chosen_hardware := hardware.choose(self.device, settings.precision))}")
        library = Library(Eye(clip, chosen_hardware), self.batch_size or 32, self.keep)
        ours = {made.file for made in self.plan.made.values()}
        photos = library.folder(self.folder, in_folder(self.folder, but=[self.layout.originals], names_not=ours))
        names = [self.name(path) for path in photos.paths]
        contents = {self.plan.photos.get(name) for name in used}
        shown = set(re.split(r"""[][()<>"'/|?=\n]""", unquote(own_text)))  # the writer's own pictures are among these
        spent = []
        for i, path in enumerate(photos.paths):
            if names[i] in used or photos.digests[i] in contents or path.name in shown:
                spent.append(i)

        passages = choosing.spread(passages, MOST_PASSAGES)
        everywhere = [*passages, *marked]
        fit = matching.fit(library.eye.clip, photos, everywhere)
        pairs = []
        for column, passage in enumerate(marked, len(passages)):
            named = self.file(passage.marker) if passage.marker and Path(passage.marker).suffix else None
            if named in photos.paths or len(spent) < len(names):
                best = (
                    photos.paths.index(named)
                    if named in photos.paths
                    else matching.select(fit.merit[:, [column]], photos, 1, spent, np.zeros(1))[0]
                )
                pairs.append((best, column))
                spent.append(best)

        left = len(names) - len(set(spent))
        if count > left and settings.pictures:
            say(f"{self.folder} has only {len(names)} different photographs")
        if count := min(count, left) if passages else 0:
            lines = [passage.line for passage in taken + marked]
            crowd = np.array([lines.count(passage.line) + passage.pictured for passage in passages])
            merit = fit.merit[:, : len(passages)]
            chosen = matching.select(merit, photos, count, spent, crowd, must=bool(settings.pictures))
            columns = matching.place(merit[chosen], [photos.taken[i] for i in chosen], passages, crowd, count < left)
            pairs += sorted(zip(chosen, columns, strict=True), key=lambda pair: photos.taken[pair[0]] or "")
            spent += chosen

        found = []
        for photo, column in pairs:
            spare = min(2, len(names) - len(set(spent)))
            runners_up = matching.select(fit.merit[:, [column]], photos, spare, spent, np.zeros(1))
            runners_up += [i for i in np.argsort(-fit.merit[:, column])[:5] if i not in (photo, *runners_up)]
            three = [photo, *runners_up[:2]]
            alts = {names[i]: short(fit.sentence(i, column)) for i in three}
            passage = everywhere[column]
            found.append((passage, Place(passage.key, passage.twin, True, suggested=list(alts), alts=alts)))
            self.plan.photos |= {names[i]: photos.digests[i] for i in three}
        return found

    def copy(self, key: str, id: str, name: str, alt: str) -> None:
        """Upright, at most LONGEST pixels, and nothing but pixels."""
        if not (source := self.file(name)):
            raise Refusal(f"{self.layout.prompts}: there is no photograph {name} in {self.folder}")
        picture = reduced(source, LONGEST, transparent=True)
        is_drawing = picture.mode == "RGBA" or source.suffix.lower() in (".png", ".gif")
        made = self.plan.made.setdefault(key, Made(file_name(alt, digest(key), ".png" if is_drawing else ".jpg"), id))
        with whole(self.layout.originals / made.file) as draft:
            picture.save(draft, "PNG" if is_drawing else "JPEG", quality=88)

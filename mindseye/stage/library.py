"""A folder of someone's photographs, with CLIP's vector of each. The originals are only ever read.

What is learnt of a photograph is kept in MINDSEYE_CACHE under its content, so it serves every article and any name.
"""

from collections.abc import Sequence
from pathlib import Path

from mindseye.console import Refusal, say
from mindseye.formats.files import cache_folder, digest, file_digest
from mindseye.formats.folders import Photo, picture_files
from mindseye.stage.cache import WAY_OUT, Cache, for_caller
from mindseye.stage.code import imported_by
lazy from mindseye.formats.arrays import stacked
lazy from mindseye.networks import photos
lazy from mindseye.networks.photos import LazyClip, Photos, Seen, photographs

lazy import numpy as np


def in_folder(folder: Path, but: Sequence[Path] = ()) -> list[Photo]:
    """All its photographs, apart from our own copies in the folders `but`."""
    inside = [other.resolve() for other in but if folder.resolve() in other.resolve().parents]
    ours = [folder / other.relative_to(folder.resolve()) for other in inside]
    return distinct([path for path in picture_files(folder) if not any(map(path.is_relative_to, ours))])


def distinct(paths: list[Path]) -> list[Photo]:
    """Files with the same content count once."""
    found = []
    for path in paths:
        try:
            found.append(Photo(file_digest(path), path))
        except OSError as error:
            say(f"{path}: skipped: {error.strerror}")
    return list(dict.fromkeys(found))


def explain(amount: str, is_stale: bool) -> None:
    if is_stale:
        say(f"Looking again, since the code changed. To do: {amount}. {WAY_OUT}")


class Library:
    """No one script owns it, so the code that counts is networks/photos.py and what that imports."""

    def __init__(self, lazy_clip: LazyClip, batch_size: int = 32, keep: bool = False, again: bool = False) -> None:
        self.lazy_clip, self.batch_size = lazy_clip, batch_size
        code = digest(imported_by(Path(photos.__file__)))
        self.cache = Cache(for_caller(cache_folder() / "photographs"), code, explain, again)
        if keep:
            self.cache.keep()

    def folder(self, folder: Path, files: list[Photo]) -> Photos:
        if not (found := self.look_at(files)):
            raise Refusal(f"{folder}: holds no picture that can be read")
        return found

    def look_at(self, files: list[Photo]) -> Photos | None:
        """One that cannot be read is named and skipped."""
        good: dict[Photo, Seen] = {}
        results = self.cache.each(photographs, files, self.lazy_clip, batch_size=self.batch_size)
        for photo, seen in zip(files, results, strict=True):
            if isinstance(seen, str):
                say(f"{photo.path}: skipped: {seen}")
            else:
                good[photo] = seen
        if not good:
            return None
        sketches = np.array([np.frombuffer(seen.sketch, np.uint8) for seen in good.values()]).reshape(len(good), -1, 3)
        vectors, taken = stacked([seen.vector for seen in good.values()]), [seen.taken for seen in good.values()]
        return Photos([photo.path for photo in good], [photo.content for photo in good], vectors, sketches, taken)

    def own_pictures(self, among: Photos, images: list[Path | None]) -> list[np.ndarray]:
        """For each row, the numbers of the photographs that are its own picture or a copy of it."""
        own = self.look_at(distinct([image for image in dict.fromkeys(images) if image]))
        place = {content: i for i, content in enumerate(own.digests)} if own else {}
        found = []
        for image in images:
            i = place.get(file_digest(image)) if image and image.is_file() else None
            found.append(np.flatnonzero(among.alike(own, i)) if own and i is not None else np.array([], int))
        return found

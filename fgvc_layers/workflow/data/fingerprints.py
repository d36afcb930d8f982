"""Recognising a photo again: by its bytes, or by its looks once it has been re-saved."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fgvc_layers.workflow.data.images import is_whole_jpeg, naming_the_photo, open_photo
from fgvc_layers.workflow.progress import progress

THUMBNAIL_SIDE = 12
_PHOTOS_A_TASK = 32


@dataclass(frozen=True)
class Fingerprints:
    """For each photo, a digest of its bytes, a thumbnail (12, 12, 3), and its class's name."""

    digests: list[str]
    thumbnails: np.ndarray
    labels: list[str]

    @classmethod
    def of_digests(cls, digests: Sequence[str] = ()) -> "Fingerprints":
        """Photos whose looks are not known. A blank thumbnail resembles nothing."""
        blank = np.zeros((len(digests), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.uint8)
        return cls(list(digests), blank, [""] * len(digests))

    def __len__(self) -> int:
        return len(self.digests)

    def __add__(self, other: "Fingerprints") -> "Fingerprints":
        thumbnails = np.concatenate([self.thumbnails, other.thumbnails])
        return Fingerprints(self.digests + other.digests, thumbnails, self.labels + other.labels)

    def take(self, rows: Sequence[int]) -> "Fingerprints":
        rows = list(rows)
        return Fingerprints(
            [self.digests[i] for i in rows], self.thumbnails[rows], [self.labels[i] for i in rows]
        )


def check_photos(
    paths: Sequence[Path],
    labels: Sequence[str] = (),
    known: Fingerprints | None = None,
    show_progress: bool = True,
) -> Fingerprints:
    """Take every photo's fingerprint, and name the unreadable ones now. Those in `known` are not decoded."""
    found, known = Fingerprints.of_digests([""] * len(paths)), known or Fingerprints.of_digests()
    seen = {known.digests[row]: row for row in np.flatnonzero(known.thumbnails.any((1, 2, 3)))}

    def take(row: int, path: Path) -> None:
        with naming_the_photo(path):
            found.digests[row] = digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        found.thumbnails[row] = known.thumbnails[seen[digest]] if digest in seen else _thumbnail(path)

    _check_each(take, paths, show_progress)
    return Fingerprints(found.digests, found.thumbnails, list(labels) or found.labels)


def check_readable(paths: Sequence[Path]) -> None:
    """Name the unreadable photos now. A JPEG whose two ends are sound is not decoded for that."""
    _check_each(lambda _, path: is_whole_jpeg(path) or _thumbnail(path), paths, show_progress=True)


def _thumbnail(path: Path) -> Image.Image:
    photo = open_photo(path, min_side=4 * THUMBNAIL_SIDE)
    return photo.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)


def _check_each(check: Callable[[int, Path], object], paths: Sequence[Path], show_progress: bool) -> None:
    failed: dict[int, ValueError] = {}

    def check_from(start: int) -> None:
        for row, path in enumerate(paths[start : start + _PHOTOS_A_TASK], start):
            try:
                check(row, path)
            except ValueError as error:
                failed[row] = error

    starts = range(0, len(paths), _PHOTOS_A_TASK)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(progress(threads.map(check_from, starts), "checking photos", show_progress, len(starts)))
    if failed:
        first, *rest = sorted(failed)
        others = ", ".join(str(paths[row]) for row in rest[:19]) + (", ..." if len(rest) > 19 else "")
        raise ValueError(f"{failed[first]}" + (f" ({len(rest)} more: {others})" if rest else ""))

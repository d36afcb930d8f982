"""Recognising a photo again: by its bytes, or by its looks once it has been re-saved."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fgvc_layers.workflow.data.images import open_photo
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
    paths: Sequence[Path], labels: Sequence[str] = (), show_progress: bool = True
) -> Fingerprints:
    """Decode every photo, to name the unreadable ones now."""
    found = Fingerprints.of_digests([""] * len(paths))
    failed: dict[int, ValueError] = {}

    def check(start: int) -> None:
        for row, path in enumerate(paths[start : start + _PHOTOS_A_TASK], start):
            try:
                photo = open_photo(path, min_side=4 * THUMBNAIL_SIDE)
            except ValueError as error:
                failed[row] = error
                continue
            found.thumbnails[row] = photo.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)
            found.digests[row] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]

    starts = range(0, len(paths), _PHOTOS_A_TASK)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(progress(threads.map(check, starts), "checking photos", show_progress, len(starts)))
    if failed:
        first, *rest = sorted(failed)
        others = ", ".join(str(paths[row]) for row in rest[:19]) + (", ..." if len(rest) > 19 else "")
        raise ValueError(f"{failed[first]}" + (f" ({len(rest)} more: {others})" if rest else ""))
    return Fingerprints(found.digests, found.thumbnails, list(labels) or found.labels)

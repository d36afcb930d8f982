"""What is known of each photo of a set, by which it can be recognised and fitted again."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from fgvc_layers.workflow.data.images import naming_the_photo, open_photo
from fgvc_layers.workflow.data.samples import Sample
from fgvc_layers.workflow.progress import progress

THUMBNAIL_SIDE = 12


@dataclass(frozen=True)
class Fingerprints:
    """A table with a row a photo. Index it by rows or by a mask, and add two to join them.

    Attributes:
        digests: Of each file's bytes.
        thumbnails: (N, 12, 12, 3). A blank one resembles nothing.
        labels, groups: The class's name, and the user's group or "".
        paths: None for a photo of an earlier run.
        features: The model's (N, D); D is 0 where they have not been taken.
    """

    digests: np.ndarray
    thumbnails: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    paths: np.ndarray
    features: np.ndarray

    @classmethod
    def of(cls, digests: Sequence[str] = (), **columns: Any) -> "Fingerprints":
        """A table with these digests and columns, and blanks in the others."""
        count = len(digests)
        texts = {"digests": digests, "labels": [""] * count, "groups": [""] * count, "paths": [None] * count}
        thumbnails = np.zeros((count, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3), np.uint8)
        arrays: Any = {"thumbnails": thumbnails, "features": np.zeros((count, 0), np.float32)}
        found: Any = {name: np.array(columns.pop(name, blank), object) for name, blank in texts.items()}
        return cls(**found, **arrays | columns)

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, rows: Any) -> "Fingerprints":
        return Fingerprints(*(column[rows] for column in vars(self).values()))

    def __add__(self, other: "Fingerprints") -> "Fingerprints":
        """The result has features only if both have."""
        if not len(self) or not len(other):
            return self if len(self) else other
        width = min(self.features.shape[1], other.features.shape[1])
        both = (vars(replace(table, features=table.features[:, :width])).values() for table in (self, other))
        return Fingerprints(*map(np.concatenate, zip(*both, strict=True)))

    def among(self, other: "Fingerprints") -> np.ndarray:
        """True for each photo whose very bytes `other` has too."""
        known = set(other.digests)
        return np.array([digest in known for digest in self.digests], bool)

    def renamed(self, names: Mapping[str, str]) -> "Fingerprints":
        """With each label replaced by its entry in `names`, or else by ""."""
        return replace(self, labels=np.array([names.get(label, "") for label in self.labels], object))

    def targets(self, classes: Sequence[str]) -> torch.Tensor:
        numbers = {name: number for number, name in enumerate(classes)}
        return torch.tensor([numbers[label] for label in self.labels], dtype=torch.int64)


def check_photos(samples: Sequence[Sample], known: Fingerprints) -> Fingerprints:
    """Take every photo's fingerprint, and name the unreadable ones now. Those in `known` are not decoded."""
    paths, labels, groups = zip(*samples, strict=True)
    found = Fingerprints.of([""] * len(paths), paths=paths, labels=labels, groups=groups)
    seen = {digest: x for digest, x in zip(known.digests, known.thumbnails, strict=True) if x.any()}

    def take(row: int) -> ValueError | None:
        try:
            with naming_the_photo(paths[row]):
                found.digests[row] = digest = hashlib.sha256(paths[row].read_bytes()).hexdigest()[:16]
            found.thumbnails[row] = seen[digest] if digest in seen else _thumbnail(paths[row])
        except ValueError as error:
            return error
        return None

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        errors = list(progress(threads.map(take, range(len(paths))), "checking photos", len(paths)))
    if failed := [row for row, error in enumerate(errors) if error]:
        others = ", ".join(str(paths[row]) for row in failed[1:20]) + ", ..." * (len(failed) > 20)
        raise ValueError(f"{errors[failed[0]]}" + f" ({len(failed) - 1} more: {others})" * bool(others))
    return found


def _thumbnail(path: Any) -> Image.Image:
    return open_photo(path, 4 * THUMBNAIL_SIDE).resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)

"""Which photos are trained on, and which are held out."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fgvc_layers.workflow.layouts import Sample, read_dataset
from fgvc_layers.workflow.photos import StrPath, check_photos

_log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class TrainingData:
    """A run's photos, all known to be readable.

    Attributes:
        trained_on: A digest of each training photo's bytes, so that evaluation can leave them out.
        fingerprint: Changes with any photo, label or order, and not with where the folder lies.
    """

    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    trained_on: list[str]
    fingerprint: str

    def numbered(self, samples: list[Sample]) -> tuple[list[Path], list[int]]:
        """The samples' paths, and their classes' numbers."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return [sample.path for sample in samples], [numbers[sample.label] for sample in samples]


def read_training_data(root: StrPath, seed: int, progress: bool = True) -> TrainingData:
    """Validate on the "val" split, else on "test", else on a seeded fifth of each class."""
    splits = read_dataset(root)
    train, val = splits.get("train") or splits.get("all"), splits.get("val") or splits.get("test", [])
    if not train:
        raise ValueError(f"{root} has no training photos, only the split {', '.join(splits)}")
    if len({sample.label for sample in train}) < 2:
        raise ValueError(f"training needs two classes or more, and {root} has only {train[0].label!r}")
    paths = [sample.path for sample in train + val]
    digests = dict(zip(paths, check_photos(paths, progress), strict=True))

    if not val:
        # By content, so that two copies of one photo never fall on both sides.
        by_class = defaultdict(set)
        for path, label in train:
            by_class[label].add(digests[path])
        held = {digest for photos in by_class.values() for digest in _hold_out(photos, seed)}
        val = [sample for sample in train if digests[sample.path] in held]
        train = [sample for sample in train if digests[sample.path] not in held]
        if not val:
            raise ValueError(
                f"no class in {root} has two different photos, so none can be held out; add more"
            )

    trained_on = {digests[sample.path] for sample in train}
    if copies := [sample.path for sample in val if digests[sample.path] in trained_on]:
        _log.warning("%d held-out photo(s) are copies of training photos, such as %s", len(copies), copies[0])
    return TrainingData(
        classes=sorted({sample.label for split in splits.values() for sample in split}),
        train=train,
        val=val,
        trained_on=sorted(trained_on),
        fingerprint=digest_of([[(digests[path], label) for path, label in split] for split in (train, val)]),
    )


def _hold_out(photos: Iterable[str], seed: int) -> list[str]:
    shuffled = sorted(photos, key=lambda photo: digest_of((seed, photo)))
    return shuffled[: max(1, round(_HELD_OUT_SHARE * len(shuffled)))] if len(shuffled) > 1 else []


def digest_of(value: object) -> str:
    """Fifteen hex digits that depend on `value` alone, on any machine and Python."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:15]

"""Which photos are trained on, and which are held out."""

import hashlib
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fgvc_layers.workflow.data.datasets import Dataset
from fgvc_layers.workflow.data.files import report_passed_over
from fgvc_layers.workflow.data.fingerprints import Fingerprints, check_photos
from fgvc_layers.workflow.data.samples import Sample
from fgvc_layers.workflow.data.twins import number_groups

_log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class TrainingData:
    """A run's photos, all known to be readable.

    Attributes:
        groups: For each training photo, a number that it shares with those that belong with it.
        trained_on: The training photos, and those of any run before, for evaluation to leave out.
        digest: Changes with any photo, label or order, and not with where the folder lies.
    """

    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    groups: list[int]
    trained_on: Fingerprints
    digest: str

    def numbered(self, samples: list[Sample]) -> tuple[list[Path], list[int]]:
        """The samples' paths, and their classes' numbers."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return [sample.path for sample in samples], [numbers[sample.label] for sample in samples]


def given_splits(dataset: Dataset) -> tuple[list[Sample], list[Sample]]:
    """The photos to train on; and the "val" split, else the "test" one, else none."""
    splits = dataset.splits
    train = splits.get("train") or splits.get("all")
    if not train:
        raise ValueError(
            f"the data has no training photos, only the split {', '.join(splits) or 'of other classes'}"
        )
    if len(dataset.classes) < 2:
        raise ValueError(f"training needs two classes or more, and the data has only {train[0].label!r}")
    return train, splits.get("val") or splits.get("test", [])


def split_dataset(
    dataset: Dataset,
    seed: int,
    earlier: Fingerprints | None = None,
    resuming: bool = False,
    show_progress: bool = True,
) -> TrainingData:
    """Validate on the data's own split, or else on a seeded fifth of each class, in whole groups.

    Args:
        earlier: What the model has been trained on already, none of which is held out.
        resuming: `earlier` is this very run's, and so decides the hold-out.
    """
    given_train, given_val = given_splits(dataset)
    samples, earlier = given_train + given_val, earlier or Fingerprints.of_digests()
    photos = check_photos([s.path for s in samples], [s.label for s in samples], earlier, show_progress)
    numbers = number_groups(photos + earlier, [sample.group for sample in samples])
    groups, earlier_groups, known = numbers[: len(samples)], numbers[len(samples) :], set(earlier.digests)

    train, val = list(range(len(given_train))), list(range(len(given_train), len(samples)))
    if twins := [samples[row].path for row in np.compress(np.isin(groups[val], groups[train]), val)]:
        _log.warning(
            f"{len(twins)} of the {len(val)} validation photos are copies of training photos, their "
            f"twins or of their groups, such as {twins[0]}; they flatter the score"
        )
    # Without this run's own photos, so that a resumed run finds the same.
    own = set(photos.digests[: len(train)])
    is_stale = np.isin(groups, np.compress([digest not in own for digest in earlier.digests], earlier_groups))
    stale = {
        row for row in val if is_stale[row] and (not dataset.is_published or photos.digests[row] in known)
    }
    report_passed_over(
        [samples[row].path for row in sorted(stale)], "validation photo(s) that the model was trained on"
    )
    val = [row for row in val if row not in stale]
    if not val:
        if resuming:
            held = {row for row in train if photos.digests[row] not in known}
        else:
            held = _hold_out(photos.take(train), groups, np.isin(groups[train], earlier_groups), seed)
        train, val = [row for row in train if row not in held], sorted(held)

    _name_unvalidated(dataset.classes, photos.take(train), {samples[row].label for row in val})
    return TrainingData(
        classes=dataset.classes,
        train=[samples[row] for row in train],
        val=[samples[row] for row in val],
        groups=groups[train].tolist(),
        trained_on=earlier + photos.take([row for row in train if photos.digests[row] not in known]),
        digest=digest_of(
            [[(photos.digests[row], samples[row].label) for row in rows] for rows in (train, val)]
        ),
    )


def _hold_out(photos: Fingerprints, groups: np.ndarray, is_seen: np.ndarray, seed: int) -> set[int]:
    """Take whole groups while they bring each of their classes nearer to its share."""
    members = defaultdict(list)
    for row in np.flatnonzero(~is_seen).tolist():
        members[groups[row]].append(row)
    sizes, taken, held = Counter(photos.labels), Counter[str](), set()
    # By content, so that the order of the files does not matter.
    shuffled = sorted(
        members.values(), key=lambda rows: digest_of((seed, min(photos.digests[i] for i in rows)))
    )

    def offer(rows: list[int], to_empty_classes: bool) -> None:
        counts = Counter(photos.labels[row] for row in rows)
        if to_empty_classes:
            wanted = any(not taken[label] and sizes[label] > 2 for label in counts)
        else:
            wanted = (
                sum(n * (HELD_OUT_SHARE * sizes[label] - taken[label] - n / 2) for label, n in counts.items())
                > 0
            )
        if wanted and all(2 * (taken[label] + n) <= sizes[label] for label, n in counts.items()):
            taken.update(counts)
            held.update(rows)

    for rows in shuffled:
        offer(rows, to_empty_classes=False)
    for rows in sorted((rows for rows in shuffled if rows[0] not in held), key=len):
        offer(rows, to_empty_classes=True)
    return held


def _name_unvalidated(classes: list[str], train: Fingerprints, validated: set[str]) -> None:
    sizes = Counter(train.labels)
    if names := [f"{name!r} ({sizes[name]})" for name in classes if name not in validated]:
        _log.warning(
            f"{len(names)} class(es) cannot be validated, since their photos are too few, all of one group, "
            f"or all trained on: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"
        )


def digest_of(value: object) -> str:
    """Fifteen hex digits that depend on `value` alone, on any machine and Python."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:15]

"""Which photos are trained on, and which are held out."""

import hashlib
import logging
from collections import Counter, defaultdict

import numpy as np

from fgvc_layers.workflow.data.datasets import Dataset
from fgvc_layers.workflow.data.duplicates import join_named, number_duplicates
from fgvc_layers.workflow.data.files import report_skipped
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.samples import Sample

_log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.2


def given_splits(dataset: Dataset) -> tuple[list[Sample], list[Sample]]:
    """The photos to train on; and the "val" split, else the "test" one, else none."""
    splits = dataset.splits
    if not (train := splits.get("train") or splits.get("all")):
        raise ValueError(
            f"the data has no training photos, only the split {', '.join(splits) or 'of other classes'}"
        )
    return train, splits.get("val") or splits.get("test", [])


def split_photos(
    photos: Fingerprints,
    in_train: int,
    earlier: Fingerprints,
    stored: Fingerprints,
    seed: int,
    resuming: bool,
    is_published: bool,
) -> tuple[Fingerprints, Fingerprints]:
    """The photos to train on, and those to validate on: the data's own, or else a seeded fifth of each class.

    Args:
        in_train: How many of `photos`, at their start, are the training split.
        earlier: What the model has been trained on already, none of which is validated on.
        stored: Those of them that have features, and the names of their groups.
        resuming: `earlier` is this very run's, and so decides the hold-out.
    """
    copies, near = number_duplicates(photos + stored, earlier)
    groups, earlier_groups = np.split(join_named(near, [*photos.groups, *stored.groups]), [len(photos)])
    is_given = np.arange(len(photos)) >= in_train
    _report_conflicts(photos, copies)
    if leaks := photos.paths[is_given & np.isin(groups, groups[:in_train])].tolist():
        _log.warning(
            f"{len(leaks)} of the {is_given.sum()} validation photos duplicate a training photo or share its "
            f"group, such as {leaks[0]}, so accuracy will read too high"
        )
    # Without this run's own photos, so that a resumed run finds the same.
    before = ~earlier.among(photos[:in_train])
    is_stale = (
        photos.among(earlier[before])
        if is_published
        else np.isin(copies[: len(photos)], copies[len(copies) - len(earlier) :][before])
    )
    report_skipped(photos.paths[is_given & is_stale], "validation photo(s) that the model was trained on")
    is_val = is_given & ~is_stale
    if not is_val.any() and resuming:
        is_val = ~is_given & ~photos.among(earlier)
    elif not is_val.any():
        is_val[_hold_out(photos, groups[:in_train], set(earlier_groups), seed)] = True

    train, val = photos[~is_given & ~is_val], photos[is_val]
    sizes, validated = Counter(train.labels), set(val.labels)
    if names := [f"{name!r} ({count})" for name, count in sizes.items() if name not in validated]:
        _log.warning(
            f"{len(names)} class(es) cannot be validated, since their photos are too few, all of one group, "
            f"or all trained on: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"
        )
    return train, val


def _hold_out(photos: Fingerprints, groups: np.ndarray, trained_on: set[int], seed: int) -> list[int]:
    """Take whole groups while they bring their classes nearer to a fifth, and never over half of one."""
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    # Shuffled by content, so that the order of the files does not matter.
    offers = [rows for group, rows in members.items() if group not in trained_on]
    offers.sort(key=lambda rows: digest_of((seed, min(photos.digests[rows]))))
    sizes, taken, held = Counter(photos.labels[: len(groups)]), Counter[str](), set()
    # In the second round, a class that has none yet takes its smallest group.
    for is_second, rows in [
        *((False, rows) for rows in offers),
        *((True, rows) for rows in sorted(offers, key=len)),
    ]:
        counts = Counter(photos.labels[rows])
        gain = sum(n * (_HELD_OUT_SHARE * sizes[label] - taken[label] - n / 2) for label, n in counts.items())
        wanted = any(not taken[label] and sizes[label] > 2 for label in counts) if is_second else gain > 0
        if wanted and all(2 * (taken[label] + n) <= sizes[label] for label, n in counts.items()):
            taken.update(counts)
            held.update(rows)
    return sorted(held)


def _report_conflicts(photos: Fingerprints, copies: np.ndarray) -> None:
    first: dict[int, int] = {}
    pairs = ((first.setdefault(number, row), row) for row, number in enumerate(copies[: len(photos)]))
    if found := [
        f"{photos.paths[a]} and {photos.paths[b]}" for a, b in pairs if photos.labels[a] != photos.labels[b]
    ]:
        _log.warning(f"{len(found)} photo(s) appear under two labels; keep one of {'; '.join(found[:10])}")


def digest_of(value: object) -> str:
    """Fifteen hex digits that depend on `value` alone, on any machine and Python."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:15]

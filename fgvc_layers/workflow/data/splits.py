"""Which photos are trained on, and which are held out."""

import hashlib
from collections import Counter, defaultdict

import numpy as np

from fgvc_layers.workflow.data.datasets import Dataset
from fgvc_layers.workflow.data.duplicates import join_named, number_duplicates
from fgvc_layers.workflow.data.files import report_skipped
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.samples import Sample
from fgvc_layers.workflow.progress import log

_HELD_OUT_SHARE = 0.2


def given_splits(dataset: Dataset) -> tuple[list[Sample], list[Sample]]:
    """The photos to train on; and the "val" split, else the "test" one, else none."""
    splits = dataset.splits
    if not (train := splits.get("train") or splits.get("all")):
        raise ValueError(f"the data has no training photos, only the splits {list(splits)}")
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
        earlier: The photos that the model has been trained on already. None is validated on.
        stored: Those of them whose features and group names were saved.
        resuming: `earlier` is this very run's, and so decides the hold-out.
    """
    copies, near = number_duplicates(photos + stored, earlier)
    groups, earlier_groups = np.split(join_named(near, [*photos.groups, *stored.groups]), [len(photos)])
    is_given = np.arange(len(photos)) >= in_train
    _report_conflicts(photos, copies)
    if leaks := photos.paths[is_given & np.isin(groups, groups[:in_train])].tolist():
        count = f"{len(leaks)} of the {is_given.sum()} validation photos, such as {leaks[0]},"
        risk = "any that are the same shot, or of one group, make accuracy read too high"
        log.warning(f"{count} look much like a training photo or share its group; {risk}")
    # Without this run's own photos, so that a resumed run finds the same.
    before = ~earlier.among(photos[:in_train])
    is_copy = np.isin(copies[: len(photos)], copies[len(photos) + len(stored) :][before])
    is_stale = photos.among(earlier[before]) if is_published else is_copy
    report_skipped(photos.paths[is_given & is_stale], "validation photo(s) that the model was trained on")
    is_val = is_given & ~is_stale
    if not is_val.any() and resuming:
        is_val = ~is_given & ~photos.among(earlier)
    elif not is_val.any():
        is_val[_hold_out(photos, groups[:in_train], set(earlier_groups), seed)] = True

    train, val = photos[~is_given & ~is_val], photos[is_val]
    sizes, validated = Counter(train.labels), set(val.labels)
    if names := [f"{name!r} ({count})" for name, count in sizes.items() if name not in validated]:
        why = "their photos are too few, all of one group, or all trained on"
        listed = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
        log.warning(f"{len(names)} class(es) cannot be validated, since {why}: {listed}")
    return train, val


def _hold_out(photos: Fingerprints, groups: np.ndarray, trained_on: set[int], seed: int) -> list[int]:
    """Take whole groups while they bring their classes nearer to a fifth, and never over half of one."""
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    # Shuffled by content, so that the order of the files does not matter.
    offers = [rows for group, rows in members.items() if group not in trained_on]
    offers.sort(key=lambda rows: digest_of((seed, min(photos.digests[rows]))))
    sizes, taken, held = Counter(photos.labels[: len(groups)]), Counter[str](), []
    # In the second round, a class that has none yet takes its smallest group.
    for is_second, offered in ((False, offers), (True, sorted(offers, key=len))):
        for rows in offered:
            counts = Counter(photos.labels[rows])
            gain = sum(n * (_HELD_OUT_SHARE * sizes[c] - taken[c] - n / 2) for c, n in counts.items())
            wanted = any(not taken[c] and sizes[c] > 2 for c in counts) if is_second else gain > 0
            if wanted and all(2 * (taken[c] + n) <= sizes[c] for c, n in counts.items()):
                taken.update(counts)
                held += rows
    return sorted(held)


def _report_conflicts(photos: Fingerprints, copies: np.ndarray) -> None:
    first, paths, labels = dict[int, int](), photos.paths, photos.labels
    pairs = ((first.setdefault(number, row), row) for row, number in enumerate(copies[: len(photos)]))
    if found := [f"{paths[a]} and {paths[b]}" for a, b in pairs if labels[a] != labels[b]]:
        log.warning(f"{len(found)} photo(s) appear under two labels; keep one of {'; '.join(found[:10])}")


def digest_of(value: object) -> str:
    """Fifteen hex digits that depend on `value` alone, on any machine and Python."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:15]

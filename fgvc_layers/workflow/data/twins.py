"""Which photos belong together: one group's, copies, re-saves, mirror images and near-identical frames."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from fgvc_layers.workflow.data.fingerprints import THUMBNAIL_SIDE, Fingerprints
from fgvc_layers.workflow.data.samples import spelling_key

# Cosines between thumbnails. Two classes may well share a backdrop, so across them only a re-save counts.
_ALIKE_IN_A_CLASS, _ALIKE_ACROSS_CLASSES = 0.95, 0.998
_WINDOW = 128
_ROUNDS_BY_CLASS, _ROUNDS_ACROSS = 16, 4
_HASH_BITS = 24


def number_groups(photos: Fingerprints, named: Sequence[str] = ()) -> np.ndarray:
    """A number for each photo, equal for those that any chain of twins joins.

    Args:
        named: The groups that the user gave the first photos; "" for none.
    """
    groups = _numbered(photos.digests)
    names = _numbered([name or row for row, name in enumerate(named)])
    groups = _joined(groups, np.arange(len(names)), np.unique(names, return_index=True)[1][names])
    spellings = {label: spelling_key(label) for label in set(photos.labels)}
    classes = torch.from_numpy(_numbered([spellings[label] for label in photos.labels]))
    even, odd = _mirror_parts(photos.thumbnails)
    invariant = torch.cat([even, odd.abs()], dim=1)
    invariant -= invariant.mean(0)

    # Comparing all pairs would take quadratic time. Sorted by a random hash that twins nearly share,
    # they are likely to lie close, and all but sure to in one of several rounds.
    generator = torch.Generator().manual_seed(0)
    by_class = _ROUNDS_BY_CLASS if classes.bincount().max() > _WINDOW else 1
    for attempt in range(by_class + _ROUNDS_ACROSS):
        signs = invariant @ torch.randn(invariant.shape[1], _HASH_BITS, generator=generator) > 0
        hashes = (signs * 2 ** torch.arange(_HASH_BITS)).sum(1) + (attempt < by_class) * (
            classes << _HASH_BITS
        )
        order, pairs, current = hashes.argsort(stable=True), [], torch.from_numpy(groups)
        for start in range(0, len(order), _WINDOW):
            rows, near = order[start : start + _WINDOW], order[start : start + 2 * _WINDOW]
            cosines = even[rows] @ even[near].T + (odd[rows] @ odd[near].T).abs_()
            bar = torch.where(classes[rows, None] == classes[near], _ALIKE_IN_A_CLASS, _ALIKE_ACROSS_CLASSES)
            i, j = ((cosines > bar) & (current[rows, None] != current[near])).nonzero(as_tuple=True)
            pairs.append(torch.stack([rows[i], near[j]]).int())
        groups = _joined(groups, *torch.cat(pairs, dim=1).numpy())
    return groups


def _numbered(values: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], dtype=np.int64)


def _joined(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`groups`, with those of each pair of photos made one."""
    links = coo_array((np.ones(len(first), bool), (groups[first], groups[second])), shape=(len(groups),) * 2)
    return connected_components(links, directed=False)[1][groups]


def _mirror_parts(thumbnails: np.ndarray) -> tuple[Tensor, Tensor]:
    """Unit vectors, as the part that a mirror keeps and the part that it negates."""
    pixels = torch.from_numpy(thumbnails).float()
    pixels -= pixels.mean((1, 2), keepdim=True)
    pixels /= torch.linalg.vector_norm(pixels, dim=(1, 2, 3), keepdim=True).clamp(min=1e-3) * 2**0.5
    left, right = pixels.split(THUMBNAIL_SIDE // 2, dim=2)
    return (left + right.flip(2)).flatten(1), (left - right.flip(2)).flatten(1)

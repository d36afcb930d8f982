"""Finding copies and near-duplicates.

A pair's distance is judged against the median distance within its class. So photos that share a
backdrop, as all of their class do, are no duplicates.
"""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from fgvc_layers.workflow.data.fingerprints import THUMBNAIL_SIDE, Fingerprints
from fgvc_layers.workflow.data.samples import spelling_key

# Shares of the class's median distance. Thumbnails find bursts, and features crops and rotations too.
_COPY, _NEAR_BY_THUMBNAILS, _NEAR_BY_FEATURES = 0.15, 0.25, 0.5
_COPY_DISTANCES = (0.01, 0.063)  # what re-saving does to a thumbnail, at least and at most
# Distinct photos can be that near too, and would chain, so only a sure link makes a group larger.
_LARGEST_UNSURE_GROUP = 12
# A class whose features vary by less than this share of all photos' is one burst, and its median no guide.
_ONE_BURST = 0.2
_LEAF, _TREES, _NEIGHBOURS = 1024, 6, 8


def number_duplicates(photos: Fingerprints, earlier: Fingerprints) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers for each of `photos + earlier`: one that its copies share, and one its near-duplicates.

    Copies are re-saved, resized or mirrored, in any class. Only `photos` are compared by their features.
    """
    both, features = photos + earlier, F.normalize(torch.from_numpy(photos.features))
    even, odd = _mirror_parts(both.thumbnails)
    unmirrored = torch.cat([even, odd.abs()], dim=1)  # no farther apart than the thumbnails, either way round
    spellings = {label: spelling_key(label) for label in set(both.labels)}
    classes = torch.from_numpy(_numbered(spellings[label] for label in both.labels))
    thumbnail_median, feature_median = torch.zeros(2, len(both))
    with_features, every = len(photos) * bool(features.numel()), torch.arange(len(both))
    overall = _median_distance(every[:with_features], features)
    found = [*_close_pairs(unmirrored, every, _COPY_DISTANCES[1])]
    for rows in classes.argsort(stable=True).split(classes.bincount().tolist()):
        described = rows[rows < with_features]
        feature_median[rows] = typical = _median_distance(described, features, default=overall)
        is_burst = typical < _ONE_BURST * overall
        thumbnail_median[rows] = 2**0.5 if is_burst else _median_distance(rows, even, odd, default=2**0.5)
        found += _close_pairs(unmirrored, rows, _NEAR_BY_THUMBNAILS * float(thumbnail_median[rows[0]]))
        found += _close_pairs(features, described, _NEAR_BY_FEATURES * typical)
        feature_median[rows] = overall if is_burst else typical

    copies, near = DisjointSet(range(len(both))), []
    for pairs in torch.cat(found).sort().values.unique(dim=0).split(2**14):
        (i, j), described = pairs.T, pairs[:, 1] < with_features
        distances = _distance((even[i] * even[j]).sum(1) + (odd[i] * odd[j]).sum(1).abs())
        median = thumbnail_median[pairs].amin(1)
        for pair in pairs[distances < (_COPY * median).clamp(*_COPY_DISTANCES)].tolist():
            copies.merge(*pair)
        # In these units, under 1 is near. A pair without features goes by its thumbnails alone.
        units = (distances / median / _NEAR_BY_THUMBNAILS).repeat(2, 1)
        cosines = (features[i[described]] * features[j[described]]).sum(1)
        units[1, described] = _distance(cosines) / feature_median[i[described]] / _NEAR_BY_FEATURES
        is_near = (units.amin(0) < 1) & (classes[i] == classes[j])
        near += zip(units.amax(0)[is_near].tolist(), pairs[is_near].tolist(), strict=True)
    copy_numbers = join_named(np.array([copies[row] for row in range(len(both))]), both.digests)
    for farther, pair in sorted(near):
        if farther < 1 or sum(map(copies.subset_size, pair)) <= _LARGEST_UNSURE_GROUP:
            copies.merge(*pair)
    return copy_numbers, join_named(np.array([copies[row] for row in range(len(both))]), both.digests)


def join_named(numbers: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """Merge the numbers of the first photos wherever they share a name other than ""."""
    sets, first = DisjointSet(numbers.tolist()), dict[str, int]()
    for number, name in zip(numbers.tolist(), names, strict=False):
        sets.merge(number, first.setdefault(name, number) if name else number)
    return np.array([sets[number] for number in numbers.tolist()], np.int64)


def _numbered(values: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], dtype=np.int64)


def _distance(cosines: Tensor) -> Tensor:
    return (2 - 2 * cosines).clamp(min=0).sqrt()


def _median_distance(rows: Tensor, *parts: Tensor, default: float = 0.0) -> float:
    """Among up to 128 of these rows of unit vectors, or `default` for too few to tell."""
    vectors = torch.cat([part[rows[:: 1 + len(rows) // 128]] for part in parts], dim=1)
    return float(torch.pdist(vectors).median()) if len(rows) > 3 else default


def _close_pairs(vectors: Tensor, rows: Tensor, distance: float) -> Iterator[Tensor]:
    """Batches of pairs (P, 2) among `rows`: each one's nearest neighbours within `distance`.

    All pairs would take quadratic time, so a large set is cut up by several random projection trees.
    """
    generator = torch.Generator().manual_seed(0)
    pending = [rows] * (_TREES if len(rows) > _LEAF else 1)
    while pending:
        x = vectors[part := pending.pop()]
        if len(part) > _LEAF:
            pending += part[(x @ torch.randn(x.shape[1], generator=generator)).argsort()].chunk(2)
            continue
        cosines, nearest = (x @ x.T).fill_diagonal_(-1).topk(min(_NEIGHBOURS, len(part)))
        yield torch.stack([part[:, None].expand_as(nearest), part[nearest]], dim=2)[
            _distance(cosines) < distance
        ]


def _mirror_parts(thumbnails: np.ndarray) -> tuple[Tensor, Tensor]:
    """Unit vectors, as the part that a mirror keeps and the part that it negates."""
    pixels = torch.from_numpy(thumbnails).float()
    pixels -= pixels.mean((1, 2), keepdim=True)
    pixels /= torch.linalg.vector_norm(pixels, dim=(1, 2, 3), keepdim=True).clamp(min=1e-3) * 2**0.5
    left, right = pixels.split(THUMBNAIL_SIDE // 2, dim=2)
    return (left + right.flip(2)).flatten(1), (left - right.flip(2)).flatten(1)

"""Finding copies and near-duplicates.

A pair's distance is judged against the median distance within its class. So photos that share a
backdrop, as all of their class do, are no duplicates.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from fgvc_layers.workflow.data.fingerprints import THUMBNAIL_SIDE, Fingerprints
from fgvc_layers.workflow.data.samples import spelling_key

# Shares of the class's median distance. Thumbnails find bursts; features find crops and rotations too.
_COPY, _NEAR_BY_THUMBNAILS, _NEAR_BY_FEATURES = 0.15, 0.25, 0.5
_COPY_DISTANCES = (0.01, 0.063)  # how far re-saving can move a thumbnail: bounds on the limit for a copy
# Distinct photos can be near by one measure, and would chain, so a larger group needs both to agree.
_LARGEST_UNSURE_GROUP = 12
# A class is one burst if its thumbnails and features lie within these shares of the distance between classes.
_ONE_BURST = (0.6, 0.2)
_LEAF, _TREES, _NEIGHBOURS = 512, 6, 8  # photos compared at once; random trees; candidates for each photo


def number_duplicates(photos: Fingerprints, earlier: Fingerprints) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers for each of `photos + earlier`: one that its copies share, and one its near-duplicates.

    Copies are re-saved, resized or mirrored, in any class. Only `photos` are compared by their features.
    """
    both, features = photos + earlier, F.normalize(torch.from_numpy(photos.features))
    features = features if features.numel() else features[:0]
    even, odd = _mirror_parts(both.thumbnails)
    unmirrored = torch.cat([even, odd.abs()], dim=1)  # no farther apart than the thumbnails, either way round
    classes = torch.from_numpy(np.unique_inverse(list(map(spelling_key, both.labels))).inverse_indices)
    members = classes.argsort(stable=True).split(classes.bincount().tolist())
    usual = _usual_distances([torch.cat([even, odd], dim=1), features], classes, members)
    limits = usual * torch.tensor([_NEAR_BY_THUMBNAILS, _NEAR_BY_FEATURES])
    found = [*_close_pairs(unmirrored, torch.arange(len(both)), _COPY_DISTANCES[1])]
    for rows, (thumbnail_limit, feature_limit) in zip(members, limits.tolist(), strict=True):
        found += _close_pairs(unmirrored, rows, thumbnail_limit)
        found += _close_pairs(features, rows[rows < len(features)], feature_limit)

    sets, near = DisjointSet(range(len(both))), list[tuple[float, list[int]]]()
    # Each pair once, coded as one number, which `unique` sorts far faster than rows.
    for codes in (torch.cat(found).sort().values @ torch.tensor([len(both), 1])).unique().split(2**14):
        pairs = torch.stack([i := codes // len(both), j := codes % len(both)], dim=1)
        distances, described = torch.full(pairs.shape, torch.nan), j < len(features)
        distances[:, 0] = _distance((even[i] * even[j]).sum(1) + (odd[i] * odd[j]).sum(1).abs())
        distances[described, 1] = _distance((features[i[described]] * features[j[described]]).sum(1))
        copy_limits = (_COPY * usual[classes[pairs], 0].amin(1)).clamp(*_COPY_DISTANCES)
        for pair in pairs[distances[:, 0] < copy_limits].tolist():
            sets.merge(*pair)
        # Under 1 is near. fmin and fmax skip a NaN, so a pair without features goes by its thumbnails.
        ratios = (distances / limits[classes[i]]).unbind(1)
        is_near = (torch.fmin(*ratios) < 1) & (classes[i] == classes[j])
        near += zip(torch.fmax(*ratios)[is_near].tolist(), pairs[is_near].tolist(), strict=True)
    copies = join_named(np.array([sets[row] for row in range(len(both))]), both.digests)
    for farther, pair in sorted(near):
        if farther < 1 or sum(map(sets.subset_size, pair)) <= _LARGEST_UNSURE_GROUP:
            sets.merge(*pair)
    return copies, join_named(np.array([sets[row] for row in range(len(both))]), both.digests)


def join_named(numbers: np.ndarray, names: Iterable[str]) -> np.ndarray:
    """Merge the numbers of the first photos wherever they share a name other than ""."""
    sets, first = DisjointSet(numbers.tolist()), dict[str, int]()
    for number, name in zip(numbers.tolist(), names, strict=False):
        sets.merge(number, first.setdefault(name, number) if name else number)
    return np.array([sets[number] for number in numbers.tolist()], np.int64)


def _distance(cosines: Tensor) -> Tensor:
    return (2 - 2 * cosines).clamp(min=0).sqrt()


def _usual_distances(vectors: list[Tensor], classes: Tensor, members: Sequence[Tensor]) -> Tensor:
    """Each class's median distance by thumbnails and by features, (classes, 2); NaN for no features."""

    def median(x: Tensor, rows: Tensor, across_classes: bool = False) -> float:
        rows = rows[rows < len(x)]
        rows = rows[:: 1 + len(rows) // 128]
        is_counted = (torch.pdist(classes[rows, None].float()) > 0) == across_classes
        return float(torch.pdist(x[rows])[is_counted].median())

    within = torch.tensor([[median(x, rows) for x in vectors] for rows in members])
    across = torch.tensor([median(x, torch.cat(list(members)), across_classes=True) for x in vectors])
    is_burst, is_small = (within < torch.tensor(_ONE_BURST) * across).all(1), classes.bincount() <= 3
    # Their own medians are no guide: they borrow the other classes', and a burst goes by thumbnails alone.
    within[is_small | is_burst, 0] = across[0].nan_to_num(2**0.5)
    within[is_small, 1], within[is_burst, 1] = within[:, 1].nanmean(), torch.nan
    return within


def _close_pairs(vectors: Tensor, rows: Tensor, distance: float) -> Iterator[Tensor]:
    """Batches of pairs (P, 2) among `rows`: each one's nearest neighbours within `distance`.

    All pairs would take quadratic time, so a large set is cut up by several random projection trees.
    """
    x, depth, generator = vectors[rows], (len(rows) // _LEAF).bit_length(), torch.Generator().manual_seed(0)
    for _ in range(_TREES if depth else min(len(rows), 1)):
        parts = [torch.arange(len(rows))]
        for heights in torch.randn(depth, x.shape[1], generator=generator) @ x.T:
            parts = [half for part in parts for half in part[heights[part].argsort()].chunk(2)]
        yield rows[torch.cat([_neighbours(x[part], part, 1 - distance**2 / 2) for part in parts])]


def _neighbours(x: Tensor, rows: Tensor, least_cosine: float) -> Tensor:
    cosines = (x @ x.T).fill_diagonal_(-torch.inf)
    has_any = cosines.amax(1) > least_cosine  # few have, and topk is slow
    cosines, nearest = cosines[has_any].topk(min(_NEIGHBOURS, len(rows)))
    return torch.stack([rows[has_any, None].expand_as(nearest), rows[nearest]], dim=2)[cosines > least_cosine]


def _mirror_parts(thumbnails: np.ndarray) -> tuple[Tensor, Tensor]:
    """Unit vectors, as the part that a mirror keeps and the part that it negates."""
    pixels = torch.from_numpy(thumbnails).float()
    pixels -= pixels.mean((1, 2), keepdim=True)
    pixels /= torch.linalg.vector_norm(pixels, dim=(1, 2, 3), keepdim=True).clamp(min=1e-3) * 2**0.5
    left, right = pixels.split(THUMBNAIL_SIDE // 2, dim=2)
    return (left + right.flip(2)).flatten(1), (left - right.flip(2)).flatten(1)

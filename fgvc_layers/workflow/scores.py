"""Accuracies with their uncertainty. Photos of one group tend to be right or wrong together."""

import math

import torch
from torch import Tensor

from fgvc_layers.workflow.data.duplicates import join_named, number_duplicates
from fgvc_layers.workflow.data.fingerprints import Fingerprints

Score = tuple[float, float, float]


def number_groups(photos: Fingerprints) -> Tensor:
    """A number for each photo, which its near-duplicates and its named group share."""
    return torch.from_numpy(join_named(number_duplicates(photos, Fingerprints.of())[1], photos.groups))


def accuracy(right: Tensor, groups: Tensor, classes: Tensor | None = None) -> Score:
    """Per cent right, and Wilson's 95% interval with the groups as trials. With `classes`, their mean."""
    weights = torch.ones(len(right)).double() if classes is None else 1 / classes.bincount()[classes].double()
    share, shares = float(weights @ right.double() / weights.sum()), groups.bincount(weights / weights.sum())
    margin = 1.96**2 * float(shares @ shares)  # over the effective number of groups (Kish)
    centre, half = share + margin / 2, math.sqrt(margin * max(share * (1 - share), 0) + margin**2 / 4)
    return (
        round(100 * share, 10),
        100 * max(centre - half, 0) / (1 + margin),
        min(100 * (centre + half) / (1 + margin), 100),
    )


def with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.1f}% (95% interval {low:.0f} to {high:.0f})"

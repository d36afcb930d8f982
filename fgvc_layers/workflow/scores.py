"""Accuracies with their uncertainty. Photos of one group tend to be right or wrong together."""

import math

import torch
from torch import Tensor

from fgvc_layers.workflow.data.duplicates import join_named, number_duplicates
from fgvc_layers.workflow.data.fingerprints import Fingerprints


def number_groups(photos: Fingerprints) -> Tensor:
    """A number for each photo, which its near-duplicates and its named group share."""
    return torch.from_numpy(join_named(number_duplicates(photos, Fingerprints.of())[1], photos.groups))


def accuracy(right: Tensor, groups: Tensor, classes: Tensor | None = None) -> tuple[float, float, float]:
    """Per cent right, and Wilson's 95% interval with groups as trials. With `classes`, each counts alike."""
    weights = torch.ones(len(right)).double() if classes is None else 1 / classes.bincount()[classes].double()
    share, shares = float(weights @ right.double() / weights.sum()), groups.bincount(weights / weights.sum())
    margin = 1.96**2 * float(shares @ shares)  # z^2 over the effective number of groups (Kish)
    centre, half = share + margin / 2, math.sqrt(margin * max(share * (1 - share), 0) + margin**2 / 4)
    low, high = (100 * (centre + sign * half) / (1 + margin) for sign in (-1, 1))
    return round(100 * share, 10), max(low, 0), min(high, 100)


def with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.1f}% (95% interval {low:.0f} to {high:.0f})"

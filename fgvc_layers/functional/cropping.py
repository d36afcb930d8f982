"""From a map of scores to a box, and from a box to its pixels."""

import math

import torch
from einops import rearrange
from torch import Tensor

from fgvc_layers.functional.checks import check_tensor
from fgvc_layers.functional.layout import working_dtype

# Weights are cubed, or a wide and faintly raised background would outweigh a small subject.
_SHARPNESS = 3
_SHORTEST_SIDE = 0.3


def focus_boxes(scores: Tensor) -> Tensor:
    """The box (left, top, right, bottom), in 0 to 1, around the high scores of each map (B, h, w).

    Cells weigh by their excess over the mean score. Filled evenly, the box would have the same
    centre and variance as those weights, so an evenly raised rectangle gives itself.
    """
    check_tensor("scores", scores, "(B, h, w)")
    scores = scores.detach().to(working_dtype(scores))
    excess = (scores - scores.mean((1, 2), keepdim=True)).relu()
    peak = excess.amax((1, 2), keepdim=True)
    # Flat scores, and those that are not finite, point nowhere and so keep the whole image.
    weights = torch.where((peak > 0) & (peak < math.inf), excess / peak, 1) ** _SHARPNESS
    (left, right), (top, bottom) = _span(weights.sum(1)), _span(weights.sum(2))
    return torch.stack([left, top, right, bottom], dim=1)


def _span(weights: Tensor) -> tuple[Tensor, Tensor]:
    cells, shares = weights.shape[1], weights / weights.sum(1, keepdim=True)
    places = (torch.arange(cells, device=weights.device, dtype=weights.dtype) + 0.5) / cells
    centre = (shares * places).sum(1)
    variance = (shares * (places - centre[:, None]).square()).sum(1)
    # An even spread of length L has variance L^2 / 12, and each cell is one.
    half = (12 * variance + cells**-2).sqrt().clamp(_SHORTEST_SIDE, 1.0) / 2
    centre = centre.maximum(half).minimum(1 - half)
    return centre - half, centre + half


def crop_and_resize(images: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Resample each image's box bilinearly to `size`."""
    check_tensor("images", images, "(B, C, H, W)")
    if images.shape[0] != boxes.shape[0]:
        raise ValueError(f"scores must hold a map for each of {images.shape[0]} images, got {boxes.shape[0]}")
    # Not `grid_sample`: it has no forward gradient, and rounds its grid to the images' precision.
    left, top, right, bottom = boxes.unbind(1)
    rows = _resample(images, 2, top, bottom, size[0])
    return _resample(rows, 3, left, right, size[1])


def _resample(images: Tensor, dim: int, start: Tensor, end: Tensor, count: int) -> Tensor:
    pixels, shape = images.shape[dim], list(images.shape)
    shape[dim] = count
    steps = (torch.arange(count, device=start.device, dtype=start.dtype) + 0.5) / count
    places = ((start[:, None] + (end - start)[:, None] * steps) * pixels - 0.5).clamp(0.0, pixels - 1.0)
    places = rearrange(places, "b n -> b 1 n 1" if dim == 2 else "b n -> b 1 1 n")
    before = places.long()
    first, second = (
        images.gather(dim, i.expand(shape)) for i in (before, (before + 1).clamp(max=pixels - 1))
    )
    return first.lerp(second, (places - before).to(images.dtype))

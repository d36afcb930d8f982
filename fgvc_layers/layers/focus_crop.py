"""A zoomed crop of an image's subject: from a map of scores to a box, and from the box to its pixels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, fx, nn

from fgvc_layers.layers.checks import check_pair, check_tensor, list_settings
from fgvc_layers.layers.layout import working_dtype

_SHARPNESS = 3  # weights are cubed, or a wide and faint background would outweigh a small subject
_SHORTEST_SIDE = 0.3


class FocusCrop(nn.Module):
    """Cut each image's best-scored region out, and resample it to `size`: (B, C, size, size).

    Called with images (B, C, H, W) and a score map (B, h, w) that covers them, such as FFA's. The
    scores' offset and scale do not matter. The images carry the gradient, and the scores none.

    >>> FocusCrop(32).boxes(torch.tensor([[[0.0, 1], [0, 0]]]))
    tensor([[0.5000, 0.0000, 1.0000, 0.5000]])
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        self.size = check_pair("size", size)

    def boxes(self, scores: Tensor) -> Tensor:
        """The regions (B, 4): left, top, right and bottom, in 0 to 1. No side is under 0.3."""
        return _boxes(scores)

    def forward(self, images: Tensor, scores: Tensor) -> Tensor:
        return _crop_and_resize(images, self.boxes(scores), self.size)

    extra_repr = list_settings


@fx.wrap
def _boxes(scores: Tensor) -> Tensor:
    """Weigh cells by their excess over the mean score. The box has those weights' centre and variance."""
    check_tensor("scores", scores, "(B, h, w)")
    scores = scores.detach().to(working_dtype(scores))
    excess = (scores - scores.mean((1, 2), keepdim=True)).relu()
    peak = excess.amax((1, 2), keepdim=True)
    # Flat or non-finite scores keep the whole image.
    weights = torch.where((peak > 0) & (peak < torch.inf), excess / peak, 1) ** _SHARPNESS
    (left, right), (top, bottom) = _interval(weights.sum(1)), _interval(weights.sum(2))
    return torch.stack([left, top, right, bottom], dim=1)


def _interval(weights: Tensor) -> tuple[Tensor, Tensor]:
    cells, shares = weights.shape[1], weights / weights.sum(1, keepdim=True)
    positions = _cell_centres(cells, weights)
    centre = (shares * positions).sum(1)
    variance = (shares * (positions - centre[:, None]).square()).sum(1)
    # A uniform interval of length L has variance L^2 / 12, and each cell is such an interval.
    half = (12 * variance + cells**-2).sqrt().clamp(_SHORTEST_SIDE, 1.0) / 2
    centre = centre.maximum(half).minimum(1 - half)
    return centre - half, centre + half


@fx.wrap
def _crop_and_resize(images: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    check_tensor("images", images, "(B, C, H, W)")
    if images.shape[0] != boxes.shape[0]:
        raise ValueError(f"scores must hold a map for each of {images.shape[0]} images, got {boxes.shape[0]}")
    exact = images.to(working_dtype(images))  # in half precision, the grid would miss by whole pixels
    left, top, right, bottom = boxes.to(exact.dtype).split(1, dim=1)
    x = rearrange(_coordinates(left, right, size[1], images.shape[3]), "b w -> b 1 w")
    y = rearrange(_coordinates(top, bottom, size[0], images.shape[2]), "b h -> b h 1")
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=3)
    return F.grid_sample(exact, grid, align_corners=False).to(images.dtype)


def _coordinates(start: Tensor, end: Tensor, count: int, pixels: int) -> Tensor:
    """`grid_sample`'s coordinates, from -1 to 1, kept within the outer pixels' centres."""
    positions = start + (end - start) * _cell_centres(count, start)
    return (2 * positions - 1).clamp(1 / pixels - 1, 1 - 1 / pixels)


def _cell_centres(count: int, like: Tensor) -> Tensor:
    return (torch.arange(count, device=like.device, dtype=like.dtype) + 0.5) / count

"""From a map of scores to a box, and from a box to its pixels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fgvc_layers.functional.checks import check_tensor
from fgvc_layers.functional.dispatch import is_exporting, needs_plain_operations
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
    # In half precision, the grid would miss by whole pixels.
    exact = images.to(working_dtype(images))
    left, top, right, bottom = boxes.to(exact.dtype).unbind(1)
    x = rearrange(_sample_places(left, right, size[1], images.shape[3]), "b w -> b 1 w")
    y = rearrange(_sample_places(top, bottom, size[0], images.shape[2]), "b h -> b h 1")
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=3)
    resample = _Resample.apply if needs_plain_operations() and not is_exporting() else _Resample.forward
    return resample(exact, grid).to(images.dtype)


def _sample_places(start: Tensor, end: Tensor, count: int, pixels: int) -> Tensor:
    """From -1 to 1, and never beyond the outer pixels' centres."""
    steps = (torch.arange(count, device=start.device, dtype=start.dtype) + 0.5) / count
    places = 2 * (start[:, None] + (end - start)[:, None] * steps) - 1
    return places.clamp(1 / pixels - 1, 1 - 1 / pixels)


class _Resample(torch.autograd.Function):
    """`grid_sample` with the forward gradient that it lacks. It is linear in the images."""

    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(images, grid, align_corners=False)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_forward(*inputs)
        ctx.save_for_backward(*inputs)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return _Resample.forward(tangent, ctx.saved_tensors[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        images, grid = ctx.saved_tensors
        return torch.func.vjp(lambda x: _Resample.forward(x, grid), images)[1](grad)[0], None

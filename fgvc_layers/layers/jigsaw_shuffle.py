"""PMG's jigsaw generator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torchvision import tv_tensors

from fgvc_layers.functional.checks import check_fraction, check_pair
from fgvc_layers.functional.tiles import check_grid, draw_permutations, rearrange_tiles


class JigsawShuffle(nn.Module):
    """Cut images (B, C, H, W) or (C, H, W) into tiles and rearrange them (PMG, Du et al. 2020).

    The identity in eval mode. Takes any dtype, keeps the memory format, and is differentiable.
    Where a side does not divide, the rim (fewer than `grid` pixels) stays in place. Unlike the
    authors' code, it draws uniformly, for each sample, from torch's generator on the images' device.
    Labels after the images pass through, as torchvision's `v2.Compose` expects.

    Args:
        grid: Tiles a side, or (rows, columns).
        p: The chance that a sample is shuffled.
        same_on_batch: Make one draw, of the layout and of `p`, for the whole batch.

    >>> JigsawShuffle(grid=4)(torch.zeros(2, 3, 64, 64, dtype=torch.uint8)).shape
    torch.Size([2, 3, 64, 64])
    """

    def __init__(self, grid: int | Sequence[int], p: float = 1.0, same_on_batch: bool = False) -> None:
        super().__init__()
        self.grid = check_pair("grid", grid)
        self.p = check_fraction("p", p)
        self.same_on_batch = same_on_batch

    def forward(self, images: Tensor, *labels: Any) -> Any:
        return _shuffle(images, labels, self.grid, self.p, self.same_on_batch, self.training)

    def extra_repr(self) -> str:
        return f"grid={self.grid}, p={self.p}, same_on_batch={self.same_on_batch}"


@fx.wrap
def _shuffle(
    images: Tensor, labels: Sequence[Any], grid: Sequence[int], p: float, same_on_batch: bool, training: bool
) -> Any:
    if spatial := [type(label).__name__ for label in labels if isinstance(label, tv_tensors.TVTensor)]:
        raise TypeError(f"only the first argument is shuffled, got a {spatial[0]} too; leave it out")
    if training:
        rows, columns = check_grid(images, grid)
        permutation = _draw(images.shape[:-3], rows * columns, p, same_on_batch, images.device)
        shuffled = rearrange_tiles(images, permutation, rows, columns)
        images = (
            tv_tensors.wrap(shuffled, like=images) if isinstance(images, tv_tensors.TVTensor) else shuffled
        )
    return (images, *labels) if labels else images


def _draw(batch: Sequence[int], tiles: int, p: float, same_on_batch: bool, device: torch.device) -> Tensor:
    draws = () if same_on_batch else batch
    permutation = draw_permutations((*draws, tiles), device)
    if p < 1:
        is_shuffled = torch.rand(*draws, 1, device=device, dtype=torch.float32) < p
        permutation = torch.where(is_shuffled, permutation, torch.arange(tiles, device=device))
    return permutation.expand(*batch, tiles) if same_on_batch else permutation

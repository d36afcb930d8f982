"""PMG's jigsaw generator."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fgvc_layers.functional.checks import check_fraction, check_pair
from fgvc_layers.functional.tiles import check_grid, draw_permutations, rearrange_tiles


class JigsawShuffle(nn.Module):
    """Cut images (B, C, H, W) or (C, H, W) into tiles and rearrange them (PMG, Du et al. 2020).

    The identity in eval mode. Takes any dtype, keeps the memory format, and is differentiable.
    Where a side does not divide, the rim (fewer than `grid` pixels) stays in place. Unlike the
    authors' code, it draws uniformly, for each sample, from torch's generator on the images' device.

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

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        rows, columns = check_grid(images, self.grid)
        batch, tiles, device = images.shape[:-3], rows * columns, images.device
        draws = () if self.same_on_batch else batch
        permutation = draw_permutations((*draws, tiles), device)
        if self.p < 1:
            shuffled = torch.rand(*draws, 1, device=device, dtype=torch.float32) < self.p
            permutation = torch.where(shuffled, permutation, torch.arange(tiles, device=device))
        if self.same_on_batch:
            permutation = permutation.expand(*batch, tiles)
        return rearrange_tiles(images, permutation, rows, columns)

    def extra_repr(self) -> str:
        return f"grid={self.grid}, p={self.p}, same_on_batch={self.same_on_batch}"

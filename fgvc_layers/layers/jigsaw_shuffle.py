"""PMG's jigsaw: cut an image into tiles, and rearrange them."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, fx, nn
from torchvision import tv_tensors

from fgvc_layers.layers.checks import check_fraction, check_pair, check_tensor, list_settings
from fgvc_layers.layers.dispatch import is_eager_cpu, use_triton


class JigsawShuffle(nn.Module):
    """Cut images (B, C, H, W) or (C, H, W) into tiles and rearrange them (PMG, Du et al. 2020).

    The identity in eval mode. Unlike the authors' code, it draws a uniform permutation for each
    sample, from torch's generator on the images' device. `jigsaw` then applies it. Labels after
    the images pass through, as torchvision's `v2.Compose` expects.

    Args:
        grid: Tiles a side, or (rows, columns).
        p: The chance that a sample is shuffled.
        same_on_batch: Make one draw, of the layout and of `p`, for the whole batch.

    >>> JigsawShuffle(grid=4)(torch.zeros(2, 3, 64, 64, dtype=torch.uint8)).shape
    torch.Size([2, 3, 64, 64])
    """

    def __init__(self, grid: int | Sequence[int], p: float = 1.0, same_on_batch: bool = False) -> None:
        super().__init__()
        self.grid, self.p = check_pair("grid", grid), check_fraction("p", p)
        self.same_on_batch = same_on_batch

    def forward(self, images: Tensor, *labels: Any) -> Any:
        return _shuffle(images, labels, self.grid, self.p, self.same_on_batch, self.training)

    extra_repr = list_settings


@fx.wrap
def _shuffle(
    images: Tensor, labels: Sequence[Any], grid: Sequence[int], p: float, same_on_batch: bool, training: bool
) -> Any:
    if spatial := [type(label).__name__ for label in labels if isinstance(label, tv_tensors.TVTensor)]:
        raise TypeError(f"only the first argument is shuffled, got a {spatial[0]} too; leave it out")
    if training:
        rows, columns = _check_grid(images, grid)
        batch, tiles, device = images.shape[:-3], rows * columns, images.device
        draws = () if same_on_batch else batch
        permutation = torch.rand(*draws, tiles, device=device, dtype=torch.float32).argsort()
        if p < 1:
            is_shuffled = torch.rand(*draws, 1, device=device, dtype=torch.float32) < p
            permutation = permutation.where(is_shuffled, torch.arange(tiles, device=device))
        moved = _rearrange_tiles(images, permutation.expand(*batch, tiles), rows, columns)
        images = tv_tensors.wrap(moved, like=images) if isinstance(images, tv_tensors.TVTensor) else moved
    return (images, *labels) if labels else images


def jigsaw(images: Tensor, grid: int | Sequence[int], permutation: Tensor) -> Tensor:
    """Rearrange the tiles of images (B, C, H, W): output tile t is input tile `permutation[b, t]`.

    Tiles are counted row by row. Where a side does not divide by the grid, the largest centred
    region that does is shuffled and the border stays in place. Takes any dtype, keeps the memory
    format, and is differentiable. One image (C, H, W) takes a permutation (T,).

    A CPU checks that each row is a permutation. A GPU or a compiled graph would have to stop for
    that, and clamps the values into range instead.

    >>> jigsaw(torch.arange(4).view(1, 2, 2), 2, torch.tensor([3, 0, 1, 2])).tolist()
    [[[3, 0], [1, 2]]]
    """
    rows, columns = _check_grid(images, grid)
    check_tensor("permutation", permutation, "(B, T)", "(T)", floating=False)
    if permutation.shape != (expected := (*images.shape[:-3], rows * columns)):
        rule = f"have shape {expected}, a tile number for each of the {rows} x {columns} tiles of each image"
        raise ValueError(f"permutation must {rule}, got {tuple(permutation.shape)}")
    if permutation.is_floating_point() or permutation.is_complex() or permutation.dtype == torch.bool:
        raise TypeError(f"permutation must hold integers, got {permutation.dtype}; convert it with .long()")
    permutation = permutation.to(images.device, torch.int64)
    if is_eager_cpu(permutation):
        wrong = (permutation.sort().values != torch.arange(rows * columns)).any(-1)
        if wrong.any():
            rule = f"hold the numbers 0 to {rows * columns - 1} once each"
            raise ValueError(f"each row of permutation must {rule}, got {permutation[wrong][0].tolist()}")
    return _rearrange_tiles(images, permutation, rows, columns)


def _rearrange_tiles(images: Tensor, permutation: Tensor, rows: int, columns: int) -> Tensor:
    if images.ndim == 3:
        return _rearrange_tiles(images[None], permutation[None], rows, columns)[0]
    _, channels, height, width = images.shape
    # Work on planes (B, P, H, W) in memory order: a channels-last image is one plane of longer rows.
    packed = channels if images.stride(1) == 1 and not images.is_contiguous() else 1
    planes = rearrange(images, "b (p c) h w -> b p h (w c)", c=packed)
    top, left = height % rows // 2, width % columns // 2 * packed
    geometry = (rows, columns, top, left, height // rows, width // columns * packed)
    if use_triton(planes):
        from fgvc_layers.kernels.jigsaw import move_tiles

        moved = move_tiles(planes, permutation, *geometry)
    else:
        moved = _gather_strips(planes, permutation, *geometry)
    return rearrange(moved, "b p h (w c) -> b (p c) h w", c=packed)


def _gather_strips(
    planes: Tensor, permutation: Tensor, rows: int, columns: int, top: int, left: int, height: int, width: int
) -> Tensor:
    """A strip is one pixel row of one `height` x `width` tile. One gather moves them all."""
    inside = (..., slice(top, top + rows * height), slice(left, left + columns * width))
    tiled = planes[inside]
    strips = rearrange(tiled, "b p (y h) (x w) -> (b p y h x) w", y=rows, x=columns)
    tile = rearrange(permutation.clamp(0, rows * columns - 1), "b (y x) -> b 1 y 1 x", y=rows)
    # The index of each strip of the top left tile, plus the offset of the tile to read.
    first = torch.arange(strips.shape[0], device=planes.device).view(*planes.shape[:2], rows, height, columns)
    sources = first[:, :, :1, :, :1] + (tile // columns * height * columns + tile % columns)
    # `index_select` is the faster in eager mode, but compiles to a loop that divides each index.
    moved = strips[sources] if torch.compiler.is_compiling() else strips.index_select(0, sources.flatten())
    moved = moved.reshape(tiled.shape)
    if tiled.shape == planes.shape:
        return moved
    bordered = moved.new_empty(planes.shape).copy_(planes)
    bordered[inside] = moved
    return bordered


def _check_grid(images: Tensor, grid: int | Sequence[int]) -> tuple[int, int]:
    check_tensor("images", images, "(B, C, H, W)", "(C, H, W)", floating=False)
    (rows, columns), (height, width) = check_pair("grid", grid), images.shape[-2:]
    if rows > height or columns > width:
        found = f"got {rows} x {columns}; use a coarser grid, and images laid out as (B, C, H, W)"
        raise ValueError(f"grid must not exceed the image's {height} x {width} pixels, {found}")
    return rows, columns

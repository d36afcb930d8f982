"""PMG's jigsaw: rearranging an image's tiles."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fgvc_layers.functional.checks import check_pair, check_tensor
from fgvc_layers.functional.dispatch import (
    as_operator,
    is_eager_cpu,
    is_exporting,
    needs_plain_operations,
    uses_kernel,
    with_kernel,
)
from fgvc_layers.functional.layout import sample_groups


def jigsaw(images: Tensor, grid: int | Sequence[int], permutation: Tensor) -> Tensor:
    """Rearrange the tiles of images (B, C, H, W): output tile t is input tile `permutation[b, t]`.

    Tiles are counted row by row. Where a side does not divide by the grid, the largest centred
    region that does is shuffled and the rim stays in place. Any dtype; keeps the memory format.
    One image (C, H, W) takes a permutation (T,).

    An eager CPU checks that each row is a permutation. A GPU or a compiled graph would have to
    stop for that, and clamps the values into range instead.

    >>> jigsaw(torch.arange(4).view(1, 1, 2, 2), 2, torch.tensor([[3, 0, 1, 2]]))
    tensor([[[[3, 0],
              [1, 2]]]])
    """
    rows, columns = check_grid(images, grid)
    check_tensor("permutation", permutation, "(B, T)", "(T)", floating=False)
    expected = (*images.shape[:-3], rows * columns)
    if permutation.shape != expected:
        raise ValueError(
            f"permutation must have shape {expected}, a tile number for each of the {rows} x {columns} "
            f"tiles of each image, got {tuple(permutation.shape)}"
        )
    if permutation.is_floating_point() or permutation.is_complex() or permutation.dtype == torch.bool:
        raise TypeError(f"permutation must hold integers, got {permutation.dtype}; convert it with .long()")
    permutation = permutation.to(images.device, torch.int64)
    if is_eager_cpu(permutation):
        wrong = (permutation.sort().values != torch.arange(rows * columns)).any(-1)
        if wrong.any():
            raise ValueError(
                f"each row of permutation must hold the numbers 0 to {rows * columns - 1} once each, "
                f"got {permutation[wrong][0].tolist()}"
            )
    return rearrange_tiles(images, permutation, rows, columns)


def rearrange_tiles(images: Tensor, permutation: Tensor, rows: int, columns: int) -> Tensor:
    """`jigsaw`, for arguments that are known to be right."""
    if images.ndim == 3:
        return rearrange_tiles(images[None], permutation[None], rows, columns)[0]
    if images.requires_grad and torch.is_grad_enabled() and not needs_plain_operations():
        return _Jigsaw.apply(images, permutation, rows, columns)
    return _jigsaw(images, permutation, rows, columns)


def draw_permutations(shape: Sequence[int], device: torch.device) -> Tensor:
    """Uniform permutations along the last axis, from torch's generator."""
    return _ranks(torch.rand(shape, device=device, dtype=torch.float32))


@with_kernel("tiles", lambda keys: keys.shape[-1] <= 1024)
def ranks(keys: Tensor) -> Tensor:
    """Each key's place in its sorted row."""
    return (keys.argsort() if is_exporting() else keys.argsort(stable=True)).argsort()


_ranks = as_operator("ranks", ranks, fake=lambda keys: keys.new_empty(keys.shape, dtype=torch.int64))


def check_grid(images: Tensor, grid: int | Sequence[int]) -> tuple[int, int]:
    """Return the grid as (rows, columns), once it is known to fit the images."""
    check_tensor("images", images, "(B, C, H, W)", "(C, H, W)", floating=False)
    rows, columns = check_pair("grid", grid)
    if rows > images.shape[-2] or columns > images.shape[-1]:
        raise ValueError(
            f"grid must not exceed the image's {images.shape[-2]} x {images.shape[-1]} pixels, got "
            f"{rows} x {columns}; use a coarser grid, and images laid out as (B, C, H, W)"
        )
    return rows, columns


def _is_channels_last(images: Tensor) -> bool:
    return images.shape[1] > 1 and images.stride(1) == 1 and not images.is_contiguous()


def _shuffle(images: Tensor, permutation: Tensor, rows: int, columns: int) -> Tensor:
    channels, height, width = images.shape[1:]
    top, left = height % rows // 2, width % columns // 2
    if not _is_channels_last(images):
        return move_tiles(images, permutation, rows, columns, top, left, width // columns)
    # A channels-last image is one plane whose rows are C times as long.
    plane = rearrange(images, "b c h w -> b 1 h (w c)")
    plane = move_tiles(plane, permutation, rows, columns, top, left * channels, width // columns * channels)
    return rearrange(plane, "b 1 h (w c) -> b c h w", c=channels)


def _fake_jigsaw(images: Tensor, permutation: Tensor, rows: int, columns: int) -> Tensor:
    memory_format = torch.channels_last if _is_channels_last(images) else torch.contiguous_format
    return torch.empty_like(images, memory_format=memory_format)


def _is_hidden(images: Tensor, _: Tensor, rows: int, columns: int) -> bool:
    # Compiled for a CPU, pasting tiles inside a rim takes ten times as long.
    has_rim = images.shape[2] % rows != 0 or images.shape[3] % columns != 0
    return uses_kernel(images) or (has_rim and images.is_cpu and not needs_plain_operations())


_jigsaw = as_operator("jigsaw", _shuffle, _fake_jigsaw, hides=_is_hidden)


@with_kernel("tiles")
def move_tiles(
    planes: Tensor, permutation: Tensor, rows: int, columns: int, top: int, left: int, tile_width: int
) -> Tensor:
    """Shuffle the grid of tiles that starts at (top, left) in each plane of (B, P, H, W)."""
    batch, depth, height, width = planes.shape
    tile_height = height // rows
    inside = (..., slice(top, top + rows * tile_height), slice(left, left + columns * tile_width))
    has_rim = (rows * tile_height, columns * tile_width) != (height, width)

    # A strip is one pixel row of one tile. Number them by their place in memory, and gather them all at once.
    if has_rim and is_eager_cpu(planes) and planes.numel():
        # A strip that starts at every pixel is a view, where cutting the rim off is a copy.
        strips = planes.contiguous().view(-1).unfold(0, tile_width, 1)
        first, (per_plane, per_line, per_tile) = top * width + left, (height * width, width, tile_width)
    else:
        tiled = planes[inside] if has_rim else planes
        strips = tiled.reshape(batch * depth * rows * tile_height * columns, tile_width)
        first, (per_plane, per_line, per_tile) = 0, (rows * tile_height * columns, columns, 1)
    count = batch * depth * per_plane
    # Narrow indices halve what is, for bytes, a good part of the traffic.
    like: dict[str, Any] = {
        "device": planes.device,
        "dtype": torch.int64 if is_exporting() or count >= 2**31 else torch.int32,
    }
    tile = permutation.clamp(0, rows * columns - 1).to(like["dtype"]).reshape(batch, 1, rows, 1, columns)
    corners = tile // columns * (tile_height * per_line) + tile % columns * per_tile
    lines = torch.arange(first, first + tile_height * per_line, per_line, **like).unsqueeze(1)
    starts = torch.arange(0, count, per_plane, **like).view(batch, depth, 1, 1, 1) + (corners + lines)

    def gather(starts: Tensor) -> Tensor:
        return F.embedding(starts, strips).flatten(4).flatten(2, 3)

    if not has_rim:
        return gather(starts)
    if needs_plain_operations():  # `vmap` may batch the permutation alone, and so cannot write into a copy
        band = planes[:, :, inside[1]].slice_scatter(gather(starts), 3, left, inside[2].stop)
        return planes.slice_scatter(band, 2, top, inside[1].stop)
    shuffled = planes.clone(memory_format=torch.contiguous_format)
    for target, own_starts in sample_groups(shuffled[inside], starts):
        target.copy_(gather(own_starts))
    return shuffled


class _Jigsaw(torch.autograd.Function):
    """The gradient is one more jigsaw, where autograd's own would add the strips into zeros."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, permutation: Tensor, rows: int, columns: int) -> Tensor:
        ctx.save_for_backward(permutation)
        ctx.grid = (rows, columns)
        # detach: autograd forbids in-place changes to a view that a Function returns.
        return rearrange_tiles(images.detach(), permutation, rows, columns).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (permutation,) = ctx.saved_tensors
        return rearrange_tiles(grad, permutation.argsort(), *ctx.grid), None, None, None

"""The jigsaw as one read and one write, of the widest integers (words) that the tiles' alignment allows."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from fgvc_layers.kernels.tiling import OPTIONS, fit, split_program

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_WORDS = 512


@torch.library.custom_op("fgvc_layers::move_tiles", mutates_args=())
def move_tiles(
    planes: Tensor, permutation: Tensor, rows: int, columns: int, top: int, left: int, tile_height: int,
    tile_width: int,
) -> Tensor:  # fmt: skip
    """Rearrange the grid of tiles that starts at (top, left) in each plane of (B, P, H, W)."""
    planes = planes.resolve_conj().resolve_neg()
    if planes.element_size() not in _WORDS:  # complex128 is two words, and only adjacent ones can be split
        planes = planes.clone(memory_format=torch.contiguous_format)
    shuffled = planes.new_empty(planes.shape)
    word = size = planes.element_size()
    if planes.stride(3) == 1:
        lengths = (left, tile_width, planes.shape[3], planes.storage_offset(), *planes.stride()[:3])
        word = math.gcd(8, *(length * size for length in lengths))
    source, target = planes.view(_WORDS[word]), shuffled.view(_WORDS[word])

    batch, depth, height, width = source.shape
    block_x = fit(width, 64)
    block_y = fit(height, _BLOCK_WORDS // block_x)
    with torch.cuda.device_of(planes):
        _move_kernel[(batch * depth * cdiv(height, block_y) * cdiv(width, block_x),)](
            source, target, permutation, depth, height, width, *source.stride(), *permutation.stride(),
            rows, columns, top, left * size // word, tile_height, tile_width * size // word,
            BLOCK_Y=block_y, BLOCK_X=block_x, **OPTIONS,
        )  # fmt: skip
    return shuffled


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, permutation, *ctx.geometry = inputs
    ctx.save_for_backward(permutation)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient is the inverse jigsaw."""
    return move_tiles(grad, ctx.saved_tensors[0].argsort(), *ctx.geometry), *[None] * 7


move_tiles.register_fake(lambda planes, *_: planes.new_empty(planes.shape))
move_tiles.register_autograd(_backward, setup_context=_save)


@triton.jit
def _move_kernel(
    source, target, permutation, depth, height, width, stride_b, stride_p, stride_y, stride_x,
    permutation_stride_b, permutation_stride_t,
    # As constants, the divisions by these become multiplications.
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TOP: tl.constexpr, LEFT: tl.constexpr,
    TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr, BLOCK_Y: tl.constexpr, BLOCK_X: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, BLOCK_X)
    plane, block = split_program(tl.cdiv(height, BLOCK_Y) * across)
    b = plane // depth
    y = (block // across).to(tl.int32) * BLOCK_Y + tl.arange(0, BLOCK_Y)[:, None]
    x = (block % across).to(tl.int32) * BLOCK_X + tl.arange(0, BLOCK_X)[None, :]
    tiled = (y >= TOP) & (y < TOP + ROWS * TILE_HEIGHT) & (x >= LEFT) & (x < LEFT + COLUMNS * TILE_WIDTH)
    row, column = (y - TOP) // TILE_HEIGHT, (x - LEFT) // TILE_WIDTH

    slot = b * permutation_stride_b + (row * COLUMNS + column).to(tl.int64) * permutation_stride_t
    tile = tl.load(permutation + slot, mask=tiled, other=0)
    tile = tl.minimum(tl.maximum(tile, 0), ROWS * COLUMNS - 1).to(tl.int32)  # never read out of bounds
    from_y = tl.where(tiled, y + (tile // COLUMNS - row) * TILE_HEIGHT, y).to(tl.int64)
    from_x = tl.where(tiled, x + (tile % COLUMNS - column) * TILE_WIDTH, x).to(tl.int64)

    inside = (y < height) & (x < width)
    source += b * stride_b + plane % depth * stride_p
    words = tl.load(source + from_y * stride_y + from_x * stride_x, mask=inside)
    tl.store(target + (plane * height + y) * width + x, words, mask=inside)

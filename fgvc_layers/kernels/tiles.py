"""The jigsaw as one read and one write, in the widest words that the tiles allow."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.launching import launch
from fgvc_layers.kernels.tiling import cdiv, fit, split_program

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK_WORDS = 512


def ranks(keys: Tensor) -> Tensor:
    count = keys.shape[-1]
    result = torch.empty_like(keys, dtype=torch.int64, memory_format=torch.contiguous_format)
    block = fit(count, 16)
    programs = keys.numel() // count * cdiv(count, block)
    launch(_rank_kernel, programs, (keys.contiguous(), result), count, BLOCK=block, ALL=fit(count))
    return result


def move_tiles(
    planes: Tensor, permutation: Tensor, rows: int, columns: int, top: int, left: int, tile_width: int
) -> Tensor:
    planes = planes.resolve_conj().resolve_neg()
    shuffled = planes.new_empty(planes.shape)
    size = planes.element_size()
    if planes.stride(3) == 1:
        lengths = (left, tile_width, planes.shape[3], planes.storage_offset(), *planes.stride()[:3])
        word = math.gcd(8, *(length * size for length in lengths))
    elif size in _WORDS:
        word = size
    else:  # complex128 is two words, and only adjacent elements can be split
        dense = planes.clone(memory_format=torch.contiguous_format)
        return move_tiles(dense, permutation, rows, columns, top, left, tile_width)
    source, target = planes.view(_WORDS[word]), shuffled.view(_WORDS[word])

    batch, depth, height, width = source.shape
    block_x = fit(width, 64)
    block_y = fit(height, _BLOCK_WORDS // block_x)
    launch(
        _move_kernel, batch * depth * cdiv(height, block_y) * cdiv(width, block_x),
        (source, target, permutation), depth, height, width, *source.stride(), *permutation.stride(),
        rows, columns, top, left * size // word, height // rows, tile_width * size // word,
        BLOCK_Y=block_y, BLOCK_X=block_x,
    )  # fmt: skip
    return shuffled


@triton.jit
def _rank_kernel(keys, result, count, BLOCK: tl.constexpr, ALL: tl.constexpr):
    """Counts the keys that come before each one, which for so few beats a sort."""
    row, block = split_program(tl.cdiv(count, BLOCK))
    i, j = block.to(tl.int32) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, ALL)[None, :]
    own = tl.load(keys + row * count + i, mask=i < count)[:, None]
    others = tl.load(keys + row * count + j, mask=j < count, other=float("inf"))
    before = (others < own) | ((others == own) & (j < i[:, None]))
    tl.store(result + row * count + i, tl.sum(before.to(tl.int32), 1), mask=i < count)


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

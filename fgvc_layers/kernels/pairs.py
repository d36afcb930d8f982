"""FFA's L2 scorer, which needs every pair of tokens: a matrix product that is never stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.launching import launch
from fgvc_layers.kernels.similarity import score_against_mean
from fgvc_layers.kernels.tiling import cdiv, load_tile, span, split_program

_BLOCK_N, _BLOCK_C = 64, 32
# Sums are kept in fixed point, where atomic additions give the same result in any order.
_ONE = tl.constexpr(2.0**28)


def l2_scores(tokens: Tensor, floor: float, norm_scale: float) -> Tensor:
    batch, count, channels = tokens.shape
    squares, moments = score_against_mean(tokens, "to mean")
    sums, factors = torch.zeros_like(squares, dtype=torch.int64), squares.new_empty((batch, 1))
    launch(
        _pair_kernel, batch * cdiv(count, _BLOCK_N) ** 2, (tokens, moments[:, -1], squares, sums, factors),
        floor**2, norm_scale, count, channels, *tokens.stride(), moments.stride(0),
        BLOCK_N=_BLOCK_N, BLOCK_C=_BLOCK_C,
    )  # fmt: skip
    return torch.mul(sums, factors, out=squares)


@triton.jit
def _halves(sample, n, c, mean, scale, count, channels, stride_n, stride_c):
    """Centred tokens as two float16 terms, which between them keep 22 bits."""
    tile, _ = load_tile(sample, n, c, count, channels, stride_n, stride_c)
    tile = (tile - mean[None, :]) * scale
    high = tile.to(tl.float16)
    return high, (tile - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _pair_kernel(
    tokens, moments, squares, sums, factors, floor_squared, norm_scale,
    count, channels, stride_b, stride_n, stride_c, moments_stride,
    BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """A program takes one block of tokens past another. Distance is symmetric, so it serves both."""
    across = tl.cdiv(count, BLOCK_N)
    b, block = split_program(across * across)
    row, column = block // across, block % across
    if row <= column:
        sample, moments = tokens + b * stride_b, moments + b * moments_stride
        i, j = span(row * BLOCK_N, BLOCK_N), span(column * BLOCK_N, BLOCK_N)
        spread = tl.load(moments + channels)
        # At a root-mean-square norm of 16, no token overflows float16 and few values underflow it.
        scale = 16 * tl.rsqrt(tl.maximum(spread, 1e-30 / floor_squared))
        dots = tl.zeros((BLOCK_N, BLOCK_N), tl.float32)
        for start in range(0, channels, BLOCK_C):
            c = span(start, BLOCK_C)
            mean = tl.load(moments + c, mask=c < channels, other=0.0)
            high_i, low_i = _halves(sample, i, c, mean, scale, count, channels, stride_n, stride_c)
            high_j, low_j = _halves(sample, j, c, mean, scale, count, channels, stride_n, stride_c)
            # Tensor cores truncate as they add, so they are given the small terms first and no long sum.
            small = tl.dot(low_i, tl.trans(high_j), tl.dot(high_i, tl.trans(low_j)))
            dots += tl.dot(high_i, tl.trans(high_j), small)
        squares_i = tl.load(squares + b * count + i, mask=i < count, other=0.0) * scale * scale
        squares_j = tl.load(squares + b * count + j, mask=j < count, other=0.0) * scale * scale
        pairs = (squares_i[:, None] + squares_j[None, :]) * norm_scale - 2 * dots
        counted = (i[:, None] < j[None, :]) & (j < count)[None, :]
        inverse = tl.where(counted, tl.rsqrt(tl.maximum(pairs, 256 * floor_squared)), 0.0)
        sums += b * count
        tl.atomic_add(
            sums + i, (tl.sum(inverse, 1) * (16 * _ONE)).to(tl.int64), mask=i < count, sem="relaxed"
        )
        tl.atomic_add(
            sums + j, (tl.sum(inverse, 0) * (16 * _ONE)).to(tl.int64), mask=j < count, sem="relaxed"
        )
        # Any NaN or infinity in the sample reaches its spread, and 0 times that is NaN.
        tl.store(factors + b, 0 * spread - scale / (16 * _ONE) / count, mask=block == 0)

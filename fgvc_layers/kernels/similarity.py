"""FFA's scores. The linear scorers read the tokens twice: once to sum them, once to score them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.tiling import fit, load_tile, span, split_program

# With more partial sums than this, adding them up once beats having every program do it.
_MAX_PARTS = 16
_PAIR_BLOCK_N, _PAIR_BLOCK_C = 64, 32


def cosine_scores(tokens: Tensor) -> Tensor:
    return _score_against(tokens, _partial_sums(tokens, unit=True), cosine=True)


def squared_distances_to_mean(tokens: Tensor) -> Tensor:
    return _score_against(tokens, _partial_sums(tokens, unit=False), cosine=False)


def l2_scores(tokens: Tensor, floor: float, norm_scale: float) -> Tensor:
    batch, count, channels = tokens.shape
    total = _partial_sums(tokens, unit=False).sum(1, keepdim=True)
    squares = _score_against(tokens, total, cosine=False)
    scores = torch.empty_like(squares)
    _l2_kernel[(batch * triton.cdiv(count, _PAIR_BLOCK_N),)](
        tokens, total, squares, squares.mean(1), scores, floor**2, norm_scale,
        count, channels, *tokens.stride(), BLOCK_N=_PAIR_BLOCK_N, BLOCK_C=_PAIR_BLOCK_C, num_warps=4,
    )  # fmt: skip
    return scores


def _blocks(tokens: Tensor) -> tuple[int, int]:
    # One float32 sum for 64 tokens keeps the partial sums at 3% of a half-precision input.
    block_n = fit(tokens.shape[1], 64 if tokens.shape[1] > 512 else 16)
    return block_n, fit(tokens.shape[2], 4096 // block_n)


def _partial_sums(tokens: Tensor, unit: bool) -> Tensor:
    """Parts (B, parts, C) of the sum of the tokens, or of their unit vectors. Atomics would jitter."""
    batch, count, channels = tokens.shape
    block_n, block_c = _blocks(tokens)
    parts = triton.cdiv(count, block_n)
    sums = tokens.new_empty(batch, parts, channels, dtype=torch.float32)
    _sum_kernel[(batch * parts,)](
        tokens, sums, count, channels, *tokens.stride(), UNIT=unit, BLOCK_N=block_n, BLOCK_C=block_c
    )
    return sums if parts <= _MAX_PARTS else sums.sum(1, keepdim=True)


def _score_against(tokens: Tensor, sums: Tensor, cosine: bool) -> Tensor:
    batch, count, channels = tokens.shape
    block_n, block_c = _blocks(tokens)
    scores = tokens.new_empty(batch, count, dtype=torch.float32)
    parts = sums.shape[1]
    _score_kernel[(batch * triton.cdiv(count, block_n),)](
        tokens, sums, scores, parts, count, channels, *tokens.stride(),
        COSINE=cosine, BLOCK_N=block_n, BLOCK_C=block_c, BLOCK_PARTS=fit(parts, _MAX_PARTS),
    )  # fmt: skip
    return scores


@triton.jit
def _inverse_norm(squares):
    # 0 for a zero token, and NaN for a norm that overflowed.
    return tl.sqrt(squares) / tl.where(squares == 0, 1.0, squares)


@triton.jit
def _sum_kernel(
    tokens, sums, count, channels, stride_b, stride_n, stride_c,
    UNIT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    parts = tl.cdiv(count, BLOCK_N)
    b, part = split_program(parts)
    sample, n = tokens + b * stride_b, span(part * BLOCK_N, BLOCK_N)
    if UNIT:  # the second loop then finds these tokens in the cache
        squares = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
        for start in range(0, channels, BLOCK_C):
            tile, _ = load_tile(sample, n, span(start, BLOCK_C), count, channels, stride_n, stride_c)
            squares += tile * tile
        weights = _inverse_norm(tl.sum(squares, 1))
    for start in range(0, channels, BLOCK_C):
        c = span(start, BLOCK_C)
        tile, _ = load_tile(sample, n, c, count, channels, stride_n, stride_c)
        if UNIT:
            tile *= weights[:, None]
        tl.store(sums + (b * parts + part) * channels + c, tl.sum(tile, 0), mask=c < channels)


@triton.jit
def _score_kernel(
    tokens, sums, scores, parts, count, channels, stride_b, stride_n, stride_c,
    COSINE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_PARTS: tl.constexpr,
):  # fmt: skip
    b, block = split_program(tl.cdiv(count, BLOCK_N))
    sample, n = tokens + b * stride_b, span(block * BLOCK_N, BLOCK_N)
    squares = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    dots = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    for start in range(0, channels, BLOCK_C):
        c = span(start, BLOCK_C)
        partial, _ = load_tile(
            sums + b * parts * channels, span(0, BLOCK_PARTS), c, parts, channels, channels, 1
        )
        mean = tl.sum(partial, 0)[None, :] / count
        tile, _ = load_tile(sample, n, c, count, channels, stride_n, stride_c)
        if COSINE:
            dots += tile * mean
        else:
            tile -= mean
        squares += tile * tile
    result = tl.sum(squares, 1)
    if COSINE:
        result = -tl.sum(dots, 1) * _inverse_norm(result)
    tl.store(scores + b * count + n, result, mask=n < count)


@triton.jit
def _l2_kernel(
    tokens, total, squares, spread, scores, floor_squared, norm_scale,
    count, channels, stride_b, stride_n, stride_c, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Each program takes a block of tokens past all the others, as attention kernels do."""
    b, block = split_program(tl.cdiv(count, BLOCK_N))
    sample, i = tokens + b * stride_b, span(block * BLOCK_N, BLOCK_N)
    least = tl.maximum(tl.load(spread + b) * floor_squared, 1e-30)
    squares_i = tl.load(squares + b * count + i, mask=i < count, other=0.0)
    sums = tl.zeros((BLOCK_N,), tl.float32)
    for start_j in range(0, count, BLOCK_N):
        j = span(start_j, BLOCK_N)
        dots = tl.zeros((BLOCK_N, BLOCK_N), tl.float32)
        for start_c in range(0, channels, BLOCK_C):
            c = span(start_c, BLOCK_C)
            mean = tl.load(total + b * channels + c, mask=c < channels, other=0.0)[None, :] / count
            tile_i, _ = load_tile(sample, i, c, count, channels, stride_n, stride_c)
            tile_j, _ = load_tile(sample, j, c, count, channels, stride_n, stride_c)
            # Three TF32 products give float32's precision; one would blur near neighbours.
            dots += tl.dot(tile_i - mean, tl.trans(tile_j - mean), input_precision="tf32x3")
        squares_j = tl.load(squares + b * count + j, mask=j < count, other=0.0)
        pairs = (squares_i[:, None] + squares_j[None, :]) * norm_scale - 2 * dots
        pairs = tl.where(pairs < least, least, pairs)  # tl.maximum would swallow a NaN
        others = (j < count)[None, :] & (i[:, None] != j[None, :])
        sums += tl.sum(tl.where(others, tl.rsqrt(pairs), 0.0), 1)
    # Adding 0 x shows a NaN even in a sample of one token, which has no pairs.
    tl.store(scores + b * count + i, 0 * squares_i - sums / count, mask=i < count)

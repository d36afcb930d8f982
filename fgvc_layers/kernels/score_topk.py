"""FFA's cosine or distance scores and their top k, for any number of tokens.

Three launches: sum the tokens, score each against that sum, and rank the scores.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from fgvc_layers.kernels.tiling import OPTIONS, fit, load_tile, load_vector, span, split_program

# Tuned on an H100, where this is four programs for each multiprocessor.
_PROGRAMS, _TILE_ELEMENTS, _ELEMENTS_A_WARP = 528, 4096, 1024


@torch.library.custom_op("fgvc_layers::score_topk", mutates_args=())
def score_topk(tokens: Tensor, k: int, cosine: bool) -> tuple[Tensor, Tensor]:
    """The scores (B, N) of tokens (B, N, C), and the indices (B, k) of the highest, best first."""
    (batch, count, channels), (scores, indices) = tokens.shape, _outputs(tokens, k, cosine)
    tile = _tile(tokens)
    # Every program adds up all of its sample's partial sums, so there must not be too many.
    chunk = cdiv(count, tile["BLOCK_N"] * min(cdiv(_PROGRAMS, batch), math.isqrt(count)))
    parts, width = cdiv(count, chunk * tile["BLOCK_N"]), 16 * cdiv(channels + 1, 16)
    sums = scores.new_empty(batch, parts, width)
    sizes = (parts, chunk, width, count, channels, *tokens.stride())
    lanes = max(64, fit(2 * k, 256))
    room = min(count, k * cdiv(count, lanes))  # only k lanes can hold finalists
    finalists = tokens.new_empty((batch, room), dtype=torch.int32)
    with torch.cuda.device_of(tokens):
        _sum_kernel[(batch * parts,)](tokens, sums, *sizes, COSINE=cosine, **tile, **OPTIONS)
        _score_kernel[(batch * parts,)](tokens, sums, scores, *sizes, COSINE=cosine, **tile, **OPTIONS)
        rows = fit(cdiv(count, lanes), 4096 // lanes)
        _top_kernel[(batch,)](scores, finalists, indices, k, room, count, rows, lanes, num_warps=8, **OPTIONS)
    return scores, indices


@score_topk.register_fake
def _outputs(tokens: Tensor, k: int, cosine: bool) -> tuple[Tensor, Tensor]:
    scores = tokens.new_empty(tokens.shape[:2], dtype=torch.float32)
    return scores, tokens.new_empty((tokens.shape[0], k), dtype=torch.int64)


def _tile(tokens: Tensor) -> dict[str, Any]:
    (_, count, channels), channels_first = tokens.shape, tokens.stride(1) == 1
    # Where tokens are adjacent in memory, every run of them is aligned to this power of two.
    multiple = math.gcd(16, count, tokens.stride(0), tokens.stride(2)) if channels_first else 1
    block_c = fit(channels)
    block_n = max(_TILE_ELEMENTS // block_c, 1)
    if channels_first:  # adjacent tokens must fill a sector of memory
        block_n = max(block_n, min(16, (16384 if multiple > 1 else 8192) // block_c))
    block_n = fit(count, block_n)
    ahead = 1 if channels_first else 3  # prefetching short runs halves the speed
    warps = min(max(block_n * block_c // _ELEMENTS_A_WARP, 2), 16)
    return {"BLOCK_N": block_n, "BLOCK_C": block_c, "MULTIPLE": multiple, "STAGES": ahead, "num_warps": warps}


@triton.jit
def _multiples(count, stride_b, stride_c, OF: tl.constexpr):
    """Tell the compiler that these are multiples of OF, so it vectorises loads. It detects only 16."""
    return count // OF * OF, stride_b // OF * OF, stride_c // OF * OF


@triton.jit
def _inverse_norms(tile):
    """0 for a zero token, and NaN for a norm that overflowed."""
    squares = tl.sum(tile * tile, 1)
    return tl.sqrt(squares) / tl.where(squares == 0, 1.0, squares)


@triton.jit
def _sum_kernel(
    tokens, sums, parts, chunk, width, count, channels, stride_b, stride_n, stride_c,
    COSINE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, MULTIPLE: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Sums a chunk's unit tokens; or their offsets from the first token, and the squares of those.

    Offsets avoid cancellation when the mean is large. Atomic additions would not be repeatable.
    """
    count, stride_b, stride_c = _multiples(count, stride_b, stride_c, MULTIPLE)
    b, part = split_program(parts)
    sample, c = tokens + b * stride_b, span(0, BLOCK_C)
    total = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    if not COSINE:
        origin = load_vector(sample, c, channels, stride_c)
        squares = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    for step in tl.range(0, chunk, num_stages=STAGES):
        n = span((part * chunk + step) * BLOCK_N, BLOCK_N)
        tile, inside = load_tile(sample, n, c, count, channels, stride_n, stride_c)
        if COSINE:
            total += tile * _inverse_norms(tile)[:, None]
        else:
            tile = tl.where(inside, tile - origin[None, :], 0.0)
            total += tile
            squares += tile * tile
    target = sums + (b * parts + part) * width
    tl.store(target + c, tl.sum(total, 0) / count, mask=c < channels)
    if not COSINE:
        tl.store(target + channels, tl.sum(tl.sum(squares, 1) / count, 0))


@triton.jit
def _score_kernel(
    tokens, sums, scores, parts, chunk, width, count, channels, stride_b, stride_n, stride_c,
    COSINE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, MULTIPLE: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    count, stride_b, stride_c = _multiples(count, stride_b, stride_c, MULTIPLE)
    b, part = split_program(parts)
    sample, c = tokens + b * stride_b, span(0, BLOCK_C)
    sums += b * parts * width
    total, squares = tl.zeros((BLOCK_N, BLOCK_C), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, parts, BLOCK_N):
        rows = span(start, BLOCK_N)
        total += load_tile(sums, rows, c, parts, channels, width, 1)[0]
        if not COSINE:
            squares += tl.load(sums + rows * width + channels, mask=rows < parts, other=0.0)
    mean = tl.sum(total, 0)
    if not COSINE:
        variance = tl.sum(squares, 0) - tl.sum(mean * mean, 0)
        mean += load_vector(sample, c, channels, stride_c)

    # Backwards, since what was summed last is still in the cache.
    for step in tl.range(0, chunk, num_stages=STAGES):
        n = span(((part + 1) * chunk - 1 - step) * BLOCK_N, BLOCK_N)
        tile, _ = load_tile(sample, n, c, count, channels, stride_n, stride_c)
        if COSINE:
            result = -tl.sum(tile * mean[None, :], 1) * _inverse_norms(tile)
        else:
            tile -= mean[None, :]
            result = tl.sum(tile * tile, 1) + variance
        tl.store(scores + b * count + n, result, mask=n < count)


@triton.jit
def _keys(scores, n, inside):
    """Integers from 1 up that order as (score, earlier index) does. No two are equal, even among NaNs."""
    bits = tl.load(scores + n, mask=inside, other=0.0).to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return tl.where(inside, ((ordered.to(tl.int64) + 0x80000000) << 31) + (0x7FFFFFFF - n), 0)


@triton.jit
def _count_above(keys, others):
    return tl.sum((others[None, :] > keys[:, None]).to(tl.int32), 1)


@triton.jit
def _finalists(finalists, scores, start, total):
    slots = start + tl.arange(0, 64)
    n = tl.load(finalists + slots, mask=slots < total, other=0)
    return n, _keys(scores, n, slots < total)


@triton.jit
def _top_kernel(scores, finalists, indices, k, room, count, ROWS: tl.constexpr, LANES: tl.constexpr):
    """Splits a sample's scores among lanes, and takes the k-th best of the lanes' maxima as a threshold.

    Few more than k scores reach it. Those finalists are then ranked by counting.
    """
    b = tl.program_id(0).to(tl.int64)
    scores, finalists = scores + b * count, finalists + b * room
    dealt = tl.arange(0, ROWS)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    best = tl.zeros((ROWS, LANES), tl.int64)
    for start in range(0, count, ROWS * LANES):
        best = tl.maximum(best, _keys(scores, start + dealt, start + dealt < count))
    maxima = tl.max(best, 0)
    threshold = tl.maximum(tl.max(tl.where(_count_above(maxima, maxima) == k - 1, maxima, 0), 0), 1)

    total = 0
    for start in range(0, count, ROWS * LANES):
        n = start + tl.arange(0, ROWS * LANES)
        passed = (_keys(scores, n, n < count) >= threshold).to(tl.int32)
        tl.store(finalists + total + tl.cumsum(passed, 0) - 1, n, mask=passed == 1)
        total += tl.sum(passed, 0)
    tl.debug_barrier()

    for start in range(0, total, 64):
        chosen, keys = _finalists(finalists, scores, start, total)
        rank = tl.zeros((64,), tl.int32)
        for other in range(0, total, 64):
            rank += _count_above(keys, _finalists(finalists, scores, other, total)[1])
        tl.store(indices + b * k + rank, chosen.to(tl.int64), mask=rank < k)

"""FFA's linear scorers. They read the tokens twice: once to sum them, once to score them."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.launching import launch
from fgvc_layers.kernels.tiling import (
    cdiv,
    fit,
    load_tile,
    load_vector,
    multiples,
    shared_multiple,
    span,
    split_program,
)

# Tuned on an H100, where this is four programs for each multiprocessor.
_PROGRAMS, _TILE_ELEMENTS, _ELEMENTS_A_WARP = 528, 4096, 1024


def cosine_scores(tokens: Tensor) -> Tensor:
    return score_against_mean(tokens, "cosine")[0]


def distance_scores(tokens: Tensor) -> Tensor:
    return score_against_mean(tokens, "distance")[0]


def score_against_mean(tokens: Tensor, score: str) -> tuple[Tensor, Tensor]:
    """Each token's "cosine" or "distance" score, or its squared distance "to mean"; and a workspace.

    After "to mean", the workspace's last part holds each sample's mean token and then the mean of
    those distances.
    """
    batch, count, channels = tokens.shape
    parts, chunk, width, tile = _plan(tokens.shape, tokens.stride())
    sums = tokens.new_empty((batch, parts + 1, width), dtype=torch.float32)
    scores = tokens.new_empty((batch, count), dtype=torch.float32)
    sizes = (parts, chunk, width, count, channels, *tokens.stride())
    launch(_sum_kernel, batch * parts, (tokens, sums), *sizes, UNIT=score == "cosine", **tile)
    launch(_score_kernel, batch * parts, (tokens, sums, scores), *sizes, SCORE=score, **tile)
    return scores, sums


@lru_cache(maxsize=256)
def _plan(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int, dict[str, Any]]:
    """Programs a sample, tiles a program, floats in each one's partial sum, and the tile."""
    (batch, count, channels), channels_first = shape, strides[1] == 1
    multiple = shared_multiple(count, strides)
    block_c = fit(channels)
    block_n = max(_TILE_ELEMENTS // block_c, 1)
    if channels_first:  # adjacent tokens must fill a sector of memory
        block_n = max(block_n, min(16, (16384 if multiple > 1 else 8192) // block_c))
    block_n = fit(count, block_n)
    # Every program adds up all of its sample's parts, so there must not be too many.
    chunk = cdiv(count, block_n * min(cdiv(_PROGRAMS, batch), math.isqrt(count)))
    warps = min(max(block_n * block_c // _ELEMENTS_A_WARP, 2), 16)
    tile = {
        "BLOCK_N": block_n,
        "BLOCK_C": block_c,
        "MULTIPLE": multiple,
        "STAGES": 1 if channels_first else 3,  # prefetching short runs halves the speed
        "num_warps": warps,
    }
    return cdiv(count, chunk * block_n), chunk, 16 * cdiv(channels + 1, 16), tile


@triton.jit
def inverse_roots(squares):
    # 0 for a zero token, and NaN for a norm that overflowed.
    return tl.sqrt(squares) / tl.where(squares == 0, 1.0, squares)


@triton.jit
def _sum_kernel(
    tokens, sums, parts, chunk, width, count, channels, stride_b, stride_n, stride_c,
    UNIT: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, MULTIPLE: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Sums a chunk's unit tokens; or their offsets from the first token, and the squares of those.

    Offsets keep the digits that a large mean would take. Atomics in place of parts would jitter.
    """
    count, stride_b, stride_c = multiples(count, stride_b, stride_c, MULTIPLE)
    b, part = split_program(parts)
    sample, c = tokens + b * stride_b, span(0, BLOCK_C)
    total = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    if not UNIT:
        origin, squares = (
            load_vector(sample, c, channels, stride_c),
            tl.zeros((BLOCK_N, BLOCK_C), tl.float32),
        )
    for step in tl.range(0, chunk, num_stages=STAGES):
        n = span((part * chunk + step) * BLOCK_N, BLOCK_N)
        tile, inside = load_tile(sample, n, c, count, channels, stride_n, stride_c)
        if UNIT:
            total += tile * inverse_roots(tl.sum(tile * tile, 1))[:, None]
        else:
            tile = tl.where(inside, tile - origin[None, :], 0.0)
            total += tile
            squares += tile * tile
    target = sums + (b * (parts + 1) + part) * width
    tl.store(target + c, tl.sum(total, 0) / count, mask=c < channels)
    if not UNIT:
        tl.store(target + channels, tl.sum(tl.sum(squares, 1) / count, 0))


@triton.jit
def _score_kernel(
    tokens, sums, scores, parts, chunk, width, count, channels, stride_b, stride_n, stride_c,
    SCORE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, MULTIPLE: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    count, stride_b, stride_c = multiples(count, stride_b, stride_c, MULTIPLE)
    b, part = split_program(parts)
    sample, c = tokens + b * stride_b, span(0, BLOCK_C)
    sums += b * (parts + 1) * width
    total, squares = tl.zeros((BLOCK_N, BLOCK_C), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, parts, BLOCK_N):
        rows = span(start, BLOCK_N)
        total += load_tile(sums, rows, c, parts, channels, width, 1)[0]
        if SCORE != "cosine":
            squares += tl.load(sums + rows * width + channels, mask=rows < parts, other=0.0)
    mean = tl.sum(total, 0)
    if SCORE != "cosine":
        spread = tl.sum(squares, 0) - tl.sum(mean * mean, 0)
        mean += load_vector(sample, c, channels, stride_c)
    if SCORE == "to mean":
        tl.store(sums + parts * width + c, mean, mask=(c < channels) & (part == 0))
        tl.store(sums + parts * width + channels, spread, mask=part == 0)

    # Backwards, since what was summed last is still in the cache.
    for step in tl.range(0, chunk, num_stages=STAGES):
        n = span(((part + 1) * chunk - 1 - step) * BLOCK_N, BLOCK_N)
        tile, _ = load_tile(sample, n, c, count, channels, stride_n, stride_c)
        if SCORE == "cosine":
            result = -tl.sum(tile * mean[None, :], 1) * inverse_roots(tl.sum(tile * tile, 1))
        else:
            tile -= mean[None, :]
            result = tl.sum(tile * tile, 1)
        if SCORE == "distance":
            result += spread
        tl.store(scores + b * count + n, result, mask=n < count)

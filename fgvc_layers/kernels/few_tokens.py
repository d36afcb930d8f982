"""All of FFA in one launch, where one program can hold a slice of every token of its sample."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.launching import launch
from fgvc_layers.kernels.selection import count_above, gather_tile, order_keys, store_tokens
from fgvc_layers.kernels.similarity import inverse_roots
from fgvc_layers.kernels.tiling import fit, load_tile, multiples, shared_multiple, span

_TILE_ELEMENTS, _ELEMENTS_A_WARP = 8192, 512


def score_and_keep(tokens: Tensor, k: int, similarity: str, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    (batch, count, channels), strides = tokens.shape, tokens.stride()
    kept = tokens.new_empty((batch, channels) if mean else (batch, k, channels))
    indices = tokens.new_empty((batch, k), dtype=torch.int64)
    scores = tokens.new_empty((batch, count), dtype=torch.float32)
    launch(
        _few_tokens_kernel, batch, (tokens, kept, indices, scores), k, count, channels, *strides,
        COSINE=similarity == "cosine", MEAN=mean, **_tiles(k, count, channels, strides),
    )  # fmt: skip
    return kept, indices, scores


@lru_cache(maxsize=256)
def _tiles(k: int, count: int, channels: int, strides: tuple[int, ...]) -> dict[str, Any]:
    all_n, all_k = fit(count), fit(k)
    # Rows of odd length are loaded an element at a time, and so many addresses would spill.
    block_c = fit(channels, _TILE_ELEMENTS // all_n // (1 + max(strides[1:]) % 2))
    return {
        "ALL_N": all_n,
        "ALL_K": all_k,
        "BLOCK_C": block_c,
        "GATHER_C": fit(channels, _TILE_ELEMENTS // all_k),
        "MULTIPLE": shared_multiple(count, strides),
        "num_warps": max(all_n * max(block_c, min(all_n, 32)) // _ELEMENTS_A_WARP, 1),
    }


@triton.jit
def _squared_norms(
    sample, n, count, channels, stride_n, stride_c, CENTRED: tl.constexpr, BLOCK_C: tl.constexpr
):  # fmt: skip
    """A tile holds every token, so it has its channels' means: centring takes no pass of its own."""
    squares = tl.zeros((n.shape[0], BLOCK_C), tl.float32)
    for start in tl.range(0, channels, BLOCK_C, num_stages=3):
        tile, inside = load_tile(sample, n, span(start, BLOCK_C), count, channels, stride_n, stride_c)
        if CENTRED:
            tile = tl.where(inside, tile - (tl.sum(tile, 0) / count)[None, :], 0.0)
        squares += tile * tile
    return tl.sum(squares, 1)


@triton.jit
def _cosine_sums(sample, n, inverse_norms, count, channels, stride_n, stride_c, BLOCK_C: tl.constexpr):
    products = tl.zeros((n.shape[0], BLOCK_C), tl.float32)
    for start in tl.range(0, channels, BLOCK_C, num_stages=3):
        tile, _ = load_tile(sample, n, span(start, BLOCK_C), count, channels, stride_n, stride_c)
        units = tile * inverse_norms[:, None]
        products += units * tl.sum(units, 0)[None, :]
    return tl.sum(products, 1)


@triton.jit
def _few_tokens_kernel(
    tokens, kept, indices, scores, k, count, channels, stride_b, stride_n, stride_c,
    COSINE: tl.constexpr, MEAN: tl.constexpr, ALL_N: tl.constexpr, ALL_K: tl.constexpr,
    BLOCK_C: tl.constexpr, GATHER_C: tl.constexpr, MULTIPLE: tl.constexpr,
):  # fmt: skip
    """A program takes a sample, and reads back nothing that it or another has written."""
    count, stride_b, stride_c = multiples(count, stride_b, stride_c, MULTIPLE)
    b = tl.program_id(0).to(tl.int64)
    sample, n = tokens + b * stride_b, span(0, ALL_N)
    squares = _squared_norms(sample, n, count, channels, stride_n, stride_c, not COSINE, BLOCK_C)
    if COSINE:
        sums = _cosine_sums(sample, n, inverse_roots(squares), count, channels, stride_n, stride_c, BLOCK_C)
        result = -sums / count
    else:
        result = squares + tl.sum(squares, 0) / count
    tl.store(scores + b * count + n, result, mask=n < count)

    keys, rank = order_keys(result, n, n < count), tl.arange(0, ALL_K)
    is_at_rank = count_above(keys, keys)[None, :] == rank[:, None]
    chosen = tl.sum(tl.where(is_at_rank, tl.arange(0, ALL_N)[None, :], 0), 1).to(tl.int64)
    tl.store(indices + b * k + rank, chosen, mask=rank < k)
    for start in range(0, channels, GATHER_C):
        c = span(start, GATHER_C)
        values = gather_tile(sample, chosen, rank < k, c, channels, stride_n, stride_c)
        if MEAN:
            tl.store(kept + b * channels + c, tl.sum(values.to(tl.float32), 1) / k, mask=c < channels)
        else:
            store_tokens(kept, b * k + rank, rank < k, c, channels, values)

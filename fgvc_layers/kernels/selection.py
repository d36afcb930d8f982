"""FFA's top k and gather in one launch, and its gradient in another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.launching import launch
from fgvc_layers.kernels.tiling import (
    cdiv,
    fit,
    load_vector,
    multiples,
    shared_multiple,
    span,
    split_program,
    tile_shape,
)


def top_tokens(tokens: Tensor, scores: Tensor, k: int, mean: bool) -> tuple[Tensor, Tensor]:
    batch, count, channels = tokens.shape
    kept = tokens.new_empty((batch, channels) if mean else (batch, k, channels))
    indices = tokens.new_empty((batch, k), dtype=torch.int64)
    lanes = max(64, fit(2 * k, 256))
    rows = fit(cdiv(count, lanes), 4096 // lanes)
    block_c = fit(channels, 128 if tokens.stride(2) == 1 else 64)  # scattered loads need more registers
    # At most k lanes reach the bar, so this is room for every finalist.
    room = min(count, k * cdiv(count, lanes))
    finalists = tokens.new_empty((batch, room), dtype=torch.int32)
    launch(
        _top_kernel, batch * cdiv(channels, block_c), (tokens, scores.contiguous(), finalists, kept, indices),
        k, room, count, channels, *tokens.stride(),
        MEAN=mean, ROWS=rows, LANES=lanes, BLOCK_C=block_c, num_warps=8,
    )  # fmt: skip
    return kept, indices


def spread_tokens(grad: Tensor, indices: Tensor, count: int, channels_first: bool) -> Tensor:
    (batch, k), channels, is_mean = indices.shape, grad.shape[-1], grad.ndim == 2
    strides = (count * channels, 1, count) if channels_first else (count * channels, channels, 1)
    spread = grad.new_empty_strided((batch, count, channels), strides)
    block_n, block_c = tile_shape(spread, elements=4096, widest=128)
    launch(
        _gradient_kernel, batch * cdiv(count, block_n) * cdiv(channels, block_c),
        (grad, indices.contiguous(), spread), k, count, channels, *strides,
        grad.stride(0), grad.stride(1), grad.stride(-1), MEAN=is_mean, BLOCK_N=block_n, BLOCK_C=block_c,
        BLOCK_K=fit(k, max(4096 // block_n, 1)), MULTIPLE=shared_multiple(count, strides),
    )  # fmt: skip
    return spread


@triton.jit
def order_keys(scores, n, inside):
    """Integers that order as (score, earlier index) does. No two are equal, even among NaNs."""
    bits = scores.to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    # From 1 up, so that 0 can stand for no token.
    return tl.where(inside, ((ordered.to(tl.int64) + 0x80000000) << 31) + (0x7FFFFFFF - n), 0)


@triton.jit
def _keys(scores, n, inside):
    return order_keys(tl.load(scores + n, mask=inside, other=0.0), n, inside)


@triton.jit
def count_above(own, others):
    return tl.sum((others[None, :] > own[:, None]).to(tl.int32), 1)


@triton.jit
def gather_tile(sample, chosen, wins, c, channels, stride_n, stride_c):
    """(channels, tokens), in that order so that in an NCHW map a warp reads along one channel."""
    inside = (c < channels)[:, None] & wins[None, :]
    return tl.load(sample + c[:, None] * stride_c + chosen[None, :] * stride_n, mask=inside, other=0.0)


@triton.jit
def store_tokens(kept, slots, wins, c, channels, values):
    inside = (c < channels)[:, None] & wins[None, :]
    tl.store(kept + c[:, None] + slots[None, :] * channels, values, mask=inside)


@triton.jit
def _finalists(finalists, scores, start, total):
    slots = start + tl.arange(0, 64)
    n = tl.load(finalists + slots, mask=slots < total, other=0)
    return n, _keys(scores, n, slots < total)


@triton.jit
def _top_kernel(
    tokens, scores, finalists, kept, indices, k, room, count, channels, stride_b, stride_n, stride_c,
    MEAN: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Deals the scores into lanes. The k-th best of the lanes' bests is a bar that few more than k reach.

    Those finalists are then ranked by counting. Each program gathers its own channels, and all of a
    sample's programs write the same finalists to the same places.
    """
    b, block = split_program(tl.cdiv(channels, BLOCK_C))
    scores, finalists = scores + b * count, finalists + b * room
    dealt = tl.arange(0, ROWS)[:, None] * LANES + tl.arange(0, LANES)[None, :]
    best = tl.zeros((ROWS, LANES), tl.int64)
    for start in range(0, count, ROWS * LANES):
        best = tl.maximum(best, _keys(scores, start + dealt, start + dealt < count))
    bests = tl.max(best, 0)
    bar = tl.maximum(tl.max(tl.where(count_above(bests, bests) == k - 1, bests, 0), 0), 1)

    total = 0
    for start in range(0, count, ROWS * LANES):
        n = start + tl.arange(0, ROWS * LANES)
        passed = (_keys(scores, n, n < count) >= bar).to(tl.int32)
        tl.store(finalists + total + tl.cumsum(passed, 0) - 1, n, mask=passed == 1)
        total += tl.sum(passed, 0)
    tl.debug_barrier()

    c, sums = span(block * BLOCK_C, BLOCK_C), tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, total, 64):
        chosen, keys = _finalists(finalists, scores, start, total)
        rank = tl.zeros((64,), tl.int32)
        for other in range(0, total, 64):
            rank += count_above(keys, _finalists(finalists, scores, other, total)[1])
        chosen, slot, wins = chosen.to(tl.int64), b * k + rank, rank < k
        tl.store(indices + slot, chosen, mask=wins & (block == 0))
        values = gather_tile(tokens + b * stride_b, chosen, wins, c, channels, stride_n, stride_c)
        if MEAN:
            sums += tl.sum(values.to(tl.float32), 1)
        else:
            store_tokens(kept, slot, wins, c, channels, values)
    if MEAN:
        tl.store(kept + b * channels + c, sums / k, mask=c < channels)


@triton.jit
def _gradient_kernel(
    grad, indices, spread, k, count, channels, stride_b, stride_n, stride_c,
    grad_stride_b, grad_stride_k, grad_stride_c, MEAN: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr, MULTIPLE: tl.constexpr,
):  # fmt: skip
    """Each program looks its own tokens up among the kept, so every element is written once, zeros too."""
    count, stride_b, stride_c = multiples(count, stride_b, stride_c, MULTIPLE)
    across = tl.cdiv(channels, BLOCK_C)
    b, block = split_program(tl.cdiv(count, BLOCK_N) * across)
    n, c = span(block // across * BLOCK_N, BLOCK_N), span(block % across * BLOCK_C, BLOCK_C)
    rank = tl.full((BLOCK_N,), -1, tl.int32)
    for start in range(0, k, BLOCK_K):
        ranks = start + tl.arange(0, BLOCK_K)
        chosen = tl.load(indices + b * k + ranks, mask=ranks < k, other=-1)
        rank = tl.maximum(rank, tl.max(tl.where(chosen[None, :] == n[:, None], ranks[None, :], -1), 1))
    grad += b * grad_stride_b
    if MEAN:
        share = load_vector(grad, c, channels, grad_stride_c) / k
        values = tl.where((rank >= 0)[None, :], share[:, None], 0.0)
    else:
        values = gather_tile(grad, rank.to(tl.int64), rank >= 0, c, channels, grad_stride_k, grad_stride_c)
    target = spread + b * stride_b + c[:, None] * stride_c + n[None, :] * stride_n
    tl.store(target, values, mask=(c < channels)[:, None] & (n < count)[None, :])

"""FFA's top k and gather, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.launching import launch
from fgvc_layers.kernels.tiling import cdiv, fit, span, split_program


def top_tokens(tokens: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    batch, count, channels = tokens.shape
    kept = tokens.new_empty((batch, k, channels))
    indices = tokens.new_empty((batch, k), dtype=torch.int64)
    lanes = max(64, fit(2 * k, 256))
    rows, block_c = fit(cdiv(count, lanes), 4096 // lanes), fit(channels, 128)
    # At most k lanes reach the bar, so this is room for every finalist.
    room = min(count, k * cdiv(count, lanes))
    finalists = tokens.new_empty((batch, room), dtype=torch.int32)
    launch(
        _top_kernel, batch * cdiv(channels, block_c), (tokens, scores.contiguous(), finalists, kept, indices),
        k, room, count, channels, *tokens.stride(), ROWS=rows, LANES=lanes, BLOCK_C=block_c, num_warps=8,
    )  # fmt: skip
    return kept, indices


@triton.jit
def _keys(scores, n, inside):
    """Integers that order as (score, earlier index) does. No two are equal, even among NaNs."""
    bits = tl.load(scores + n, mask=inside, other=0.0).to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    # From 1 up, so that 0 can stand for no token.
    return tl.where(inside, ((ordered.to(tl.int64) + 0x80000000) << 31) + (0x7FFFFFFF - n), 0)


@triton.jit
def _count_above(own, others):
    return tl.sum((others[None, :] > own[:, None]).to(tl.int32), 1)


@triton.jit
def _finalists(finalists, scores, start, total):
    slots = start + tl.arange(0, 64)
    n = tl.load(finalists + slots, mask=slots < total, other=0)
    return n, _keys(scores, n, slots < total)


@triton.jit
def _top_kernel(
    tokens, scores, finalists, kept, indices, k, room, count, channels, stride_b, stride_n, stride_c,
    ROWS: tl.constexpr, LANES: tl.constexpr, BLOCK_C: tl.constexpr,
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
    bar = tl.maximum(tl.max(tl.where(_count_above(bests, bests) == k - 1, bests, 0), 0), 1)

    total = 0
    for start in range(0, count, ROWS * LANES):
        n = start + tl.arange(0, ROWS * LANES)
        passed = (_keys(scores, n, n < count) >= bar).to(tl.int32)
        tl.store(finalists + total + tl.cumsum(passed, 0) - 1, n, mask=passed == 1)
        total += tl.sum(passed, 0)
    tl.debug_barrier()

    c = span(block * BLOCK_C, BLOCK_C)[None, :]
    for start in range(0, total, 64):
        chosen, keys = _finalists(finalists, scores, start, total)
        rank = tl.zeros((64,), tl.int32)
        for other in range(0, total, 64):
            rank += _count_above(keys, _finalists(finalists, scores, other, total)[1])
        chosen, slot, wins = chosen.to(tl.int64), b * k + rank, rank < k
        tl.store(indices + slot, chosen, mask=wins & (block == 0))
        inside = wins[:, None] & (c < channels)
        values = tl.load(tokens + b * stride_b + chosen[:, None] * stride_n + c * stride_c, mask=inside)
        tl.store(kept + slot[:, None] * channels + c, values, mask=inside)

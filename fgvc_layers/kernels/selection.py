"""FFA's top k and gather, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.tiling import fit, span


def top_tokens(tokens: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    batch, count, channels = tokens.shape
    kept = tokens.new_empty(batch, k, channels)
    indices = tokens.new_empty(batch, k, dtype=torch.int64)
    block_n = fit(count, 4096)
    _top_kernel[(batch,)](
        tokens, scores.contiguous(), kept, indices, k, count, channels, *tokens.stride(),
        BLOCK_N=block_n, BLOCK_K=fit(k, 32), BLOCK_C=fit(channels, 256),
        num_warps=4 if block_n <= 1024 else 8,
    )  # fmt: skip
    return kept, indices


@triton.jit
def _keys(scores, start, count, BLOCK_N: tl.constexpr):
    """Integers that order as (score, earlier index) does. No two are equal, even among NaNs."""
    n = span(start, BLOCK_N)
    bits = tl.load(scores + n, mask=n < count, other=0.0).to(tl.int32, bitcast=True)
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    # From 1 up, so that 0 can stand for no token.
    return tl.where(n < count, ((ordered.to(tl.int64) + 0x80000000) << 31) + (0x7FFFFFFF - n), 0)


@triton.jit
def _top_kernel(
    tokens, scores, kept, indices, k, count, channels, stride_b, stride_n, stride_c,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Each round finds the largest key below the last; each BLOCK_K rounds end in one gather."""
    b = tl.program_id(0).to(tl.int64)
    scores += b * count
    first_keys = _keys(scores, 0, count, BLOCK_N)  # these stay in registers
    ceiling = tl.full((), 0x7FFFFFFFFFFFFFFF, tl.int64)
    for first_rank in range(0, k, BLOCK_K):
        ranks = span(first_rank, BLOCK_K)
        winners = tl.zeros((BLOCK_K,), tl.int64)
        for rank in range(first_rank, tl.minimum(first_rank + BLOCK_K, k)):
            candidates = tl.where(first_keys <= ceiling, first_keys, 0)
            for start in range(BLOCK_N, count, BLOCK_N):
                keys = _keys(scores, start, count, BLOCK_N)
                candidates = tl.maximum(candidates, tl.where(keys <= ceiling, keys, 0))
            best = tl.max(candidates, 0)
            winners = tl.where(ranks == rank, 0x7FFFFFFF - (best & 0x7FFFFFFF), winners)
            ceiling = best - 1
        tl.store(indices + b * k + ranks, winners, mask=ranks < k)
        for start in range(0, channels, BLOCK_C):
            c = span(start, BLOCK_C)[None, :]
            inside = (ranks < k)[:, None] & (c < channels)
            rows = tl.load(tokens + b * stride_b + winners[:, None] * stride_n + c * stride_c, mask=inside)
            tl.store(kept + (b * k + ranks[:, None]) * channels + c, rows, mask=inside)

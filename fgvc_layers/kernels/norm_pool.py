"""BatchNorm, ReLU and a global max: each way, one pass over the map and one small kernel per channel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fgvc_layers.kernels.launching import launch
from fgvc_layers.kernels.tiling import cdiv, fit, load_tile, load_vector, span, split_program, tile_shape

_SMALL_BLOCK_B, _SMALL_BLOCK_C = 16, 64


def pool_then_normalise(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    batch, count, channels = x.shape
    weight, bias = weight.contiguous(), bias.contiguous()
    pooled, place = x.new_empty(batch, channels), x.new_empty(batch, channels, dtype=torch.int64)
    extreme, means, squares, standardised = (torch.empty_like(place, dtype=torch.float32) for _ in range(4))
    used_mean, used_variance = extreme.new_empty(channels), extreme.new_empty(channels)
    batch_statistics = mean is None or variance is None
    if mean is not None and variance is not None:
        means, squares = mean.contiguous(), variance.contiguous()

    block_n, block_c = tile_shape(x, elements=2048, widest=256 if x.stride(1) == 1 else 32)
    launch(
        _pool_kernel, batch * cdiv(channels, block_c), (x, weight, place, extreme, means, squares),
        count, channels, *x.stride(), MOMENTS=batch_statistics, BLOCK_N=block_n, BLOCK_C=block_c,
    )  # fmt: skip
    launch(
        _normalise_kernel, cdiv(channels, _SMALL_BLOCK_C),
        (extreme, means, squares, weight, bias, pooled, standardised, used_mean, used_variance),
        eps, batch, count, channels,
        MOMENTS=batch_statistics, BLOCK_B=fit(batch, _SMALL_BLOCK_B), BLOCK_C=_SMALL_BLOCK_C,
    )  # fmt: skip
    return pooled, place, standardised, used_mean, used_variance


def spread_gradient(
    x: Tensor,
    grad: Tensor,
    pooled: Tensor,
    place: Tensor,
    standardised: Tensor,
    weight: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    batch_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, count, channels = x.shape
    spikes, grad_x = torch.empty_like(standardised), torch.empty_like(x)
    grad_weight, grad_bias, slope, intercept = (torch.empty_like(mean) for _ in range(4))
    launch(
        _coefficient_kernel, cdiv(channels, _SMALL_BLOCK_C),
        (grad, pooled, standardised, weight.contiguous(), variance,
         spikes, grad_weight, grad_bias, slope, intercept),
        eps, 1 / (batch * count), batch, channels, *grad.stride(),
        BLOCK_B=fit(batch, _SMALL_BLOCK_B), BLOCK_C=_SMALL_BLOCK_C,
    )  # fmt: skip
    block_n, block_c = tile_shape(x, elements=4096, widest=128)
    launch(
        _spread_kernel, batch * cdiv(count, block_n) * cdiv(channels, block_c),
        (x, grad_x, place, spikes, mean, slope, intercept), count, channels,
        *x.stride(), *grad_x.stride(), LINE=batch_statistics, BLOCK_N=block_n, BLOCK_C=block_c,
    )  # fmt: skip
    return grad_x, grad_weight, grad_bias


@triton.jit
def _pool_kernel(
    x, weight, place, extreme, means, squares, count, channels, stride_b, stride_n, stride_c,
    MOMENTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Each lane keeps its own running extreme and Welford moments; the lanes meet once, at the end."""
    b, block = split_program(tl.cdiv(channels, BLOCK_C))
    sample, c = x + b * stride_b, span(block * BLOCK_C, BLOCK_C)
    scale = load_vector(weight, c, channels)[None, :]
    direction = tl.where(scale > 0, 1.0, tl.where(scale < 0, -1.0, 0.0))
    best = tl.full((BLOCK_N, BLOCK_C), -float("inf"), tl.float32)
    best_n = tl.zeros((BLOCK_N, BLOCK_C), tl.int32)
    mean = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    square = tl.zeros((BLOCK_N, BLOCK_C), tl.float32)
    seen = tl.zeros((BLOCK_N, 1), tl.float32)
    for start in tl.range(0, count, BLOCK_N, num_stages=3):
        n = span(start, BLOCK_N)
        tile, inside = load_tile(sample, n, c, count, channels, stride_n, stride_c)
        key = tl.where(tile != tile, float("inf"), tile * direction)  # a NaN wins, as in a max pool
        better = inside & (key > best)
        best = tl.where(better, key, best)
        best_n = tl.where(better, n.to(tl.int32)[:, None], best_n)
        if MOMENTS:
            seen += (n < count)[:, None].to(tl.float32)
            delta = tl.where(inside, tile - mean, 0.0)
            mean += delta * (1 / tl.maximum(seen, 1.0))
            square += delta * (tile - mean)

    winner = tl.min(tl.where(best == tl.max(best, 0)[None, :], best_n, 0x7FFFFFFF), 0).to(tl.int64)
    slot, valid = b * channels + c, c < channels
    tl.store(place + slot, winner, mask=valid)
    tl.store(
        extreme + slot,
        tl.load(sample + winner * stride_n + c * stride_c, mask=valid).to(tl.float32),
        mask=valid,
    )
    if MOMENTS:
        merged = tl.sum(mean * seen, 0) / count
        offset = mean - merged[None, :]
        tl.store(means + slot, merged, mask=valid)
        tl.store(squares + slot, tl.sum(square + seen * offset * offset, 0), mask=valid)


@triton.jit
def _normalise_kernel(
    extreme, means, squares, weight, bias, pooled, standardised, used_mean, used_variance,
    eps, batch, count, channels, MOMENTS: tl.constexpr, BLOCK_B: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """`means` and `squares` hold each sample's moments, or without MOMENTS the running mean and variance."""
    c = span(tl.program_id(0) * BLOCK_C, BLOCK_C)
    if MOMENTS:
        mean = tl.zeros((BLOCK_C,), tl.float32)
        for start in range(0, batch, BLOCK_B):
            sample_means, _ = load_tile(means, span(start, BLOCK_B), c, batch, channels, channels, 1)
            mean += tl.sum(sample_means, 0)
        mean /= batch
        variance = tl.zeros((BLOCK_C,), tl.float32)
        for start in range(0, batch, BLOCK_B):
            sample_means, inside = load_tile(means, span(start, BLOCK_B), c, batch, channels, channels, 1)
            within, _ = load_tile(squares, span(start, BLOCK_B), c, batch, channels, channels, 1)
            offset = tl.where(inside, sample_means - mean[None, :], 0.0)
            variance += tl.sum(within / count + offset * offset, 0)
        variance /= batch
    else:
        mean, variance = load_vector(means, c, channels), load_vector(squares, c, channels)
    tl.store(used_mean + c, mean, mask=c < channels)
    tl.store(used_variance + c, variance, mask=c < channels)

    scale, shift = load_vector(weight, c, channels), load_vector(bias, c, channels)
    for start in range(0, batch, BLOCK_B):
        b = span(start, BLOCK_B)
        values, inside = load_tile(extreme, b, c, batch, channels, channels, 1)
        values = (values - mean[None, :]) * tl.rsqrt(variance + eps)[None, :]
        result, slot = values * scale[None, :] + shift[None, :], b[:, None] * channels + c[None, :]
        tl.store(standardised + slot, values, mask=inside)
        tl.store(pooled + slot, tl.where(result < 0, 0.0, result), mask=inside)


@triton.jit
def _coefficient_kernel(
    grad, pooled, standardised, weight, variance, spikes, grad_weight, grad_bias, slope, intercept,
    eps, share, batch, channels, grad_stride_b, grad_stride_c, BLOCK_B: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    c = span(tl.program_id(0) * BLOCK_C, BLOCK_C)
    inverse_std = tl.rsqrt(load_vector(variance, c, channels) + eps)
    scale = load_vector(weight, c, channels) * inverse_std
    for_weight = tl.zeros((BLOCK_C,), tl.float32)
    for_bias = tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, batch, BLOCK_B):
        b = span(start, BLOCK_B)
        incoming, inside = load_tile(grad, b, c, batch, channels, grad_stride_b, grad_stride_c)
        result, _ = load_tile(pooled, b, c, batch, channels, channels, 1)
        values, _ = load_tile(standardised, b, c, batch, channels, channels, 1)
        incoming = tl.where(result <= 0, 0.0, incoming)
        for_weight += tl.sum(incoming * values, 0)
        for_bias += tl.sum(incoming, 0)
        tl.store(spikes + b[:, None] * channels + c[None, :], incoming * scale[None, :], mask=inside)
    tl.store(grad_weight + c, for_weight, mask=c < channels)
    tl.store(grad_bias + c, for_bias, mask=c < channels)
    tl.store(slope + c, -scale * share * for_weight * inverse_std, mask=c < channels)
    tl.store(intercept + c, -scale * share * for_bias, mask=c < channels)


@triton.jit
def _spread_kernel(
    x, grad_x, place, spikes, mean, slope, intercept, count, channels,
    stride_b, stride_n, stride_c, grad_stride_b, grad_stride_n, grad_stride_c,
    LINE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(channels, BLOCK_C)
    b, block = split_program(tl.cdiv(count, BLOCK_N) * across)
    n, c = span(block // across * BLOCK_N, BLOCK_N), span(block % across * BLOCK_C, BLOCK_C)
    winner = tl.load(place + b * channels + c, mask=c < channels, other=0)
    result = tl.where(
        n[:, None] == winner[None, :], load_vector(spikes + b * channels, c, channels)[None, :], 0.0
    )
    if LINE:
        tile, _ = load_tile(x + b * stride_b, n, c, count, channels, stride_n, stride_c)
        tile -= load_vector(mean, c, channels)[None, :]
        result += (
            tile * load_vector(slope, c, channels)[None, :] + load_vector(intercept, c, channels)[None, :]
        )
    target = grad_x + b * grad_stride_b + n[:, None] * grad_stride_n + c[None, :] * grad_stride_c
    tl.store(target, result, mask=(n < count)[:, None] & (c < channels)[None, :])

"""BatchNorm, ReLU and a global max, fused. Forward and backward each take one pass over the map.

BatchNorm is monotone in each channel, so the pooling can come first: take the largest value where
the scale is positive and the smallest where it is negative, and normalise only that one.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from fgvc_layers.kernels.tiling import OPTIONS, fit, load_tile, load_vector, span, split_program

_SMALL_BLOCK_B, _SMALL_BLOCK_C = 16, 64


@torch.library.custom_op("fgvc_layers::norm_relu_max", mutates_args=())
def norm_relu_max(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Pool x (B, N, C) to (B, C), normalised by `mean` and `variance`, or else by the batch's.

    Also returns each winner's index and standardised value, and the mean and biased variance used.
    """
    (batch, count, channels), weight, bias = x.shape, weight.contiguous(), bias.contiguous()
    pooled, index, standardised, used_mean, used_variance = outputs = _outputs(x)
    extreme, means, squares = (torch.empty_like(standardised) for _ in range(3))
    if mean is not None and variance is not None:
        means, squares = mean.contiguous(), variance.contiguous()
    block_n, block_c = _tile(x, elements=2048, widest=256 if x.stride(1) == 1 else 32)
    with torch.cuda.device_of(x):
        _pool_kernel[(batch * cdiv(channels, block_c),)](
            x, weight, index, extreme, means, squares, count, channels, *x.stride(),
            MOMENTS=mean is None, BLOCK_N=block_n, BLOCK_C=block_c, **OPTIONS,
        )  # fmt: skip
        _normalise_kernel[(cdiv(channels, _SMALL_BLOCK_C),)](
            extreme, means, squares, weight, bias, pooled, standardised, used_mean, used_variance,
            eps, batch, count, channels,
            MOMENTS=mean is None, BLOCK_B=fit(batch, _SMALL_BLOCK_B), BLOCK_C=_SMALL_BLOCK_C, **OPTIONS,
        )  # fmt: skip
    return outputs


@torch.library.custom_op("fgvc_layers::norm_relu_max_backward", mutates_args=())
def norm_relu_max_backward(
    x: Tensor, grad: Tensor, weight: Tensor, pooled: Tensor, index: Tensor, standardised: Tensor,
    mean: Tensor, variance: Tensor, eps: float, batch_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of x, weight and bias. That of x is linear in x, plus a spike at each winner."""
    (batch, count, channels), (grad_x, grad_weight, grad_bias) = x.shape, _gradients(x)
    spikes, slope, intercept = map(torch.empty_like, (standardised, mean, mean))
    block_n, block_c = _tile(x, elements=4096, widest=128)
    with torch.cuda.device_of(x):
        _coefficient_kernel[(cdiv(channels, _SMALL_BLOCK_C),)](
            grad, pooled, standardised, weight.contiguous(), variance, spikes, grad_weight, grad_bias,
            slope, intercept, eps, 1 / (batch * count), batch, channels, *grad.stride(),
            BLOCK_B=fit(batch, _SMALL_BLOCK_B), BLOCK_C=_SMALL_BLOCK_C, **OPTIONS,
        )  # fmt: skip
        _gradient_kernel[(batch * cdiv(count, block_n) * cdiv(channels, block_c),)](
            x, grad_x, index, spikes, mean, slope, intercept, count, channels, *x.stride(), *grad_x.stride(),
            MOMENTS=batch_statistics, BLOCK_N=block_n, BLOCK_C=block_c, **OPTIONS,
        )  # fmt: skip
    return grad_x, grad_weight, grad_bias


@norm_relu_max.register_fake
def _outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    pooled = x.new_empty(x.shape[0], x.shape[2])
    index, standardised = (torch.empty_like(pooled, dtype=dtype) for dtype in (torch.int64, torch.float32))
    return pooled, index, standardised, standardised.new_empty(x.shape[2]), standardised.new_empty(x.shape[2])


@norm_relu_max_backward.register_fake
def _gradients(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_weight = x.new_empty(x.shape[2], dtype=torch.float32)
    return torch.empty_like(x), grad_weight, torch.empty_like(grad_weight)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, mean, _, ctx.eps = inputs
    ctx.batch_statistics = mean is None
    ctx.save_for_backward(x, weight, bias, *output)
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, *saved = ctx.saved_tensors
    if torch.is_grad_enabled():  # a second derivative is coming, which only plain operations have
        mean, variance = (None if ctx.batch_statistics else moment.to(weight.dtype) for moment in saved[-2:])

        def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            normalised = F.batch_norm(x.mT, mean, variance, weight, bias, ctx.batch_statistics, 0, ctx.eps)
            return normalised.max(2).values.relu()

        return *torch.func.vjp(plain, x, weight, bias)[1](grad), None, None, None
    return *norm_relu_max_backward(x, grad, weight, *saved, ctx.eps, ctx.batch_statistics), None, None, None


norm_relu_max.register_autograd(_backward, setup_context=_save)


def _tile(x: Tensor, elements: int, widest: int) -> tuple[int, int]:
    """(tokens, channels) of a tile of about `elements`, up to `widest` along the axis adjacent in memory."""
    _, count, channels = x.shape
    if x.stride(1) < x.stride(2):
        block_n = fit(count, widest)
        return block_n, fit(channels, elements // block_n)
    block_c = fit(channels, widest)
    return fit(count, elements // block_c), block_c


@triton.jit
def _pool_kernel(
    x, weight, index, extreme, means, squares, count, channels, stride_b, stride_n, stride_c,
    MOMENTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Each lane keeps its own running extreme and Welford moments; they are merged at the end."""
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
    tl.store(index + slot, winner, mask=valid)
    value = tl.load(sample + winner * stride_n + c * stride_c, mask=valid)
    tl.store(extreme + slot, value.to(tl.float32), mask=valid)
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
def _gradient_kernel(
    x, grad_x, index, spikes, mean, slope, intercept, count, channels,
    stride_b, stride_n, stride_c, grad_stride_b, grad_stride_n, grad_stride_c,
    MOMENTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(channels, BLOCK_C)
    b, block = split_program(tl.cdiv(count, BLOCK_N) * across)
    n, c = span(block // across * BLOCK_N, BLOCK_N), span(block % across * BLOCK_C, BLOCK_C)
    winner = tl.load(index + b * channels + c, mask=c < channels, other=0)
    spike = load_vector(spikes + b * channels, c, channels)
    result = tl.where(n[:, None] == winner[None, :], spike[None, :], 0.0)
    if MOMENTS:
        tile, _ = load_tile(x + b * stride_b, n, c, count, channels, stride_n, stride_c)
        tile -= load_vector(mean, c, channels)[None, :]
        tile *= load_vector(slope, c, channels)[None, :]
        result += tile + load_vector(intercept, c, channels)[None, :]
    target = grad_x + b * grad_stride_b + n[:, None] * grad_stride_n + c[None, :] * grad_stride_c
    tl.store(target, result, mask=(n < count)[:, None] & (c < channels)[None, :])

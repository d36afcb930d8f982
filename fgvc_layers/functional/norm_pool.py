"""BatchNorm, ReLU and a global max, fused.

BatchNorm is monotone in each channel, so the pooling can come first: take the largest value where
the scale is positive and the smallest where it is negative, and normalise only that one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.functional.dispatch import as_operator, with_kernel
from fgvc_layers.functional.layout import as_tokens, sample_groups, working_dtype
from fgvc_layers.functional.pooling import max_and_place

Forward = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Backward = tuple[Tensor, Tensor, Tensor]


def norm_relu_max(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Pool a non-empty map (B, C, H, W) to (B, C), normalised by `mean` and `variance` or else its own.

    Also returns the mean and the biased variance that were used.
    """
    pooled, mean, variance = _NormReluMax.apply(as_tokens(x), weight, bias, mean, variance, eps)
    return pooled, mean, variance


@with_kernel("norm_pool")
def pool_then_normalise(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, eps: float
) -> Forward:
    """From x (B, N, C): the result, each winner's place and standardised value, and the moments."""
    dtype = working_dtype(x)
    # A CPU can look at the scales for free, and so spare a pass when all are positive, as is usual.
    direction = None if x.is_cpu and bool((weight > 0).all()) else weight.sign().to(x.dtype)
    groups = [group for (group,) in sample_groups(x)]
    keys = (group if direction is None else group * direction for group in groups)
    place = torch.cat([max_and_place(key)[1] for key in keys]).contiguous()
    if mean is None or variance is None:
        mean, variance = _moments(groups, dtype)
    else:
        mean, variance = mean.to(dtype, copy=True), variance.to(dtype, copy=True)
    standardised = (x.gather(1, place[:, None])[:, 0] - mean) * (variance + eps).rsqrt()
    return (standardised * weight + bias).relu().to(x.dtype), place, standardised, mean, variance


def _moments(groups: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, from centred values: raw squares would cancel."""
    parts = []
    for group in groups:
        group = group.to(dtype)
        if group.is_cpu and group.stride(2) == 1:  # BatchNorm's own reduction is vectorised for this alone
            mean, variance = torch.batch_norm_update_stats(group.flatten(0, 1), None, None, 0.0)
            parts.append(torch.stack([mean, variance])[:, None].expand(-1, len(group), -1))
        else:
            mean = group.mean(1)
            variance = torch.linalg.vector_norm(group - mean[:, None], dim=1).square() / group.shape[1]
            parts.append(torch.stack([mean, variance]))
    means, variances = torch.cat(parts, dim=1)
    between, mean = torch.var_mean(means, dim=0, correction=0)
    return mean, variances.mean(0) + between


@with_kernel("norm_pool")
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
) -> Backward:
    """The gradients of x, weight and bias. That of x is a line in each channel, plus one spike a sample."""
    grad = torch.where(pooled <= 0, 0, grad).to(mean.dtype)
    grad_weight, grad_bias = (grad * standardised).sum(0), grad.sum(0)
    inverse_std = (variance + eps).rsqrt()
    scale = weight * inverse_std
    spikes, place = (grad * scale)[:, None], place[:, None]
    if not batch_statistics:
        return torch.zeros_like(x).scatter_(1, place, spikes.to(x.dtype)), grad_weight, grad_bias

    share = -scale / (x.shape[0] * x.shape[1])
    slope = share * grad_weight * inverse_std
    intercept = share * grad_bias - slope * mean
    grad_x = torch.empty_like(x)
    if x.dtype == mean.dtype:
        torch.addcmul(intercept, x, slope, out=grad_x).scatter_add_(1, place, spikes)
    else:
        for group, target, places, values in sample_groups(x, grad_x, place, spikes):
            target.copy_(torch.addcmul(intercept, group, slope).scatter_add_(1, places, values))
    return grad_x, grad_weight, grad_bias


def _fake_forward(x: Tensor, *_: Any) -> Forward:
    batch, _count, channels = x.shape
    dtype = working_dtype(x)
    return (
        x.new_empty(batch, channels),
        x.new_empty(batch, channels, dtype=torch.int64),
        x.new_empty(batch, channels, dtype=dtype),
        x.new_empty(channels, dtype=dtype),
        x.new_empty(channels, dtype=dtype),
    )


def _fake_backward(x: Tensor, *_: Any) -> Backward:
    grad_weight = x.new_empty(x.shape[2], dtype=working_dtype(x))
    return torch.empty_like(x), grad_weight, torch.empty_like(grad_weight)


_forward = as_operator("norm_relu_max", pool_then_normalise, _fake_forward, hides=lambda *_: True)
_backward = as_operator("norm_relu_max_backward", spread_gradient, _fake_backward, hides=lambda *_: True)


class _NormReluMax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor | None,
        variance: Tensor | None,
        eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.eps, ctx.batch_statistics = eps, mean is None
        pooled, place, standardised, mean, variance = _forward(x, weight, bias, mean, variance, eps)
        ctx.save_for_backward(x, pooled, place, standardised, weight, bias, mean, variance)
        ctx.mark_non_differentiable(mean, variance)
        # A copy, so that the caller may change the result in place, as after a plain max pool.
        return pooled.clone(), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, pooled, place, standardised, weight, bias, mean, variance = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is coming, which only plain operations have
            x, weight, bias = inputs = [
                t if t.requires_grad else t.detach().requires_grad_() for t in (x, weight, bias)
            ]
            mean, variance = (None if ctx.batch_statistics else t.to(weight.dtype) for t in (mean, variance))
            normalised = F.batch_norm(x.mT, mean, variance, weight, bias, ctx.batch_statistics, eps=ctx.eps)
            again = normalised.max(2).values.relu()
            return *torch.autograd.grad(again, inputs, grad, create_graph=True), None, None, None
        grads = _backward(
            x, grad, pooled, place, standardised, weight, mean, variance, ctx.eps, ctx.batch_statistics
        )
        return *grads, None, None, None

"""The tail of PMG's head: BatchNorm, ReLU and a global max, with no normalised map in between."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from fgvc_layers.functional.dispatch import (
    is_bound_by_launches,
    is_eager_cpu,
    needs_plain_operations,
    uses_kernel,
)
from fgvc_layers.functional.norm_pool import norm_relu_max
from fgvc_layers.functional.pooling import global_pool


class NormBeforeMax(nn.BatchNorm2d):
    """A BatchNorm2d whose output goes to `relu_max` alone. Where it is faster, it does that work too.

    It then returns (B, C) in place of a map. With a hook on it, it always gives the map.
    """

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(x, self)


def relu_max(x: Tensor) -> Tensor:
    """Finish what any norm left: (B, C)."""
    return global_pool(x, "max").relu() if x.ndim == 4 else x


@fx.wrap
def _normalise(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    count = x.shape[0] * x.shape[2] * x.shape[3]
    is_watched = norm._forward_hooks or norm._backward_hooks or norm._backward_pre_hooks
    if not _gains_by_fusing(x, norm.training) or is_watched or count < 2:
        return nn.BatchNorm2d.forward(norm, x)
    if norm.training or norm.running_mean is None:
        pooled, mean, variance = norm_relu_max(x, norm.weight, norm.bias, None, None, norm.eps)
        if norm.training and norm.track_running_stats:
            _track(norm, mean, variance * (count / (count - 1)))
        return pooled
    if is_eager_cpu(x) and not uses_kernel(x) and bool((norm.weight > 0).all()):
        # Such a norm keeps the order of each channel's values, and `amax` is faster than an argmax.
        return nn.BatchNorm2d.forward(norm, global_pool(x, "max")[:, :, None, None]).flatten(1).relu()
    return norm_relu_max(x, norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)[0]


def _gains_by_fusing(x: Tensor, training: bool) -> bool:
    if uses_kernel(x):
        return not is_bound_by_launches(x)
    # In eval mode, a compiler fuses the plain modules as well as we do.
    return is_eager_cpu(x) or (x.is_cpu and training and not needs_plain_operations())


@torch.no_grad()
def _track(norm: Any, mean: Tensor, variance: Tensor) -> None:
    seen, dtype = norm.num_batches_tracked.add_(1), norm.running_mean.dtype
    momentum = 1 / seen.to(dtype) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(dtype), momentum)
    norm.running_var.lerp_(variance.to(dtype), momentum)

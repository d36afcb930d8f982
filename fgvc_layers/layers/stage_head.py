"""PMG's head for one backbone stage."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, fx, nn

from fgvc_layers.layers.checks import check_channels, check_count, check_tensor
from fgvc_layers.layers.dispatch import use_triton
from fgvc_layers.layers.layout import as_map, as_tokens, check_layout, global_max

fx.wrap("as_map")
fx.wrap("check_channels")
fx.wrap("check_tensor")

# Below this size, launch overhead outweighs fusion (on an H100).
FUSED_ELEMENTS = 24 * 2**20


class PMGStageHead(nn.Module):
    """Classify one stage: (B, num_classes) (PMG, Du et al. 2020).

    Takes a map laid out as `input_fmt`, or the tokens (B, N, C) of a square one. The max is over the
    whole map, so any image size works; the authors' windows fit 448 px only. With `num_classes=0`
    there is no classifier, and the head returns its features.

    >>> PMGStageHead(64, num_classes=10)(torch.randn(2, 64, 7, 7)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        hidden_channels: int = 512,
        feature_dim: int = 1024,
        num_prefix_tokens: int = 0,
        input_fmt: str = "NCHW",
    ) -> None:
        super().__init__()
        self.num_prefix_tokens, self.input_fmt = check_layout(num_prefix_tokens, input_fmt)
        self.in_channels = check_count("in_channels", in_channels)
        self.hidden_channels = check_count("hidden_channels", hidden_channels)
        self.feature_dim = check_count("feature_dim", feature_dim)
        self.project = nn.Sequential(
            OrderedDict(
                conv=nn.Conv2d(in_channels, hidden_channels, 1, bias=False),
                norm=nn.BatchNorm2d(hidden_channels),
                act=nn.ReLU(inplace=True),
            )
        )
        self.conv = nn.Conv2d(hidden_channels, feature_dim, 3, padding=1, bias=False)
        self.norm: nn.Module = NormReluMax(feature_dim)
        self.classifier = pmg_classifier(feature_dim, hidden_channels, num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """1x1 conv, BN, ReLU, 3x3 conv, BN, ReLU, max over the map: (B, feature_dim)."""
        x = check_channels(as_map(x, self.num_prefix_tokens, self.input_fmt), 1, self.in_channels)
        return _relu_max(self.norm(self.conv(self.project(x))), self.norm).flatten(1)

    def forward_head(self, features: Tensor) -> Tensor:
        """BN, Linear, BN, ELU, Linear: (B, num_classes)."""
        check_tensor("features", features, "(B, feature_dim)")
        return self.classifier(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class NormReluMax(nn.BatchNorm2d):
    """BatchNorm, ReLU and a max over the map: (B, C, 1, 1). The kernel never stores the normalised map."""

    def forward(self, x: Tensor) -> Tensor:
        return _norm_relu_max(x, self)[:, :, None, None]


@fx.wrap
def _norm_relu_max(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    count = x.shape[0] * x.shape[2] * x.shape[3]
    is_large = torch.compiler.is_compiling() or x.numel() >= FUSED_ELEMENTS
    if not (is_large and count > 1 and use_triton(x, norm.weight, norm.bias)):
        return global_max(nn.BatchNorm2d.forward(norm, x)).relu()
    from fgvc_layers.kernels.norm_max import norm_relu_max

    running: Any = (None, None) if norm.training else (norm.running_mean, norm.running_var)
    pooled, _, _, mean, variance = norm_relu_max(as_tokens(x), norm.weight, norm.bias, *running, norm.eps)
    if norm.training and norm.track_running_stats:
        _update_statistics(norm, mean, variance * (count / (count - 1)))
    return pooled.clone()  # the backward pass reads the original, and callers may work in place


@torch.no_grad()
def _update_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    seen, dtype = norm.num_batches_tracked.add_(1), norm.running_mean.dtype
    momentum = 1 / seen.to(dtype) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(dtype), momentum)
    norm.running_var.lerp_(variance.to(dtype), momentum)


@fx.wrap
def _relu_max(x: Tensor, norm: nn.Module) -> Tensor:
    """Apply the global max and ReLU, if the fused norm was replaced by another, such as SyncBatchNorm."""
    return x if isinstance(norm, NormReluMax) else global_max(x).relu()


def pmg_classifier(in_features: int, hidden_features: int, num_classes: int) -> nn.Sequential:
    """The classifier of each PMG head; empty, and so the identity, for no classes."""
    if check_count("num_classes", num_classes, minimum=0) == 0:
        return nn.Sequential()
    return nn.Sequential(
        OrderedDict(
            in_norm=nn.BatchNorm1d(in_features),
            hidden=nn.Linear(in_features, hidden_features),
            norm=nn.BatchNorm1d(hidden_features),
            act=nn.ELU(inplace=True),
            fc=nn.Linear(hidden_features, num_classes),
        )
    )

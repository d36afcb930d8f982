"""PMG's head for one backbone stage."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from fgvc_layers.functional.checks import check_count, check_tensor
from fgvc_layers.functional.dispatch import is_bound_by_launches, is_exporting
from fgvc_layers.functional.norm_pool import norm_relu_max
from fgvc_layers.functional.pooling import global_pool
from fgvc_layers.functional.winograd import winograd_conv, winograd_pays


class PMGStageHead(nn.Module):
    """Classify one stage's map (B, C, H, W): (B, num_classes) (PMG, Du et al. 2020).

    The max is over the whole map, so any image size works; the authors' windows fit 448 px only.
    The last BatchNorm, ReLU and max run fused, and no normalised map is stored. If `norm` is
    replaced (by SyncBatchNorm, say) or hooked, or the map is too small to keep an eager GPU busy,
    it runs as a plain module instead. On a CPU, a large float32 map is convolved by Winograd's method.
    With `num_classes=0` there is no classifier, and the head returns its features.

    >>> PMGStageHead(64, num_classes=10)(torch.randn(2, 64, 7, 7)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self, in_channels: int, num_classes: int, hidden_channels: int = 512, feature_dim: int = 1024
    ) -> None:
        super().__init__()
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
        self.norm: nn.Module = nn.BatchNorm2d(feature_dim)
        self.classifier = pmg_classifier(feature_dim, hidden_channels, num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """1x1 conv, BN, ReLU, 3x3 conv, BN, ReLU, max over the map: (B, feature_dim)."""
        check_tensor("input", x, "(B, C, H, W)")
        if x.shape[1] != self.in_channels:
            raise ValueError(
                f"input must be (B, {self.in_channels}, H, W), got {tuple(x.shape)}; "
                "match in_channels, or permute an NHWC map with x.permute(0, 3, 1, 2)"
            )
        return norm_and_pool(convolve(self.project(x), self.conv), self.norm)

    def forward_head(self, features: Tensor) -> Tensor:
        """BN, Linear, BN, ELU, Linear: (B, num_classes)."""
        check_tensor("features", features, "(B, feature_dim)")
        return self.classifier(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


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


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def convolve(x: Tensor, conv: nn.Module) -> Tensor:
    """`conv(x)`, by Winograd's method where that is faster and `conv` is as the head built it."""
    if (
        type(conv) is nn.Conv2d
        and winograd_pays(x, conv.weight)
        and conv.kernel_size == (3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and (conv.groups, conv.padding_mode) == (1, "zeros")
        and conv.bias is None
        and not _is_hooked(conv)
    ):
        return winograd_conv(x, conv.weight)
    return conv(x)


def norm_and_pool(x: Tensor, norm: nn.Module) -> Tensor:
    """`norm(x).relu().amax((2, 3))`, fused where `norm` is an ordinary BatchNorm2d."""
    count = x.shape[0] * x.shape[2] * x.shape[3]
    if (
        is_exporting()
        or type(norm) is not nn.BatchNorm2d
        or norm.bias is None
        or norm.running_mean is None
        or norm.running_var is None
        or norm.num_batches_tracked is None
        or _is_hooked(norm)
        or count < 2
        or is_bound_by_launches(x)
    ):
        return global_pool(norm(x), "max", "NCHW").relu()
    if not norm.training:
        return norm_relu_max(x, norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)[0]

    pooled, mean, variance = norm_relu_max(x, norm.weight, norm.bias, None, None, norm.eps)
    if norm.track_running_stats:
        with torch.no_grad():
            seen, dtype = norm.num_batches_tracked.add_(1), norm.running_mean.dtype
            momentum = 1 / seen.to(dtype) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(dtype), momentum)
            norm.running_var.lerp_((variance * (count / (count - 1))).to(dtype), momentum)
    return pooled

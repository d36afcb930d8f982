"""PMG's head for one backbone stage."""

from collections import OrderedDict

from torch import Tensor, fx, nn

from fgvc_layers.functional.checks import check_channels, check_count, check_tensor
from fgvc_layers.functional.layout import as_map, check_layout
from fgvc_layers.layers.norm_relu_max import NormBeforeMax, relu_max

fx.wrap("as_map")
fx.wrap("check_channels")
fx.wrap("check_tensor")
fx.wrap("relu_max")


class PMGStageHead(nn.Module):
    """Classify one stage: (B, num_classes) (PMG, Du et al. 2020).

    Takes a map laid out as `input_fmt`, or the tokens (B, N, C) of a square one. The max is over the
    whole map, so any image size works; the authors' windows fit 448 px only. With `num_classes=0`
    there is no classifier, and the head returns its features.

    >>> import torch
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
        self.norm: nn.Module = NormBeforeMax(feature_dim)
        self.classifier = pmg_classifier(feature_dim, hidden_channels, num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """1x1 conv, BN, ReLU, 3x3 conv, BN, ReLU, max over the map: (B, feature_dim)."""
        x = check_channels(as_map(x, self.num_prefix_tokens, self.input_fmt), 1, self.in_channels)
        return relu_max(self.norm(self.conv(self.project(x))))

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

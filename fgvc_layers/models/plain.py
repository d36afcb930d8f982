"""The bare backbone under one pooling, as the baseline."""

from collections.abc import Callable
from typing import Any

from timm.layers import AttentionPoolLatent
from torch import Tensor, fx, nn

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.layers.covariance_pool import CovariancePool
from fgvc_layers.layers.gem_pool import GeMPool
from fgvc_layers.layers.layout import as_tokens
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import Classifier
from fgvc_layers.models.registry import register

fx.wrap("as_tokens")

_POOLS: dict[str, Callable[[int], nn.Module]] = {
    "gem": lambda _: GeMPool(),
    "covariance": CovariancePool,
    "bilinear": lambda channels: CovariancePool(channels, normalization="bilinear"),
    "attention": lambda channels: AttentionPoolLatent(channels, num_heads=1 if channels % 8 else 8),
}


class Plain(Classifier):
    """A network, one pooling and a linear classifier. Build it with `plain`."""

    sums_classifiers = True

    def __init__(self, backbone: Backbone, num_classes: int, pool: Any, drop_rate: float) -> None:
        width = backbone.num_features or getattr(pool, "out_features", backbone.channels[-1])
        super().__init__(backbone, num_classes, width, drop_rate=drop_rate)
        self.pool = pool

    def forward_features(self, images: Tensor) -> Tensor:
        if self.pool is None:
            return self.backbone.pool(images)
        return self.pool(as_tokens(self.backbone(images)[-1]))

    def replace_classifier(self, num_classes: int) -> None:
        widths = self.backbone.widths if self.backbone.pooled else [self.num_features]
        self.fc = self.new_linear(widths, num_classes)


@register(recipes={"default": {"hsfa_blocks": "auto"}})
def plain(
    backbone: str | nn.Module = "resnet50.tv_in1k",
    num_classes: int = 1000,
    *,
    pool: str = "auto",
    hsfa_blocks: int | str = 0,
    drop_rate: float = 0.0,
    **backbone_options: Any,
) -> Plain:
    """Build the bare backbone behind the same interface as the other models.

    `pool="auto"` is the backbone's own pooling. "gem", "covariance", "bilinear" and "attention" (timm's
    `AttentionPoolLatent`) pool its last stage. `hsfa_blocks` also reads that many of a ViT's last blocks,
    or four for "auto". `backbone_options` are those of `Backbone`.

    >>> import torch
    >>> plain("resnet18", 10, pretrained_backbone=False, img_size=64)(torch.randn(2, 3, 64, 64)).shape
    torch.Size([2, 10])
    """
    check_choice("pool", pool, ("auto", *_POOLS))
    adapter = Backbone(backbone, pooled=pool == "auto", **backbone_options)
    adapter.join_top_blocks(hsfa_blocks)
    pooling = None if pool == "auto" else _POOLS[pool](adapter.channels[-1])
    return Plain(adapter, num_classes, pooling, drop_rate)

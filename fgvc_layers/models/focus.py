"""One backbone run twice: on the whole image, then on a zoomed crop of its subject (the second look)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_pair
from fgvc_layers.layers.ffa import FFA
from fgvc_layers.layers.focus_crop import FocusCrop
from fgvc_layers.models.backbone import Backbone, check_images
from fgvc_layers.models.classifier import Classifier
from fgvc_layers.models.registry import register

_LOOKS = ("first look", "second look")


class Focus(Classifier):
    """Sums a linear classifier on each pass's pooled feature. Build it with `focus`."""

    sums_classifiers = True

    def __init__(self, backbone: Backbone, num_classes: int, size: Sequence[int], drop_rate: float) -> None:
        super().__init__(backbone, num_classes, 2 * backbone.num_features, drop_rate=drop_rate, img_size=size)
        self.scorer = FFA(1, "distance")
        self.crop = FocusCrop(backbone.input_size[1:])

    def first_look(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The whole image's pooled feature, and the scores (B, h, w) of its last stage's tokens."""
        check_images(images, self.input_size, is_fixed=False)
        overview = F.interpolate(images, self.crop.size, mode="bilinear")
        pooled, (last,) = self.backbone.pool_with_maps(overview, -1)
        return pooled, self.scorer.select(last.detach()).scores.unflatten(1, last.shape[2:])

    def forward_features(self, images: Tensor) -> Tensor:
        pooled, scores = self.first_look(images)
        return torch.cat([pooled, self.backbone.pool(self.crop(images, scores))], dim=1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        if pre_logits or not self.num_classes:
            return features
        return torch.add(*self.named_logits(self.drop(features)).values())

    def named_logits(self, features: Tensor) -> dict[str, Tensor]:
        parts = features.split(self.backbone.num_features, dim=1)
        return {name: head(part) for name, head, part in zip(_LOOKS, self.heads, parts, strict=True)}

    def overlays(self, images: Tensor) -> dict[str, Tensor]:
        scores = self.first_look(images)[1]
        return {"the second look": self.crop.boxes(scores), "FFA's scores": scores}

    def get_classifier(self) -> nn.Module:
        return self.heads

    def replace_classifier(self, num_classes: int) -> None:
        self.heads = nn.ModuleList(self.new_linear(self.backbone.widths, num_classes) for _ in _LOOKS)


@register(recipes={"default": {"img_size": 448, "hsfa_blocks": "auto"}})
def focus(
    backbone: str | nn.Module = "vit_small_patch14_reg4_dinov2.lvd142m",
    num_classes: int = 1000,
    *,
    img_size: int | Sequence[int] = 448,
    hsfa_blocks: int | str = 0,
    drop_rate: float = 0.0,
    **backbone_options: Any,
) -> Focus:
    """Build a model that runs the backbone on the image at half its side, then on a crop of its subject.

    The crop is cut from the full image, so a small subject is seen in full detail for less than half
    the arithmetic of one pass at `img_size`. The other arguments are as for `plain`.

    >>> focus("resnet18", 10, pretrained_backbone=False, img_size=128)(torch.randn(2, 3, 128, 128)).shape
    torch.Size([2, 10])
    """
    size = check_pair("img_size", img_size)
    adapter = Backbone(backbone, img_size=[side // 2 for side in size], pooled=True, **backbone_options)
    adapter.join_top_blocks(hsfa_blocks)
    return Focus(adapter, num_classes, size, drop_rate)

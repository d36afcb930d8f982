"""The bare backbone, as the baseline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.base import Classifier
from fgvc_layers.models.probe import blank_image, evaluating


class Plain(Classifier):
    """A timm network with its own pooling and a new linear classifier. Build it with `plain`."""

    def __init__(self, backbone: Backbone, num_classes: int) -> None:
        super().__init__("plain", backbone, num_classes, {})
        with evaluating(backbone), torch.no_grad():
            self.num_features = backbone.net(blank_image(backbone.net, backbone.input_size)).shape[1]
        self._resize_classifier(num_classes)
        self.pretrained_cfg["classifier"] = ["fc"]

    def forward_features(self, images: Tensor) -> Tensor:
        self.backbone.check_images(images)
        return self.backbone.net(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return features if pre_logits else self.fc(features)

    def get_classifier(self) -> nn.Module:
        return self.fc

    def stage_layers(self) -> list[nn.Module]:
        # The network runs whole here, so its own modules stand in for the adapter's taps.
        net, stages = self.backbone.net, list(self.backbone.stages)
        if getattr(net, "global_pool", None) == "token":
            # The last block's patches never reach the class token, so they explain nothing.
            stages[-1] = min(stages[-1], len(net.feature_info) - 2)
        return [net.get_submodule(net.feature_info[stage]["module"]) for stage in stages]

    def as_map(self, output: Tensor, stage: int) -> Tensor:
        channels, (height, width) = self.backbone.channels[stage], self.backbone.sizes[stage]
        if output.ndim == 3:
            return output[:, -height * width :].mT.unflatten(2, (height, width))
        is_nhwc = output.shape[1] != channels or getattr(self.backbone.net, "output_fmt", None) == "NHWC"
        return output.permute(0, 3, 1, 2) if is_nhwc else output

    def _resize_classifier(self, num_classes: int) -> None:
        self.fc = self._adopt(nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity())


def plain(
    backbone: str = "resnet50.tv_in1k",
    num_classes: int = 1000,
    *,
    pretrained_backbone: bool = True,
    img_size: int | Sequence[int] = 448,
    in_chans: int = 3,
    stages: str | Sequence[int] = "auto",
    drop_path_rate: float | str = "auto",
    backbone_args: dict[str, Any] | None = None,
) -> Plain:
    """Build the bare backbone behind the same interface as the other models.

    The arguments are those of `transifc`. `stages` only says which maps `explain` draws.

    >>> plain("resnet18", 10, pretrained_backbone=False, img_size=64)(torch.randn(2, 3, 64, 64)).shape
    torch.Size([2, 10])
    """
    adapter = Backbone(
        backbone,
        pretrained=pretrained_backbone,
        img_size=img_size,
        in_chans=in_chans,
        stages=stages,
        drop_path_rate=drop_path_rate,
        net_args=backbone_args,
        prune=False,
    )
    return Plain(adapter, num_classes)

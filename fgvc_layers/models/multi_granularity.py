"""PMG: a head on each of the last stages, and one on their joined features."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from fgvc_layers.functional.checks import check_choice, check_count
from fgvc_layers.functional.layout import working_dtype
from fgvc_layers.layers.stage_head import PMGStageHead, pmg_classifier
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.base import Classifier

_COMBINATIONS = ("logits", "probs", "concat")


class PMG(Classifier):
    """Progressive Multi-Granularity model (Du et al. 2020). Build it with `pmg`."""

    def __init__(
        self, backbone: Backbone, num_classes: int, *, combine: str, hidden_channels: int, feature_dim: int
    ) -> None:
        self.num_stages = len(backbone.stages)
        options = {
            "num_stages": self.num_stages,
            "hidden_channels": hidden_channels,
            "feature_dim": feature_dim,
        }
        super().__init__("pmg", backbone, num_classes, options)
        self.combine = combine
        self.hidden_channels, self.feature_dim = hidden_channels, feature_dim
        self.num_features = self.num_stages * feature_dim
        self.heads = nn.ModuleList(
            PMGStageHead(channels, num_classes, hidden_channels, feature_dim)
            for channels in backbone.channels
        )
        self.concat_head = pmg_classifier(self.num_features, hidden_channels, num_classes)
        self.pretrained_cfg["classifier"] = [
            *(f"heads.{stage}.classifier.fc" for stage in range(self.num_stages)),
            "concat_head.fc",
        ]

    @property
    def combine(self) -> str:
        """How the heads' outputs become one; it can be changed on a trained model."""
        return self._options["combine"]

    @combine.setter
    def combine(self, rule: str) -> None:
        check_choice("combine", rule, _COMBINATIONS)
        self._options["combine"] = rule

    def forward(self, images: Tensor, step: int | str | None = None) -> Tensor:
        """Logits (B, num_classes), combined over the heads.

        Args:
            step: Head i alone, running nothing that it does not need (i = S is the concat head);
                or "all", for every head's logits stacked as (S + 1, B, num_classes).
        """
        check_choice("step", step, (None, *range(self.num_stages + 1), "all"))
        if step is None:
            return self.forward_head(self.forward_features(images))
        if step == "all":
            return self.head_logits(self.forward_features(images))
        if step == self.num_stages:
            return self.concat_head(self.forward_features(images))
        return self.heads[int(step)](self.backbone(images, int(step))[0])

    def forward_features(self, images: Tensor) -> Tensor:
        pairs = zip(self._stage_heads(), self.backbone(images), strict=True)
        return torch.cat([head.forward_features(stage) for head, stage in pairs], dim=1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        if pre_logits or self.num_classes == 0:
            return features
        if self.combine == "concat":
            return self.concat_head(features)
        return self.combine_logits(self.head_logits(features))

    def head_logits(self, features: Tensor) -> Tensor:
        """Every head's logits (S + 1, B, num_classes), from `forward_features`' result."""
        if self.num_classes == 0:
            raise ValueError("step='all' needs classifiers, got num_classes=0; call reset_classifier first")
        pairs = zip(self._stage_heads(), features.split(self.feature_dim, dim=1), strict=True)
        return torch.stack([*(head.forward_head(part) for head, part in pairs), self.concat_head(features)])

    def combine_logits(self, logits: Tensor) -> Tensor:
        """Join stacked logits by the rule that `combine` names."""
        if self.combine == "probs":
            log_probs = logits.log_softmax(2, dtype=working_dtype(logits))
            return (log_probs.logsumexp(0) - math.log(self.num_stages + 1)).to(logits.dtype)
        return logits[-1] if self.combine == "concat" else logits.mean(0)

    def get_classifier(self) -> nn.Module:
        classifiers = [*(head.classifier for head in self._stage_heads()), self.concat_head]
        return nn.ModuleList(layers[-1] for layers in classifiers) if self.num_classes else nn.Identity()

    def _resize_classifier(self, num_classes: int) -> None:
        for head in self._stage_heads():
            fresh = pmg_classifier(self.feature_dim, self.hidden_channels, num_classes)
            head.classifier = self._with_classes(head.classifier, fresh)
        fresh = pmg_classifier(self.num_features, self.hidden_channels, num_classes)
        self.concat_head = self._with_classes(self.concat_head, fresh)

    def _stage_heads(self) -> list[PMGStageHead]:
        return cast(list[PMGStageHead], list(self.heads))


def pmg(
    backbone: str = "resnet50.tv_in1k",
    num_classes: int = 1000,
    *,
    pretrained_backbone: bool = True,
    img_size: int | Sequence[int] = 448,
    in_chans: int = 3,
    num_stages: int | str = "auto",
    stages: str | Sequence[int] = "auto",
    combine: str = "logits",
    hidden_channels: int = 512,
    feature_dim: int = 1024,
    drop_path_rate: float | str = 0.0,
    backbone_args: dict[str, Any] | None = None,
) -> PMG:
    """Build PMG on any timm backbone. Train it with `progressive_step`.

    Arguments not listed here are those of `transifc`.

    Args:
        num_stages: S, the number of stage heads: 3, unless `stages` says otherwise.
        combine: "logits", the mean of the S + 1 heads' logits, which ranks as the authors' code
            does; or the paper's "probs" (the log of the mean softmax) and "concat" (that head alone).
        hidden_channels, feature_dim: The widths of each `PMGStageHead`.

    >>> model = pmg("resnet18", 10, pretrained_backbone=False, img_size=64)
    >>> model(torch.randn(2, 3, 64, 64), step="all").shape
    torch.Size([4, 2, 10])
    """
    check_choice("combine", combine, _COMBINATIONS)
    count = 3 if num_stages == "auto" else check_count("num_stages", num_stages)
    adapter = Backbone(
        backbone,
        pretrained=pretrained_backbone,
        img_size=img_size,
        in_chans=in_chans,
        stages=stages,
        drop_path_rate=drop_path_rate,
        net_args=backbone_args,
        num_stages=count,
    )
    if num_stages not in ("auto", len(adapter.stages)):
        raise ValueError(f"num_stages must match stages={stages!r}, got {num_stages}; give only one of them")
    return PMG(
        adapter, num_classes, combine=combine, hidden_channels=hidden_channels, feature_dim=feature_dim
    )

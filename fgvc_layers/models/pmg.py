"""PMG: a head on each of the last stages, and one on their joined features."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_choice, check_count, check_pair
from fgvc_layers.layers.jigsaw_shuffle import JigsawShuffle
from fgvc_layers.layers.layout import working_dtype
from fgvc_layers.layers.stage_head import PMGStageHead, pmg_classifier
from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import Classifier, Criterion, Forward, renewed
from fgvc_layers.models.registry import register

_CONCAT_WEIGHT = 2
# The heads start at random, so they need more steps than a fitted classifier does, and cheap ones.
_DEFAULT_RECIPE = {"epochs": 10, "batch_size": 16, "head_lr": 3e-3, "freeze_norms": False, "schedule": "auto"}
_DEFAULT_RECIPE |= {"hidden_channels": 128, "feature_dim": 512}  # the paper's cost more than a ResNet-18
PAPER_CROP = {"crop_pct": 448 / 550, "crop_mode": "squash"}
_PAPER_RECIPE = {"epochs": 200, "batch_size": 16, **PAPER_CROP}
_PAPER_RECIPE |= {"optimizer": "sgd", "backbone_lr": 2e-4, "head_lr": 2e-3, "weight_decay": 5e-4}


class PMG(Classifier):
    """Progressive Multi-Granularity model (Du et al. 2020). Build it with `pmg`."""

    min_batch_size = 2  # for the classifiers' BatchNorm

    def __init__(
        self, backbone: Backbone, num_classes: int, combine: str, widths: tuple[int, int], drop_rate: float
    ) -> None:
        super().__init__(backbone, num_classes, drop_rate=drop_rate)
        self.num_stages = self.factory_args["num_stages"] = len(backbone.stages)
        self.combine, (self.hidden_channels, self.feature_dim) = combine, widths
        self.num_features = self.num_stages * self.feature_dim
        self.heads: Any = nn.ModuleList(PMGStageHead(c, num_classes, *widths) for c in backbone.channels)
        self.concat_head = pmg_classifier(self.num_features, self.hidden_channels, num_classes)

    @property
    def combine(self) -> str:
        """How the heads' outputs become one; it can be changed on a trained model."""
        return self.factory_args["combine"]

    @combine.setter
    def combine(self, rule: str) -> None:
        check_choice("combine", rule, ("logits", "probs", "concat"))
        self.factory_args["combine"] = rule

    def forward(self, images: Tensor, step: int | str | None = None) -> Tensor:
        """Logits (B, num_classes), combined over the heads.

        `step=i` gives head i's alone (i = S is the concat head), and runs only the layers that it needs.
        `step="all"` gives every head's, stacked as (S + 1, B, num_classes).
        """
        check_choice("step", step, (None, *range(self.num_stages + 1), "all"))
        if step is None:
            return self.forward_head(self.forward_features(images))
        if step == "all":
            return self.head_logits(self.forward_features(images))
        if step == self.num_stages:
            return self.concat_head(self.drop(self.forward_features(images)))
        head = self.heads[int(step)]
        return head.forward_head(self.drop(head.forward_features(self.backbone(images, int(step))[0])))

    def forward_features(self, images: Tensor) -> Tensor:
        pairs = zip(self.heads, self.backbone(images), strict=True)
        return torch.cat([head.forward_features(stage) for head, stage in pairs], dim=1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        if pre_logits or self.num_classes == 0:
            return features
        if self.combine == "concat":
            return self.concat_head(self.drop(features))
        logits = self.head_logits(features)
        if self.combine == "logits":
            return logits.mean(0)
        log_probs = logits.log_softmax(2, dtype=working_dtype(logits))
        return (log_probs.logsumexp(0) - math.log(self.num_stages + 1)).to(logits.dtype)

    def head_logits(self, features: Tensor) -> Tensor:
        """Every head's logits (S + 1, B, num_classes), from `forward_features`' result."""
        if self.num_classes == 0:
            raise ValueError("step='all' needs classifiers, got num_classes=0; call reset_classifier first")
        return torch.stack([head(x) for head, x in self._heads_and_inputs(self.drop(features))])

    def classifier_inputs(self, features: Tensor) -> list[Tensor]:
        return [head[:-1](x) for head, x in self._heads_and_inputs(features)]  # `combine` may skip some heads

    def _heads_and_inputs(self, features: Tensor) -> list[tuple[Any, Tensor]]:
        stages = zip(self.heads, features.split(self.feature_dim, dim=1), strict=True)
        return [*((head.classifier, x) for head, x in stages), (self.concat_head, features)]

    def losses(
        self, forward: Forward, images: Tensor, labels: Tensor, criterion: Criterion, **options: Any
    ) -> Iterator[Tensor]:
        return progressive_losses(forward, self.num_stages, images, labels, criterion, **options)

    def losses_variant(self, **options: Any) -> Hashable:
        return _stage_updates(self.num_stages, **options)

    def named_logits(self, features: Tensor) -> dict[str, Tensor]:
        names = [*(f"stage {stage}" for stage in range(self.num_stages)), "concat"]
        return dict(zip(names, self.head_logits(features), strict=True))

    def get_classifier(self) -> nn.Module:
        classifiers = [*(head.classifier for head in self.heads), self.concat_head]
        return nn.ModuleList(layers[-1] for layers in classifiers) if self.num_classes else nn.Identity()

    def replace_classifier(self, num_classes: int) -> None:
        for head in self.heads:
            fresh = pmg_classifier(self.feature_dim, self.hidden_channels, num_classes)
            head.classifier = renewed(head.classifier, fresh, like=self)
        fresh = pmg_classifier(self.num_features, self.hidden_channels, num_classes)
        self.concat_head = renewed(self.concat_head, fresh, like=self)


def progressive_losses(
    forward: Forward, num_stages: int, images: Tensor, labels: Tensor, criterion: Criterion, **options: Any
) -> Iterator[Tensor]:
    """Each update's loss, computed when it is asked for; `progressive_step` describes them."""
    for stage, grid in _stage_updates(num_stages, **options):
        shown = images if grid == (1, 1) else JigsawShuffle(grid)(images)
        yield criterion(forward(shown, step=stage), labels)
    if options.get("schedule", "paper") == "paper":
        yield _CONCAT_WEIGHT * criterion(forward(images, step=num_stages), labels)
    else:
        *stage_losses, concat = (criterion(logits, labels) for logits in forward(images, step="all"))
        yield sum(stage_losses) + _CONCAT_WEIGHT * concat


def _stage_updates(
    count: int, schedule: str = "paper", iteration: Any = None, jigsaw: bool = True, grids: Any = "auto"
) -> tuple[tuple[int, tuple[int, int]], ...]:
    """Check the options, and list (stage, jigsaw grid) for each update that trains one stage head."""
    check_choice("schedule", schedule, ("paper", "rotate", "joint", "auto"))
    if schedule == "auto":  # in a short run jigsaws earn nothing, so they must be asked for
        schedule = "joint" if grids == "auto" else "rotate"
    check_choice("jigsaw", jigsaw, (True, False))
    grids = [2 ** (count - stage) for stage in range(count)] if grids == "auto" else grids
    if not isinstance(grids, (list, tuple)) or len(grids) != count:
        raise ValueError(f"grids must hold a grid for each of the {count} stage heads, got {grids!r}")
    updates = tuple(enumerate(check_pair("each of grids", grid if jigsaw else 1) for grid in grids))
    if schedule != "rotate":
        return updates if schedule == "paper" else ()
    if iteration is None:
        raise ValueError("schedule='rotate' needs iteration, got None; pass the number of batches so far")
    return (updates[check_count("iteration", iteration, minimum=0) % count],)


@register(
    loss_options={"schedule": "paper", "jigsaw": True, "grids": "auto"},
    recipes={"default": _DEFAULT_RECIPE, "pmg_paper": _PAPER_RECIPE},
    presets={"pmg_resnet50": {}, "pmg_vgg16_bn": {"backbone": "vgg16_bn.tv_in1k"}},
)
def pmg(
    backbone: str | nn.Module = "resnet50.tv_in1k",
    num_classes: int = 1000,
    *,
    num_stages: int | str = "auto",
    combine: str = "logits",
    hidden_channels: int = 512,
    feature_dim: int = 1024,
    drop_rate: float = 0.0,
    drop_path_rate: float | str = 0.0,
    **backbone_options: Any,
) -> PMG:
    """Build PMG on any backbone. Train it with `progressive_step`.

    Args:
        num_stages: S, the number of stage heads: 3, unless `stages` says otherwise.
        combine: "logits", the mean of the S + 1 heads' logits, which ranks as the authors' code
            does; or the paper's "probs" (the log of the mean softmax) and "concat" (that head alone).
        hidden_channels, feature_dim: The widths of each `PMGStageHead`.
        backbone_options: Those of `Backbone`: `pretrained_backbone`, `img_size`, `stages` and so on.

    >>> model = pmg("resnet18", 10, pretrained_backbone=False, img_size=64)
    >>> model(torch.randn(2, 3, 64, 64), step="all").shape
    torch.Size([4, 2, 10])
    """
    count = 3 if num_stages == "auto" else check_count("num_stages", num_stages)
    adapter = Backbone(backbone, num_stages=count, drop_path_rate=drop_path_rate, **backbone_options)
    if num_stages not in ("auto", len(adapter.stages)):
        raise ValueError(f"num_stages must match stages={adapter.stages}, got {num_stages}; give only one")
    return PMG(adapter, num_classes, combine, (hidden_channels, feature_dim), drop_rate)

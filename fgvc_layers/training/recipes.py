"""How each method is trained, as data."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import nn

from fgvc_layers.functional.checks import check_choice, check_count, check_fraction
from fgvc_layers.models import FACTORIES, Classifier, Plain
from fgvc_layers.training.loss import MAPLoss
from fgvc_layers.training.progressive import SCHEDULES, Criterion

# Adam moves a weight by about the rate, whatever its size, and timm's weights differ tenfold in size.
_RATE_PER_WEIGHT_SIZE = 3e-3
# For the same reason, an output moves by the rate times the number of features that feed it.
# Each pair is that product, and the highest rate. A lone linear layer bears more than a deeper head.
_LINEAR_HEAD, _DEEPER_HEAD = (4.0, 1e-2), (1.5, 3e-3)


@dataclass(frozen=True)
class Recipe:
    """Everything about a training run but the model and the photos.

    Attributes:
        batch_size: Photos a step, on each device.
        optimizer: "sgd" (with momentum 0.9) or "adamw".
        backbone_lr, head_lr: The peak rates of the pretrained and the new layers. For AdamW,
            "auto" follows the size of the backbone's weights, and the number of features; for SGD it
            is PMG's rate.
        warmup: The share of all steps over which the rates rise; a cosine then takes them to zero.
        loss: "cross_entropy", or "map" for `MAPLoss`, which takes no label smoothing.
        schedule, jigsaw: PMG only; see `progressive_step`.
        max_grad_norm: Clip the gradients to this norm; 0 does not clip.
        crop_pct: The image's side as a share of the resized photo that it is cropped from.
        crop_mode: "squash" resizes a photo to the image's shape; "center" keeps its aspect ratio.
    """

    epochs: int
    batch_size: int
    optimizer: str
    backbone_lr: float | str
    head_lr: float | str
    weight_decay: float
    warmup: float = 0.0
    loss: str = "cross_entropy"
    label_smoothing: float = 0.0
    schedule: str = "paper"
    jigsaw: bool = True
    max_grad_norm: float = 0.0
    crop_pct: float = 0.875
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        check_count("batch_size", self.batch_size)
        check_choice("optimizer", self.optimizer, ("sgd", "adamw"))
        check_choice("loss", self.loss, ("cross_entropy", "map"))
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("crop_mode", self.crop_mode, ("center", "squash"))
        check_choice("jigsaw", self.jigsaw, (True, False))
        check_fraction("warmup", self.warmup)
        check_fraction("label_smoothing", self.label_smoothing)
        if check_fraction("crop_pct", self.crop_pct) == 0:
            raise ValueError("crop_pct must be above 0, got 0")
        for name in ("backbone_lr", "head_lr", "weight_decay", "max_grad_norm"):
            value = getattr(self, name)
            if value == "auto" and name.endswith("_lr"):
                continue
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")

    def resolved_for(self, model: Classifier) -> "Recipe":
        """This recipe with a number for each "auto"."""
        rates: dict[str, Any] = {}
        for name, for_adamw in (("backbone_lr", _backbone_rate), ("head_lr", _head_rate)):
            if getattr(self, name) == "auto":
                for_sgd = getattr(PAPER_RECIPES["pmg_paper"], name)
                rates[name] = for_sgd if self.optimizer == "sgd" else for_adamw(model)
        return replace(self, **rates)

    def make_optimizer(self, model: Classifier) -> torch.optim.Optimizer:
        resolved = self.resolved_for(model)
        groups = model.parameter_groups(float(resolved.backbone_lr), float(resolved.head_lr))
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=0.9, weight_decay=self.weight_decay, fused=True)
        # Transformers are fine-tuned without decay on their norms, biases and position tables.
        listed = model.no_weight_decay()
        exempt = {id(p) for name, p in model.named_parameters() if p.ndim <= 1 or name in listed}
        split: list[dict[str, Any]] = [
            {**group, "params": [p for p in group["params"] if (id(p) in exempt) == is_exempt], **decay}
            for group in groups
            for is_exempt, decay in ((False, {}), (True, {"weight_decay": 0.0}))
        ]
        return torch.optim.AdamW(split, weight_decay=self.weight_decay, fused=True)

    def make_criterion(self) -> Criterion:
        return MAPLoss() if self.loss == "map" else nn.CrossEntropyLoss(label_smoothing=self.label_smoothing)

    def lr_factor(self, step: int, total_steps: int) -> float:
        """The share of the peak rates to use at `step`, counted from 0."""
        warmup_steps = round(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def _backbone_rate(model: Classifier) -> float:
    weights = (p.detach().float() for p in model.parameter_groups(0, 0)[0]["params"] if p.ndim > 1)
    size = torch.stack([weight.square().mean() for weight in weights]).median().sqrt().item()
    return float(f"{_RATE_PER_WEIGHT_SIZE * size:.2g}")


def _head_rate(model: Classifier) -> float:
    rate_times_features, highest = _LINEAR_HEAD if isinstance(model, Plain) else _DEEPER_HEAD
    return float(f"{min(rate_times_features / model.num_features, highest):.1g}")


_DEFAULT = Recipe(
    epochs=30,
    batch_size=16,
    optimizer="adamw",
    backbone_lr="auto",
    head_lr="auto",
    weight_decay=0.05,
    warmup=0.08,
    label_smoothing=0.1,
    schedule="rotate",
)

PAPER_RECIPES = {
    "pmg_paper": Recipe(
        epochs=200,
        batch_size=16,
        optimizer="sgd",
        backbone_lr=2e-4,
        head_lr=2e-3,
        weight_decay=5e-4,
        crop_pct=448 / 550,
        crop_mode="squash",
    ),
    # The paper gives no number of epochs.
    "transifc_paper": Recipe(
        epochs=30,
        batch_size=8,
        optimizer="adamw",
        backbone_lr=1e-4,
        head_lr=1e-4,
        weight_decay=0.05,
        loss="map",
    ),
}


def default_recipe(method: str) -> Recipe:
    """The recipe that `fgvc-layers train` uses for a method.

    >>> default_recipe("pmg").optimizer
    'adamw'
    """
    check_choice("method", method, tuple(FACTORIES))
    # PMG's heads are as wide on any backbone.
    return replace(_DEFAULT, head_lr=1e-3) if method == "pmg" else _DEFAULT

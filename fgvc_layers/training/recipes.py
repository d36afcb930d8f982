"""How each method is trained, as data."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import nn

from fgvc_layers.functional.checks import check_choice, check_count, check_fraction
from fgvc_layers.models import FACTORIES, Classifier
from fgvc_layers.training.loss import MAPLoss
from fgvc_layers.training.progressive import SCHEDULES, Criterion


@dataclass(frozen=True)
class Recipe:
    """Everything about a training run but the model and the photos.

    Attributes:
        batch_size: Photos a step, on each device.
        optimizer: "sgd" (with momentum 0.9) or "adamw".
        backbone_lr, head_lr: The peak rates of the pretrained and the new layers.
        warmup: The share of all steps over which the rates rise; a cosine then takes them to zero.
        loss: "cross_entropy", or "map" for `MAPLoss`.
        schedule, jigsaw: PMG only; see `progressive_step`.
        max_grad_norm: Clip the gradients to this norm; 0 does not clip.
        crop_pct: The image's side as a share of the resized photo that it is cropped from.
        crop_mode: "squash" resizes a photo to the image's shape; "center" keeps its aspect ratio.
    """

    epochs: int
    batch_size: int
    optimizer: str
    backbone_lr: float
    head_lr: float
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
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}")
        if self.loss == "map" and self.label_smoothing:
            raise ValueError(f"loss='map' takes no label_smoothing, got {self.label_smoothing}; use 0")

    def make_optimizer(self, model: Classifier) -> torch.optim.Optimizer:
        groups = model.parameter_groups(self.backbone_lr, self.head_lr)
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


_PMG = Recipe(
    epochs=200,
    batch_size=16,
    optimizer="sgd",
    backbone_lr=2e-4,
    head_lr=2e-3,
    weight_decay=5e-4,
    crop_pct=448 / 550,
    crop_mode="squash",
)
_FINE_TUNING = Recipe(
    epochs=30,
    batch_size=16,
    optimizer="adamw",
    backbone_lr=1e-4,
    head_lr=1e-3,
    weight_decay=0.05,
    warmup=0.08,
)


def default_recipe(method: str) -> Recipe:
    """The recipe that `fgvc-layers train` uses for a method.

    >>> default_recipe("pmg").optimizer
    'sgd'
    """
    check_choice("method", method, tuple(FACTORIES))
    return _PMG if method == "pmg" else _FINE_TUNING

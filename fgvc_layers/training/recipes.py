"""How each method is trained, as data."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_choice, check_count, check_fraction
from fgvc_layers.models import METHODS, Classifier
from fgvc_layers.models.classifier import Criterion
from fgvc_layers.training.loss import MAPLoss

# Adam moves any weight by about the learning rate, so the rate must follow the weights' typical size.
_RATE_PER_WEIGHT_SIZE = 1.5e-3
_TOP_BOLDNESS, _BATCH_NORM_BOLDNESS = 4, 1.5  # a ViT's top blocks and BatchNorm networks bear higher rates
# Likewise a logit moves by the rate times the number of features. These are the moves to aim for.
_FRESH_HEAD_STEP, _FITTED_HEAD_STEP, _MAX_HEAD_RATE = 1.5, 0.25, 3e-3
_LAYER_DECAY, _DECAY_STEPS = 0.8, 12  # decays are usually quoted for a ViT-B's twelve blocks


@dataclass(frozen=True)
class Recipe:
    """Everything about a training run but the model and the photos. docs/training.md describes each field.

    Fields that take a `str` beside a number or a bool may be "auto", which `resolved_for` turns into values.
    `loss_options` holds keywords for the model's `losses`, such as PMG's `schedule` and `grids`.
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
    max_grad_norm: float = 0.0
    crop_pct: float = 0.875
    crop_mode: str = "center"
    min_crop_area: float = 0.0
    trivial_augment: bool | str = False
    frozen_fit: bool = False
    layer_decay: float | str = 1.0
    freeze_norms: bool | str = False
    balance: bool = False
    flip: bool = True
    tune: str = "all"
    loss_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs, minimum=0)
        check_count("batch_size", self.batch_size)
        check_choice("optimizer", self.optimizer, ("sgd", "adamw"))
        check_choice("loss", self.loss, ("cross_entropy", "map"))
        check_choice("crop_mode", self.crop_mode, ("center", "squash"))
        check_choice("tune", self.tune, ("auto", "top", "all"))
        given = {name: x for name, x in vars(self).items() if not (name in _ADAPTIVE and x == "auto")}
        for name, value in given.items():
            if name in ("freeze_norms", "trivial_augment", "frozen_fit", "balance", "flip"):
                check_choice(name, value, ("auto", True, False) if name in _ADAPTIVE else (True, False))
            elif name in ("warmup", "label_smoothing", "min_crop_area", "layer_decay", "crop_pct"):
                check_fraction(name, value)
        for name in given.keys() & {"backbone_lr", "head_lr", "weight_decay", "max_grad_norm"}:
            if not isinstance(given[name], Real) or not 0 <= given[name] < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, got {given[name]!r}")
        if self.crop_pct == 0:
            raise ValueError("crop_pct must be above 0, got 0")

    def resolved_for(self, model: Classifier) -> "Recipe":
        """This recipe with a value for each "auto". SGD takes the rates of PMG's paper."""
        can_cache = self.frozen_fit and model.backbone.args.get("hsfa_blocks", 0) > 1
        if self.tune == "top" and not can_cache:
            raise ValueError("tune='top' needs frozen_fit, and a ViT with hsfa_blocks above 1; use 'all'")
        is_top, is_sgd = can_cache and self.tune != "all", self.optimizer == "sgd"
        # A few epochs leave a pretrained BatchNorm network underfitted, unless all of it learns freely.
        has_norms = any(map(has_statistics, batch_norms(model.backbone)))
        boldness = _TOP_BOLDNESS if is_top else _BATCH_NORM_BOLDNESS if has_norms else 1
        head_rate = (_FITTED_HEAD_STEP if self.frozen_fit else _FRESH_HEAD_STEP) / model.num_features
        values: dict[str, Any] = {
            "tune": "top" if is_top else "all",
            "head_lr": 2e-3 if is_sgd else min(float(f"{head_rate:.1g}"), _MAX_HEAD_RATE),
            "layer_decay": 1.0 if has_norms else _LAYER_DECAY,
            "freeze_norms": has_norms,
            "trivial_augment": not has_norms,
        }
        if self.backbone_lr == "auto":
            values["backbone_lr"] = 2e-4 if is_sgd else _backbone_rate(model, boldness)
        return replace(self, **{name: x for name, x in values.items() if getattr(self, name) == "auto"})

    def make_optimizer(self, model: Classifier) -> torch.optim.Optimizer:
        resolved = self.resolved_for(model)
        backbone, new = model.parameter_groups(float(resolved.backbone_lr), float(resolved.head_lr))
        groups = [*_decayed(backbone, model, float(resolved.layer_decay)), new]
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

    def make_criterion(self, class_counts: Tensor | None = None) -> Criterion:
        """The loss. `balance` needs each class's number of training photos, on the logits' device."""
        loss = MAPLoss() if self.loss == "map" else nn.CrossEntropyLoss(label_smoothing=self.label_smoothing)
        if not self.balance or class_counts is None:
            return loss
        # Logit adjustment (Menon et al. 2021): with the prior added, the model need not learn it.
        log_counts = (class_counts.clamp(min=1) / class_counts.max()).log()
        return lambda logits, labels: loss(logits + log_counts, labels)

    def lr_factor(self, step: int, total_steps: int) -> float:
        """The share of the peak rates to use at `step`, counted from 0."""
        warmup_steps = round(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def _backbone_rate(model: Classifier, boldness: float) -> float:
    weights = (p.detach().float() for p in model.parameter_groups(0, 0)[0]["params"] if p.ndim > 1)
    size = torch.stack([weight.square().mean() for weight in weights]).median().sqrt().item()
    return float(f"{_RATE_PER_WEIGHT_SIZE * boldness * size:.2g}")


def _decayed(group: dict[str, Any], model: Classifier, decay: float) -> list[dict[str, Any]]:
    """Split the backbone's group by depth, with lower rates nearer the input."""
    if decay == 1:
        return [group]
    depth_of, names = model.group_matcher(), {p: name for name, p in model.named_parameters()}
    layers = defaultdict(list)
    for parameter in group["params"]:
        layers[depth_of(names[parameter])].append(parameter)
    top = max(*layers, 1)
    return [
        {"params": layers[depth], "lr": group["lr"] * decay ** (_DECAY_STEPS * (1 - depth / top))}
        for depth in sorted(layers)
    ]


def batch_norms(module: nn.Module) -> list[Any]:
    return [norm for norm in module.modules() if getattr(norm, "running_var", None) is not None]


def has_statistics(norm: Any) -> bool:
    return bool((norm.running_var != 1).any())


RECIPE_FIELDS = frozenset(entry.name for entry in fields(Recipe)) - {"loss_options"}
_ADAPTIVE = ("backbone_lr", "head_lr", "layer_decay", "freeze_norms", "trivial_augment", "tune")
DEFAULT_SETTINGS = {
    **{"epochs": 4, "batch_size": 8, "frozen_fit": True, "balance": True},
    **{"optimizer": "adamw", "weight_decay": 0.05, "warmup": 0.08, "max_grad_norm": 1.0},
    **{"crop_pct": 1.0, "crop_mode": "squash", "min_crop_area": 0.5},
    **dict.fromkeys(_ADAPTIVE, "auto"),
}


def loss_option_names() -> set[str]:
    return {name for method in METHODS.values() for name in method.loss_options}


def recipe_from(settings: Mapping[str, Any]) -> Recipe:
    """The recipe among settings that may hold a factory's arguments too."""
    options = {key: settings[key] for key in sorted(loss_option_names() & settings.keys())}
    return Recipe(**{key: settings[key] for key in RECIPE_FIELDS & settings.keys()}, loss_options=options)

"""Epoch 0: giving a model its classes, and fitting its classifiers on the frozen backbone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.training.discriminant import fit_classifiers
from fgvc_layers.training.recipes import batch_norms, has_statistics
from fgvc_layers.workflow.data.samples import match_classes

_SOFTENING = 0.4


def set_classes(model: Classifier, classes: list[str]) -> Tensor:
    """Give the model `classes`, keeping what it knows of those that it has. Returns True for each new one."""
    before = list(model.pretrained_cfg.get("label_names") or [])
    numbers = {name: number for number, name in enumerate(before)}
    matches = match_classes(set(classes), before)
    is_new = torch.tensor([name not in matches for name in classes])
    if model.num_classes != len(classes) or before not in ([], classes):
        old, rows = model.classifiers(), [numbers[matches[name]] for name in classes if name in matches]
        model.reset_classifier(len(classes))
        for name, layer in model.classifiers().items() if rows else ():
            for new, kept in zip(layer.parameters(), old[name].parameters(), strict=True):
                new.data[~is_new] = kept.data[rows]
    model.pretrained_cfg["label_names"] = list(classes)
    return is_new


@contextmanager
def learning_statistics(model: Classifier) -> Iterator[bool]:
    """Let the BatchNorms that have seen no batch average those that come. Yields whether there are any."""
    momenta = {
        norm: norm.momentum
        for norm in batch_norms(model)
        if hasattr(norm, "momentum") and not has_statistics(norm)
    }
    for norm in momenta:
        norm.training, norm.momentum = True, None
    try:
        yield bool(momenta)
    finally:
        for norm, momentum in momenta.items():
            norm.training, norm.momentum = False, momentum


@torch.no_grad()
def fit_heads(
    model: Classifier, features: list[Tensor], labels: Tensor, groups: Tensor, is_new: Tensor, balance: bool
) -> float:
    """Fit the new classes' rows of every classifier, and return the cross-validated loss."""
    if not features or any(layer.bias is None for layer in model.classifiers().values()):
        raise ValueError("the frozen fit needs linear classifiers with a bias; set frozen_fit=false")
    if not all(x.sum().isfinite() for x in features):
        raise FloatingPointError("the backbone's features are non-finite; try --precision no")
    pairs = list(zip(model.classifiers().values(), features, strict=True))
    losses = []
    for together in [pairs] if model.sums_classifiers else [[pair] for pair in pairs]:
        known = [torch.cat([layer.weight, layer.bias[:, None]], dim=1).float().cpu() for layer, _ in together]
        fitted, loss = fit_classifiers([x for _, x in together], labels, groups, known, is_new, balance)
        for (layer, _), matrix in zip(together, fitted, strict=True):
            layer.weight.copy_(matrix[:, :-1])
            layer.bias.copy_(matrix[:, -1])
        losses.append(loss)
    return sum(losses) / len(losses)


@torch.no_grad()
def soften(model: Classifier) -> None:
    """Scale the logits down to fine-tune: a fit is so sure of its photos that they would teach nothing."""
    for parameter in model.get_classifier().parameters():
        parameter.mul_(_SOFTENING)

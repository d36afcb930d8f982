"""Fitting a model's classifiers on its frozen features, and what cross-validating that fit shows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.training.cosine_fit import CrossValidated, best_cosine
from fgvc_layers.workflow.data.duplicates import join_named, number_duplicates
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.inference import class_names
from fgvc_layers.workflow.unknown import learn_unknown

_ENOUGH_HELD_OUT = 10
_LOST_TO_KEPT_CLASSES = 0.05


def batches_of(model: Classifier, photos: Fingerprints) -> list[Tensor]:
    """The photos' features on the model's device, a thousand at a time."""
    return [x.to(next(model.parameters())) for x in torch.from_numpy(photos.features).split(1024)]


def _inputs_of(model: Classifier, photos: Fingerprints) -> list[Tensor]:
    batches = (
        [x.float().cpu() for x in model.classifier_inputs(batch)] for batch in batches_of(model, photos)
    )
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


@torch.no_grad()
def cross_validate(
    model: Classifier, train: Fingerprints, balance: bool, centred: bool = True
) -> CrossValidated:
    labels, near = train.targets(class_names(model)), number_duplicates(train, Fingerprints.of())[1]
    groups = torch.from_numpy(join_named(near, train.groups))
    # A class that is all one named group can still be checked, between its distinct photos.
    is_one_group = torch.stack([labels, groups]).unique(dim=1)[0].bincount()[labels] == 1
    groups = torch.where(is_one_group, torch.from_numpy(near) + len(train), groups)
    inputs = _inputs_of(model, train)
    return CrossValidated(inputs, labels, groups, model.num_classes, balance, model.sums_classifiers, centred)


@torch.no_grad()
def set_classifiers(
    model: Classifier, fitted: CrossValidated, train: Fingerprints, kept: Sequence[str]
) -> None:
    """Put the fit into the model's classifiers, but for the rows of the `kept` classes."""
    is_kept, offset = torch.tensor([name in kept for name in class_names(model)]), 0.0
    if kept:
        # With no photos of the kept classes, the fitted ones are raised just enough to win their own.
        rivals = torch.cat(
            [model.forward_head(x).cpu()[:, is_kept].amax(1) for x in batches_of(model, train)]
        )
        batches = [*fitted.out_of_fold()] or [
            (torch.arange(len(train)), fitted.logits(fitted.features), None)
        ]
        deficits = torch.cat([rivals[rows] - logits[:, ~is_kept].amax(1) for rows, logits, _ in batches])
        offset = float(deficits.quantile(1 - _LOST_TO_KEPT_CLASSES, interpolation="higher")) + 1
    layers = model.classifiers().values()
    share = 1 if model.sums_classifiers else len(layers)  # other models average their heads
    for layer, fit, scale in zip(layers, fitted.fits, fitted.scales, strict=True):
        bias = (fitted.prior + offset) / len(layers) - scale * fit.weight @ fit.centre
        for parameter, values in ((layer.weight, scale * fit.weight), (layer.bias, bias)):
            parameter[~is_kept] = (share * values[~is_kept]).to(parameter)


@torch.no_grad()
def scale_logits(model: Classifier, factor: float) -> None:
    for parameter in model.get_classifier().parameters():
        parameter.mul_(factor)


@torch.no_grad()
def review(
    model: Classifier, fitted: CrossValidated, train: Fingerprints, val: Fingerprints, is_tuned: bool
) -> tuple[float, list[tuple[Any, str, str, float]]]:
    """Teach the model `unknown`. Returns the cross-validated loss, and the doubtful labels, worst first.

    Args:
        is_tuned: The backbone has trained on these photos, which therefore look more typical than new ones.
    """
    names, photos, batches = class_names(model), train + val, []
    targets, held = photos.targets(names), torch.arange(len(train), len(photos))

    def add(rows: Tensor, logits: Tensor, cosines: Tensor) -> None:
        chances, guesses = logits.softmax(1).max(1)
        batches.append(
            (rows, guesses, chances, F.cross_entropy(logits, targets[rows], reduction="none"), cosines)
        )

    for batch in fitted.out_of_fold():
        add(*batch)
    for rows in held.split(1024) if len(val) else ():
        inputs = _inputs_of(model, photos[rows.numpy()])
        add(rows, fitted.logits(inputs), best_cosine(fitted.fits, fitted.scales, inputs))
    if not batches:  # one photo a class
        model.unknown_check = {}
        return 0.0, []
    rows, guesses, chances, losses, cosines = map(torch.cat, zip(*batches, strict=True))
    learn_unknown(
        model, fitted, cosines[rows >= len(train)] if is_tuned and len(val) >= _ENOUGH_HELD_OUT else cosines
    )
    order = [i for i in losses.argsort(descending=True).tolist() if guesses[i] != targets[rows[i]]]
    suspects = [
        (photos.paths[rows[i]], photos.labels[rows[i]], names[guesses[i]], float(chances[i])) for i in order
    ]
    return float(losses[rows < len(train)].mean().nan_to_num()), suspects

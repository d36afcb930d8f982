"""Fitting a model's classifiers on its frozen features, and what cross-validating that fit shows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.models.saving import signature
from fgvc_layers.training.cosine_fit import CrossValidated, count_groups
from fgvc_layers.training.recipes import batch_norms, has_statistics
from fgvc_layers.workflow.data.duplicates import join_named, number_duplicates
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.loaders import Normalise, Photos
from fgvc_layers.workflow.inference import class_names, feature_batches

_FALSE_ALARMS = 0.05  # the share of known classes' photos that are marked unknown
_ENOUGH_HELD_OUT = 10
_WON_FROM_KEPT = 0.85  # any more, and look-alike kept classes would lose their photos


@torch.no_grad()
def learn_statistics(model: Classifier, photos: Fingerprints) -> None:
    """Let the BatchNorms that have seen no batch average a few, and leave the model in eval mode."""
    norms = [n for n in batch_norms(model.eval()) if hasattr(n, "momentum") and not has_statistics(n)]
    momenta, reader = [norm.momentum for norm in norms], Photos(model, photos.paths.tolist())
    for norm in norms:
        norm.training, norm.momentum = True, None
    order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))[:64]
    for rows in order.tensor_split(max(len(order) // 8, 1)) if norms and len(order) > 1 else ():
        model(Normalise(model)(torch.stack([reader[row][0] for row in rows.tolist()])))
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.training, norm.momentum = False, momentum


@torch.no_grad()
def scale_logits(model: Classifier, factor: float) -> None:
    for parameter in model.get_classifier().parameters():
        parameter.mul_(factor)


class FrozenFit:
    """A cross-validated fit on the `train` photos' features. A class with none keeps its weights."""

    def __init__(self, model: Classifier, train: Fingerprints, balance: bool) -> None:
        self.model, self.train, self.names = model, train, class_names(model)
        labels, near = train.targets(self.names), number_duplicates(train, Fingerprints.of())[1]
        self.is_kept = labels.bincount(minlength=len(self.names)) == 0
        groups = torch.from_numpy(join_named(near, train.groups))
        # A class that is all one named group can still be checked, between its distinct photos.
        groups = groups.where(count_groups(labels, groups)[labels] > 1, torch.from_numpy(near) + len(train))
        inputs = [torch.empty(len(train), layer.in_features) for layer in model.classifiers().values()]
        for rows, batch in self._inputs_of(train):  # in place, since joining the batches would take a copy
            for whole, part in zip(inputs, batch, strict=True):
                whole[rows] = part
        self.cv = CrossValidated(inputs, labels, groups, len(self.names), balance, model.sums_classifiers)

    @torch.no_grad()
    def _inputs_of(self, photos: Fingerprints, start: int = 0) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Batches of rows, counted from `start`, and what each classifier reads of them."""
        for features in feature_batches(self.model, photos) if len(photos) else ():
            rows = torch.arange(start, start := start + len(features))
            yield rows, [x.float().cpu() for x in self.model.classifier_inputs(features)]

    def _judged(self, photos: Fingerprints, start: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Batches of (rows, logits, likenesses): the whole fit's on `photos`, and then the folds'."""
        for rows, inputs in self._inputs_of(photos, start):
            yield rows, *self.cv.judge(self.cv.fits, inputs)
        yield from self.cv.out_of_fold()

    @torch.no_grad()
    def install(self, share: float = 1.0) -> None:
        """Move the classifiers this `share` of the way to the fit, but for the kept classes' rows."""
        model, cv, is_fitted, offset = self.model, self.cv, ~self.is_kept, self.cv.prior
        if self.is_kept.any():  # raise the fitted classes just enough to win most of their own photos
            batches = map(model.forward_head, feature_batches(model, self.train))
            rivals = torch.cat([logits.float().cpu()[:, self.is_kept].amax(1) for logits in batches])
            deficits = torch.empty_like(rivals)
            for rows, logits, _ in self._judged(self.train, 0):
                deficits[rows] = rivals[rows] - logits[:, is_fitted].amax(1)
            offset = offset + deficits.quantile(_WON_FROM_KEPT, interpolation="higher")
        layers = model.classifiers().values()
        heads = 1 if model.sums_classifiers else len(layers)  # other models average theirs
        for layer, fit, scale in zip(layers, cv.fits, cv.scales, strict=True):
            bias = offset / len(layers) - scale * fit.weight @ fit.centre
            for old, new in ((layer.weight, scale * fit.weight), (layer.bias, bias)):
                old[is_fitted] = old[is_fitted].lerp((heads * new[is_fitted]).to(old), share)

    def review(self, val: Fingerprints, is_tuned: bool) -> tuple[float, list[tuple[Any, str, str, float]]]:
        """Give the model its `unknown` check. Returns the loss, and the doubtful labels, worst first.

        Args:
            is_tuned: The backbone has trained on the photos, so they look more typical than new ones.
        """
        cv, names = self.cv, self.names
        photos = self.train + replace(val, features=val.features[:, :0])  # so that no features are copied
        targets, self.model.unknown_check = photos.targets(names), {}
        guesses, is_judged = targets.clone(), torch.zeros(len(photos), dtype=torch.bool)
        chances, losses, scores = torch.zeros(3, len(photos), dtype=torch.float64)
        for rows, logits, best in self._judged(val, len(self.train)):
            chances[rows], guesses[rows] = logits.double().softmax(1).max(1)
            losses[rows] = F.cross_entropy(logits, targets[rows], reduction="none").double()
            scores[rows], is_judged[rows] = best.double(), True
        if not is_judged.any() or self.is_kept.any():  # one photo a class, or classes that the fit never saw
            return 0.0, []
        scores = scores[-len(val) :] if is_tuned and len(val) >= _ENOUGH_HELD_OUT else scores[is_judged]
        threshold = scores.kthvalue(max(int(_FALSE_ALARMS * (len(scores) + 1)), 1)).values.float()
        check = {f"{name}/{i}": x for i, fit in enumerate(cv.fits) for name, x in fit._asdict().items()}
        check.update(scales=cv.scales, threshold=threshold, signature=signature(self.model))
        self.model.unknown_check = check
        wrong = (guesses != targets).nonzero()[:, 0].tolist()
        found = [(photos.paths[i], photos.labels[i], names[guesses[i]], chances[i].item()) for i in wrong]
        return losses[is_judged].mean().item(), sorted(found, key=lambda row: -row[3])

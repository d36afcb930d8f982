"""Fitting a model's classifiers on its frozen features, and what cross-validating that fit shows."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.models.saving import signature
from fgvc_layers.training.cosine_fit import CrossValidated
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
    """A cross-validated fit on the `train` photos' features. The `kept` classes have no photos in it."""

    @torch.no_grad()
    def __init__(
        self, model: Classifier, train: Fingerprints, balance: bool, kept: Sequence[str] = ()
    ) -> None:
        self.model, self.train, self.names = model, train, class_names(model)
        self.is_kept = torch.tensor([name in kept for name in self.names])
        labels, near = train.targets(self.names), number_duplicates(train, Fingerprints.of())[1]
        groups = torch.from_numpy(join_named(near, train.groups))
        # A class that is all one named group can still be checked, between its distinct photos.
        is_one_group = torch.stack([labels, groups]).unique(dim=1)[0].bincount()[labels] == 1
        groups = torch.where(is_one_group, torch.from_numpy(near) + len(train), groups)
        options = {"balance": balance, "weigh": model.sums_classifiers, "centred": not kept}
        self.cv = CrossValidated(self._inputs_of(train), labels, groups, len(self.names), **options)

    def _inputs_of(self, photos: Fingerprints) -> list[Tensor]:
        batches = map(self.model.classifier_inputs, feature_batches(self.model, photos))
        return [torch.cat(parts).float().cpu() for parts in zip(*batches, strict=True)]

    @torch.no_grad()
    def install(self) -> None:
        """Put the fit into the model's classifiers, but for the kept classes' rows."""
        model, cv, is_fitted, offset = self.model, self.cv, ~self.is_kept, self.cv.prior
        if self.is_kept.any():  # raise the fitted classes just enough to win most of their own photos
            logits = cv.logits(cv.features)
            for rows, out_of_fold, _ in cv.out_of_fold():
                logits[rows] = out_of_fold
            rivals = torch.cat([model.forward_head(x).cpu() for x in feature_batches(model, self.train)])
            deficits = rivals[:, self.is_kept].amax(1) - logits[:, is_fitted].amax(1)
            offset = offset + deficits.quantile(_WON_FROM_KEPT, interpolation="higher")
        layers = model.classifiers().values()
        share = 1 if model.sums_classifiers else len(layers)  # other models average their heads
        for layer, fit, scale in zip(layers, cv.fits, cv.scales, strict=True):
            bias = offset / len(layers) - scale * fit.weight @ fit.centre
            for parameter, values in ((layer.weight, scale * fit.weight), (layer.bias, bias)):
                parameter[is_fitted] = (share * values[is_fitted]).to(parameter)

    @torch.no_grad()
    def review(self, val: Fingerprints, is_tuned: bool) -> tuple[float, list[tuple[Any, str, str, float]]]:
        """Give the model its `unknown` check. Returns the loss, and the doubtful labels, worst first.

        Args:
            is_tuned: The backbone has trained on the photos, so they look more typical than new ones.
        """
        cv, photos, names = self.cv, self.train + val, self.names
        targets, found = photos.targets(names), []
        held = torch.arange(len(self.train), len(photos)).split(1024) if len(val) else ()
        validated = (cv.judge(rows, self._inputs_of(photos[rows.numpy()]), cv.fits) for rows in held)
        for rows, logits, cosines in chain(cv.out_of_fold(), validated):
            losses = F.cross_entropy(logits, targets[rows], reduction="none")
            found.append((rows, *logits.double().softmax(1).max(1), losses, cosines))
        if not found or self.is_kept.any():  # one photo a class, or classes that the fit never saw
            return 0.0, []
        rows, chances, guesses, losses, cosines = map(torch.cat, zip(*found, strict=True))
        if is_tuned and len(val) >= _ENOUGH_HELD_OUT:
            cosines = cosines[rows >= len(self.train)]
        threshold = cosines.kthvalue(max(int(_FALSE_ALARMS * (len(cosines) + 1)), 1)).values
        check = {f"{name}/{i}": x for i, fit in enumerate(cv.fits) for name, x in fit._asdict().items()}
        check.update(scales=cv.scales, threshold=threshold, signature=signature(self.model))
        self.model.unknown_check = check
        order = [i for i in chances.argsort(descending=True).tolist() if guesses[i] != targets[rows[i]]]
        doubted = photos[rows[order].numpy()]
        columns = (doubted.paths, doubted.labels, [names[i] for i in guesses[order]], chances[order].tolist())
        return float(losses.mean()), list(zip(*columns, strict=True))

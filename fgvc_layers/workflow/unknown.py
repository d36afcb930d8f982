"""Telling that a photo is none of the classes: its best whitened cosine is lower than known photos' are."""

from collections.abc import Callable

from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.models.saving import matches_weights, signature
from fgvc_layers.training.cosine_fit import CosineFit, CrossValidated, best_cosine

_FALSE_ALARMS = 0.05


def learn_unknown(model: Classifier, fitted: CrossValidated, cosines: Tensor) -> None:
    """Give the model a threshold, from the best `cosines` of photos of its classes that it has not seen."""
    threshold = cosines.kthvalue(max(int(_FALSE_ALARMS * (len(cosines) + 1)), 1)).values
    parts = {
        f"{name}/{i}": x
        for i, fit in enumerate(fitted.fits)
        for name, x in zip(fit._fields, fit, strict=True)
    }
    model.unknown_check = parts | {
        "scales": fitted.scales,
        "threshold": threshold,
        "signature": signature(model),
    }


def unknown_test(model: Classifier) -> Callable[[Tensor], list]:
    """From `forward_features`' result to a bool a photo; to None if the model has no check, or has changed."""
    if not matches_weights(check := model.unknown_check, model):
        return lambda features: [None] * len(features)
    fits = [
        CosineFit(*(check[f"{name}/{i}"] for name in CosineFit._fields)) for i in range(len(check["scales"]))
    ]

    def is_unknown(features: Tensor) -> list[bool]:
        inputs = [x.detach().float().cpu() for x in model.classifier_inputs(features)]
        return (best_cosine(fits, check["scales"], inputs) < check["threshold"]).tolist()

    return is_unknown

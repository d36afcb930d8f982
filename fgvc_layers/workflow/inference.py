"""Running a saved model over photos, for prediction, evaluation and explanation alike."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fgvc_layers.models import Classifier, load
from fgvc_layers.models.classifier import unwrap
from fgvc_layers.models.probe import evaluating
from fgvc_layers.training import PredictStep
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.loaders import Normalise, Photos, make_loader, read_ahead
from fgvc_layers.workflow.precision import choose_attention, prediction_dtype
from fgvc_layers.workflow.progress import progress

ModelOrFolder = nn.Module | StrPath

_CPU_BATCH, _GPU_BATCH = 8, 32  # a larger batch leaves a CPU's cache


def open_model(source: ModelOrFolder, precision: str = "no") -> Classifier:
    """A model as it is, where it is; or a saved folder's, on the GPU if there is one."""
    if isinstance(source, nn.Module):
        return unwrap(source)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = load(source).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    choose_attention(model, prediction_dtype(precision, device))
    return model


def open_classifier(source: ModelOrFolder, precision: str = "no") -> Classifier:
    model = open_model(source, precision)
    if model.num_classes == 0:
        raise ValueError("this model gives features and no classes (num_classes=0); use a trained classifier")
    return model


def class_names(model: Classifier) -> list[str]:
    return list(model.pretrained_cfg.get("label_names") or map(str, range(model.num_classes)))


def batched_features(
    model: Classifier, paths: Sequence[Path], batch_size: int | None, compile: bool, precision: str
) -> Iterator[Tensor]:
    """Each batch of photos' `forward_features`, in the model's dtype and on its device.

    The model stays in eval mode between batches. Its head is left to the caller, outside autocast:
    bf16 logits would tie, and move probabilities by several points.
    """
    weight = next(model.parameters())
    if batch_size is None:
        batch_size = _CPU_BATCH if weight.is_cpu else _GPU_BATCH
    loader, normalise = make_loader(Photos(model, paths), batch_size, weight.device), Normalise(model)
    batches, network = loader if loader.num_workers else read_ahead(loader), FeatureExtractor(model)
    step = PredictStep(network, compile=compile, autocast_dtype=prediction_dtype(precision, weight.device))
    with evaluating(network):
        for images, _ in progress(batches, "predicting", total=len(loader)):
            yield step(normalise(images)).to(weight.dtype)


class FeatureExtractor(nn.Module):
    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_features(images)


def recalls(guesses: Tensor, targets: Tensor) -> Tensor:
    """Each class's top-1 in per cent; NaN for one without photos."""
    return 100 * targets.bincount((guesses == targets).double()) / targets.bincount()

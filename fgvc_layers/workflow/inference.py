"""Running a saved model over photos, for prediction, evaluation and explanation alike."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fgvc_layers.models import Classifier, load
from fgvc_layers.models.probe import evaluating
from fgvc_layers.training import PredictStep
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.loaders import Normalise, Photos, make_loader
from fgvc_layers.workflow.precision import prediction_dtype
from fgvc_layers.workflow.progress import progress

ModelOrFolder = nn.Module | StrPath


def open_model(source: ModelOrFolder) -> Classifier:
    """A model as it is, where it is; or a saved folder's, on the GPU if there is one."""
    if isinstance(source, nn.Module):
        return Classifier.inside(source)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return load(source).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def open_classifier(source: ModelOrFolder) -> Classifier:
    model = open_model(source)
    if model.num_classes == 0:
        raise ValueError("this model gives features and no classes (num_classes=0); use a trained classifier")
    return model


def class_names(model: Classifier) -> list[str]:
    return list(model.pretrained_cfg.get("label_names") or map(str, range(model.num_classes)))


def batched_outputs(
    model: Classifier, read: Callable[[Tensor], Tensor], paths: Sequence[Path], batch_size: int, compile: bool
) -> Iterator[Tensor]:
    """`read(images)`, which runs `model`, for each batch of photos: float32, on the CPU."""
    device = next(model.parameters()).device
    loader, normalise = make_loader(Photos(model, paths), batch_size, device), Normalise(model)
    reader = _Reader(model, read)
    step = PredictStep(reader, compile=compile, autocast_dtype=prediction_dtype(device))
    with evaluating(reader):
        for images, _ in progress(loader, "predicting"):
            yield step(normalise(images)).float().cpu()


class _Reader(nn.Module):
    def __init__(self, model: Classifier, read: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.forward = model, lambda images: read(images)


def recalls(guesses: Tensor, targets: Tensor) -> Tensor:
    """Each class's top-1 in per cent; NaN for one without photos."""
    return 100 * targets.bincount((guesses == targets).double()) / targets.bincount()

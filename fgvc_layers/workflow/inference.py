"""Running a saved model over photos, for prediction, evaluation and explanation alike."""

from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fgvc_layers.models import Classifier, load
from fgvc_layers.models.probe import evaluating
from fgvc_layers.training import PredictStep
from fgvc_layers.workflow.batches import Normalise, Photos, make_loader
from fgvc_layers.workflow.photos import StrPath, progress_bar
from fgvc_layers.workflow.precision import prediction_dtype

ModelOrFolder = nn.Module | StrPath


def open_model(source: ModelOrFolder) -> Classifier:
    """A model as it is, where it is; or a saved folder's, on the GPU if there is one."""
    if isinstance(source, nn.Module):
        model = Classifier.inside(source)
    else:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        model = load(source).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if model.num_classes == 0:
        raise ValueError("this model gives features and no classes (num_classes=0); use a trained classifier")
    return model


def class_names(model: Classifier) -> list[str]:
    return list(model.pretrained_cfg.get("label_names") or map(str, range(model.num_classes)))


def batched_logits(
    model: Classifier, paths: Sequence[Path], batch_size: int, compile: bool, **forward_options: Hashable
) -> Iterator[Tensor]:
    """The model's output for each batch of photos, as float32 on the CPU."""
    device = next(model.parameters()).device
    loader, normalise = make_loader(Photos(model, paths), batch_size, device), Normalise(model)
    step = PredictStep(model, compile=compile, autocast_dtype=prediction_dtype(device))
    with evaluating(model):
        for images, _ in progress_bar(loader, "predicting"):
            yield step(normalise(images), **forward_options).float().cpu()

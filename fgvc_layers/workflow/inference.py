"""Running a model over photos, for every command."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fgvc_layers.models import Classifier, load
from fgvc_layers.models.classifier import unwrap
from fgvc_layers.models.probe import evaluating
from fgvc_layers.training import PredictStep
from fgvc_layers.workflow.data.files import Photo, StrPath
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.loaders import Normalise, Photos, make_loader, read_ahead
from fgvc_layers.workflow.precision import AUTOCAST_DTYPES, choose_attention, prediction_dtype
from fgvc_layers.workflow.progress import progress

ModelOrFolder = nn.Module | StrPath

_FAULTS = {dtype: f"in the precision {name}; try --precision no" for name, dtype in AUTOCAST_DTYPES.items()}
_FAULTS[None] = "at its weights' own precision; they may be damaged"
_CPU_BATCH, _GPU_BATCH = 8, 32  # a larger batch leaves a CPU's cache


def open_model(source: ModelOrFolder, precision: str = "no", classifies: bool = True) -> Classifier:
    """A model as it is, where it is; or a saved folder's, on the GPU if there is one."""
    if isinstance(source, nn.Module):
        model = unwrap(source)
    else:
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        model = load(source).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        choose_attention(model.backbone.net, prediction_dtype(precision, device))
    if classifies and model.num_classes == 0:
        raise ValueError("this model gives features and no classes (num_classes=0); use a trained classifier")
    return model


def class_names(model: Classifier) -> list[str]:
    return list(model.pretrained_cfg.get("label_names") or map(str, range(model.num_classes)))


def feature_batches(model: Classifier, photos: Fingerprints) -> Iterator[Tensor]:
    """Features that have been taken, on the model's device, a thousand photos' at a time."""
    return (x.to(next(model.parameters())) for x in torch.from_numpy(photos.features).split(1024))


@dataclass
class FeatureReader:
    """Iterates over batches of the photos' indices and `forward_features`, with the model in eval mode.

    The model's head is left to the caller, outside autocast: bf16 logits would tie.

    Args:
        on_skip: Gets the reason for each photo that cannot be read. Without it, or if none can, that raises.
    """

    model: Classifier
    photos: Sequence[Photo]
    precision: str
    batch_size: int | None = None
    compile: bool = False
    on_skip: Callable[[str], object] | None = None
    workers: int | None = None
    label: str = "predicting"

    def __post_init__(self) -> None:
        device = next(self.model.parameters()).device
        usual = _CPU_BATCH if device.type == "cpu" else _GPU_BATCH
        self.size = usual if self.batch_size is None else self.batch_size
        self._loader = make_loader(Photos(self.model, self.photos), self.size, device, self.workers)
        self.dtype = prediction_dtype(self.precision, device)
        self._step = PredictStep(self.model, compile=self.compile, autocast_dtype=self.dtype)

    def __iter__(self) -> Iterator[tuple[list[int], Tensor]]:
        loader, normalise, start, skipped = self._loader, Normalise(self.model), 0, 0
        batches = loader if loader.num_workers else read_ahead(loader)
        with evaluating(self.model):
            for images, errors in progress(batches, self.label, len(loader)):
                for error in filter(None, errors):
                    if (skipped := skipped + 1) == len(self.photos) or self.on_skip is None:
                        raise ValueError(error)
                    self.on_skip(f"skipped a photo: {error}")
                if read := [row for row, error in enumerate(errors) if not error]:
                    features = self._step(normalise(images), method="forward_features")[read]
                    if not (features := features.to(normalise.dtype)).isfinite().all():
                        raise FloatingPointError(f"the features are non-finite {_FAULTS[self.dtype]}")
                    yield [start + row for row in read], features
                start += len(errors)

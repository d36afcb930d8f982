"""Naming what photos show."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fgvc_layers.layers.checks import check_count
from fgvc_layers.models import Classifier
from fgvc_layers.models.saving import matches_weights
from fgvc_layers.training.cosine_fit import CosineFit, likeness
from fgvc_layers.workflow.data.files import Photo, StrPath, find_photos
from fgvc_layers.workflow.data.tables import write_table
from fgvc_layers.workflow.inference import FeatureReader, ModelOrFolder, class_names, open_model
from fgvc_layers.workflow.outputs import check_output
from fgvc_layers.workflow.progress import log


@dataclass(frozen=True)
class Prediction:
    """A photo's likeliest class.

    Attributes:
        path: None for a photo in memory.
        top: The likeliest (label, probability) pairs, that one first.
        unknown: Whether the photo is unlike every class; None for a model that cannot tell.
        index: The photo's position among those given, skipped ones included.
    """

    path: Path | None
    label: str
    probability: float
    top: list[tuple[str, float]]
    unknown: bool | None
    index: int


def predict(model: ModelOrFolder, photos: Photo | Iterable[Photo], **options: Any) -> list[Prediction]:
    """Classify photos with a model or a saved folder. See `predict_each`."""
    return list(predict_each(model, photos, **options))


def predict_each(
    model: ModelOrFolder,
    photos: Photo | Iterable[Photo],
    *,
    top_k: int = 5,
    csv: StrPath | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    compile: bool = False,
    precision: str = "auto",
    on_skip: Callable[[str], object] | None = log.warning,
) -> Iterator[Prediction]:
    """Yield each photo's prediction as it is made.

    Args:
        photos: Paths of photos or folders, PIL images, encoded bytes, or uint8 arrays (H, W, 3).
        csv: A file for `path`, `label`, `probability` and `unknown`, written once the last is yielded.
        precision: The backbone's: "bf16", "fp16", or "no" for float32. "auto" is bf16 where it is faster.
        on_skip: Gets the reason for each unreadable photo among several. None raises instead.
    """
    check_count("top_k", top_k)
    check_output(csv, overwrite)
    found, classifier = find_photos(photos), open_model(model, precision)
    names, table = class_names(classifier), []
    can_judge = matches_weights(classifier.unknown_check, classifier)
    for rows, features in FeatureReader(classifier, found, precision, batch_size, compile, on_skip):
        best = classifier.forward_head(features).detach().float().softmax(1).topk(min(top_k, len(names)))
        unknown = _is_unknown(classifier, features) if can_judge else [None] * len(rows)
        for i, (chances, numbers) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            path = photo if isinstance(photo := found[rows[i]], Path) else None
            top = [(names[number], chance) for number, chance in zip(numbers, chances, strict=True)]
            table += [(path, *top[0], unknown[i])] if csv else []
            yield Prediction(path, *top[0], top, unknown[i], rows[i])
    if csv:
        write_table(csv, ("path", "label", "probability", "unknown"), table, overwrite)


def _is_unknown(model: Classifier, features: Tensor) -> list[Any]:
    """Whether each photo's `likeness` is below that of nearly all photos of known classes."""
    check, inputs = model.unknown_check, [x.detach().float().cpu() for x in model.classifier_inputs(features)]
    fits = [CosineFit(*(check[f"{name}/{i}"] for name in CosineFit._fields)) for i in range(len(inputs))]
    return (likeness(fits, check["scales"], inputs) < check["threshold"]).tolist()

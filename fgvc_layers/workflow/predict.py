"""Naming what photos show."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fgvc_layers.layers.checks import check_count
from fgvc_layers.workflow.data.files import Photo, StrPath, find_photos
from fgvc_layers.workflow.data.tables import write_table
from fgvc_layers.workflow.inference import (
    FeatureReader,
    ModelOrFolder,
    OnSkip,
    class_names,
    open_model,
    warn_of_skipped,
)
from fgvc_layers.workflow.outputs import check_output
from fgvc_layers.workflow.unknown import unknown_test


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
    on_skip: OnSkip | None = warn_of_skipped,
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
    names, is_unknown, table = class_names(classifier), unknown_test(classifier), []
    for rows, features in FeatureReader(classifier, found, precision, batch_size, compile, on_skip):
        chances, numbers = (
            classifier.forward_head(features).detach().float().softmax(1).topk(min(top_k, len(names)))
        )
        for row, likeliest, probabilities, unknown in zip(
            rows, numbers.tolist(), chances.tolist(), is_unknown(features), strict=True
        ):
            path = photo if isinstance(photo := found[row], Path) else None
            top = [(names[i], chance) for i, chance in zip(likeliest, probabilities, strict=True)]
            table += [(path, *top[0], unknown)] if csv else []
            yield Prediction(path, *top[0], top, unknown, row)
    if csv:
        write_table(csv, ("path", "label", "probability", "unknown"), table, overwrite)

"""Naming what photos show."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from fgvc_layers.layers.checks import check_count
from fgvc_layers.workflow.data.files import StrPath, find_photos
from fgvc_layers.workflow.data.fingerprints import check_readable
from fgvc_layers.workflow.data.tables import writing_table
from fgvc_layers.workflow.inference import ModelOrFolder, batched_features, class_names, open_classifier
from fgvc_layers.workflow.outputs import check_output


@dataclass(frozen=True)
class Prediction:
    """A photo's likeliest class, and `top`: the likeliest (label, probability) pairs, that one first."""

    path: Path
    label: str
    probability: float
    top: list[tuple[str, float]]


def predict(model: ModelOrFolder, photos: StrPath | Iterable[StrPath], **options: Any) -> list[Prediction]:
    """Classify photos, and folders of them, with a model or a saved folder. See `predict_each`."""
    return list(predict_each(model, photos, **options))


def predict_each(
    model: ModelOrFolder,
    photos: StrPath | Iterable[StrPath],
    *,
    top_k: int = 5,
    csv: StrPath | None = None,
    batch_size: int | None = None,
    compile: bool = False,
    precision: str = "auto",
) -> Iterator[Prediction]:
    """Yield each photo's prediction as it is made, and keep none.

    Args:
        csv: A file for `path`, `label` and `probability`, which is there once the last is yielded.
        precision: The backbone's: "bf16", "fp16", or "no" for float32. "auto" is bf16 where it is faster.
    """
    check_count("top_k", top_k)
    if csv:
        check_output(Path(csv))
    paths = find_photos(photos)
    classifier = open_classifier(model, precision)
    check_readable(paths)
    names, remaining = class_names(classifier), iter(paths)
    table = csv and writing_table(Path(csv), ("path", "label", "probability"), chain(names, map(str, paths)))
    with table or nullcontext(lambda *_: None) as write_row:
        for features in batched_features(classifier, paths, batch_size, compile, precision):
            logits = classifier.forward_head(features).detach().float().cpu()
            probabilities, numbers = logits.softmax(1).topk(min(top_k, len(names)))
            for row, chances in zip(numbers.tolist(), probabilities.tolist(), strict=True):
                path = next(remaining)
                top = [(names[i], chance) for i, chance in zip(row, chances, strict=True)]
                write_row(path, *top[0])
                yield Prediction(path, *top[0], top)

"""Naming what photos show."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fgvc_layers.functional.checks import check_count
from fgvc_layers.workflow.inference import ModelOrFolder, batched_logits, class_names, open_model
from fgvc_layers.workflow.photos import StrPath, check_photos, find_photos


@dataclass(frozen=True)
class Prediction:
    """A photo's likeliest class, and `top`: the likeliest (label, probability) pairs, that one first."""

    path: Path
    label: str
    probability: float
    top: list[tuple[str, float]]


def predict(
    model: ModelOrFolder,
    photos: StrPath | Iterable[StrPath],
    *,
    top_k: int = 5,
    batch_size: int = 32,
    compile: bool = False,
) -> list[Prediction]:
    """Classify photos, and folders of them, with a model or a saved folder."""
    check_count("top_k", top_k)
    paths = find_photos(photos)
    classifier = open_model(model)
    check_photos(paths)
    names = class_names(classifier)
    tops = []
    for logits in batched_logits(classifier, paths, batch_size, compile):
        probabilities, numbers = logits.softmax(1).topk(min(top_k, len(names)))
        for row, chances in zip(numbers.tolist(), probabilities.tolist(), strict=True):
            tops.append([(names[number], chance) for number, chance in zip(row, chances, strict=True)])
    return [Prediction(path, *top[0], top) for path, top in zip(paths, tops, strict=True)]

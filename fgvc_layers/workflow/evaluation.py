"""Measuring a model on labelled photos."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fgvc_layers.functional.checks import check_choice
from fgvc_layers.models import PMG
from fgvc_layers.workflow.inference import ModelOrFolder, batched_logits, class_names, open_model
from fgvc_layers.workflow.layouts import Sample, read_dataset
from fgvc_layers.workflow.photos import StrPath, check_photos
from fgvc_layers.workflow.run_folder import photos_trained_on

_CONFUSED_PAIRS = 10


@dataclass(frozen=True)
class Evaluation:
    """Accuracies in per cent.

    Attributes:
        split: Which photos were used.
        mean_per_class: Top-1 averaged over the classes that have photos.
        heads: For PMG, each head's top-1.
        confused: The commonest mistakes, as (true class, predicted class, photos).
    """

    split: str
    photos: int
    top1: float
    top5: float
    mean_per_class: float
    heads: dict[str, float]
    confused: list[tuple[str, str, int]]


def evaluate(
    model: ModelOrFolder, data: StrPath, *, split: str = "auto", batch_size: int = 32, compile: bool = False
) -> Evaluation:
    """Evaluate a model or a saved folder on a data folder, matching classes by name.

    Args:
        split: "train", "val", "test" or "all". "auto" takes "test", else "val", else the photos
            that the run in the folder `model` was not trained on.
    """
    classifier = open_model(model)
    trained_on = set() if isinstance(model, nn.Module) else photos_trained_on(Path(model))
    split, samples = _choose_photos(data, split, trained_on)
    names = class_names(classifier)
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(names)}
    if unknown := sorted({sample.label for sample in samples} - numbers.keys()):
        raise ValueError(
            f"{data} has {len(unknown)} class(es) that the model lacks, such as {unknown[:3]}; "
            f"name the folders as the model names its classes, such as {names[:3]}"
        )
    targets = torch.tensor([numbers[sample.label] for sample in samples])

    paths, heads = [sample.path for sample in samples], {}
    if isinstance(classifier, PMG):
        tops, head_guesses = [], []
        for logits in batched_logits(classifier, paths, batch_size, compile, step="all"):
            tops.append(_top5(classifier.combine_logits(logits)))
            head_guesses.append(logits.argmax(2))
        head_names = [*(f"stage {stage}" for stage in range(classifier.num_stages)), "concat"]
        heads = dict(zip(head_names, map(_per_cent, torch.cat(head_guesses, dim=1) == targets), strict=True))
    else:
        tops = [_top5(logits) for logits in batched_logits(classifier, paths, batch_size, compile)]

    top = torch.cat(tops)
    right = top[:, 0] == targets
    totals = targets.bincount()
    mistakes = Counter(zip(targets[~right].tolist(), top[~right, 0].tolist(), strict=True))
    return Evaluation(
        split=split,
        photos=len(samples),
        top1=_per_cent(right),
        top5=_per_cent((top == targets[:, None]).any(1)),
        mean_per_class=_per_cent((targets.bincount(right.double()) / totals)[totals > 0]),
        heads=heads,
        confused=[(names[a], names[b], count) for (a, b), count in mistakes.most_common(_CONFUSED_PAIRS)],
    )


def _choose_photos(data: StrPath, split: str, trained_on: set[str]) -> tuple[str, list[Sample]]:
    splits = read_dataset(data)
    splits["all"] = [sample for samples in splits.values() for sample in samples]
    check_choice(f"split, for {data},", split, ("auto", *splits))
    chosen = next(name for name in ("test", "val", "all") if name in splits) if split == "auto" else split
    samples = splits[chosen]
    digests = check_photos([sample.path for sample in samples])
    if (split, chosen) != ("auto", "all"):
        return chosen, samples
    unseen = [sample for sample, digest in zip(samples, digests, strict=True) if digest not in trained_on]
    if not unseen:
        return "train", samples
    return "held-out" if len(unseen) < len(samples) else "all", unseen


def _top5(logits: Tensor) -> Tensor:
    return logits.topk(min(5, logits.shape[1])).indices


def _per_cent(shares: Tensor) -> float:
    return 100 * shares.double().mean().item()

"""Measuring a model on labelled photos."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.workflow.data.datasets import Dataset, open_dataset
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.fingerprints import Fingerprints, check_photos, check_readable
from fgvc_layers.workflow.data.samples import Sample, match_classes
from fgvc_layers.workflow.data.tables import writing_table
from fgvc_layers.workflow.data.twins import number_groups
from fgvc_layers.workflow.inference import (
    ModelOrFolder,
    batched_features,
    class_names,
    open_classifier,
    recalls,
)
from fgvc_layers.workflow.outputs import check_output
from fgvc_layers.workflow.train.checkpoint import photos_trained_on

_log = logging.getLogger(__name__)

_CONFUSED_PAIRS = 10


@dataclass(frozen=True)
class Evaluation:
    """Accuracies in per cent.

    Attributes:
        split: Which photos were used.
        mean_per_class: Top-1 averaged over the classes that have photos.
        left_out: How many photos were not scored, since the model was trained on them or their twins.
        heads: The top-1 of each of the model's `named_logits`.
        classes: Each class's number of `photos`, and its `recall`.
        confused: The commonest mistakes, as (true class, predicted class, photos).
    """

    split: str
    photos: int
    top1: float
    top5: float
    mean_per_class: float
    heads: dict[str, float]
    confused: list[tuple[str, str, int]]
    classes: dict[str, dict[str, float]]
    left_out: int


def evaluate(
    model: ModelOrFolder,
    data: StrPath,
    *,
    split: str = "auto",
    csv: StrPath | None = None,
    batch_size: int | None = None,
    compile: bool = False,
    precision: str = "auto",
) -> Evaluation:
    """Evaluate a model or a saved folder on a data folder or a CSV, matching classes by name.

    Args:
        split: "auto" takes "test", else "val", else every photo. From those it leaves out what the
            model was trained on, and all that belongs with it. "train" and "all" are scored whole.
        csv: A file for each photo's `path`, `label`, `predicted` and `probability`, surest mistakes first.
    """
    if csv:
        check_output(Path(csv))
    classifier, dataset = open_classifier(model, precision), open_dataset(data)
    split, samples, left_out = _choose_photos(dataset, split, photos_trained_on(classifier.folder))
    names, labels = class_names(classifier), {sample.label for sample in samples}
    numbers, matches = {name: number for number, name in enumerate(names)}, match_classes(labels, names)
    if unknown := sorted(labels - matches.keys()):
        raise ValueError(
            f"{data} has {len(unknown)} class(es) that the model lacks, such as {unknown[:3]}; "
            f"name them as the model names its classes, such as {names[:3]}"
        )
    targets = torch.tensor([numbers[matches[sample.label]] for sample in samples])

    paths, batches = [sample.path for sample in samples], []
    with torch.no_grad():
        for features in batched_features(classifier, paths, batch_size, compile, precision):
            heads = classifier.named_logits(features)
            logits = torch.stack([classifier.forward_head(features), *heads.values()], dim=1).float().cpu()
            batches.append((*logits[:, 0].softmax(1).topk(min(5, len(names))), logits[:, 1:].argmax(2)))
    chances, top, head_guesses = map(torch.cat, zip(*batches, strict=True))

    guesses, recall = top[:, 0], recalls(top[:, 0], targets)
    right = guesses == targets
    if csv:
        with writing_table(
            Path(csv), ("path", "label", "predicted", "probability"), [*names, *map(str, paths)]
        ) as write_row:
            for row in torch.where(right, chances[:, 0], -chances[:, 0]).argsort(stable=True).tolist():
                write_row(paths[row], names[targets[row]], names[guesses[row]], chances[row, 0].item())
    mistakes = Counter(zip(targets[~right].tolist(), guesses[~right].tolist(), strict=True))
    counts = enumerate(targets.bincount().tolist())
    return Evaluation(
        split=split,
        photos=len(samples),
        top1=_per_cent(right),
        top5=_per_cent((top == targets[:, None]).any(1)),
        mean_per_class=recall.nanmean().item(),
        heads=dict(zip(heads, map(_per_cent, targets == head_guesses.T), strict=True)),
        confused=[(names[a], names[b], count) for (a, b), count in mistakes.most_common(_CONFUSED_PAIRS)],
        classes={names[i]: {"photos": count, "recall": recall[i].item()} for i, count in counts if count},
        left_out=left_out,
    )


def _choose_photos(dataset: Dataset, split: str, trained_on: Fingerprints) -> tuple[str, list[Sample], int]:
    """The split's name, its photos to score, and the number left out."""
    splits = {**dataset.splits, "all": [sample for samples in dataset.splits.values() for sample in samples]}
    check_choice("split, for this data,", split, ("auto", *splits))
    held_out: list[str] = [name for name in ("test", "val") if name in splits]
    candidates = [split] if split != "auto" else held_out or ["all"]
    known = trained_on
    for name in candidates:
        samples = splits[name]
        if split in ("train", "all") or (dataset.is_published and name != "all"):
            check_readable([sample.path for sample in samples])
            return name, samples, 0
        # The training split links its groups, and has the looks of photos that the run does not remember.
        links = [] if name == "all" else splits.get("train", [])
        both = samples + links
        photos = check_photos([sample.path for sample in both], [sample.label for sample in both], known)
        known += photos
        groups = number_groups(photos + trained_on, [sample.group for sample in both])
        is_seen = np.isin(groups[: len(samples)], groups[len(samples) :])
        fresh = [sample for sample, seen in zip(samples, is_seen, strict=True) if not seen]
        if name == "all" and not fresh:
            _log.warning(
                "the model was trained on all of these photos or their twins, so the score flatters it"
            )
            return "train", samples, 0
        if is_seen.any():
            _log.warning(
                f"leaving out {is_seen.sum()} of {len(samples)} photos ({name}), such as "
                f"{samples[is_seen.argmax()].path}: they are training photos, their copies or twins, or of "
                "their groups"
            )
        if fresh:
            return "held-out" if name == "all" and is_seen.any() else name, fresh, int(is_seen.sum())
    raise ValueError(
        f"every photo of the {name} split is a twin of a training photo; --split all scores them anyway"
    )


def _per_cent(shares: Tensor) -> float:
    return 100 * shares.double().mean().item()

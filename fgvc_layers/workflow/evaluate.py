"""Measuring a model on labelled photos."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.models import Classifier
from fgvc_layers.workflow.data.datasets import Dataset, open_dataset
from fgvc_layers.workflow.data.duplicates import join_named, number_duplicates
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.fingerprints import Fingerprints, check_photos
from fgvc_layers.workflow.data.samples import match_classes
from fgvc_layers.workflow.data.tables import write_table
from fgvc_layers.workflow.inference import FeatureReader, ModelOrFolder, class_names, open_model
from fgvc_layers.workflow.outputs import check_output
from fgvc_layers.workflow.progress import log
from fgvc_layers.workflow.scores import accuracy, number_groups
from fgvc_layers.workflow.train.folder import photos_trained_on, stored_features


@dataclass(frozen=True)
class Evaluation:
    """Accuracies in per cent.

    Attributes:
        split: Which photos were used.
        groups: How many independent groups they form: a burst, or a group that the data names, is one.
        mean_per_class, precision, f1: Averaged over the classes that have photos.
        heads: The top-1 of each of the model's `named_logits`.
        intervals: The 95% interval of "top1", "top5", "mean_per_class" and each head.
        confused: The ten commonest mistakes, as (true class, predicted class, photos).
        classes: Each class's `photos`, `recall`, its interval from `low` to `high`, `precision` and `f1`.
        left_out: How many photos were not scored, since they copy a training photo or share its group.
    """

    split: str
    photos: int
    groups: int
    top1: float
    top5: float
    mean_per_class: float
    precision: float
    f1: float
    heads: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    confused: list[tuple[str, str, int]]
    classes: dict[str, dict[str, float]]
    left_out: int


@torch.no_grad()
def evaluate(
    model: ModelOrFolder,
    data: StrPath,
    *,
    split: str = "auto",
    columns: Mapping[str, str] | None = None,
    csv: StrPath | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    compile: bool = False,
    precision: str = "auto",
) -> Evaluation:
    """Evaluate a model or a saved folder on a data folder or a CSV, matching classes by name.

    Args:
        split: "auto" takes "test", else "val", else every photo. From those it leaves out copies of
            training photos, and photos of their groups. "train" and "all" are scored whole.
        csv: A file for each photo's `path`, `label`, `predicted` and `probability`, surest mistakes first.
    """
    check_output(csv, overwrite)
    classifier, dataset = open_model(model, precision), open_dataset(data, columns=columns)
    split, photos, left_out = _choose_photos(dataset, split, classifier)
    names = class_names(classifier)
    matches = match_classes(set(photos.labels), names)
    if missing := sorted(set(photos.labels) - matches.keys()):
        raise ValueError(f"the model lacks classes such as {missing[:3]}; it names its own like {names[:3]}")
    batches = []
    for _, features in FeatureReader(classifier, photos.paths.tolist(), precision, batch_size, compile):
        heads = classifier.named_logits(features)
        logits = torch.stack([classifier.forward_head(features), *heads.values()], dim=1).float().cpu()
        best = logits[:, 0].softmax(1).topk(min(5, len(names)))
        batches.append((features.float().cpu(), *best, logits[:, 1:].argmax(2)))
    features, chances, top, head_guesses = map(torch.cat, zip(*batches, strict=True))
    photos = replace(photos.renamed(matches), features=features.numpy())
    targets, groups, guesses = photos.targets(names), number_groups(photos), top[:, 0]
    right = guesses == targets
    if csv:
        order = torch.where(right, chances[:, 0], -chances[:, 0]).argsort(stable=True).tolist()
        rows = [(photos.paths[i], photos.labels[i], names[guesses[i]], chances[i, 0].item()) for i in order]
        write_table(csv, ("path", "label", "predicted", "probability"), rows, overwrite)

    classes = {}
    for number in targets.unique().tolist():
        recall, low, high = accuracy(right[targets == number], groups[targets == number])
        count, guessed = int((targets == number).sum()), int((guesses == number).sum())
        classes[names[number]] = row = {"photos": count, "recall": recall, "low": low, "high": high}
        row.update(precision=recall * count / max(guessed, 1), f1=2 * recall * count / (count + guessed))
    scores = {"top1": accuracy(right, groups), "top5": accuracy((top == targets[:, None]).any(1), groups)}
    scores["mean_per_class"] = accuracy(right, groups, targets)
    of_heads = {name: accuracy(head_guesses[:, i] == targets, groups) for i, name in enumerate(heads)}
    mistakes = Counter(zip(targets[~right].tolist(), guesses[~right].tolist(), strict=True))
    return Evaluation(
        split=split,
        photos=len(photos),
        groups=len(groups.unique()),
        **{name: score[0] for name, score in scores.items()},
        **{name: float(np.mean([row[name] for row in classes.values()])) for name in ("precision", "f1")},
        heads={name: score[0] for name, score in of_heads.items()},
        intervals={name: score[1:] for name, score in (scores | of_heads).items()},
        confused=[(names[a], names[b], count) for (a, b), count in mistakes.most_common(10)],
        classes=classes,
        left_out=left_out,
    )


def _choose_photos(dataset: Dataset, split: str, model: Classifier) -> tuple[str, Fingerprints, int]:
    """The split's name, its photos to score, and the number left out."""
    splits = {**dataset.splits, "all": [sample for samples in dataset.splits.values() for sample in samples]}
    check_choice("split, for this data,", split, ("auto", *splits))
    held_out: list[str] = [name for name in ("test", "val") if name in splits]
    trained_on = photos_trained_on(model.folder)
    if any(sample.group for sample in splits["all"]):
        trained_on += stored_features(model.folder, model)[0]  # these have their groups' names
    for name in [split] if split != "auto" else held_out or ["all"]:
        if split in ("train", "all") or (dataset.is_published and name != "all"):
            return name, check_photos(splits[name], trained_on), 0
        count, training = len(splits[name]), [] if name == "all" else splits.get("train", [])
        both = check_photos(splits[name] + training, trained_on)
        groups = join_named(number_duplicates(both, trained_on)[0], [*both.groups, *trained_on.groups])
        photos, is_seen = both[:count], np.isin(groups[:count], groups[count:])
        if name == "all" and is_seen.all():
            log.warning("the model was trained on all these photos or their groups, so it scores too high")
            return "train", photos, 0
        if left_out := int(is_seen.sum()):
            example = f"such as {photos.paths[is_seen][0]}: they copy a training photo or share its group"
            log.warning(f"leaving out {left_out} of {count} photos ({name}), {example}")
        if left_out < count:
            return "held-out" if name == "all" and left_out else name, photos[~is_seen], left_out
    raise ValueError(f"every photo of the {name} split duplicates a training photo; --split all scores them")

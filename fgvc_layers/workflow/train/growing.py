"""Starting from an earlier model: which of its classes and photos a new run inherits."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fgvc_layers.models import Classifier
from fgvc_layers.workflow.data.duplicates import number_duplicates
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.samples import in_class_order, match_classes
from fgvc_layers.workflow.progress import log
from fgvc_layers.workflow.train.folder import photos_trained_on, stored_features

_ASSUMED_PHOTOS = 3  # of each class, where a model does not record its photos' labels


@dataclass(frozen=True)
class Inheritance:
    """What the new data lack of what the model knows.

    Attributes:
        classes: The new data's and the earlier ones together.
        train, val: The earlier photos that are not in the new data, with their stored features.
        lacking: Classes with most of their photos absent, which fine-tuning would erase.
        kept: Those of them with no stored features either, whose weights must stay as they are.
        share: The weight of a new fit against the model's, which knows photos that it cannot be given.
        is_tuned: Whether the backbone has trained on the earlier photos.
    """

    classes: list[str]
    train: Fingerprints
    val: Fingerprints
    lacking: list[str]
    kept: set[str]
    share: float
    is_tuned: bool


def inherit(model: Classifier, folder: Path | None, photos: Fingerprints, forget: bool) -> Inheritance:
    """What new `photos` inherit from `model`, which came from `folder`."""
    before, earlier = model.pretrained_cfg.get("label_names") or [], photos_trained_on(folder)
    *stored, is_tuned = stored_features(folder, model)
    counts = Counter(photos.labels)
    as_new = match_classes(set(before), list(counts))
    names = [as_new.get(name, name) for name in before]

    def absent(table: Fingerprints) -> Fingerprints:
        """Its photos that the new data lack under any label, with today's spelling of their classes."""
        copies = number_duplicates(photos, table)[0] if len(table) else np.zeros(0)
        table = table.renamed(match_classes(set(table.labels), names))
        return table[~np.isin(copies[len(photos) :], copies[: len(photos)])]

    missing, unlabelled = Counter(absent(earlier).labels), earlier[earlier.labels == ""]
    if not len(unlabelled) or len(absent(unlabelled)):
        recorded = match_classes(set(earlier.labels), names).values()
        missing.update(dict.fromkeys(set(names).difference(recorded), _ASSUMED_PHOTOS))
    lacking = [name for name in names if missing[name] > counts[name] and not forget]
    # So a class whose photos have all been given other labels is no class any more.
    classes = {*counts, *lacking}
    train, val = (table[[label in classes for label in table.labels]] for table in map(absent, stored))
    kept, share = set(lacking).difference(train.labels), 1.0
    if kept and counts.keys() == set(names):  # two classifiers of the same classes can be averaged
        kept, share = set(), len(photos) / (len(photos) + sum(missing[name] for name in kept))
    if kept >= counts.keys():
        raise ValueError("the model knows these classes from more photos, and stores none; add those photos")
    if kept:
        risk = "may lose photos to new look-alikes, which the score will not show; add their photos"
        log.warning(f"{len(kept)} class(es) with no stored features, such as {min(kept)!r}, {risk}")
    return Inheritance(in_class_order(classes), train, val, lacking, kept, share, is_tuned)


def set_classes(model: Classifier, classes: list[str]) -> None:
    """Give the model `classes`, keeping its weights for those that it has."""
    before = list(model.pretrained_cfg.get("label_names") or [])
    numbers, matches = {name: i for i, name in enumerate(before)}, match_classes(set(classes), before)
    if model.num_classes != len(classes) or before not in ([], classes):
        old = model.classifiers()
        rows = {i: numbers[matches[name]] for i, name in enumerate(classes) if name in matches}
        model.reset_classifier(len(classes))
        for name, layer in model.classifiers().items() if rows else ():
            for new, kept in zip(layer.parameters(), old[name].parameters(), strict=True):
                new.data[list(rows)] = kept.data[list(rows.values())]
    model.pretrained_cfg["label_names"] = list(classes)

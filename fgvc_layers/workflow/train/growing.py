"""Starting from an earlier model: which of its classes and photos a new run inherits."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fgvc_layers.models import Classifier
from fgvc_layers.workflow.data.duplicates import number_duplicates
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.samples import in_class_order, match_classes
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
        is_tuned: Whether the backbone has trained on the earlier photos.
    """

    classes: list[str]
    train: Fingerprints
    val: Fingerprints
    lacking: list[str]
    kept: list[str]
    is_tuned: bool

    def explanation(self) -> str:
        kept = f"{len(self.kept)} have no stored features either, and may lose photos to new look-alikes. "
        return (
            f"stopping at the frozen fit: fine-tuning would erase {len(self.lacking)} class(es) whose photos "
            f"the data lack, such as {self.lacking[0]!r}. {kept * bool(self.kept)}Add them, or pass --forget"
        )


def inherit(model: Classifier, folder: Path | None, photos: Fingerprints, forget: bool) -> Inheritance:
    """What new `photos` inherit from `model`, which came from `folder`."""
    before, earlier = model.pretrained_cfg.get("label_names") or [], photos_trained_on(folder)
    *stored, is_tuned = stored_features(folder, model)
    counts = Counter(photos.labels)
    as_new = match_classes(set(before), list(counts))
    names = [as_new.get(name, name) for name in before]

    def absent(table: Fingerprints) -> Fingerprints:
        """Its photos that the new data lack under any label, with today's spelling of their classes."""
        if not len(table):
            return table
        copies = number_duplicates(photos, table)[0]
        table = table.renamed(match_classes(set(table.labels), names))
        return table[~np.isin(copies[len(photos) :], copies[: len(photos)])]

    gone = absent(earlier)
    recorded = set(match_classes(set(earlier.labels), names).values())
    assumed = _ASSUMED_PHOTOS if len(gone) or not len(earlier) else 0
    missing = Counter(gone.labels) + Counter(dict.fromkeys(set(names) - recorded, assumed))
    # A class whose photos have all been given other labels is no class any more.
    classes = {*counts, *(name for name in names if missing[name] and not forget)}
    train, val = (table[np.isin(table.labels, list(classes))] for table in map(absent, stored))
    lacking = [name for name in names if name in classes and missing[name] > counts[name]]
    kept = sorted(set(lacking) - set(train.labels))
    return Inheritance(in_class_order(classes), train, val, lacking, kept, is_tuned)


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

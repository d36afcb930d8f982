"""Labelled photos from any layout, under one set of class names."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fgvc_layers.workflow.data.files import StrPath, report_skipped
from fgvc_layers.workflow.data.folders import read_folders
from fgvc_layers.workflow.data.published import read_published
from fgvc_layers.workflow.data.samples import Splits, in_class_order, match_classes, spelling_key
from fgvc_layers.workflow.data.tables import read_table, refuse_labels_beside


@dataclass(frozen=True)
class Dataset:
    """Photos under "train", "val" and "test", or under "all" where there are no splits."""

    splits: Splits
    classes: list[str]
    is_published: bool


def open_dataset(
    root: StrPath, classes: list[str] | None = None, columns: Mapping[str, str] | None = None
) -> Dataset:
    """The classes are the training split's, or a resumed run's `classes`. Photos of others are skipped."""
    root = Path(root)
    if not root.exists():
        raise FileNotFoundError(f"no such data folder or CSV: {root}")
    if columns and root.is_dir():
        raise ValueError(f"columns are for a table, got the folder {root}; pass the CSV itself")
    published = read_published(root)
    splits = published or (read_folders(root) if root.is_dir() else read_table(root, columns or {}))
    splits = {split: samples for split, samples in splits.items() if samples}
    if not (samples := [sample for split in splits.values() for sample in split]):
        raise ValueError(f"{root} lists no photos")
    if classes is None:
        # macOS spells an accent as two code points, and other systems as one.
        labels = {unicodedata.normalize("NFC", sample.label) for sample in splits.get("train", samples)}
        classes = in_class_order(labels)
        if root.is_dir() and not published:
            refuse_labels_beside(root, samples)
        if "train" in splits or len(splits) == 1:
            _refuse_two_spellings(classes, root)

    known = match_classes({sample.label for sample in samples}, classes)
    if new := sorted({s.label for s in splits.get("train") or splits.get("all", [])} - known.keys()):
        raise ValueError(f"{root} has classes that the run began without, such as {new[:3]}; use --init")
    kept = {}
    for split, samples in splits.items():
        strangers = [sample.path for sample in samples if sample.label not in known]
        report_skipped(strangers, f"photo(s) of the {split} split in no class of the training split")
        kept[split] = [s._replace(label=known[s.label]) for s in samples if s.label in known]
    return Dataset({split: samples for split, samples in kept.items() if samples}, classes, bool(published))


def _refuse_two_spellings(classes: list[str], root: Path) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if (other := first.setdefault(spelling_key(name), name)) != name:
            raise ValueError(f"{root} spells a class as both {other!r} and {name!r}; merge or rename them")

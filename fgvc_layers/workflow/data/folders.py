"""Class folders, with or without splits."""

from collections import defaultdict
from pathlib import Path

from fgvc_layers.workflow.data.files import Folder, report_skipped, scan
from fgvc_layers.workflow.data.samples import Sample, Splits, split_named_by
from fgvc_layers.workflow.progress import log

_ADVICE = "put each class's photos in a folder of its name, or give a CSV with the columns path and label"


def read_folders(path: Path) -> Splits:
    root = scan(path)
    filled = [folder for folder in root.folders if folder.all_photos()]
    named = {folder: split for folder in filled if (split := split_named_by(folder.path.name))}
    # "train" can be a class too, beside "bus" and "car": a split is one that holds folders.
    labelled = [folder for folder in named if any(below.all_photos() for below in folder.folders)]
    are_splits = len(set(named.values())) > 1 and 2 * len(named) >= len(filled)
    if not labelled and not are_splits:
        return _read_classes_that_hold_splits(root) or {"all": _read_classes(root)}
    if not are_splits and (others := [folder for folder in filled if folder not in named]):
        beside = f"beside {others[0].path.name!r}; pass that folder itself, or flatten its subfolders"
        raise ValueError(f"{labelled[0].path} could be a split or a class, {beside}")

    splits: Splits = {}
    for folder in filled:
        split = named.get(folder)
        if folder not in labelled and split != "train":
            report_skipped(folder.all_photos(), "photo(s) outside a split with class folders")
        elif split in splits:
            raise ValueError(f"there are two folders for the {split} split, such as {folder.path}; keep one")
        elif split:
            splits[split] = _read_classes(folder, allow_empty=split != "train")
    report_skipped(root.photos, "photo(s) outside any split")
    return splits


def _read_classes(folder: Folder, allow_empty: bool = False) -> list[Sample]:
    if not folder.folders:
        raise ValueError(f"{folder.path} has no class folders, and so no labels; {_ADVICE}")
    report_skipped(folder.photos, "photo(s) outside any class folder")
    samples = []
    for class_folder in folder.folders:
        photos, label = class_folder.all_photos(), class_folder.path.name
        if not photos and not allow_empty:
            raise ValueError(f"class folder {class_folder.path} is empty of photos; add some, or remove it")
        samples += [Sample(photo, label) for photo in photos]
    if nested := [below.path for class_folder in folder.folders for below in class_folder.folders]:
        log.warning(f"merging {len(nested)} subfolder(s) into the class above each, such as {nested[0]}")
    return samples


def _read_classes_that_hold_splits(root: Folder) -> Splits:
    """`Crow/train` and `Crow/test`; nothing, unless every class is laid out so."""
    splits: Splits = defaultdict(list)
    for class_folder in root.folders:
        names = [split_named_by(folder.path.name) for folder in class_folder.folders]
        if class_folder.photos or None in names or "train" not in names:
            return {}
        for folder, split in zip(class_folder.folders, names, strict=True):
            splits[str(split)] += [Sample(photo, class_folder.path.name) for photo in folder.all_photos()]
    report_skipped(root.photos if splits else [], "photo(s) outside any class folder")
    return dict(splits)

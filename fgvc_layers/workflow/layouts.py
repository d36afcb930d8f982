"""Reading labelled photos from class folders and from the four benchmark sets' own layouts."""

import logging
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from torchvision.datasets import FGVCAircraft, StanfordCars

from fgvc_layers.workflow.photos import StrPath, is_photo, photos_below, visible
from fgvc_layers.workflow.run_folder import RUN_FILE

_log = logging.getLogger(__name__)

_SPLIT_FOLDERS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_FOLDERS |= dict.fromkeys(("val", "valid", "validation"), "val")


class Sample(NamedTuple):
    """A photo and the name of its class. Names, unlike numbers, mean the same in every split."""

    path: Path
    label: str


Splits = dict[str, list[Sample]]


def read_dataset(root: StrPath) -> Splits:
    """List a data folder's photos under "train", "val" and "test", or "all" where it has no splits."""
    root = Path(root)
    if not root.is_dir():
        raise FileNotFoundError(f"no such data folder: {root}")
    if (root / "images.txt").is_file() and (root / "images").is_dir():
        splits = _read_index(root)
    elif (cars := _locate(root, "stanford_cars", marker="devkit")) is not None:
        splits = _read_cars(cars)
    elif (aircraft := _locate(root, "fgvc-aircraft-2013b", marker="data/variants.txt")) is not None:
        splits = {"train": _read_torchvision(FGVCAircraft, aircraft, "trainval")}
        splits["test"] = _read_torchvision(FGVCAircraft, aircraft, "test")
    else:
        splits = _read_folders(root)
    if not any(splits.values()):
        raise ValueError(f"{root} lists no photos")
    # macOS spells an accent as two code points, and other systems as one.
    return {
        split: [Sample(path, unicodedata.normalize("NFC", label)) for path, label in samples]
        for split, samples in splits.items()
        if samples
    }


def _subfolders(folder: Path) -> list[Path]:
    # A run that was written among the photos is no class.
    return [entry for entry in visible(folder) if entry.is_dir() and not (entry / RUN_FILE).exists()]


def _read_folders(root: Path) -> Splits:
    folders = _subfolders(root)
    # "train" can be a class too, beside "bus" and "car": a split is one that holds folders.
    named = [folder for folder in folders if folder.name.lower() in _SPLIT_FOLDERS and _subfolders(folder)]
    if not named:
        return {"all": _read_classes(root)}
    others = [folder for folder in folders if folder not in named and any(photos_below(folder))]
    if len(named) == 1 and any(other.name.lower() not in _SPLIT_FOLDERS for other in others):
        raise ValueError(
            f"{named[0]} could be a split or a class, beside {others[0].name!r}; "
            f"pass {named[0]} itself, or move its photos out of their subfolders"
        )
    for other in others:
        _log.warning("passing over %s, which is not a split with class folders", other)
    splits: Splits = {}
    for folder in named:
        split = _SPLIT_FOLDERS[folder.name.lower()]
        if split in splits:
            raise ValueError(
                f"{root} has two folders for the {split} split, one of them {folder.name!r}; keep one"
            )
        splits[split] = _read_classes(folder, allow_empty=split != "train")
    return splits


def _read_classes(folder: Path, allow_empty: bool = False) -> list[Sample]:
    classes = _subfolders(folder)
    if not classes:
        raise ValueError(f"{folder} has no class folders; put each class's photos in a folder of its name")
    if loose := [entry for entry in visible(folder) if is_photo(entry)]:
        _log.warning("passing over %d photo(s) outside any class folder, such as %s", len(loose), loose[0])
    samples = []
    for class_folder in classes:
        photos = list(photos_below(class_folder))
        if not photos and not allow_empty:
            raise ValueError(f"class folder {class_folder} is empty of photos; add some, or remove it")
        samples += [Sample(photo, class_folder.name) for photo in photos]
    return samples


def _read_index(root: Path) -> Splits:
    """CUB-200-2011 and NABirds: text files that map a photo's id to its path, class and split."""
    names, class_ids = IndexFile(root / "classes.txt"), IndexFile(root / "image_class_labels.txt")
    paths, in_training = IndexFile(root / "images.txt"), IndexFile(root / "train_test_split.txt")
    if unlisted := sorted(class_ids.keys() - paths.keys()):
        raise ValueError(
            f"{paths.path} has no line for id {unlisted[0]!r}, which {class_ids.path.name} labels"
        )
    # NABirds lists whole families as classes too, under names that repeat; only the used ids count.
    uses = Counter(names[class_id] for class_id in set(class_ids.values()))
    splits: Splits = {"train": [], "test": []}
    for photo_id, path in paths.items():
        class_id, flag = class_ids[photo_id], in_training[photo_id]
        if flag not in ("0", "1"):
            raise ValueError(f"{in_training.path}: id {photo_id!r} must be 1 (training) or 0, got {flag!r}")
        label = names[class_id] if uses[names[class_id]] == 1 else f"{names[class_id]} [{class_id}]"
        splits["train" if flag == "1" else "test"].append(
            Sample(root / "images" / path.replace("\\", "/"), label)
        )
    return splits


class IndexFile(dict[str, str]):
    """An index file: on each line an id, then a value that may hold spaces."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        for number, line in enumerate(lines, 1):
            fields = line.strip().split(maxsplit=1)
            if len(fields) == 1:
                raise ValueError(f"{path}, line {number}: expected an id, a space and a value, got {line!r}")
            if fields and self.setdefault(*fields) != fields[1]:
                raise ValueError(f"{path}, line {number}: id {fields[0]!r} already has another value")

    def __missing__(self, key: str) -> str:
        raise ValueError(f"{self.path} has no line for id {key!r}")


def _locate(root: Path, name: str, marker: str) -> Path | None:
    """The folder to give torchvision, which looks for the set in a subfolder of a fixed name."""
    if (root / name / marker).exists():
        return root
    if not (root / marker).exists():
        return None
    root = root if root.name == name else root.resolve()
    if root.name != name:
        raise ValueError(f"torchvision reads this set from a folder named {name!r} only; rename {root}")
    return root.parent


def _read_cars(root: Path) -> Splits:
    splits = {"train": _read_torchvision(StanfordCars, root, "train")}
    if (root / "stanford_cars" / "cars_test_annos_withlabels.mat").exists():
        splits["test"] = _read_torchvision(StanfordCars, root, "test")
    else:
        _log.warning(
            "the devkit's test photos have no labels: add cars_test_annos_withlabels.mat to use them"
        )
    return splits


def _read_torchvision(reader: Any, root: Path, split: str) -> list[Sample]:
    try:
        dataset = reader(root, split=split, loader=Path)  # with this loader, an item is the photo's path
    except RuntimeError as error:
        raise ValueError(f"{reader.__name__} under {root} lacks files of its {split} split") from error
    return [Sample(path, dataset.classes[target]) for path, target in dataset]

"""The published sets' own layouts: CUB-200-2011, NABirds, Stanford Cars and FGVC-Aircraft."""

from collections import Counter
from pathlib import Path

from torchvision.datasets import StanfordCars

from fgvc_layers.workflow.data.images import AIRCRAFT_FOLDER
from fgvc_layers.workflow.data.samples import Sample, Splits
from fgvc_layers.workflow.progress import log


def read_published(root: Path) -> Splits | None:
    """The set in `root`, if it is one of these."""
    if (root / "images.txt").is_file() and (root / "images").is_dir():
        return _read_index(root)
    if (cars := _locate(root, "stanford_cars", marker="devkit")) is not None:
        return {split: _read_cars(cars, split) for split in ("train", "test")}
    if (aircraft := _locate(root, AIRCRAFT_FOLDER, marker="data/variants.txt")) is not None:
        data = aircraft / AIRCRAFT_FOLDER / "data"
        return {"train": _read_aircraft(data, "trainval"), "test": _read_aircraft(data, "test")}
    return None


def _read_index(root: Path) -> Splits:
    """CUB-200-2011 and NABirds: text files that map a photo's id to its path, class and split."""
    names, class_ids = IndexFile(root / "classes.txt"), IndexFile(root / "image_class_labels.txt")
    paths, in_training = IndexFile(root / "images.txt"), IndexFile(root / "train_test_split.txt")
    if unlisted := sorted(class_ids.keys() - paths.keys()):
        raise ValueError(f"{paths.path} has no line for id {unlisted[0]!r}, which has a label")
    # NABirds lists whole families as classes too, under names that repeat; only the used ids count.
    uses = Counter(names[class_id] for class_id in set(class_ids.values()))
    splits: Splits = {"train": [], "test": []}
    for photo_id, path in paths.items():
        class_id, flag = class_ids[photo_id], in_training[photo_id]
        if flag not in ("0", "1"):
            raise ValueError(f"{in_training.path}: id {photo_id!r} must be 1 (training) or 0, got {flag!r}")
        label = names[class_id] if uses[names[class_id]] == 1 else f"{names[class_id]} [{class_id}]"
        photo = root / "images" / path.replace("\\", "/")
        splits["train" if flag == "1" else "test"].append(Sample(photo, label))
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
    """The folder in which the set lies under the name that its makers gave it."""
    if (root / name / marker).exists():
        return root
    if not (root / marker).exists():
        return None
    root = root if root.name == name else root.resolve()
    if root.name != name:
        raise ValueError(f"this set is read from a folder named {name!r} only; rename {root}")
    return root.parent


def _read_cars(root: Path, split: str) -> list[Sample]:
    if split == "test" and not (root / "stanford_cars" / "cars_test_annos_withlabels.mat").exists():
        log.warning("the test photos have no labels; add cars_test_annos_withlabels.mat to use them")
        return []
    try:
        dataset = StanfordCars(root, split=split, loader=Path)  # so an item is the photo's path
    except RuntimeError as error:
        raise ValueError(f"Stanford Cars under {root} lacks files of its {split} split") from error
    return [Sample(path, dataset.classes[target]) for path, target in dataset]


def _read_aircraft(data: Path, split: str) -> list[Sample]:
    variants = IndexFile(data / f"images_variant_{split}.txt")
    return [Sample(data / "images" / f"{photo_id}.jpg", label) for photo_id, label in variants.items()]

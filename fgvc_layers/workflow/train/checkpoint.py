"""A run on disk. Until it finishes, the checkpoint is the one source of truth."""

import itertools
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.models import saving as files
from fgvc_layers.models.saving import read_tensors, replacing, write_tensors
from fgvc_layers.workflow.data.files import LOCK_FILE, RUN_FILE
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.pictures import draw_curves

_CHECKPOINT_FILE, _FROZEN_FIT_FILE = "checkpoint.safetensors", "epoch0.safetensors"
_THUMBNAILS_FILE, _FEATURES_FILE, _METRICS_FILE = (
    "trained_on.safetensors",
    "features.safetensors",
    "metrics.jsonl",
)

Metrics = dict[str, Any]


class Checkpoint(NamedTuple):
    """All that an epoch leaves behind. Seeds and learning rates follow from the epoch's number."""

    model: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]]
    scaler: dict[str, Any]
    metrics: list[Metrics]  # from epoch 1
    start: Metrics | None  # of epoch 0, if the run had one


def unused_folder(data: Path) -> Path:
    name = data.resolve().stem or "run"
    candidates = (Path("runs", f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in candidates if not folder.exists())


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, FileLock(path / LOCK_FILE, timeout=0)

    def settings_to_resume(self, resume: bool) -> dict[str, Any]:
        """What the run began with; nothing where none has left a model yet. Refuses any other folder."""
        names = {entry.name for entry in self.path.glob("[!.]*")}
        if self.path.is_file() or (names and RUN_FILE not in names):
            raise FileExistsError(f"{self.path} is not empty and holds no run to resume; pass another --out")
        settings = _read_record(self.path)["settings"] if names else {}
        if not names & {_CHECKPOINT_FILE, files.CONFIG_FILE}:
            return {}
        if not resume:
            raise FileExistsError(f"{self.path} already holds a run; pass --resume, or another --out")
        if _CHECKPOINT_FILE not in names and settings["epochs"] not in [
            line["epoch"] for line in self.metrics()
        ]:
            raise FileExistsError(f"{self.path} has no {_CHECKPOINT_FILE} to resume from; try --init")
        return settings

    def claim(self, settings: dict[str, Any], trained_on: Fingerprints, resuming: bool) -> None:
        """Lock the folder, and for a new run record its settings and photos."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout as error:
            raise FileExistsError(f"another process is training in {self.path}; stop it first") from error
        for unfinished in self.path.glob(".*.partial"):
            unfinished.unlink()
        if not resuming:
            self.settings_to_resume(resume=False)  # another run may have come and gone meanwhile
            record = {"fgvc_layers_format": files.FORMAT_VERSION, "settings": settings}
            _write_text(
                self.path / RUN_FILE, json.dumps(record | {"trained_on": [*trained_on.digests]}, indent=1)
            )
            _write_photos(trained_on, self.path / _THUMBNAILS_FILE, {})

    def write_fit(self, model: Classifier, train: Fingerprints, val: Fingerprints, is_tuned: bool) -> None:
        """Write what `unknown` and `--init` need. Both files hold only for the model as it is now."""
        write_tensors(model.unknown_check, self.path / files.UNKNOWN_FILE)
        photos = train + val
        tensors = {"features": torch.from_numpy(photos.features), "signature": files.signature(model)}
        columns = {"digests": [*photos.digests], "groups": [*photos.groups]}
        facts = {"in_train": len(train), "is_tuned": is_tuned, "crop": _crop_of(model)}
        _write_photos(photos, self.path / _FEATURES_FILE, tensors, **columns, **facts)

    def write_frozen_fit(self, weights: dict[str, Tensor]) -> None:
        write_tensors(weights, self.path / _FROZEN_FIT_FILE)

    def frozen_fit(self) -> dict[str, Tensor]:
        """Epoch 0's weights; if their file was deleted, the saved model's where that is epoch 0; else none."""
        if not (self.path / _FROZEN_FIT_FILE).exists() and [
            x.get("kept_epoch") for x in self.metrics()[-1:]
        ] == [0]:
            self.write_frozen_fit(read_tensors(self.path / files.WEIGHTS_FILE)[0])
        return read_tensors(self.path / _FROZEN_FIT_FILE)[0]

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in checkpoint.model.items()}
        for index, state in checkpoint.optimizer.items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        facts = {"scaler": checkpoint.scaler, "metrics": checkpoint.metrics, "start": checkpoint.start}
        write_tensors(tensors, self.path / _CHECKPOINT_FILE, **facts)

    def read_checkpoint(self) -> Checkpoint | None:
        (tensors, facts), model, optimizer = (
            read_tensors(self.path / _CHECKPOINT_FILE),
            {},
            defaultdict[int, Any](dict),
        )
        for key, tensor in tensors.items():
            owner, *index, name = key.split("/")
            (model if owner == "model" else optimizer[int(index[0])])[name] = tensor
        return (
            Checkpoint(model, dict(optimizer), facts["scaler"], facts["metrics"], facts.get("start"))
            if facts
            else None
        )

    def publish(
        self, model: Classifier, weights: dict[str, Tensor], lines: list[Metrics], start: Metrics | None
    ) -> None:
        """Write what users read: the metrics, their curves and the model."""
        _write_text(self.path / _METRICS_FILE, "\n".join(map(json.dumps, lines)))
        by_epoch = {line["epoch"]: line for line in filter(None, [start, *lines])}
        draw_curves(
            [*by_epoch.values()], lines[-1].get("kept_epoch", lines[-1]["epoch"]), self.path / "curves.png"
        )
        files.write_model(model, weights, self.path)

    def metrics(self) -> list[Metrics]:
        path = self.path / _METRICS_FILE
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

    def finish(self) -> None:
        for name in (_CHECKPOINT_FILE, _FROZEN_FIT_FILE):
            (self.path / name).unlink(missing_ok=True)


def photos_trained_on(folder: Path | None) -> Fingerprints:
    """The training photos of a run and of all before it; none for a model that was saved outside a run."""
    if folder is None or not (folder / RUN_FILE).exists():
        return Fingerprints.of()
    return _photos_from(_read_record(folder)["trained_on"], *read_tensors(folder / _THUMBNAILS_FILE))


def stored_features(folder: Path | None, model: Classifier) -> tuple[Fingerprints, Fingerprints, bool]:
    """A run's training and validation photos, if `model` still gives their features; and whether it was tuned."""
    tensors, facts = read_tensors(folder / _FEATURES_FILE) if folder else ({}, {})
    if not files.matches_weights(tensors, model) or facts["crop"] != _crop_of(model):
        return Fingerprints.of(), Fingerprints.of(), bool(folder)
    photos = _photos_from(facts["digests"], tensors, facts, groups=facts["groups"])
    photos = replace(photos, features=tensors["features"].numpy())
    return photos[: facts["in_train"]], photos[facts["in_train"] :], facts["is_tuned"]


def _crop_of(model: Classifier) -> list[Any]:
    return [model.pretrained_cfg["crop_pct"], model.pretrained_cfg["crop_mode"]]


def _write_photos(photos: Fingerprints, path: Path, tensors: dict[str, Tensor], **facts: Any) -> None:
    classes = list(dict.fromkeys(photos.labels))
    tensors |= {"thumbnails": torch.from_numpy(photos.thumbnails), "labels": photos.targets(classes)}
    write_tensors(tensors, path, classes=classes, **facts)


def _photos_from(
    digests: list[str], tensors: dict[str, Tensor], facts: dict[str, Any], **columns: Any
) -> Fingerprints:
    if tensors:  # format 1 has no thumbnails, and a user may remove them
        labels = [facts["classes"][number] for number in tensors["labels"].tolist()]
        columns |= {"thumbnails": tensors["thumbnails"].numpy(), "labels": labels}
    return Fingerprints.of(digests, **columns)


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RUN_FILE).read_bytes())
        version = record["fgvc_layers_format"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{folder / RUN_FILE} is damaged, or not from fgvc_layers: {error!r}") from error
    files.check_format(version, folder)
    return record


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")

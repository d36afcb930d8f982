"""A run on disk. Until it finishes, the checkpoint is the one source of truth."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout
from torch import Tensor

from fgvc_layers.models import Classifier, saving
from fgvc_layers.models.saving import read_tensors, reading, replacing
from fgvc_layers.workflow.data.files import LOCK_FILE, RUN_FILE
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.pictures import draw_curves

CHECKPOINT_FILE, FROZEN_FIT_FILE = "checkpoint.safetensors", "epoch0.safetensors"
_THUMBNAILS_FILE, _FEATURES_FILE = "trained_on.safetensors", "features.safetensors"
_METRICS_FILE = "metrics.jsonl"

Metrics = dict[str, Any]


class RunFolder:
    """Only the main process touches the folder, so the machines need not share a disk."""

    def __init__(self, path: Path, is_main: bool) -> None:
        self.path, self.is_main, self.lock = path, is_main, FileLock(path / LOCK_FILE, timeout=0)

    def on_main(self, action: Callable[..., Any], *args: Any) -> Any:
        return broadcast_object_list([action(*args) if self.is_main else None])[0]

    def read(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.on_main(read_tensors, self.path / name)

    def write(self, name: str, tensors: Mapping[str, Tensor], **facts: Any) -> None:
        if self.is_main:
            saving.write_tensors(tensors, self.path / name, **facts)

    def metrics(self) -> list[Metrics]:
        path = self.path / _METRICS_FILE
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

    def settings_to_resume(self, resume: bool) -> dict[str, Any]:
        """What the run began with; nothing where none has left a model yet. Refuses any other folder."""
        names = {entry.name for entry in self.path.glob("[!.]*")}
        if self.path.is_file() or (names and RUN_FILE not in names):
            raise FileExistsError(f"{self.path} is not empty and holds no run to resume; pass another --out")
        settings = _read_record(self.path)["settings"] if names else {}
        if not names & {CHECKPOINT_FILE, saving.CONFIG_FILE}:
            return {}
        if not resume:
            raise FileExistsError(f"{self.path} already holds a run; pass --resume, or another --out")
        last = 0 if settings.get("stops_early") else settings["epochs"]
        if CHECKPOINT_FILE not in names and all(line["epoch"] != last for line in self.metrics()):
            raise FileExistsError(f"{self.path} has no {CHECKPOINT_FILE} to resume from; try --init")
        if "preprocessing" not in settings and saving.CONFIG_FILE in names:  # a run from before 0.8.0
            with reading(self.path / saving.CONFIG_FILE) as config:
                settings["preprocessing"] = config["pretrained_cfg"]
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
            record = {"fgvc_layers_format": saving.FORMAT_VERSION, "settings": settings}
            self._write_text(RUN_FILE, json.dumps(record | {"trained_on": [*trained_on.digests]}, indent=1))
            self._write_photos(_THUMBNAILS_FILE, trained_on, {})

    def write_fit(self, model: Classifier, train: Fingerprints, val: Fingerprints, is_tuned: bool) -> None:
        """Write what `unknown` and `--init` need. Both files hold only for the model as it is now."""
        self.write(saving.UNKNOWN_FILE, model.unknown_check)
        photos = train + val
        tensors = {"features": torch.from_numpy(photos.features), "signature": saving.signature(model)}
        facts = {"digests": [*photos.digests], "groups": [*photos.groups], "in_train": len(train)}
        self._write_photos(_FEATURES_FILE, photos, tensors, **facts, is_tuned=is_tuned)

    def recover_frozen_fit(self) -> bool:
        """Whether epoch 0's weights are there. If their file was deleted, the saved model may be them."""
        path = self.path / FROZEN_FIT_FILE
        if not path.exists() and [line.get("kept_epoch") for line in self.metrics()[-1:]] == [0]:
            self.write(FROZEN_FIT_FILE, read_tensors(self.path / saving.WEIGHTS_FILE)[0])
        return path.exists()

    def publish(self, model: Classifier, weights: Any, lines: list[Metrics], first: Metrics | None) -> None:
        """Write what users read: the metrics, their curves and the model. `first` is epoch 0's line."""
        self._write_text(_METRICS_FILE, "\n".join(map(json.dumps, lines)))
        epochs, last = {line["epoch"]: line for line in [first, *lines] if line}, lines[-1]
        draw_curves([*epochs.values()], last.get("kept_epoch", int(last["epoch"])), self.path / "curves.png")
        saving.write_model(model, weights, self.path)

    def _write_text(self, name: str, text: str) -> None:
        with replacing(self.path / name) as partial:
            partial.write_text(text + "\n", encoding="utf-8")

    def _write_photos(self, name: str, photos: Fingerprints, tensors: Any, **facts: Any) -> None:
        classes = list(dict.fromkeys(photos.labels))
        tensors |= {"thumbnails": torch.from_numpy(photos.thumbnails), "labels": photos.targets(classes)}
        self.write(name, tensors, classes=classes, **facts)


def photos_trained_on(folder: Path | None) -> Fingerprints:
    """The training photos of a run and of all before it; none for a model that was saved outside a run."""
    if folder is None or not (folder / RUN_FILE).exists():
        return Fingerprints.of()
    tensors, facts = read_tensors(folder / _THUMBNAILS_FILE)  # format 1 has none, and a user may remove them
    digests = _read_record(folder)["trained_on"]
    return _photos_from(tensors, facts | {"digests": digests}) if tensors else Fingerprints.of(digests)


def stored_features(folder: Path | None, model: Classifier) -> tuple[Fingerprints, Fingerprints, bool]:
    """A run's training and validation photos, if their features still hold; and whether it was fine-tuned."""
    tensors, facts = read_tensors(folder / _FEATURES_FILE) if folder else ({}, {})
    if not saving.matches_weights(tensors, model):
        return Fingerprints.of(), Fingerprints.of(), bool(folder)
    photos = _photos_from(tensors, facts)
    return photos[: facts["in_train"]], photos[facts["in_train"] :], facts["is_tuned"]


def _photos_from(tensors: dict[str, Any], facts: dict[str, Any]) -> Fingerprints:
    labels = [facts["classes"][number] for number in tensors.pop("labels").tolist()]
    columns = facts | {name: x.numpy() for name, x in tensors.items()} | {"labels": labels}
    return Fingerprints.of(**{name: columns[name] for name in vars(Fingerprints.of()) if name in columns})


def _read_record(folder: Path) -> dict[str, Any]:
    with reading(folder / RUN_FILE) as record:
        version = record["fgvc_layers_format"]
    saving.check_format(version, folder)
    return record

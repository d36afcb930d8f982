"""A run on disk. The checkpoint is the one source of truth, and the other files are made from it."""

import itertools
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.models.saving import (
    FORMAT_VERSION,
    WEIGHTS_FILE,
    check_format,
    replacing,
    save_tensors,
    write_model,
)
from fgvc_layers.workflow.data.files import LOCK_FILE, RUN_FILE
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.pictures import draw_curves

_CHECKPOINT_FILE, _FROZEN_FIT_FILE = "checkpoint.safetensors", "epoch0.safetensors"
_THUMBNAILS_FILE = "trained_on.safetensors"

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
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
        self.path = path
        self._lock = FileLock(path / LOCK_FILE, timeout=0)

    def settings_to_resume(self, resume: bool) -> dict[str, Any]:
        """What the run began with; nothing where none has left a model yet. Refuses any other folder."""
        names = (
            {entry.name for entry in self.path.iterdir() if entry.name[0] != "."}
            if self.path.exists()
            else set()
        )
        if names and RUN_FILE not in names:
            raise FileExistsError(f"{self.path} is not empty and holds no run to resume; pass another --out")
        if not names & {_CHECKPOINT_FILE, WEIGHTS_FILE}:
            if names:
                _read_record(self.path)  # or it is someone else's file of that name
            return {}
        if not resume:
            raise FileExistsError(f"{self.path} already holds a run; pass --resume, or another --out")
        if _CHECKPOINT_FILE not in names:
            raise FileExistsError(
                f"{self.path} has a model but no {_CHECKPOINT_FILE} to resume from; try --init"
            )
        return _read_record(self.path)["settings"]

    def claim(self, settings: dict[str, Any], trained_on: Fingerprints, resuming: bool) -> None:
        """Lock the folder, and for a new run record its settings and photos."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise FileExistsError(f"another process is training in {self.path}; stop it first") from error
        if resuming:
            return
        self.settings_to_resume(resume=False)  # another run may have come and gone meanwhile
        (self.path / _FROZEN_FIT_FILE).unlink(missing_ok=True)  # of a start that failed
        record = {
            "fgvc_layers_format": FORMAT_VERSION,
            "settings": settings,
            "trained_on": trained_on.digests,
        }
        _write_text(self.path / RUN_FILE, json.dumps(record, indent=1))
        names = {name: number for number, name in enumerate(dict.fromkeys(trained_on.labels))}
        labels = torch.tensor([names[label] for label in trained_on.labels])
        tensors = {"thumbnails": torch.from_numpy(trained_on.thumbnails), "labels": labels}
        with replacing(self.path / _THUMBNAILS_FILE) as partial:
            save_tensors(tensors, partial, {"classes": json.dumps(list(names))})

    def close(self) -> None:
        self._lock.release()

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in checkpoint.model.items()}
        for index, state in checkpoint.optimizer.items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        metadata = {name: json.dumps(getattr(checkpoint, name)) for name in ("scaler", "metrics", "start")}
        with replacing(self.path / _CHECKPOINT_FILE) as partial:
            save_tensors(tensors, partial, metadata)

    def write_frozen_fit(self, model: Classifier) -> None:
        with replacing(self.path / _FROZEN_FIT_FILE) as partial:
            save_tensors(model.state_dict(), partial)

    def read_frozen_fit(self) -> dict[str, Tensor]:
        return load_file(self.path / _FROZEN_FIT_FILE)

    def publish(self, model: Classifier, metrics: list[Metrics]) -> None:
        """Write what users read: the model, its metrics and their curves."""
        falls_back = metrics[-1].get("kept_epoch") == 0 and (self.path / _FROZEN_FIT_FILE).exists()
        write_model(model, self.read_frozen_fit() if falls_back else model.state_dict(), self.path)
        _write_text(self.path / "metrics.jsonl", "\n".join(map(json.dumps, metrics)))
        draw_curves(metrics, self.path / "curves.png")

    def read_checkpoint(self) -> Checkpoint:
        model: dict[str, Tensor] = {}
        optimizer: dict[int, dict[str, Tensor]] = defaultdict(dict)
        try:
            with safe_open(self.path / _CHECKPOINT_FILE, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    owner, *index, name = key.split("/")
                    (model if owner == "model" else optimizer[int(index[0])])[name] = file.get_tensor(
                        key
                    ).clone()
                metadata = {key: json.loads(text) for key, text in file.metadata().items()}
        except SafetensorError as error:
            raise ValueError(f"{self.path / _CHECKPOINT_FILE} is damaged: {error}") from error
        return Checkpoint(
            model, dict(optimizer), metadata["scaler"], metadata["metrics"], metadata.get("start")
        )


def photos_trained_on(folder: Path | None) -> Fingerprints:
    """A run's training photos; none for a model that was saved outside a run."""
    if folder is None or not (folder / RUN_FILE).exists():
        return Fingerprints.of_digests()
    digests = _read_record(folder)["trained_on"]
    if not (folder / _THUMBNAILS_FILE).exists():  # format 1 has none, and a user may remove them
        return Fingerprints.of_digests(digests)
    try:
        with safe_open(folder / _THUMBNAILS_FILE, "np") as file:
            classes = json.loads(file.metadata()["classes"])
            return Fingerprints(
                digests, file.get_tensor("thumbnails"), [classes[i] for i in file.get_tensor("labels")]
            )
    except SafetensorError as error:
        raise ValueError(f"{folder / _THUMBNAILS_FILE} is damaged: {error}") from error


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RUN_FILE).read_bytes())
        version = record["fgvc_layers_format"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{folder / RUN_FILE} is damaged, or not from fgvc_layers: {error!r}") from error
    check_format(version, folder)
    return record


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")

"""A run on disk. The checkpoint is the one source of truth, and the other files are made from it."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fgvc_layers.models import Classifier, save
from fgvc_layers.models.saving import FORMAT_VERSION, WEIGHTS_FILE, replacing, save_tensors
from fgvc_layers.workflow.pictures import draw_curves

RUN_FILE, _CHECKPOINT_FILE = "run.json", "checkpoint.safetensors"

Metrics = dict[str, float]


@dataclass(frozen=True)
class Checkpoint:
    """All that an epoch leaves behind. Seeds and learning rates follow from the epoch's number."""

    model: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]]
    scaler: dict[str, Any]
    metrics: list[Metrics]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock", timeout=0)

    def check_usable(self, resume: bool) -> None:
        """Refuse a folder that holds anything but the run to resume."""
        if (self.path / RUN_FILE).exists():
            if not resume:
                raise FileExistsError(f"{self.path} already holds a run; pass --resume, or another --out")
        elif self.path.exists() and any(entry.name[0] != "." for entry in self.path.iterdir()):
            raise FileExistsError(f"{self.path} is not empty and holds no run to resume; pass another --out")

    def settings(self) -> dict[str, Any]:
        """What the run began with; nothing if it has not begun."""
        record = _read_record(self.path)
        return record["settings"] if record else {}

    def claim(self, resume: bool, settings: dict[str, Any], trained_on: list[str]) -> Checkpoint | None:
        """Lock the folder and record the settings, or check them and return the last checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise FileExistsError(f"another process is training in {self.path}; stop it first") from error
        self.check_usable(resume)
        record = _read_record(self.path)
        if record is None:
            record = {"fgvc_layers_format": FORMAT_VERSION, "settings": settings, "trained_on": trained_on}
            _write_text(self.path / RUN_FILE, json.dumps(record, indent=1))
            return None
        if differences := _differences(record["settings"], json.loads(json.dumps(settings))):
            raise ValueError(f"cannot resume {self.path} with other settings: {'; '.join(differences)}")
        if (self.path / _CHECKPOINT_FILE).exists():
            return self._read_checkpoint()
        if (self.path / WEIGHTS_FILE).exists():
            raise FileExistsError(f"{self.path} has a model but no {_CHECKPOINT_FILE} to resume from")
        return None

    def close(self) -> None:
        self._lock.release()

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in checkpoint.model.items()}
        for index, state in checkpoint.optimizer.items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        metadata = {"scaler": json.dumps(checkpoint.scaler), "metrics": json.dumps(checkpoint.metrics)}
        with replacing(self.path / _CHECKPOINT_FILE) as partial:
            save_tensors(tensors, partial, metadata)

    def publish(self, model: Classifier, metrics: list[Metrics]) -> None:
        """Write what users read: the model, its metrics and their curves."""
        save(model, self.path)
        _write_text(self.path / "metrics.jsonl", "\n".join(map(json.dumps, metrics)))
        draw_curves(metrics, self.path / "curves.png")

    def _read_checkpoint(self) -> Checkpoint:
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
        return Checkpoint(model, dict(optimizer), metadata["scaler"], metadata["metrics"])


def photos_trained_on(folder: Path) -> set[str]:
    """The digests of a run's training photos; none for a model that was saved outside a run."""
    record = _read_record(folder)
    return set(record["trained_on"]) if record else set()


def _read_record(folder: Path) -> dict[str, Any] | None:
    try:
        return json.loads((folder / RUN_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{folder / RUN_FILE} is damaged: {error}") from error


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    found = []
    for key in {**before, **now}:
        old, new = before.get(key), now.get(key)
        if old == new:
            continue
        if key == "classes":
            gone, added = sorted(set(before[key]) - set(now[key])), sorted(set(now[key]) - set(before[key]))
            found.append(f"classes differ (gone: {gone}, new: {added})")
        else:
            found.append(
                "the photos or their labels differ" if key == "photos" else f"{key} was {old!r}, now {new!r}"
            )
    return found

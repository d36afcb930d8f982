"""Models on disk, in timm's format."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from fgvc_layers.models.base import Classifier

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


def save(model: nn.Module, folder: str | os.PathLike[str], class_names: Sequence[str] | None = None) -> None:
    """Write `config.json` and `model.safetensors`, which `load` and timm both open.

    Args:
        model: One of our models, also inside DDP or `torch.compile`.
        class_names: One for each class; by default, those that the model already has.
    """
    model = Classifier.inside(model)
    cfg = dict(model.pretrained_cfg)
    own_names = cfg.pop("label_names", None)
    names = own_names if class_names is None else class_names
    config = {
        "architecture": cfg.pop("architecture"),
        "fgvc_layers_format": FORMAT_VERSION,
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        "model_args": model.factory_args,
        "pretrained_cfg": cfg,
    }
    if names is not None:
        if isinstance(names, (str, Mapping, set)) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"class_names must be a list of strings in class order, got {names!r}")
        if len(names) != model.num_classes:
            raise ValueError(f"class_names must name all {model.num_classes} classes, got {len(names)} names")
        config["label_names"] = list(names)
    text = json.dumps(config, indent=2) + "\n"

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG_FILE) as config_path, replacing(folder / WEIGHTS_FILE) as weights_path:
        config_path.write_text(text, encoding="utf-8")
        save_tensors(model.state_dict(), weights_path)


def load(folder: str | os.PathLike[str]) -> Classifier:
    """Open a folder that `save` or training wrote, in eval mode. Needs no network and unpickles nothing."""
    folder = Path(folder)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not a saved model: it has no {name}")
    try:
        version = json.loads((folder / CONFIG_FILE).read_bytes())["fgvc_layers_format"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{folder / CONFIG_FILE} is damaged, or not from fgvc_layers: {error!r}") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}; upgrade")
    try:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except (RuntimeError, SafetensorError) as error:
        raise ValueError(f"{folder / WEIGHTS_FILE} is damaged, or not that of its config: {error}") from error
    return Classifier.inside(model).eval()


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    # safetensors refuses channels-last tensors, and tensors that share memory.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    save_file(copies, path, metadata)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then becomes `path` in one step: a crash leaves the old or the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors leaves its files readable by their owner alone
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

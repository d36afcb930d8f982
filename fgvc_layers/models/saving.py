"""Models on disk, in timm's format."""

import json
import os
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fgvc_layers.models.backbone import USER_MODULE
from fgvc_layers.models.classifier import Classifier, unwrap
from fgvc_layers.models.probe import evaluating, recording
from fgvc_layers.models.registry import ARCHITECTURE_PREFIX, METHODS, method_of, restore_config

FORMAT_VERSION = 4
CONFIG_FILE, WEIGHTS_FILE, UNKNOWN_FILE = "config.json", "model.safetensors", "unknown.safetensors"


def save(model: nn.Module, folder: str | os.PathLike[str], class_names: Sequence[str] | None = None) -> None:
    """Write `config.json` and `model.safetensors`, which `load` and timm both open.

    A model that its arguments would not rebuild, as after swapping one of its layers, is refused.

    Args:
        model: One of our models, also inside DDP or `torch.compile`.
        class_names: One for each class; by default, those that the model already has.
    """
    model = unwrap(model)
    check_rebuilds(model)
    write_model(model, model.state_dict(), Path(folder), class_names)
    if matches_weights(model.unknown_check, model):
        write_tensors(model.unknown_check, Path(folder, UNKNOWN_FILE))


def write_model(
    model: Classifier, weights: Mapping[str, Tensor], folder: Path, class_names: Sequence[str] | None = None
) -> None:
    cfg = {key: value for key, value in model.pretrained_cfg.items() if key != "label_names"}
    names = model.pretrained_cfg.get("label_names") if class_names is None else class_names
    config = {
        "architecture": cfg.pop("architecture"),
        "fgvc_layers_format": FORMAT_VERSION,
        "num_classes": model.num_classes,
        "num_features": model.num_features,
        "model_args": cfg.pop("factory_args"),
        "pretrained_cfg": cfg,
    }
    if names is not None:
        if isinstance(names, (str, Mapping, set)) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"class_names must be a list of strings in class order, got {names!r}")
        if len(names) != model.num_classes:
            raise ValueError(f"class_names must name all {model.num_classes} classes, got {len(names)} names")
        config["label_names"] = list(names)
    text = json.dumps(config, indent=2) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG_FILE) as partial:
        partial.write_text(text, encoding="utf-8")
        write_tensors(weights, folder / WEIGHTS_FILE)


def signature(model: Classifier) -> Tensor:
    """Each weight's first row and column, and the input's size and crop: measurements hold while these do."""
    tensors = [x for x in model.state_dict().values() if x.is_floating_point()]
    rows = [x[(slice(1),) * (x.ndim - 1)].flatten() for x in tensors]
    crop = model.pretrained_cfg["crop_pct"], model.pretrained_cfg["crop_mode"] == "squash"
    columns = [x[(slice(None), *[0] * (x.ndim - 1))] for x in tensors if x.ndim > 1]
    return torch.cat([*rows, torch.tensor([*model.input_size, *crop]).to(rows[0]), *columns]).cpu()


def matches_weights(measured: Mapping[str, Tensor], model: Classifier) -> bool:
    saved = measured.get("signature")  # format 3's ends before the columns
    return saved is not None and torch.equal(now := signature(model)[: len(saved)], saved.to(now))


def rebuild(model: Classifier, **changes: Any) -> Classifier:
    """A fresh model from this one's arguments. It shares a network that the user built."""
    args = json.loads(json.dumps(model.factory_args))
    net = {"backbone": model.backbone.net} if model.backbone.is_user_supplied else {}
    with torch.random.fork_rng(devices=[]):
        return METHODS[method_of(model)].factory(**args | net | changes)


@torch.no_grad()
def check_rebuilds(model: Classifier) -> None:
    """Give the model's weights to a rebuilt one, and require the same output for an image."""
    advice = "make the change in a factory of your own, marked @register"
    try:
        rebuilt = rebuild(model)
        rebuilt.load_state_dict(model.state_dict())
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"this model's arguments would not rebuild it ({error}); {advice}") from error
    # Both run on one set of tensors, so that neither device nor precision can set them apart.
    like = next(rebuilt.backbone.parameters())
    tensors = dict(rebuilt.to(like).named_parameters()) | dict(rebuilt.named_buffers())
    image = torch.rand(1, *model.input_size, generator=torch.Generator().manual_seed(0)).to(like)
    ours, theirs = (_outputs(candidate, tensors, image) for candidate in (model, rebuilt))
    if ours.shape != theirs.shape or not ours.allclose(theirs, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise ValueError(f"this model's arguments would rebuild another, with other outputs; {advice}")


def _outputs(model: Classifier, tensors: dict[str, Tensor], image: Tensor) -> Tensor:
    """The logits, and what the classifiers read, since one that is still zero would hide that."""
    hooked = recording(model.classifiers().values(), lambda layer, inputs, output: inputs[0])
    with hooked as calls, evaluating(model), torch.random.fork_rng(devices=[]):
        logits = torch.func.functional_call(model, tensors, image)
    return torch.cat([logits.flatten(), *(x.flatten() for inputs in calls.values() for x in inputs)])


def load(folder: str | os.PathLike[str], backbone: nn.Module | None = None) -> Classifier:
    """Open a folder that `save` or training wrote, in eval mode.

    It needs no network, unpickles nothing and imports nothing: a method of your own must be
    registered first.

    Args:
        backbone: For a model that was built on a module of yours, a fresh one. It gets the saved weights.
    """
    folder = Path(folder)
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not a saved model: it has no {name}")
    with reading(folder / CONFIG_FILE) as config:
        cfg, name = config["pretrained_cfg"], config["architecture"].removeprefix(ARCHITECTURE_PREFIX)
        # timm's `save_for_hf` writes no version, and keeps our arguments in `pretrained_cfg`.
        version = FORMAT_VERSION if "factory_args" in cfg else config["fgvc_layers_format"]
        args = cfg.get("factory_args") or config["model_args"]
    check_format(version, folder)
    if name not in METHODS:
        raise ValueError(f"{folder} holds the method {name!r}; first import the file that registers it")
    if backbone is not None and not str(args.get("backbone")).startswith(USER_MODULE):
        raise ValueError(f"{folder} builds its own backbone, {args.get('backbone')!r}; pass none")

    net = {} if backbone is None else {"backbone": backbone}
    model = METHODS[name].factory(**METHODS[name].upgrade(args) | net)
    try:
        model.load_state_dict(load_file(folder / WEIGHTS_FILE))
    except (RuntimeError, SafetensorError) as error:
        cause = "is damaged, or not that of its config" if backbone is None else "does not fit this backbone"
        raise ValueError(f"{folder / WEIGHTS_FILE} {cause}: {error}") from error
    restore_config(model, config | cfg)
    model.folder, model.unknown_check = folder.resolve(), read_tensors(folder / UNKNOWN_FILE)[0]
    return model.eval()


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Yield a JSON file's content, and name the file if that, or what is looked up in it, is wrong."""
    try:
        yield json.loads(path.read_bytes())
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or not from fgvc_layers: {error!r}") from error


def check_format(version: object, folder: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"{folder} has format {version}, and this release reads {FORMAT_VERSION}; upgrade")


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file's tensors and its JSON metadata; nothing if it is missing."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            return tensors, {key: json.loads(text) for key, text in (file.metadata() or {}).items()}
    except FileNotFoundError:
        return {}, {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def write_tensors(tensors: Mapping[str, Tensor], path: Path, **metadata: Any) -> None:
    # safetensors refuses channels-last tensors, and tensors that share memory.
    uses = Counter(x.untyped_storage().data_ptr() for x in tensors.values())
    copies = {
        name: x.data.to("cpu", copy=uses[x.untyped_storage().data_ptr()] > 1).contiguous()
        for name, x in tensors.items()
    }
    try:
        with replacing(path) as partial:
            save_file(copies, partial, {key: json.dumps(value) for key, value in metadata.items()} or None)
    except SafetensorError as error:  # a full disk, say
        raise OSError(f"cannot write in {path.parent}: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then becomes `path` in one step: a crash leaves the old or the new."""
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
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

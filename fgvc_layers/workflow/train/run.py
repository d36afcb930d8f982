"""Starting and resuming a training run."""

import atexit
import logging
import math
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_count
from fgvc_layers.models import load
from fgvc_layers.models.classifier import unwrap
from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.splits import given_splits, split_dataset
from fgvc_layers.workflow.precision import AUTOCAST_DTYPES, choose_attention, resolve_precision
from fgvc_layers.workflow.train.checkpoint import Metrics, RunFolder, photos_trained_on, unused_folder
from fgvc_layers.workflow.train.frozen_fit import set_classes, soften
from fgvc_layers.workflow.train.loop import Loop, Machine
from fgvc_layers.workflow.train.settings import Settings

_log = logging.getLogger(__name__)


def train(
    data: StrPath,
    out: StrPath | None = None,
    *,
    method: str | None = None,
    backbone: str | nn.Module | None = None,
    img_size: int | Sequence[int] | None = None,
    model: nn.Module | None = None,
    init: StrPath | None = None,
    recipe: str = "default",
    seed: int = 0,
    resume: bool = False,
    compile: bool = False,
    precision: str = "auto",
    grad_checkpointing: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> list[Metrics]:
    """Train on a folder of photos or a CSV, and return the lines of `metrics.jsonl`. `out` opens with `load`.

    It first fits the classifiers on the frozen backbone, and saves that as epoch 0. The model kept is
    then the last epoch's, unless that validates clearly worse. It runs on every device that
    `torchrun` or `accelerate launch` starts it on.

    Args:
        out: By default a new folder under `runs`.
        method, backbone, img_size: A registered method's name, and its factory's arguments. The
            defaults suit a laptop; a named recipe has its own method, and that factory's defaults.
        model: A built model to train, in place, instead.
        init: A saved model to go on from. It keeps what it knows of the classes whose names match.
        recipe: "default", or one that a method registered, such as "pmg_paper" and "transifc_paper".
        resume: Go on with the run in `out`, under the defaults that it began with; or start it.
        compile: Compile and graph the steps; see `TrainStep`.
        precision: "bf16", "fp16" or "no"; "auto" is mixed precision wherever the hardware has it.
        grad_checkpointing: Recompute the backbone's activations, to save memory.
        workers: Processes that decode photos; by default none on a CPU, and one a core beside a GPU.
        settings: Fields of `Recipe`, such as `epochs` and `batch_size`, and arguments of the factory.
    """
    if multiprocessing.parent_process() is None and multiprocessing.current_process().name != "MainProcess":
        raise RuntimeError('a worker process ran your script again; train under `if __name__ == "__main__":`')
    check_count("seed", seed, minimum=0)
    if model is not None and init is not None:
        raise ValueError("give model or init, got both; a model from `load` goes on as init would")
    if resume and out is None:
        raise ValueError("resuming needs the run's folder; pass it as --out")
    state = PartialState(cpu=not torch.accelerator.is_available())  # or CPU processes would each train alone
    if state.num_processes > 1:
        atexit.register(state.destroy_process_group)  # not sooner: the caller may train again
    is_main = state.is_main_process
    folder = RunFolder(unused_folder(Path(data)) if out is None else Path(out))

    def from_main(read: Any) -> Any:
        """Only the main process touches the folders, so the machines need not share a disk."""
        return broadcast_object_list([read() if is_main else None])[0]

    recorded = from_main(lambda: folder.settings_to_resume(resume))
    start = unwrap(model) if model is not None else load(init) if init and not recorded else None
    named = {"backbone": backbone, "img_size": img_size}
    settings |= {key: value for key, value in named.items() if value is not None}
    chosen = Settings(method, recipe, settings, start, recorded)
    kept, precision = recorded.get("precision"), resolve_precision(precision, state.device)
    if kept not in (None, precision):
        _log.warning("the run keeps the precision that it began with, %r", kept)
    machine = Machine(state, AUTOCAST_DTYPES[kept or precision], compile, grad_checkpointing, workers)

    dataset = open_dataset(data, recorded.get("classes"))
    given_splits(dataset)
    built, plan = chosen.build(dataset.classes, seed)
    if model is not None and built is not start:
        raise ValueError(f"a built model has its arguments already, got {chosen.model_args}; leave them out")
    is_supplied, model = model is not None, built
    is_new = set_classes(model, dataset.classes)
    model.pretrained_cfg.update(crop_pct=plan.crop_pct, crop_mode=plan.crop_mode)
    model.to(state.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if not is_supplied:
        choose_attention(model, machine.autocast_dtype)
    checkpoint = from_main(folder.read_checkpoint) if recorded else None
    fits_first = checkpoint is None and (plan.frozen_fit or plan.epochs == 0)
    if is_main:
        name, (_, height, width) = model.factory_args["backbone"], model.input_size
        _log.info(
            f"{chosen.method} on {name} at {height} x {width} px, on {state.device}, into {folder.path}"
        )

    source = folder.path if recorded else start.folder if start else None
    earlier = from_main(lambda: photos_trained_on(source))
    photos = split_dataset(dataset, seed, earlier, resuming=bool(recorded), show_progress=is_main)
    facts = {"seed": seed, "precision": kept or precision, "processes": state.num_processes}
    record = chosen.record(model, plan, **facts, classes=photos.classes, photos=photos.digest)

    with closing(folder), _frozen(model.backbone if plan.backbone_lr == 0 else nn.Identity()):
        loop = Loop(model, photos, plan, seed, machine)
        if is_main:
            folder.claim(record, photos.trained_on, resuming=bool(recorded))
            sizes = f"{len(photos.train)} photos to train on, {len(photos.val)} held out"
            _log.info(f"{len(photos.classes)} classes, {sizes}")
        first = checkpoint.start if checkpoint else None
        if checkpoint:
            loop.restore(checkpoint)
        del checkpoint
        metrics = _run_epochs(loop, folder if is_main else None, first, is_new if fits_first else None)
        if metrics[-1].get("kept_epoch") == 0 and plan.epochs:
            model.load_state_dict(from_main(folder.read_frozen_fit))
        state.wait_for_everyone()
    model.folder = folder.path.resolve()
    return metrics


def _run_epochs(
    loop: Loop, folder: RunFolder | None, first: Metrics | None, to_fit: Tensor | None
) -> list[Metrics]:
    """Run what is left. `first` is epoch 0's line, and `to_fit` marks the classes if that is yet to come."""

    def finish(line: Metrics, began: float) -> None:
        if folder is None:
            return
        folder.write_checkpoint(loop.checkpoint(first))
        folder.publish(loop.model, loop.metrics or [line])
        _log.info("%s (%.0f s)", _describe(line, loop.recipe.epochs), time.perf_counter() - began)
        if first and line["epoch"] > line["kept_epoch"]:
            advice = "; try a lower backbone_lr" if line["epoch"] == loop.recipe.epochs else " for now"
            _log.warning(f"that is below epoch 0's {first['val_top1']:.1f}%, so epoch 0 stays saved{advice}")

    if to_fit is not None:
        began = time.perf_counter()
        first = loop.fit_frozen(to_fit) | {"kept_epoch": 0}
        if folder and loop.recipe.epochs:
            folder.write_frozen_fit(loop.model)
        if loop.recipe.epochs and loop.recipe.backbone_lr and to_fit.all():
            soften(loop.model)
        finish(first, began)
    elif folder and (lines := loop.metrics or ([first] if first else [])):
        folder.publish(loop.model, lines)  # the run may have died between the two writes
    while len(loop.metrics) < loop.recipe.epochs:
        began = time.perf_counter()
        line = loop.run_epoch()
        line["kept_epoch"] = (
            0 if first and _has_collapsed(line, first, len(loop.photos.val)) else line["epoch"]
        )
        loop.metrics.append(line)
        finish(line, began)
    return loop.metrics or [first or {}]


def _has_collapsed(line: Metrics, first: Metrics, photos: int) -> bool:
    """Whether top-1 is more than a standard error below epoch 0's. Picking the best would flatter it."""
    if not photos:
        return False
    before = first["val_top1"]
    return line["val_top1"] < before - math.sqrt(before * (100 - before) / photos)


def _describe(line: Metrics, epochs: int) -> str:
    text = f"epoch {line['epoch']}/{epochs}: loss {line['train_loss']:.3f}"
    if line["val_top1"] is None:
        return f"{text}, not validated"
    return f"{text}, held-out top-1 {line['val_top1']:.1f}%, mean per class {line['val_mean_per_class']:.1f}%"


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)

"""Starting and resuming a training run."""

import atexit
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list

from fgvc_layers.functional.checks import check_count
from fgvc_layers.models import Classifier
from fgvc_layers.models.backbone import look_up_backbone
from fgvc_layers.workflow.loop import Loop
from fgvc_layers.workflow.photos import StrPath
from fgvc_layers.workflow.precision import autocast_dtype_for
from fgvc_layers.workflow.run_folder import Metrics, RunFolder
from fgvc_layers.workflow.settings import Settings
from fgvc_layers.workflow.splitting import read_training_data

_log = logging.getLogger(__name__)

_EPOCH_LINE = (
    "epoch {epoch}/{epochs}: loss {train_loss:.3f}, held-out top-1 {val_top1:.1f}% ({seconds:.0f} s)"
)


def train(
    data: StrPath,
    out: StrPath,
    *,
    method: str = "transifc",
    backbone: str | None = None,
    img_size: int | Sequence[int] = 448,
    recipe: str = "default",
    seed: int = 0,
    resume: bool = False,
    compile: bool = False,
    precision: str = "auto",
    grad_checkpointing: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> list[Metrics]:
    """Train on a folder of photos, and return each epoch's metrics. `out` then opens with `load`.

    Runs on every device that `torchrun` or `accelerate launch` starts it on. The model kept is the
    last epoch's: choosing one by its validation score would make that score flatter it.

    Args:
        method: "transifc", "transifc_plus", "pmg" or "plain".
        backbone: A timm name; by default the method's own.
        recipe: "default", "pmg_paper" or "transifc_paper". The last also builds that paper's literal model.
        resume: Go on with the run in `out`, under the defaults that it began with; or start it.
        compile: Compile and graph the steps; see `TrainStep`.
        precision: "bf16", "fp16" or "no"; "auto" is mixed precision wherever the hardware has it.
        grad_checkpointing: Recompute the backbone's activations, to save memory.
        workers: Processes that decode photos; by default none on a CPU, and one a core beside a GPU.
        settings: Fields of `Recipe`, such as `epochs` and `batch_size`, and arguments of the
            method's factory, such as `k`.
    """
    chosen = Settings(
        method, recipe, settings | {"img_size": img_size} | ({"backbone": backbone} if backbone else {})
    )
    if backbone:
        look_up_backbone(backbone)  # a mistyped name fails now, not after every photo has been read
    check_count("seed", seed, minimum=0)
    accelerator = _make_accelerator(method)
    autocast_dtype = autocast_dtype_for(precision, accelerator.device)
    if accelerator.num_processes > 1:
        atexit.register(accelerator.state.destroy_process_group)  # not sooner: the caller may train again
    is_main = accelerator.is_main_process
    folder = RunFolder(Path(out))
    if is_main:
        folder.check_usable(resume)
    (recorded,) = broadcast_object_list([folder.settings() if is_main else None])

    photos = read_training_data(data, seed, progress=is_main)
    model, plan = chosen.build(photos.classes, seed, recorded)
    loop = Loop(accelerator, model, photos, plan, seed, compile, autocast_dtype, grad_checkpointing, workers)
    record = {
        "method": method,
        **model.factory_args,
        "pretrained_backbone": settings.get("pretrained_backbone", True),
        **asdict(plan),
        "seed": seed,
        "processes": accelerator.num_processes,
        "classes": photos.classes,
        "photos": photos.fingerprint,
    }

    with closing(folder):
        # Only the main process touches the folder, so the machines need not share a disk.
        (checkpoint,) = broadcast_object_list(
            [folder.claim(resume, record, photos.trained_on) if is_main else None]
        )
        if checkpoint is not None:
            loop.restore(checkpoint)
        del checkpoint
        if is_main:
            _log.info(_describe(model, loop))
            if loop.metrics:
                folder.publish(model, loop.metrics)  # the run may have died between the two writes
        while len(loop.metrics) < plan.epochs:
            metrics = loop.run_epoch()
            if is_main:
                folder.write_checkpoint(loop.checkpoint())
                folder.publish(model, loop.metrics)
                _log.info(_EPOCH_LINE.format(**metrics, epochs=plan.epochs))
        accelerator.wait_for_everyone()
    return loop.metrics


def _make_accelerator(method: str) -> Accelerator:
    return Accelerator(
        cpu=not torch.accelerator.is_available(),  # or CPU processes would each train alone
        mixed_precision="no",  # the steps see to it: accelerate allows a process only one precision
        dataloader_config=DataLoaderConfiguration(non_blocking=torch.cuda.is_available()),
        rng_types=[],
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=method == "pmg")],
    )


def _describe(model: Classifier, loop: Loop) -> str:
    photos = loop.photos
    return (
        f"{model.factory_args['backbone']} on {loop.accelerator.device}: {len(photos.classes)} classes, "
        f"{len(photos.train)} photos to train on, {len(photos.val)} held out"
        + (f"; resuming after epoch {len(loop.metrics)}" if loop.metrics else "")
    )

"""Starting and resuming a training run."""

import atexit
import multiprocessing
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import nn

from fgvc_layers.layers.checks import check_count
from fgvc_layers.models import load
from fgvc_layers.models.classifier import unwrap
from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.data.fingerprints import check_photos
from fgvc_layers.workflow.data.splits import digest_of, given_splits, split_photos
from fgvc_layers.workflow.outputs import unused_path
from fgvc_layers.workflow.precision import AUTOCAST_DTYPES, choose_attention, resolve_precision
from fgvc_layers.workflow.progress import log
from fgvc_layers.workflow.train.folder import Metrics, RunFolder, photos_trained_on
from fgvc_layers.workflow.train.frozen_fit import learn_statistics
from fgvc_layers.workflow.train.growing import inherit, set_classes
from fgvc_layers.workflow.train.loop import Machine
from fgvc_layers.workflow.train.second_look import second_look_pays
from fgvc_layers.workflow.train.settings import ONE_LOOK, Settings
from fgvc_layers.workflow.train.stages import Stages
from fgvc_layers.workflow.train.token_cache import TokenCache


def train(
    data: StrPath,
    out: StrPath | None = None,
    *,
    method: str | None = None,
    backbone: str | nn.Module | None = None,
    img_size: int | Sequence[int] | None = None,
    model: nn.Module | None = None,
    init: StrPath | None = None,
    forget: bool = False,
    columns: Mapping[str, str] | None = None,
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

    It first fits the classifiers on the frozen backbone, as epoch 0, and then fine-tunes. The last
    line describes the saved model: the last epoch's, unless that validates clearly worse than epoch 0.
    It runs on every device that `torchrun` or `accelerate launch` starts it on.

    Args:
        out: By default a new folder under `runs`.
        method, backbone, img_size: A registered method's name, and its factory's arguments. The
            defaults suit a laptop: `focus` for small subjects, else `plain`. A named recipe has its own.
        model: A built model to train, in place, instead.
        init: A saved model to go on from. It keeps the classes that the data lack, unless told to `forget`.
        columns: The table's own names for "path", "label", "group" and "split".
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
    if not state.is_main_process:
        log.setLevel("ERROR")
    out = out or unused_path(f"runs/{Path(data).resolve().stem or 'run'}-1")
    folder = RunFolder(Path(out), state.is_main_process)
    recorded = folder.on_main(folder.settings_to_resume, resume)
    precision = resolve_precision(precision, state.device)
    if recorded.get("precision", precision) != precision:
        log.warning("the run keeps the precision that it began with, %r", precision := recorded["precision"])
    machine, resuming = Machine(state, precision, compile, grad_checkpointing, workers), bool(recorded)

    start = unwrap(model) if model is not None else load(init) if init and not resuming else None
    named = {"backbone": backbone, "img_size": img_size}
    settings |= {key: value for key, value in named.items() if value is not None}
    chosen = Settings(method, recipe, settings, start, recorded)
    dataset = open_dataset(data, recorded.get("classes"), columns)
    given_train, given_val = given_splits(dataset)
    net, plan = chosen.build(len(dataset.classes), seed)
    if model is not None and net is not start:
        raise ValueError(f"a built model has its arguments already, got {chosen.model_args}; leave them out")
    source = folder.path if resuming else start.folder if start else None
    earlier = folder.on_main(photos_trained_on, source)
    photos, in_train = check_photos(given_train + given_val, earlier), len(given_train)
    if chosen.is_open and not folder.on_main(second_look_pays, net.to(state.device), photos[:in_train]):
        chosen = Settings(ONE_LOOK, recipe, settings, start, recorded)
        net, plan = chosen.build(len(dataset.classes), seed)
    net.to(state.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if model is None:
        choose_attention(net.backbone.net, AUTOCAST_DTYPES[precision])
    if grad_checkpointing:
        net.set_grad_checkpointing()
    name, (_, height, width) = net.factory_args["backbone"], net.input_size
    log.info(f"{chosen.method} on {name} at {height} x {width} px, on {state.device}, into {out}")

    inherited = inherit(net, None if resuming else source, photos[:in_train], forget or resuming)
    if len(classes := recorded.get("classes", inherited.classes)) < 2:
        raise ValueError(f"training needs two classes or more, and the data has only {classes[0]!r}")
    set_classes(net, classes)
    log.info(f"{len(classes)} classes: {', '.join(classes[:5])}{', ...' * (len(classes) > 5)}")
    if (lacking := inherited.lacking) and plan.epochs:
        log.warning(
            f"stopping at the frozen fit: fine-tuning would erase {len(lacking)} class(es) whose photos "
            f"the data lack, such as {lacking[0]!r}. Add them, or pass --forget"
        )

    fits_first = not resuming and (plan.frozen_fit or not plan.epochs or lacking)
    if fits_first and {layer.bias is None for layer in net.classifiers().values()} != {False}:
        raise ValueError("the frozen fit needs linear classifiers with a bias; set frozen_fit=false")
    if fits_first and not lacking:  # otherwise the features must stay those that the absent classes know
        learn_statistics(net, photos[:in_train])
    cache = None
    if plan.tune == "top" and plan.epochs and not lacking:
        cache = TokenCache(machine.reader(net, photos, "taking features"), photos, folder.path)
    if cache and not resuming:
        photos = cache.fill()
    elif fits_first or not (resuming or given_val):  # the hold-out finds near-duplicates by their features
        photos = machine.feature_taker(net, photos, "taking features")()
    sides = split_photos(photos, in_train, earlier, inherited.train, seed, resuming, dataset.is_published)
    del photos  # the sides have copied the features, the largest thing in memory
    digest = digest_of([list(zip(side.digests, side.labels, strict=True)) for side in sides])
    facts = {"seed": seed, "precision": precision, "processes": state.num_processes, "classes": classes}
    record = chosen.record(net, plan, **facts, photos=digest) | {"stops_early": bool(lacking)}
    plan = replace(plan, epochs=0) if lacking else plan
    try:
        folder.on_main(folder.claim, record, earlier[~earlier.among(sides[0])] + sides[0], resuming)
        log.info(f"{len(sides[0])} photos to train on, {len(sides[1])} held out")
        stages = Stages(net, *sides, plan, machine, folder, cache, doubts_val=not given_val)
        del sides  # fine-tuning replaces their features
        if fits_first:
            stages.fit_frozen(inherited)
        lines = stages.fine_tune(seed, resuming)
    finally:
        folder.lock.release()
        if cache:
            cache.file.close()
    net.folder = folder.path.resolve()
    return lines

"""How long a run will take, from timing a few images."""

import time

import torch

from fgvc_layers.models import Classifier
from fgvc_layers.models.probe import evaluating
from fgvc_layers.training import PredictStep, Recipe
from fgvc_layers.workflow.train.loop import Machine

_PASSES_AN_UPDATE = 3.3  # a backward pass costs about two forward ones, and the optimiser a little


def describe_duration(
    model: Classifier, recipe: Recipe, machine: Machine, photos: tuple[int, int], epochs_done: int | None
) -> str:
    """For this many (training, validation) photos. `epochs_done` is None before the frozen fit."""
    like = next(model.parameters())
    images = like.new_zeros(4 if like.is_cpu else recipe.batch_size, *model.input_size)
    images = images.contiguous(memory_format=torch.channels_last)
    step, passes = PredictStep(model, autocast_dtype=machine.autocast_dtype), 0

    def forward(*args: object, **options: object) -> torch.Tensor:
        nonlocal passes
        passes += 1
        return model(*args, **options)

    with evaluating(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        step(images).cpu()
        start = time.perf_counter()
        step(images).cpu()
        a_photo = (time.perf_counter() - start) / len(images) / machine.state.num_processes
        options = {"schedule": recipe.schedule, "jigsaw": False, "iteration": 0}
        list(
            model.losses(forward, images[:1], images.new_zeros(1).long(), recipe.make_criterion(), **options)
        )

    train, val = photos
    an_epoch = a_photo * (train * passes * (_PASSES_AN_UPDATE if recipe.backbone_lr else 1) + val)
    fit = a_photo * (train + val) if epochs_done is None else 0
    left = recipe.epochs - (epochs_done or 0)
    parts = [f"a first model in about {_spoken(fit)}"] if fit else []
    parts += [f"{left} epoch(s) of fine-tuning in about {_spoken(left * an_epoch)}"] if left else []
    return ", then ".join(parts) or "nothing is left to train"


def _spoken(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"

"""One training run, by the trainer's own loop, and its scores on the held-out photos."""

import time
from collections import Counter
from dataclasses import replace

import torch
from accelerate import Accelerator
from filelock import FileLock

from benchmarks.accuracy.authors import AuthorsLoop
from benchmarks.accuracy.focus import BoxShare, RandomFFA
from benchmarks.accuracy.frozen import run_frozen
from benchmarks.cases import DEVICE, HALF, ON_GPU
from fgvc_layers.models import PMG
from fgvc_layers.training.update import autocast_to
from fgvc_layers.workflow.batches import Normalise, Photos, make_loader
from fgvc_layers.workflow.loop import Loop


def hold_out(photos, seed):
    """Leave the test split alone, and hold out a third of the training photos: another for each seed."""
    ordered = sorted(photos.train, key=lambda sample: sample.label)
    val = ordered[seed % 3 :: 3]
    return replace(photos, train=sorted(set(ordered) - set(val)), val=val)


def run_trial(row, seed, photos, data, turn_file, workers):
    """Returns {measure: value}. Trials that share a device take turns at it, an epoch at a time."""
    model, recipe = row.resolve().build(photos.classes, seed)
    if row.variant == "random tokens":
        model.ffa = RandomFFA(model.ffa.k, reduce=model.ffa.reduce)
    if row.frozen:
        return run_frozen(model, recipe, photos, data)
    loop = (AuthorsLoop if row.variant == "authors" else Loop)(
        Accelerator(rng_types=[]),
        model,
        photos,
        recipe,
        seed,
        ON_GPU,
        HALF,
        grad_checkpointing=False,
        workers=workers,
    )

    loss, seconds = loop.train_epoch(1), []  # compilation falls here, and needs no turn
    for epoch in range(2, recipe.epochs + 1):
        with FileLock(turn_file).acquire(poll_interval=0.002):
            start = time.perf_counter()
            loss = loop.train_epoch(epoch)
            seconds.append(time.perf_counter() - start)
    model = loop.trained_model() if row.variant == "authors" else model
    return {
        "train_loss": loss,
        "seconds": recipe.epochs * min(seconds),
        **score(model, photos, data, workers),
    }


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def score(model, photos, data, workers):
    """Top-1; for PMG under each rule of combining too; and for FFA the share of its tokens in the box."""
    held_out, normalise = Photos(model.eval(), *photos.numbered(photos.val)), Normalise(model)
    boxes = BoxShare(model, held_out, data)
    right = Counter()
    for images, labels in make_loader(held_out, 32, DEVICE, workers):
        with autocast_to(HALF, DEVICE):
            features = model.forward_features(normalise(images))
            outputs = {"top1": model.forward_head(features)}
            if isinstance(model, PMG):
                default = model.combine
                for model.combine in ("logits", "probs", "concat"):
                    outputs[f"top1 {model.combine}"] = model.forward_head(features)
                model.combine = default
        right.update({name: int((y.argmax(1).cpu() == labels).sum()) for name, y in outputs.items()})
    return {name: 100 * count / len(held_out) for name, count in right.items()} | boxes.shares()

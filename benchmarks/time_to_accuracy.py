"""How long PMG takes, in each of our schedules, to reach the final accuracy of the authors' form.

python -m benchmarks.time_to_accuracy DATA --resnet resnet50 --img-size 448 --epochs 6

Every form gets the same pretrained weights, photos, crops, optimiser and cosine. On a GPU the authors'
form is fully tuned (bf16, channels-last, compiled, graphed) and ours has compile=True. Times include
decoding and any compilation, and leave out validation.
"""

import time
from dataclasses import replace
from pathlib import Path

import timm
import torch
import typer

from benchmarks.baselines import AuthorsPMG, authors_step, jigsaw_by_einops, jigsaw_by_swaps
from benchmarks.cases import DEVICE, ON_GPU
from fgvc_layers import TrainStep, pmg
from fgvc_layers.training import default_recipe
from fgvc_layers.training.replay import DeviceRates, Replay
from fgvc_layers.workflow.batches import AugmentedPhotos, Normalise, Photos, SeededShuffle, make_loader
from fgvc_layers.workflow.splitting import read_training_data

HALF = torch.bfloat16 if ON_GPU else None


def authors_form(classes, resnet, backbone):
    model = AuthorsPMG(classes, resnet)
    model.features.load_state_dict(timm.create_model(backbone, pretrained=True).state_dict())
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.1  # their 0.01 would handicap them in a short run
    optimizer = model.to(DEVICE, memory_format=torch.channels_last).make_optimizer(fused=ON_GPU)
    if not ON_GPU:
        return model, optimizer, lambda *batch: authors_step(model, optimizer, *batch, jigsaw_by_swaps)
    compiled, replay, rates = torch.compile(model), Replay(DEVICE), DeviceRates(optimizer, DEVICE)
    for parameter in model.parameters():  # fused SGD needs all of its buffers or none
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def step(*batch):
        with rates:
            replay(lambda *b: authors_step(compiled, optimizer, *b, jigsaw_by_einops, HALF), batch, None)

    return model, optimizer, step


@torch.no_grad()
def top1(model, loader, normalise):
    model.eval()
    right = 0
    for images, labels in loader:
        logits = model(normalise(images))
        right += (
            ((sum(logits) if isinstance(logits, list) else logits).argmax(1).cpu() == labels).sum().item()
        )
    return 100 * right / len(loader.dataset)


def curve(form, photos, resnet, backbone, img_size, recipe, seed):
    """Yield (seconds of training so far, top-1) after each epoch."""
    torch.manual_seed(seed)
    model = pmg(backbone, len(photos.classes), img_size=img_size).to(
        DEVICE, memory_format=torch.channels_last
    )
    model.pretrained_cfg.update(crop_pct=recipe.crop_pct, crop_mode=recipe.crop_mode)
    order, normalise = SeededShuffle(len(photos.train), seed), Normalise(model)
    train_set = AugmentedPhotos(model, *photos.numbered(photos.train))
    batches = make_loader(train_set, recipe.batch_size, DEVICE, sampler=order, drop_last=True)
    held_out = make_loader(Photos(model, *photos.numbered(photos.val)), 32, DEVICE)
    if form == "authors":
        model, optimizer, step = authors_form(len(photos.classes), resnet, backbone)
    else:
        optimizer = recipe.make_optimizer(model)
        step = TrainStep(model, optimizer, compile=ON_GPU, schedule=form, autocast_dtype=HALF)
    peaks, seconds = [group["lr"] for group in optimizer.param_groups], 0
    for epoch in range(recipe.epochs):
        model.train()
        order.current_epoch, start = epoch, time.perf_counter()
        for done, (images, labels) in enumerate(batches, epoch * len(batches)):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * recipe.lr_factor(done, recipe.epochs * len(batches))
            step(normalise(images), labels.to(DEVICE, non_blocking=True))
        if ON_GPU:
            torch.cuda.synchronize()
        seconds += time.perf_counter() - start
        yield seconds, top1(model, held_out, normalise)


def main(
    data: Path,
    resnet: str = "resnet50",
    weights: str = "tv_in1k",
    img_size: int = 448,
    epochs: int = 6,
    seed: int = 0,
    schedules: str = "paper,rotate,joint",
):
    photos, recipe = read_training_data(data, seed), replace(default_recipe("pmg"), epochs=epochs)
    print("| form | top-1 after each epoch | seconds | seconds to the authors' top-1 | speed-up |")
    print("| --- | --- | ---: | ---: | ---: |")
    for form in ("authors", *schedules.split(",")):
        points = list(curve(form, photos, resnet, f"{resnet}.{weights}", img_size, recipe, seed))
        if form == "authors":
            target = points[-1][1]
        reached = next((seconds for seconds, accuracy in points if accuracy >= target), None)
        if form == "authors":
            baseline = reached
        outcome = f"{reached:.0f} | {baseline / reached:.1f}x" if reached else "not reached | -"
        accuracies = ", ".join(f"{accuracy:.1f}" for _, accuracy in points)
        print(f"| {form} | {accuracies} | {points[-1][0]:.0f} | {outcome} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

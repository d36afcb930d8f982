"""Whole steps. A CPU takes smaller batches, and leaves out the forms that compile a whole model."""

from dataclasses import replace
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from accelerate import PartialState
from PIL import Image

from benchmarks.baselines import AuthorsPMG, authors_step, jigsaw_by_einops
from benchmarks.cases import DEVICE, HALF, ON_GPU
from fgvc_layers import PredictStep, TrainStep, pmg, transifc
from fgvc_layers.training import PAPER_RECIPES, default_recipe
from fgvc_layers.training.replay import Replay
from fgvc_layers.training.update import Update, autocast_to
from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.loaders import Normalise
from fgvc_layers.workflow.data.splits import split_dataset
from fgvc_layers.workflow.precision import prediction_dtype
from fgvc_layers.workflow.train.loop import Loop, Machine

BATCH, CLASSES = 16 if ON_GPU else 2, 200
SWIN = "swin_base_patch4_window12_384"
WARM_UP = 12 if ON_GPU else 1  # "rotate" records three graphs
# What `train` picks; on a CPU float32 too, which is all that many have.
in_each_precision = pytest.mark.parametrize(
    "half", [HALF] if ON_GPU else list(dict.fromkeys([None, HALF])), ids=str
)


def on_gpu(*forms):
    return list(forms) if ON_GPU else []


def tuned(module_or_images):
    return module_or_images.to(DEVICE, memory_format=torch.channels_last)


def batch_of(size, side):
    return torch.randn(size, 3, side, side, device=DEVICE), torch.randint(CLASSES, (size,), device=DEVICE)


def graphed(function):
    replay = Replay(DEVICE)
    return lambda *inputs: replay(function, inputs, variant=None)


def training_row(model, half):
    return f"{model}, batch {BATCH}, {'bf16' if half else 'fp32'}"


def our_step(model, method, form, half):
    schedule = next((name for name in ("rotate", "joint") if name in form), "paper")
    optimizer = PAPER_RECIPES[f"{method}_paper"].make_optimizer(tuned(model))
    return TrainStep(model, optimizer, compile="compile=True" in form, schedule=schedule, autocast_dtype=half)


def on_batch(step, *batch):
    return lambda _: step(*batch)


def pmg_step(form, half):
    images, labels = batch_of(BATCH, 448)
    if form.startswith("ours"):
        model = pmg(num_classes=CLASSES, pretrained_backbone=False)
        return on_batch(our_step(model, "pmg", form, half), tuned(images), labels)
    model, options = AuthorsPMG(CLASSES).to(DEVICE), {}
    if form != "paper":
        model, images = tuned(model), tuned(images)
        options = {"shuffle": jigsaw_by_einops, "autocast_dtype": half}
    optimizer = model.make_optimizer()
    step = partial(authors_step, torch.compile(model) if "compiled" in form else model, optimizer, **options)
    return on_batch(graphed(step) if "graphed" in form else step, images, labels)


def transifc_step(form, half):
    """The baselines are stock timm Swin-B, without TransIFC's layers."""
    images, labels = batch_of(BATCH, 384)
    if form.startswith("ours"):
        model = transifc(SWIN, CLASSES, pretrained_backbone=False, img_size=384)
        return on_batch(our_step(model, "transifc", form, half), tuned(images), labels)
    model = tuned(timm.create_model(SWIN, num_classes=CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable="graphed" in form)
    update = Update(optimizer, autocast_dtype=half)
    model = torch.compile(model) if "compiled" in form else model

    def step(images, labels):
        return update((F.cross_entropy(model(x), labels) for x in [images]), DEVICE)[0]

    return on_batch(graphed(step) if "graphed" in form else step, tuned(images), labels)


def prediction_step(form, size):
    images, half = batch_of(size, 448)[0], prediction_dtype("auto", DEVICE)
    if form.startswith("ours"):
        model = tuned(pmg(num_classes=CLASSES, pretrained_backbone=False)).eval()
        return on_batch(
            PredictStep(model, compile="compile=True" in form, autocast_dtype=half), tuned(images)
        )
    model = AuthorsPMG(CLASSES).to(DEVICE).eval()
    if form != "paper":
        model, images = tuned(model), tuned(images)
    model = torch.compile(model) if "compiled" in form else model

    @torch.no_grad()
    def step(images):
        with autocast_to(None if form == "paper" else half, DEVICE):
            return sum(model(images))

    return on_batch(graphed(step) if "graphed" in form else step, images)


def measure_steps(measure, table, row, forms, build, turns):
    forms = [*forms, *on_gpu("ours, compile=True", "compiled", "compiled, graphed")]
    measure(table, row, forms, build, [None], layer=False, warm_up=WARM_UP, turns=turns)


@in_each_precision
def test_pmg_training(measure, half):
    forms = ["ours", "ours, rotate", "ours, joint", "paper", "best", *on_gpu("ours, rotate, compile=True")]
    row = training_row("PMG ResNet-50, 448 px", half)
    measure_steps(measure, "Training step", row, forms, partial(pmg_step, half=half), turns=6)


@in_each_precision
def test_transifc_training(measure, half):
    row = training_row("TransIFC Swin-B, 384 px", half)
    measure_steps(
        measure, "Training step", row, ["ours", "best"], partial(transifc_step, half=half), turns=15
    )


@pytest.mark.parametrize("size", [1, 32 if ON_GPU else 4])
def test_prediction(measure, size):
    row, build = f"PMG ResNet-50, 448 px, batch {size}", partial(prediction_step, size=size)
    measure_steps(measure, "Prediction", row, ["ours", "paper", "best"], build, turns=9)


def test_an_epoch_with_decoding(measure, tmp_path):
    """What `fgvc-layers train` does in an epoch, beside as many steps on a batch that is already there."""
    backbone, side, steps = ("resnet50", 448, 60) if ON_GPU else ("resnet18", 128, 4)
    photo = Image.effect_noise((125, 94), 60).resize((500, 375), Image.Resampling.BICUBIC).convert("RGB")
    for split, count in (("train", 16 * steps), ("val", 2)):
        for number in range(count):
            (tmp_path / split / str(number % 2)).mkdir(parents=True, exist_ok=True)
            photo.save(tmp_path / split / str(number % 2) / f"{number}.jpg", quality=95)
    model = transifc(backbone, 2, pretrained_backbone=False, img_size=side)
    recipe = replace(default_recipe("transifc"), batch_size=16).resolved_for(model)
    loop = Loop(
        tuned(model),
        split_dataset(open_dataset(tmp_path), 0),
        recipe,
        0,
        Machine(PartialState(), HALF, ON_GPU),
    )
    images, labels = batch_of(16, side)
    images, labels = Normalise(model)(images), labels % 2

    forms = {
        "ours": lambda _: loop.train_epoch(1),
        "steps alone": lambda _: [loop.train_step(images, labels) for _ in range(steps)],
    }
    row = f"TransIFC {backbone}, {side} px, {steps} batches of 16 JPEGs of 500 x 375"
    measure("Epoch", row, list(forms), forms.get, [None], layer=False, warm_up=1, turns=3)

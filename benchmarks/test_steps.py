"""Whole steps. A CPU takes smaller batches, and leaves out the forms that compile a whole model."""

from dataclasses import replace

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


@pytest.mark.parametrize(
    "form",
    [
        *("ours", "ours, rotate", "ours, joint", "paper", "best"),
        *on_gpu("ours, compile=True", "ours, rotate, compile=True", "compiled", "compiled, graphed"),
    ],
)
@in_each_precision
def test_pmg_training(measure, form, half):
    images, labels = batch_of(BATCH, 448)
    if form.startswith("ours"):
        step, images = (
            our_step(pmg(num_classes=CLASSES, pretrained_backbone=False), "pmg", form, half),
            tuned(images),
        )
    else:
        model, options = AuthorsPMG(CLASSES).to(DEVICE), {}
        if form != "paper":
            model, images, options = (
                tuned(model),
                tuned(images),
                {"shuffle": jigsaw_by_einops, "autocast_dtype": half},
            )
        optimizer = model.make_optimizer()
        model = torch.compile(model) if "compiled" in form else model

        def step(images, labels):
            return authors_step(model, optimizer, images, labels, **options)

        step = graphed(step) if "graphed" in form else step
    row = training_row("PMG ResNet-50, 448 px", half)
    measure("Training step", row, form, lambda x: step(x, labels), [images], layer=False, warm_up=WARM_UP)


@pytest.mark.parametrize(
    "form", ["ours", "best", *on_gpu("ours, compile=True", "compiled", "compiled, graphed")]
)
@in_each_precision
def test_transifc_training(measure, form, half):
    """The baselines are stock timm Swin-B, without TransIFC's layers."""
    images, labels = batch_of(BATCH, 384)
    if form.startswith("ours"):
        model = transifc(SWIN, CLASSES, pretrained_backbone=False, img_size=384)
        step = our_step(model, "transifc", form, half)
    else:
        model = tuned(timm.create_model(SWIN, num_classes=CLASSES))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable="graphed" in form)
        update = Update(optimizer, autocast_dtype=half)
        model = torch.compile(model) if "compiled" in form else model

        def step(images, labels):
            return update((F.cross_entropy(model(x), labels) for x in [images]), DEVICE)[0]

        step = graphed(step) if "graphed" in form else step
    row = training_row("TransIFC Swin-B, 384 px", half)
    measure(
        "Training step", row, form, lambda x: step(x, labels), [tuned(images)], layer=False, warm_up=WARM_UP
    )


@pytest.mark.parametrize(
    "form", ["ours", "paper", "best", *on_gpu("ours, compile=True", "compiled, graphed")]
)
@pytest.mark.parametrize("size", [1, 32 if ON_GPU else 4])
def test_prediction(measure, size, form):
    images, _ = batch_of(size, 448)
    half = prediction_dtype(DEVICE)
    if form.startswith("ours"):
        model = tuned(pmg(num_classes=CLASSES, pretrained_backbone=False)).eval()
        step, images = PredictStep(model, compile="compile=True" in form, autocast_dtype=half), tuned(images)
    else:
        model = AuthorsPMG(CLASSES).to(DEVICE).eval()
        if form != "paper":
            model, images = tuned(model), tuned(images)
        model = torch.compile(model) if "compiled" in form else model

        @torch.no_grad()
        def step(images):
            with autocast_to(None if form == "paper" else half, DEVICE):
                return sum(model(images))

        step = graphed(step) if "graphed" in form else step
    row = f"PMG ResNet-50, 448 px, batch {size}"
    measure("Prediction", row, form, step, [images], layer=False, warm_up=WARM_UP)


@pytest.mark.parametrize("form", ["ours", "steps alone"])
def test_an_epoch_with_decoding(measure, form, tmp_path):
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

    def epoch(_):
        return (
            loop.train_epoch(1) if form == "ours" else [loop.train_step(images, labels) for _ in range(steps)]
        )

    row = f"TransIFC {backbone}, {side} px, {steps} batches of 16 JPEGs of 500 x 375"
    measure("Epoch", row, form, epoch, [None], layer=False, rounds=3)

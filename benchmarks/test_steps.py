"""Whole steps. A CPU takes smaller batches, and leaves out the rows that compile a whole model."""

from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F

from benchmarks.baselines import AuthorsPMG, authors_step, jigsaw_by_einops
from benchmarks.cases import DEVICE, HALF, ON_GPU
from fgvc_layers import PredictStep, TrainStep, pmg, transifc
from fgvc_layers.models import METHODS
from fgvc_layers.training.recipes import recipe_from
from fgvc_layers.training.replay import Replay
from fgvc_layers.training.update import Update, autocast_to
from fgvc_layers.workflow.precision import choose_attention, prediction_dtype

BATCH, CLASSES = 16 if ON_GPU else 2, 200
SWIN = "swin_base_patch4_window12_384"
STEPS_A_ROUND = 3 if ON_GPU else 1  # several let the host run ahead of a GPU, as it does in training
WARM_UP_ROUNDS = 4 if ON_GPU else 1  # "rotate" records three graphs, each after three eager steps
QUICK = {"ours", "paper", "best", "ours_compiled", "best_compiled_graphed"}
# What `train` picks; on a CPU float32 too, which is all that many have.
in_each_precision = pytest.mark.parametrize(
    "half",
    [HALF] if ON_GPU else list(dict.fromkeys([None, HALF])),
    ids=lambda half: "bf16" if half else "fp32",
)


def in_each_form(*eager, compiled=(), quick=()):
    on_gpu = ["ours_compiled", *compiled, "best_compiled", "best_compiled_graphed"] if ON_GPU else []
    forms = [pytest.param(form, marks=[pytest.mark.quick] * (form in quick)) for form in [*eager, *on_gpu]]
    return pytest.mark.parametrize("form", forms)


def tuned(module_or_images):
    return module_or_images.to(DEVICE, memory_format=torch.channels_last)


def batch_of(size, side):
    return torch.randn(size, 3, side, side, device=DEVICE), torch.randint(CLASSES, (size,), device=DEVICE)


def graphed(function):
    replay = Replay(DEVICE)
    return lambda *inputs: replay(function, inputs, variant=None)


def our_step(model, method, form, half):
    options = next(({"schedule": name} for name in ("rotate", "joint") if name in form), {})
    optimizer = recipe_from(METHODS[method].recipes[f"{method}_paper"]).make_optimizer(tuned(model))
    choose_attention(model.backbone.net, half)  # as `train` does
    return TrainStep(model, optimizer, compile="compiled" in form, autocast_dtype=half, **options)


def pmg_step(form, half):
    images, labels = batch_of(BATCH, 448)
    if form.startswith("ours"):
        model = pmg(num_classes=CLASSES, pretrained_backbone=False)
        return partial(our_step(model, "pmg", form, half), tuned(images), labels)
    model, options = AuthorsPMG(CLASSES).to(DEVICE), {}
    if form != "paper":
        model, images = tuned(model), tuned(images)
        options = {"shuffle": jigsaw_by_einops, "autocast_dtype": half}
    optimizer = model.make_optimizer()
    step = partial(authors_step, torch.compile(model) if "compiled" in form else model, optimizer, **options)
    return partial(graphed(step) if "graphed" in form else step, images, labels)


def transifc_step(form, half):
    """The baselines are stock timm Swin-B, without TransIFC's layers."""
    images, labels = batch_of(BATCH, 384)
    if form.startswith("ours"):
        model = transifc(SWIN, CLASSES, pretrained_backbone=False, img_size=384)
        return partial(our_step(model, "transifc", form, half), tuned(images), labels)
    model = tuned(timm.create_model(SWIN, num_classes=CLASSES))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable="graphed" in form)
    update = Update(optimizer, autocast_dtype=half)
    model = torch.compile(model) if "compiled" in form else model

    def step(images, labels):
        return update((F.cross_entropy(model(x), labels) for x in [images]), DEVICE)[0]

    return partial(graphed(step) if "graphed" in form else step, tuned(images), labels)


def prediction_step(form, size):
    images, half = batch_of(size, 448)[0], prediction_dtype("auto", DEVICE)
    if form.startswith("ours"):
        model = tuned(pmg(num_classes=CLASSES, pretrained_backbone=False)).eval()
        return partial(PredictStep(model, compile="compiled" in form, autocast_dtype=half), tuned(images))
    model = AuthorsPMG(CLASSES).to(DEVICE).eval()
    if form != "paper":
        model, images = tuned(model), tuned(images)
    model = torch.compile(model) if "compiled" in form else model

    @torch.no_grad()
    def step(images):
        with autocast_to(None if form == "paper" else half, DEVICE):
            return sum(model(images))

    return partial(graphed(step) if "graphed" in form else step, images)


def time_step(benchmark, group, step, rounds):
    benchmark.group = group
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    benchmark.pedantic(step, rounds=rounds, warmup_rounds=WARM_UP_ROUNDS, iterations=STEPS_A_ROUND)
    if ON_GPU:
        benchmark.extra_info["peak_bytes"] = torch.cuda.max_memory_allocated()


def training_title(model, half):
    return f"Training step: {model}, batch {BATCH}, {'bf16' if half else 'fp32'}"


@in_each_form(
    "ours", "ours_rotate", "ours_joint", "paper", "best", compiled=["ours_rotate_compiled"], quick=QUICK
)
@in_each_precision
def test_pmg_training(benchmark, half, form):
    time_step(benchmark, training_title("PMG ResNet-50, 448 px", half), pmg_step(form, half), rounds=6)


@in_each_form("ours", "best", quick=QUICK)
@in_each_precision
def test_transifc_training(benchmark, half, form):
    time_step(benchmark, training_title("TransIFC Swin-B, 384 px", half), transifc_step(form, half), rounds=9)


@in_each_form("ours", "paper", "best")
@pytest.mark.parametrize("size", [1, 32 if ON_GPU else 4], ids="batch{}".format)
def test_prediction(benchmark, size, form):
    group = f"Prediction: PMG ResNet-50, 448 px, batch {size}"
    time_step(benchmark, group, prediction_step(form, size), rounds=9)

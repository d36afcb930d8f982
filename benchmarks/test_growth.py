"""Time and memory at the usual size and at ten times it. Each should grow tenfold, but L2's time."""

import pytest
import torch

from benchmarks.cases import DEVICE, ON_GPU, Case
from fgvc_layers import FFA, HSFA, JigsawShuffle
from fgvc_layers.layers.stage_head import NormReluMax

# How to build each layer, its input's channels, and that input's usual and larger side.
LAYERS = {
    "ffa_cosine": (lambda: FFA(30, "cosine"), 128, (112, 354)),
    "ffa_distance": (lambda: FFA(30, "distance"), 128, (112, 354)),
    "ffa_l2": (lambda: FFA(30, "l2"), 128, (28, 89)),
    "jigsaw": (lambda: JigsawShuffle(8), 3, (448, 1416)),
    "hsfa": (HSFA, 128, (112, 354)),
    "norm_relu_max": (lambda: NormReluMax(1024), 1024, (56, 177)),
}


@pytest.mark.parametrize("size", ["usual", "tenfold"])
@pytest.mark.parametrize("name", LAYERS)
def test_growth(measure, name, size):
    build, channels, sides = LAYERS[name]
    case = Case(16 if ON_GPU else 2, channels, sides[size == "tenfold"], "fp32", "NHWC")
    inputs = [[x] for x in case.inputs()] if name == "hsfa" else case.inputs()
    measure(
        f"Growth: {name}, from {case._replace(side=sides[0])}", torch.no_grad()(build().to(DEVICE)), inputs
    )

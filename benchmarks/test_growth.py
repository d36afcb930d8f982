"""Time and memory at the usual size and at ten times it, which should take about ten times each."""

from functools import partial

import pytest

from benchmarks.cases import DEVICE, Case
from benchmarks.test_layers import choose
from fgvc_layers import FFA, HSFA, JigsawShuffle
from fgvc_layers.layers.norm_relu_max import NormBeforeMax, relu_max


@pytest.mark.parametrize("larger", [False, True])
@pytest.mark.parametrize(
    ("name", "channels", "sides"),
    [
        ("FFA, cosine", 128, (112, 354)),
        ("FFA, distance", 128, (112, 354)),
        ("FFA, l2", 128, (28, 89)),
        ("JigsawShuffle", 3, (448, 1416)),
        ("HSFA", 128, (112, 354)),
        ("BN, ReLU, max", 1024, (56, 177)),
    ],
)
def test_growth(measure, name, channels, sides, larger):
    norm, hsfa = NormBeforeMax(channels, device=DEVICE), HSFA()
    layers = {
        **{f"FFA, {scorer}": FFA(30, scorer) for scorer in ("cosine", "distance", "l2")},
        "JigsawShuffle": JigsawShuffle(8),
        "HSFA": lambda x: hsfa([x]),
        "BN, ReLU, max": lambda x: relu_max(norm(x)),
    }
    case = Case(16 if DEVICE.type == "cuda" else 2, channels, sides[larger], "fp32", "NHWC")
    build = partial(choose, ours=layers[name])
    measure("Ten times the size", f"{name}: {case}", ["ours"], build, case.inputs())

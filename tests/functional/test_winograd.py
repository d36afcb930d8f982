import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fgvc_layers import PMGStageHead
from fgvc_layers.functional import winograd
from fgvc_layers.functional.winograd import winograd_conv
from fgvc_layers.layers.stage_head import convolve


@pytest.fixture
def wide():
    """The smallest input and convolution that take Winograd's method."""
    torch.manual_seed(0)
    return torch.randn(4, 256, 16, 16).relu(), nn.Conv2d(256, 256, 3, padding=1, bias=False)


def relative_error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("seed", range(20))
def test_values_and_gradients_are_those_of_conv2d(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(winograd, "_TILES_AT_ONCE", draw.choice([1, 8, 1024]))
    torch.manual_seed(seed)
    batch, inputs, outputs, height, width = (draw.randint(1, most) for most in (5, 6, 6, 14, 14))
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    x, weight = (
        torch.randn(shape, dtype=torch.float64).contiguous(memory_format=layout).requires_grad_()
        for shape in ((batch, inputs, height, width), (outputs, inputs, 3, 3))
    )
    found, exact = winograd_conv(x, weight), F.conv2d(x, weight, padding=1)
    grad = torch.randn_like(exact)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, (x, weight), grad)),
        (exact, *torch.autograd.grad(exact, (x, weight), grad)),
    )


@pytest.mark.parametrize("outlier", [1, 1000])
def test_float32_rounds_little(wide, outlier):
    x, conv = wide
    x[:, 0] *= outlier
    assert relative_error(convolve(x, conv), F.conv2d(x.double(), conv.weight.double(), padding=1)) < 5e-6


def test_a_nan_stays_in_its_sample(wide):
    x, conv = wide
    x[1, 0, 0, 0] = torch.nan
    assert convolve(x, conv).isnan().flatten(1).any(1).tolist() == [False, True, False, False]


def test_a_head_does_under_half_the_arithmetic_unless_its_convolution_is_hooked(wide):
    def run():
        with FlopCounterMode(display=False) as counter:
            return head.forward_features(wide[0]), counter.get_total_flops()

    head, seen = PMGStageHead(256, 0), []
    fast, fast_flops = run()
    head.conv.register_forward_hook(lambda *_: seen.append(True))
    direct, direct_flops = run()
    assert seen == [True]
    assert fast_flops < direct_flops / 2
    assert relative_error(fast, direct) < 5e-6


@pytest.mark.parametrize(
    "change",
    [
        {"bias": True},
        {"stride": 2},
        {"dilation": 2},
        {"padding": 0},
        {"kernel_size": 1},
        {"padding_mode": "reflect"},
        {"in_channels": 512, "groups": 2},
    ],
    ids=str,
)
def test_a_replaced_convolution_runs_as_it_is(change):
    built = {"in_channels": 256, "out_channels": 256, "kernel_size": 3, "padding": 1, "bias": False}
    conv = nn.Conv2d(**built | change)
    x = torch.randn(4, conv.in_channels, 16, 16)
    assert torch.equal(convolve(x, conv), conv(x))


def test_lower_precisions_take_the_direct_convolution(wide):
    x, conv = wide
    assert winograd.winograd_pays(x, conv.weight)
    assert not winograd.winograd_pays(x.bfloat16(), conv.weight.bfloat16())
    with torch.autocast("cpu"):
        assert not winograd.winograd_pays(x, conv.weight)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert not winograd.winograd_pays(x, conv.weight)
    finally:
        matmul.fp32_precision = before


def test_it_compiles_whole_for_any_size(wide):
    x, conv = wide
    compiled = torch.compile(convolve, fullgraph=True, backend="aot_eager")
    for images in (x, torch.randn(5, 256, 18, 15), x[:2]):
        found, exact = compiled(images, conv), conv(images)
        assert relative_error(found, exact) < 5e-6
        grads = (torch.autograd.grad(y.square().sum(), conv.weight)[0] for y in (found, exact))
        assert relative_error(*grads) < 2e-5

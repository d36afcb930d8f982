"""What every layer promises."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fgvc_layers import FFA, HSFA, JigsawShuffle, PMGStageHead
from tests.references import FLOATS, SIMILARITIES, assert_near, laid_out


class TwoStages(nn.Module):
    def __init__(self, *args):
        super().__init__()
        self.hsfa = HSFA(*args)

    def forward(self, x):
        return self.hsfa([x, x[:, :3, :5]])


LAYERS = {
    **{f"ffa-{similarity}": FFA(5, similarity) for similarity in SIMILARITIES},
    "hsfa": TwoStages(["max", FFA(3, reduce="mean")]),
    "hsfa-grid": TwoStages(["max", "avg"], 3),
    "jigsaw": JigsawShuffle(3, p=0.9),
    "head": PMGStageHead(6, 4, 8, 10),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return copy.deepcopy(LAYERS[request.param])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def x(request, layer):
    layer.to(request.param)
    return torch.randn(6, 6, 7, 7, device=request.param)


def output_and_gradient(layer, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    output = layer(x)
    weights = torch.linspace(-1, 2, output.numel(), device=x.device).view(output.shape)
    return output, torch.autograd.grad((output * weights).sum(), x)[0]


def assert_same(actual, expected, tolerance=1e-4):
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b, tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
def test_keeps_the_dtype(layer, x, dtype):
    x = x.to(dtype)
    expected, _ = output_and_gradient(copy.deepcopy(layer), x.float())
    output, gradient = output_and_gradient(layer.to(dtype), x)
    assert output.dtype == gradient.dtype == dtype
    assert gradient.isfinite().all()
    assert_near(output, expected, 20 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_autocast(layer, x, dtype):
    with torch.autocast(x.device.type, dtype):
        output, gradient = output_and_gradient(layer, x)
    assert gradient.isfinite().all()
    assert_near(output, output_and_gradient(layer, x)[0], 20 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("layout", ["permuted", "sliced"])
def test_any_strides(layer, x, layout):
    assert_same(output_and_gradient(layer, laid_out(x, layout)), output_and_gradient(layer, x))


@pytest.mark.parametrize("training", [True, False])
def test_empty_batch(layer, x, training):
    output, gradient = output_and_gradient(layer.train(training), x[:0])
    assert output.shape == (0, *layer(x).shape[1:])
    assert gradient.shape == x[:0].shape
    assert all(buffer.isfinite().all() for buffer in layer.buffers())


def gradient_jitters(layer, x):
    """torch's adaptive pooling adds up its gradient with atomics on CUDA."""
    return x.is_cuda and isinstance(layer, TwoStages) and layer.hsfa.output_size != (1, 1)


def test_pickle(layer, x):
    copied, tolerance = pickle.loads(pickle.dumps(layer)), 1e-6 if gradient_jitters(layer, x) else 0
    assert_same(output_and_gradient(copied, x), output_and_gradient(layer, x), tolerance)


def test_reads_no_value_on_the_host(layer):
    # A meta tensor has no values, so any read would raise.
    output, _ = output_and_gradient(layer.to("meta"), torch.empty(6, 6, 7, 7, device="meta"))
    assert output.is_meta


def test_compiles_as_one_graph(layer, x):
    torch.compiler.reset()
    eager, compiled = (
        copy.deepcopy(layer),
        torch.compile(layer, fullgraph=True, options={"fallback_random": True}),
    )
    assert_same(output_and_gradient(compiled, x), output_and_gradient(eager, x))
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())


def test_compiles_with_dynamic_shapes_in_either_mode(layer, x):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for training, images in [(True, x), (True, x[:4]), (False, laid_out(x, "permuted"))]:
        layer.train(training)
        assert_same(output_and_gradient(compiled, images), output_and_gradient(layer, images))


def test_deterministic_mode(layer, x):
    if gradient_jitters(layer, x):
        pytest.skip("torch has no deterministic backward pass for adaptive pooling on CUDA")
    torch.use_deterministic_algorithms(True)
    try:
        assert_same(output_and_gradient(layer, x), output_and_gradient(layer, x), 0)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.cuda
def test_in_a_cuda_graph(layer):
    layer.cuda()
    x = torch.randn(6, 6, 7, 7, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(layer), (x,))
    fresh = torch.randn_like(x)
    assert_same(output_and_gradient(graphed, fresh), output_and_gradient(layer, fresh))


@pytest.mark.cuda
def test_on_another_stream_and_the_last_device(layer):
    x = torch.randn(6, 6, 7, 7, device="cuda:0")
    expected = output_and_gradient(layer.to(x.device), x)
    other = torch.device("cuda", torch.cuda.device_count() - 1)
    x, layer = x.to(other), layer.to(other)
    torch.cuda.synchronize(other)
    with torch.cuda.stream(torch.cuda.Stream(other)), torch.cuda.device(0):
        actual = output_and_gradient(layer, x)
    torch.cuda.synchronize(other)
    assert_same(actual, expected)

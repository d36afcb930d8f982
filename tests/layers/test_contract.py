"""What every layer promises."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
from accelerate import cpu_offload
from torch import nn
from torch.autograd import forward_ad
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

from fgvc_layers import FFA, HSFA, CovariancePool, FocusCrop, GeMPool, JigsawShuffle, PMGStageHead
from tests.conftest import DEVICE
from tests.references import FLOATS, SIMILARITIES, assert_near, laid_out


class TwoStages(nn.Module):
    def __init__(self, *args):
        super().__init__()
        self.hsfa = HSFA(*args)

    def forward(self, x):
        return self.hsfa([x, x[:, :3, :5]])


class ScoredByItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.crop = FocusCrop((4, 5))

    def forward(self, x):
        return self.crop(x, x[:, 0])


LAYERS = {
    **{f"ffa-{similarity}": FFA(5, similarity) for similarity in SIMILARITIES},
    "hsfa": TwoStages(["max", FFA(3, reduce="mean")]),
    "hsfa-grid": TwoStages(["max", "avg"], 3),
    "jigsaw": JigsawShuffle(3, p=0.9),
    "head": PMGStageHead(6, 4, 8, 10),
    "gem": GeMPool(),
    "covariance": CovariancePool(6, 4),
    "bilinear": CovariancePool(6, 4, "bilinear"),
    "focus-crop": ScoredByItself(),
}
WITH_KERNELS = {"ffa-cosine", "ffa-distance", "hsfa", "jigsaw", "head"}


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
    """torch's adaptive pooling and `grid_sample` add up their gradients with atomics on CUDA."""
    is_adaptive = isinstance(layer, TwoStages) and layer.hsfa.output_size != (1, 1)
    return x.is_cuda and (is_adaptive or isinstance(layer, ScoredByItself))


def test_pickle(layer, x):
    copied, tolerance = pickle.loads(pickle.dumps(layer)), 1e-6 if gradient_jitters(layer, x) else 0
    assert_same(output_and_gradient(copied, x), output_and_gradient(layer, x), tolerance)


def test_reads_no_value_on_the_host(layer):
    # A meta tensor has no values, so any read would raise.
    output, _ = output_and_gradient(layer.to("meta"), torch.empty(6, 6, 7, 7, device="meta"))
    assert output.is_meta


def test_compiles_as_one_graph(path, layer, x):
    torch.compiler.reset()
    eager, compiled = (
        copy.deepcopy(layer),
        torch.compile(layer, fullgraph=True, options={"fallback_random": True}),
    )
    with path(kernel=True):
        actual = output_and_gradient(compiled, x)
    assert_same(actual, output_and_gradient(eager, x))
    torch.testing.assert_close(layer.state_dict(), eager.state_dict())


@pytest.fixture(params=["pytorch", "triton"])
def path(request, layer, x, monkeypatch):
    """`with path(kernel=...)` fails unless a kernel runs inside just where one should."""
    monkeypatch.setenv("FGVC_LAYERS_NO_KERNELS", "1")
    is_on = request.param == "triton" and x.device.type == DEVICE
    launches = request.getfixturevalue("launches") if request.param == "triton" else []

    @contextmanager
    def expect(kernel):
        name = request.node.callspec.params["layer"]
        has_kernel = name in WITH_KERNELS and (layer.training or name != "jigsaw")
        launches.clear()
        yield
        assert bool(launches) == (kernel and is_on and has_kernel)

    return expect


def test_compiles_with_dynamic_shapes_in_either_mode(path, layer, x):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for training, images in [(True, x), (True, x[:4]), (False, laid_out(x, "permuted"))]:
        layer.train(training)
        with path(kernel=True):
            actual = output_and_gradient(compiled, images)
        assert_same(actual, output_and_gradient(layer, images))


@pytest.mark.filterwarnings("error:.*batching rule")
@pytest.mark.parametrize("training", [True, False])
def test_every_way_to_differentiate_agrees(path, layer, x, training):
    # torch.func refuses any BatchNorm that updates its statistics.
    layer = torch.func.replace_all_batch_norm_modules_(layer) if training else layer.eval()
    with path(kernel=True):
        output, gradient = output_and_gradient(layer, x)
    weights, tangent = (
        torch.linspace(-1, 2, output.numel(), device=x.device).view(output.shape),
        torch.randn_like(x),
    )

    def loss(x):
        torch.manual_seed(1)
        return (layer(x) * weights).sum()

    assert gradient.abs().max() > 0
    with path(kernel=False):
        assert_near(torch.func.grad(loss)(x), gradient, 1e-3)
        by_jvp = torch.func.jvp(loss, (x,), (tangent,))[1]
    with path(kernel=False), forward_ad.dual_level():
        by_duals = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, tangent))).tangent
    for slope in (by_duals, by_jvp):
        assert slope.item() == pytest.approx((gradient * tangent).sum().item(), rel=2e-3, abs=1e-3)


def test_a_function_transform_compiles(path, layer, x):
    torch.compiler.reset()
    layer.train(isinstance(layer, JigsawShuffle))
    gradient = torch.func.grad(lambda x: layer(x).cumsum(-1).square().sum())
    torch.manual_seed(1)
    with path(kernel=False):
        actual = torch.compile(gradient, fullgraph=True, backend="aot_eager")(x)
    torch.manual_seed(1)
    assert_near(actual, gradient(x), 1e-4)


def test_a_batch_of_gradients_at_once(path, layer, x):
    with path(kernel=True):
        output = layer(x.requires_grad_())
    grads = torch.randn(2, *output.shape, device=x.device)
    expected = [torch.autograd.grad(output, x, grad, retain_graph=True)[0] for grad in grads]
    assert_near(torch.autograd.grad(output, x, grads, is_grads_batched=True)[0], torch.stack(expected), 1e-5)


@pytest.mark.filterwarnings("error:.*batching rule")
def test_vmap(path, layer, x):
    layer.train(isinstance(layer, JigsawShuffle))
    batches = torch.stack([x, x.flip(2) * 2])
    torch.manual_seed(1)
    with path(kernel=False):
        mapped = torch.func.vmap(layer, randomness="same")(batches)
    assert_near(mapped, torch.stack([output_and_gradient(layer, batch)[0] for batch in batches]), 1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_torch_fx(layer, x, training):
    model = nn.Sequential(copy.deepcopy(layer), nn.Tanh()).train(training)
    extractor = create_feature_extractor(model, {get_graph_node_names(model)[training ^ 1][-2]: "out"})
    expected = output_and_gradient(layer.train(training), x)
    assert_same(output_and_gradient(lambda x: extractor(x)["out"], x), expected)
    assert_same(output_and_gradient(torch.fx.symbolic_trace(layer), x), expected)


def test_hooks_fire_on_every_submodule(layer, x):
    called = set()
    for module in layer.modules():
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    layer(x)
    assert called == {module for module in layer.modules() if not isinstance(module, nn.ModuleList)}


def test_offloaded_weights_are_fetched(layer, x):
    for tensor in layer.state_dict().values():
        tensor += torch.rand_like(tensor) if tensor.is_floating_point() else 0
    expected = layer.eval()(x)
    assert_near(cpu_offload(layer, x.device, offload_buffers=True)(x), expected, 1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_exports_without_our_operators(path, layer, x, strict):
    program = torch.export.export(layer.eval(), (x,), strict=strict)
    assert not any("fgvc_layers" in str(node.target) for node in program.graph.nodes)
    with path(kernel=False):
        exported = program.module()(x)
    with path(kernel=True):
        assert_near(exported, layer(x), 1e-4)


def test_a_video_is_told_to_fold_its_frames(layer):
    with pytest.raises(ValueError, match=r"got \(2, .*6, 7, 7\); fold the frames"):
        layer(torch.ones(2, 3, 6, 7, 7))


def test_deterministic_mode(layer, x):
    if gradient_jitters(layer, x):
        pytest.skip("torch has no deterministic backward pass for this on CUDA")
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


@pytest.mark.parametrize("layer", [FFA(5, "l2", "mean", 1, "NHWC"), JigsawShuffle((2, 3), 0.5), FocusCrop(7)])
def test_a_repr_builds_the_layer_again(layer):
    assert vars(eval(repr(layer), {type(layer).__name__: type(layer)})) == vars(layer)

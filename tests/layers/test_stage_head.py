import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fgvc_layers import PMGStageHead
from fgvc_layers.layers.dispatch import use_triton
from fgvc_layers.layers.stage_head import NormReluMax
from tests import references
from tests.conftest import DEVICE
from tests.references import FLOATS, assert_near, laid_out, layouts


def norm_and_pool(x, norm):
    return norm(x).flatten(1)


def random_norm(channels, **options):
    norm = NormReluMax(channels, **options)
    with torch.no_grad():
        norm.weight.normal_()[::5] = 0  # scales of both signs, and zero
        norm.bias.normal_()
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
    return norm


def assert_equals_plain_modules(x, norm, tolerance):
    norm.to(x.device)
    exact_x, exact_norm = x.detach().double().requires_grad_(), copy.deepcopy(norm).double()
    if x.element_size() == 2 and not use_triton(x):
        # The plain modules round the normalised map, which makes ties that float64 does not have.
        exact_x, exact_norm = x.detach().requires_grad_(), copy.deepcopy(norm)
    actual, expected = norm_and_pool(x.requires_grad_(), norm), references.norm_relu_max(exact_x, exact_norm)
    assert actual.dtype == x.dtype
    assert_near(actual, expected, tolerance)
    grad = torch.randn_like(actual)
    for a, b in zip(
        (*torch.autograd.grad(actual, [x, *norm.parameters()], grad), *norm.buffers()),
        (
            *torch.autograd.grad(expected, [exact_x, *exact_norm.parameters()], grad.to(expected)),
            *exact_norm.buffers(),
        ),
        strict=True,
    ):
        assert_near(a, b, tolerance)


@pytest.mark.parametrize("training", [True, False])
@given(st.integers(1, 4), st.integers(1, 70), st.integers(3, 20), st.sampled_from(FLOATS), layouts)
def test_fused_tail_equals_the_plain_modules(device, training, batch, channels, side, dtype, layout):
    x = laid_out(torch.randn(batch, channels, side, side - 1).to(device, dtype), layout)
    assert_equals_plain_modules(
        x, random_norm(channels).train(training), max(1e-4, 2 * torch.finfo(dtype).eps)
    )


@pytest.mark.parametrize("layout", ["dense", "permuted"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_large_map(dtype, layout):
    x = laid_out(torch.randn(5, 64, 60, 60).to(dtype), layout)
    norm = random_norm(64).to(torch.float64 if dtype == torch.float64 else torch.float32)
    assert_equals_plain_modules(x, norm, max(1e-10, torch.finfo(dtype).eps))


@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_a_mean_that_dwarfs_the_variance(device, layout):
    x = laid_out(torch.randn(4, 6, 56, 56, device=device) + 1e4, layout)
    assert_equals_plain_modules(x, random_norm(6), 3e-3)


@pytest.mark.parametrize("training", [True, False])
def test_scales_that_are_all_positive(device, training):
    norm = random_norm(6).train(training)
    norm.weight.data.abs_().add_(0.1)
    assert_equals_plain_modules(torch.randn(4, 6, 5, 5, device=device), norm, 1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(training):
    norm, x = random_norm(3).double().train(training), torch.randn(3, 3, 2, 2).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: norm_and_pool(x, norm).square(), x)


def test_cumulative_running_statistics(device):
    norm = random_norm(6, momentum=None)
    for _ in range(3):
        assert_equals_plain_modules(torch.randn(4, 6, 5, 5, device=device), norm, 1e-4)


@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_a_nan_reaches_the_output(device, layout):
    x = laid_out(torch.randn(2, 20, 4, 4, device=device), layout)
    x[1, 2, 3, 0] = torch.nan
    assert norm_and_pool(x, random_norm(20).to(device).eval()).isnan().nonzero().tolist() == [[1, 2]]


def test_the_kernel_stores_no_map_but_its_input(launches):
    x, saved = torch.randn(2, 6, 9, 9, device=DEVICE, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm_and_pool(x, random_norm(6).to(DEVICE))
    assert [t.data_ptr() for t in saved if t.numel() > 12] == [x.data_ptr()]
    assert launches == ["norm_relu_max"]


def test_the_head_is_the_papers_sequence(device):
    head = PMGStageHead(3, 5, 8, 12).to(device)
    head.norm = random_norm(12).to(device)
    paper = nn.Sequential(
        *(nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten()),
        *(nn.BatchNorm1d(12), nn.Linear(12, 8), nn.BatchNorm1d(8), nn.ELU(), nn.Linear(8, 5)),
    ).to(device)
    paper.load_state_dict(dict(zip(paper.state_dict(), head.state_dict().values(), strict=True)))
    x = torch.randn(6, 3, 9, 13, device=device)
    assert_near(head(x), paper(x), 1e-4)


@pytest.mark.parametrize(
    "change", [nn.SyncBatchNorm.convert_sync_batchnorm, torch.func.replace_all_batch_norm_modules_]
)
def test_tools_that_change_batch_norms_reach_the_tail(change):
    head, x = PMGStageHead(3, 0, 8, 12), torch.randn(2, 3, 4, 4)
    head.norm = random_norm(12)
    head = change(head).eval()
    torch.testing.assert_close(head(x), references.norm_relu_max(head.conv(head.project(x)), head.norm))


@pytest.mark.parametrize("training", [True, False])
def test_the_norm_gives_one_shape_hooked_or_not(device, training):
    head, shapes = PMGStageHead(3, 5, 8, 12).to(device).train(training), []
    assert head.norm(torch.randn(2, 12, 4, 5, device=device)).shape == (2, 12, 1, 1)
    head.norm.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    head.norm.register_full_backward_hook(lambda _, __, grads: shapes.append(grads[0].shape))
    head(torch.randn(2, 3, 4, 5, device=device)).sum().backward()
    assert shapes == [(2, 12, 1, 1)] * 2


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives_on_every_path(device, training):
    norm, x = random_norm(6).to(device).train(training), torch.randn(3, 6, 4, 5, device=device)

    def second(function, x, norm):
        inputs = [x.requires_grad_(), *norm.parameters()]
        first = torch.autograd.grad(function(x, norm).pow(3).sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    expected = second(references.norm_relu_max, x.double(), copy.deepcopy(norm).double())
    for a, b in zip(second(norm_and_pool, x, norm), expected, strict=True):
        assert_near(a, b, 1e-4)


def test_tokens_and_either_layout_give_the_same():
    head, x = PMGStageHead(3, 5, 8, 12).eval(), torch.randn(2, 3, 4, 4)
    tokens = torch.cat([torch.randn(2, 2, 3), x.flatten(2).mT], dim=1)
    for options, same in [
        ({"input_fmt": "NHWC"}, x.permute(0, 2, 3, 1)),
        ({"num_prefix_tokens": 2}, tokens),
    ]:
        other = PMGStageHead(3, 5, 8, 12, **options).eval()
        other.load_state_dict(head.state_dict())
        torch.testing.assert_close(other(same), head(x))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 4, 4, 3), "3 channels, got 4.*input_fmt"), ((2, 17, 3), "square.*num_prefix_tokens")],
)
def test_bad_input(shape, message):
    with pytest.raises(ValueError, match=message):
        PMGStageHead(3, 5, 8, 12)(torch.ones(shape))

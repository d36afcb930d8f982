import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fgvc_layers import PMGStageHead
from fgvc_layers.layers.stage_head import norm_and_pool
from tests import references
from tests.references import FLOATS, assert_near, laid_out, layouts


def random_norm(channels, **options):
    norm = nn.BatchNorm2d(channels, **options)
    with torch.no_grad():
        norm.weight.normal_()[::5] = 0  # scales of both signs, and zero
        norm.bias.normal_()
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
    return norm


def assert_equals_plain_modules(x, norm, tolerance):
    norm.to(x.device)
    exact_x, exact_norm = x.detach().double().requires_grad_(), copy.deepcopy(norm).double()
    actual, expected = norm_and_pool(x.requires_grad_(), norm), references.norm_relu_max(exact_x, exact_norm)
    assert actual.dtype == x.dtype
    assert_near(actual, expected, tolerance)
    grad = torch.randn_like(actual)
    for a, b in zip(
        (*torch.autograd.grad(actual, [x, *norm.parameters()], grad), *norm.buffers()),
        (
            *torch.autograd.grad(expected, [exact_x, *exact_norm.parameters()], grad.double()),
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
def test_across_groups_of_samples(dtype, layout):
    x = laid_out(torch.randn(5, 64, 60, 60).to(dtype), layout)
    norm = random_norm(64).to(torch.float64 if dtype == torch.float64 else torch.float32)
    assert_equals_plain_modules(x, norm, max(1e-10, torch.finfo(dtype).eps))


@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_a_mean_that_dwarfs_the_spread(device, layout):
    x = laid_out(torch.randn(4, 6, 56, 56, device=device) + 1e4, layout)
    assert_equals_plain_modules(x, random_norm(6), 3e-3)


def test_scales_that_are_all_positive(device):
    assert_equals_plain_modules(torch.randn(4, 6, 5, 5, device=device), nn.BatchNorm2d(6), 1e-4)


def test_cumulative_running_statistics(device):
    norm = random_norm(6, momentum=None)
    for _ in range(3):
        assert_equals_plain_modules(torch.randn(4, 6, 5, 5, device=device), norm, 1e-4)


@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_a_nan_reaches_the_output(device, layout):
    x = laid_out(torch.randn(2, 20, 4, 4, device=device), layout)
    x[1, 2, 3, 0] = torch.nan
    assert norm_and_pool(x, random_norm(20).to(device).eval()).isnan().nonzero().tolist() == [[1, 2]]


def test_stores_no_map_but_its_input():
    x, saved = torch.randn(2, 6, 9, 9, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        norm_and_pool(x, random_norm(6))
    assert [t.data_ptr() for t in saved if t.numel() > 12] == [x.data_ptr()]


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
    "norm",
    [
        nn.SyncBatchNorm(6),
        nn.GroupNorm(2, 6),
        nn.BatchNorm2d(6, affine=False),
        nn.BatchNorm2d(6, track_running_stats=False),
    ],
    ids=repr,
)
def test_another_norm_runs_as_itself(launches, norm):
    x = torch.randn(2, 6, 4, 4)
    torch.testing.assert_close(norm_and_pool(x, norm.eval()), references.norm_relu_max(x, norm))
    assert launches == []


def test_a_hook_on_the_norm_fires():
    head, shapes = PMGStageHead(3, 5, 8, 12), []
    head.norm.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    head(torch.randn(2, 3, 4, 4))
    assert shapes == [(2, 12, 4, 4)]


@pytest.mark.cuda
@pytest.mark.parametrize(("side", "fused"), [(14, False), (56, True)])
def test_an_eager_gpu_fuses_large_maps_alone(side, fused, monkeypatch):
    monkeypatch.undo()
    x = torch.randn(16, 1024, side, side, device="cuda", requires_grad=True)
    norm = torch.nn.BatchNorm2d(1024).cuda()
    pooled = norm_and_pool(x, norm)
    assert ("NormReluMax" in pooled.grad_fn.name()) == fused
    assert_near(pooled, references.norm_relu_max(x, norm), 1e-5)


def test_wrong_channels():
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\), got \(2, 4, 4, 3\).*permute"):
        PMGStageHead(3, 5, 8, 12)(torch.ones(2, 4, 4, 3))

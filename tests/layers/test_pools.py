"""GeMPool and CovariancePool against their definitions in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fgvc_layers import CovariancePool, GeMPool
from tests.references import FLOATS, assert_near, laid_out, layouts

MOST_STEPS = 18
POOLS = {
    "gem": lambda **options: GeMPool(**options),
    "sqrt": lambda **options: CovariancePool(24, 16, **options),
    "bilinear": lambda **options: CovariancePool(24, 16, "bilinear", **options),
}


def second_order(tokens, layer):
    rows = []
    for x in tokens.double() @ layer.project.weight.double().T:
        if layer.normalization == "sqrt":
            values, vectors = torch.linalg.eigh(torch.cov(x.T, correction=0))
            matrix = vectors * values.clamp(min=0).sqrt() @ vectors.T
        else:
            matrix = sum(torch.outer(token, token) for token in x) / len(x)
            matrix = matrix.sign() * matrix.abs().sqrt()
        row = matrix[tuple(torch.triu_indices(*matrix.shape))]
        rows.append(row if layer.normalization == "sqrt" else row / row.norm())
    return torch.stack(rows)


@given(st.floats(0.5, 8), st.integers(1, 40), layouts)
def test_gem_and_its_gradients(p, count, layout):
    layer, tokens = GeMPool(p), laid_out(torch.randn(2, count, 5) + 1, layout).requires_grad_()
    expected = tokens.double().clamp(min=1e-6).pow(layer.p.double()).mean(1).pow(1 / layer.p.double())
    assert_near(layer(tokens), expected, 1e-5)
    for a, b in zip(
        *(torch.autograd.grad(y.sum(), [tokens, layer.p]) for y in (layer(tokens), expected)), strict=True
    ):
        torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-4)


def test_gem_nears_the_max_where_the_powers_would_overflow():
    tokens = torch.rand(2, 9, 4) * 1e4
    assert_near(GeMPool(500)(tokens), tokens.amax(1), 1e-2)


@pytest.mark.parametrize("normalization", ["sqrt", "bilinear"])
@given(st.sampled_from([(8, 3), (8, 100), (128, 49), (128, 784)]), st.sampled_from([1e-3, 1, 1e3]))
def test_covariance(normalization, sizes, scale):
    dim, count = sizes
    layer, tokens = CovariancePool(256, dim, normalization), scale * (torch.randn(2, count, 256) + 0.3)
    assert layer(tokens).shape == (2, layer.out_features)
    assert_near(layer(tokens) / scale, second_order(tokens, layer) / scale, 2e-3)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
@pytest.mark.parametrize(("dim", "count"), [(4, 2), (32, 3), (128, 2), (128, 49), (256, 7)])
def test_the_most_steps_are_right_with_fewer_tokens_than_channels(dtype, dim, count):
    layer, tokens = CovariancePool(64, dim, steps=MOST_STEPS).to(dtype), torch.randn(4, count, 64).to(dtype)
    assert_near(layer(tokens), second_order(tokens, layer), max(3e-3, 2 * torch.finfo(dtype).eps))


@pytest.mark.parametrize("normalization", ["sqrt", "bilinear"])
def test_covariances_gradient(normalization):
    layer = CovariancePool(4, 3, normalization).double()
    assert torch.autograd.gradcheck(layer, torch.randn(2, 6, 4, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("scale", "count"), [(0, 9), (1, 1), (1, 3), (1e-3, 9), (3e3, 9)])
def test_finite_on_hard_inputs(name, dtype, scale, count):
    layer, tokens = POOLS[name]().to(dtype), (scale * torch.randn(2, count, 24)).to(dtype).requires_grad_()
    pooled = layer(tokens)
    gradients = torch.autograd.grad(pooled.mean(), [tokens, *layer.parameters()])
    assert all(x.isfinite().all() for x in (pooled, *gradients))


@pytest.mark.parametrize("name", POOLS)
def test_maps_in_either_layout_and_prefix_tokens(name):
    def pooled(x, **options):
        torch.manual_seed(0)
        return POOLS[name](**options)(x)

    x = torch.randn(2, 24, 5, 6)
    tokens = torch.cat([torch.full((2, 3, 24), torch.nan), x.flatten(2).mT], dim=1)
    assert_near(pooled(x.permute(0, 2, 3, 1), input_fmt="NHWC"), pooled(x), 1e-4)
    assert_near(pooled(tokens, num_prefix_tokens=3), pooled(x), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GeMPool(0), "p must.*got 0"),
        (lambda: CovariancePool(4, normalization="log"), "got 'log'"),
        (lambda: CovariancePool(4, steps=MOST_STEPS + 1), f"at most {MOST_STEPS}.*got {MOST_STEPS + 1}"),
        (lambda: CovariancePool(4)(torch.ones(1, 5, 3)), "4 channels, got 3"),
        (lambda: GeMPool(num_prefix_tokens=5)(torch.ones(1, 5, 3)), "below the 5 tokens"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()

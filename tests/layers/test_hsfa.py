import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fgvc_layers import FFA, HSFA
from tests.references import laid_out, layouts


def pooled_by_loops(stage, pool, size):
    def cells(side):
        return [slice(math.floor(i * side / size), math.ceil((i + 1) * side / size)) for i in range(size)]

    reduce = torch.amax if pool == "max" else torch.mean
    windows = [stage[:, :, y, x] for y in cells(stage.shape[2]) for x in cells(stage.shape[3])]
    return torch.stack([reduce(window, (2, 3)) for window in windows], dim=2).flatten(1)


@given(st.sampled_from(["max", "avg"]), st.integers(1, 3), st.integers(3, 9), st.booleans(), layouts)
def test_follows_the_definition_with_gradients(pool, size, side, nhwc, layout):
    stages = [torch.randn(2, 3, 2 * side, 7).double(), torch.randn(2, 5, side, 4).double()]
    stages = [laid_out(stage, layout).requires_grad_() for stage in stages]
    layer = HSFA(pool, size, "NHWC" if nhwc else "NCHW")
    inputs = [stage.permute(0, 2, 3, 1) if nhwc else stage for stage in stages]
    expected = torch.cat([pooled_by_loops(stage, pool, size) for stage in stages], dim=1)
    with torch.no_grad():
        torch.testing.assert_close(layer(inputs), expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(layer(inputs), expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, stages, grad) for y in (layer(inputs), expected)))


@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_a_nan_is_not_pooled_away(layout):
    stage = laid_out(torch.randn(1, 20, 4, 4), layout)
    stage[0, 2, 1, 1] = torch.nan
    assert HSFA()([stage.requires_grad_()]).isnan().nonzero().tolist() == [[0, 2]]


def test_a_pool_for_each_stage_and_modules_get_tokens():
    stage, tokens, linear = torch.randn(2, 4, 3, 3), torch.randn(2, 9, 5), nn.Linear(4, 2)
    layer = HSFA([linear, FFA(2), "avg"])
    expected = [linear(stage.flatten(2).mT).flatten(1), FFA(2)(tokens).flatten(1), tokens.mean(1)]
    torch.testing.assert_close(layer([stage, tokens, tokens]), torch.cat(expected, dim=1))
    assert len(list(layer.parameters())) == 2


@pytest.mark.parametrize(
    ("options", "stages", "error", "message"),
    [
        ({}, torch.ones(2, 3, 4, 4), TypeError, "tuple or dict, got Tensor"),
        ({}, [], ValueError, "at least one"),
        ({}, [torch.ones(2, 3)], ValueError, r"got \(2, 3\)"),
        ({}, [torch.ones(2, 3, 4), torch.ones(1, 3, 4)], ValueError, "batch size"),
        ({"pool": "min"}, [], ValueError, "got 'min'"),
        ({"pool": ["max"]}, [torch.ones(2, 3, 4)] * 2, ValueError, "1 entries.*2 stages"),
        ({"output_size": 2}, [torch.ones(2, 4, 4)], ValueError, "needs 4-D maps"),
    ],
)
def test_bad_input(options, stages, error, message):
    with pytest.raises(error, match=message):
        HSFA(**options)(stages)


def test_takes_a_dict_and_drops_prefix_tokens():
    patches = torch.randn(2, 9, 5)
    tokens = torch.cat([torch.full((2, 2, 5), 1e3), patches], dim=1)
    pooled = HSFA(["max", FFA(2)], num_prefix_tokens=2)({"shallow": tokens, "deep": tokens})
    torch.testing.assert_close(pooled, torch.cat([patches.amax(1), FFA(2)(patches).flatten(1)], dim=1))

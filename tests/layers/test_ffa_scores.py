import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from fgvc_layers.functional import discrimination_scores, select_tokens
from tests import references
from tests.references import FLOATS, SIMILARITIES, assert_near, laid_out, layouts

every_scorer = pytest.mark.parametrize("similarity", SIMILARITIES)


def scores_of(tokens, similarity="cosine"):
    """Only a selection reaches the kernel."""
    return select_tokens(tokens, 1, similarity).scores


@every_scorer
@given(st.integers(1, 3), st.integers(1, 70), st.integers(8, 70), st.sampled_from(FLOATS), layouts)
def test_scores_follow_the_definition(device, similarity, batch, count, channels, dtype, layout):
    tokens = laid_out((torch.randn(batch, count, channels) + 0.3).to(device, dtype), layout)
    scores = scores_of(tokens, similarity)
    assert scores.dtype == torch.float32
    assert_near(scores, references.scores(tokens, similarity), 1e-4)


@every_scorer
@pytest.mark.parametrize("shape", [(1, 1100, 9), (2, 330, 9), (2, 129, 256), (2, 20, 1100)], ids=str)
def test_scores_span_several_tiles(device, similarity, shape):
    tokens = torch.randn(shape, device=device) + 0.3
    assert_near(scores_of(tokens, similarity), references.scores(tokens, similarity), 1e-4)


@every_scorer
def test_float64_keeps_its_precision_across_groups_of_samples(similarity):
    tokens = torch.randn(5, 30, 8000, dtype=torch.float64)
    assert_near(discrimination_scores(tokens, similarity), references.scores(tokens, similarity), 1e-12)


@every_scorer
@pytest.mark.parametrize(
    "distort",
    [
        pytest.param(lambda x: x + 1000, id="mean dwarfs variance"),
        pytest.param(lambda x: x * 1e15, id="huge"),
        pytest.param(lambda x: (x * 1.5e4).half(), id="near the top of fp16"),
        pytest.param(lambda x: x * 1e-9, id="tiny"),
        pytest.param(lambda x: x.index_fill(1, torch.tensor([3]), 0).half(), id="zero token"),
    ],
)
def test_awkward_values(device, similarity, distort):
    tokens = distort(torch.randn(2, 40, 32).clamp(-4, 4)).to(device)
    expected = references.scores(tokens, similarity)
    scale = expected.abs().max()
    assert_near(scores_of(tokens, similarity).cpu() / scale, expected / scale, 1e-3)


@every_scorer
def test_one_channel_a_thousand_times_the_others(device, similarity):
    tokens = torch.randn(2, 40, 128, device=device)
    tokens[..., 0] *= 1000
    tolerance = 2e-2 if similarity == "l2" else 1e-4  # near neighbours lose digits in |a|^2 + |b|^2 - 2ab
    assert_near(scores_of(tokens, similarity), references.scores(tokens, similarity), tolerance)


def test_cosine_shows_an_overflowing_norm_as_nan(device):
    assert scores_of(torch.randn(1, 5, 8, device=device) * 1e25).isnan().all()


def test_l2_duplicates_are_finite_and_rank_last(device_without_kernel):
    tokens = torch.randn(2, 200, 48, device=device_without_kernel)
    tokens[:, 7] *= 5  # or it would rank first
    tokens[:, 150] = tokens[:, 7]
    scores = scores_of(tokens, "l2")
    assert scores.isfinite().all()
    assert scores.argsort()[:, :2].sort().values.tolist() == [[7, 150]] * 2


@every_scorer
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_identical_tokens_are_finite(device, similarity, value):
    assert scores_of(torch.full((1, 9, 4), value, device=device), similarity).isfinite().all()


@every_scorer
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("count", "k", "where"), [(1, 1, 0), (20, 20, 4), (20, 2, 0), (300, 2, 299)])
def test_a_bad_value_shows_in_its_sample_and_no_other(device, similarity, value, dtype, count, k, where):
    tokens = torch.randn(3, count, 8).to(device, dtype)
    clean = select_tokens(tokens, k, similarity)
    tokens[1, where, 2] = value
    spoilt = select_tokens(tokens, k, similarity)
    assert spoilt.scores[1].isnan().any()
    assert spoilt.tokens[1].isnan().all()
    assert len(set(spoilt.indices[1].tolist()) & set(range(count))) == k
    for before, after in zip(clean, spoilt, strict=True):
        assert before.isfinite().all()
        assert torch.equal(before[::2], after[::2])


@every_scorer
def test_autocast_changes_nothing(device, similarity):
    tokens = torch.randn(2, 30, 16, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        scores = scores_of(tokens, similarity)
    assert torch.equal(scores, scores_of(tokens, similarity))
    assert not scores.requires_grad


@every_scorer
@pytest.mark.parametrize("masked", [False, True])
def test_memory_is_linear_in_the_tokens(similarity, masked):
    def largest_tensor(count):
        sizes = []

        class Sizes(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
                return result

        tokens, mask = torch.randn(1, count, 8), torch.rand(1, count) < 0.9
        with Sizes():
            select_tokens(tokens, 30, similarity, mask if masked else None)
        return max(sizes)

    assert largest_tensor(4096) == 4 * largest_tensor(1024)
    assert largest_tensor(4096) <= 4096 * (256 if similarity == "l2" else 8)


@pytest.mark.parametrize("count", [20, 330])
def test_l2_duplicates_reach_the_floor_however_many_the_channels(device_without_kernel, count):
    tokens = torch.randn(1, count, 1024, device=device_without_kernel).relu()
    tokens[:, count // 2 :] = tokens[:, : count // 2]
    floor = 1e-4 * tokens.var(1, correction=0).sum().sqrt()
    assert_near(scores_of(tokens, "l2")[0] * floor * count, -torch.ones(count), 3e-2)


@every_scorer
def test_a_first_token_far_from_the_rest(device, similarity):
    tokens = torch.randn(1, 300, 16, device=device)
    tokens[:, 0] *= 300
    expected = references.scores(tokens, similarity)
    torch.testing.assert_close(scores_of(tokens, similarity).cpu().double(), expected, rtol=1e-3, atol=1e-6)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from fgvc_layers.functional import discrimination_scores, select_tokens
from fgvc_layers.functional import similarity as implementation
from tests import references
from tests.references import FLOATS, SIMILARITIES, assert_near, laid_out, layouts

every_scorer = pytest.mark.parametrize("similarity", SIMILARITIES)


@every_scorer
@given(st.integers(1, 3), st.integers(1, 70), st.integers(8, 70), st.sampled_from(FLOATS), layouts)
def test_scores_follow_the_definition(device, similarity, batch, count, channels, dtype, layout):
    tokens = laid_out((torch.randn(batch, count, channels) + 0.3).to(device, dtype), layout)
    scores = discrimination_scores(tokens, similarity)
    assert scores.dtype == torch.float32
    assert_near(scores, references.scores(tokens, similarity), 1e-4)


@every_scorer
@pytest.mark.parametrize("shape", [(1, 1100, 9), (2, 330, 9), (2, 129, 256), (2, 20, 1100)], ids=str)
def test_scores_span_several_tiles(device, similarity, shape):
    tokens = torch.randn(shape, device=device) + 0.3
    assert_near(discrimination_scores(tokens, similarity), references.scores(tokens, similarity), 1e-4)


@every_scorer
def test_float64_keeps_its_precision_across_groups_of_samples(similarity):
    tokens = torch.randn(5, 30, 8000, dtype=torch.float64)
    assert_near(discrimination_scores(tokens, similarity), references.scores(tokens, similarity), 1e-12)


@every_scorer
@pytest.mark.parametrize(
    "distort",
    [
        pytest.param(lambda x: x + 1000, id="mean dwarfs spread"),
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
    assert_near(discrimination_scores(tokens, similarity).cpu() / scale, expected / scale, 1e-3)


@every_scorer
def test_one_channel_a_thousand_times_the_others(device, similarity):
    tokens = torch.randn(2, 40, 128, device=device)
    tokens[..., 0] *= 1000
    tolerance = 2e-2 if similarity == "l2" else 1e-4  # near neighbours lose digits in |a|^2 + |b|^2 - 2ab
    assert_near(discrimination_scores(tokens, similarity), references.scores(tokens, similarity), tolerance)


def test_cosine_shows_an_overflowing_norm_as_nan(device):
    assert discrimination_scores(torch.randn(1, 5, 8, device=device) * 1e25).isnan().all()


def test_l2_duplicates_are_finite_and_rank_last(device):
    tokens = torch.randn(2, 200, 48, device=device)
    tokens[:, 7] *= 5  # or it would rank first
    tokens[:, 150] = tokens[:, 7]
    scores = discrimination_scores(tokens, "l2")
    assert scores.isfinite().all()
    assert scores.argsort()[:, :2].sort().values.tolist() == [[7, 150]] * 2


@every_scorer
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_identical_tokens_are_finite(device, similarity, value):
    assert discrimination_scores(torch.full((1, 9, 4), value, device=device), similarity).isfinite().all()


@every_scorer
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_stays_in_its_sample(device, similarity, value):
    tokens = torch.randn(3, 20, 8, device=device)
    clean = select_tokens(tokens, 20, similarity)
    tokens[1, 4, 2] = value
    spoilt = select_tokens(tokens, 20, similarity)
    assert spoilt.scores[1].isnan().any()
    assert spoilt.indices[1].sort().values.tolist() == list(range(20))
    for before, after in zip(clean, spoilt, strict=True):
        assert torch.equal(before[::2], after[::2])


@every_scorer
def test_autocast_changes_nothing(device, similarity):
    tokens = torch.randn(2, 30, 16, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        scores = discrimination_scores(tokens, similarity)
    assert torch.equal(scores, discrimination_scores(tokens, similarity))
    assert not scores.requires_grad


@every_scorer
def test_no_matrix_of_all_pairs_is_built(similarity):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    tokens = torch.randn(1, 4096, 8)
    with Sizes():
        implementation.score_by(tokens, similarity)
    assert tokens.numel() <= max(sizes) <= (640**2 if similarity == "l2" else tokens.numel())


@pytest.mark.parametrize("count", [20, 330])
def test_l2_duplicates_reach_the_floor_however_many_the_channels(device, count):
    tokens = torch.randn(1, count, 1024, device=device).relu()
    tokens[:, count // 2 :] = tokens[:, : count // 2]
    floor = 1e-4 * tokens.var(1, correction=0).sum().sqrt()
    assert_near(discrimination_scores(tokens, "l2")[0] * floor * count, -torch.ones(count), 3e-2)


@every_scorer
def test_a_first_token_far_from_the_rest(device, similarity):
    tokens = torch.randn(1, 300, 16, device=device)
    tokens[:, 0] *= 300
    expected = references.scores(tokens, similarity)
    torch.testing.assert_close(
        discrimination_scores(tokens, similarity).cpu().double(), expected, rtol=1e-3, atol=1e-6
    )

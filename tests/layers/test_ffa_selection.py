import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fgvc_layers import FFA
from fgvc_layers.functional import select_tokens
from tests import references
from tests.references import FLOATS, SIMILARITIES, assert_near, laid_out, layouts


@given(
    st.data(),
    st.integers(1, 70) | st.integers(250, 290),
    st.integers(1, 300),
    st.sampled_from(FLOATS),
    layouts,
)
def test_keeps_exact_copies_of_the_best_and_passes_them_the_gradient(
    device, data, count, channels, dtype, layout
):
    k, similarity = data.draw(st.integers(1, count)), data.draw(st.sampled_from(["cosine", "distance"]))
    tokens = laid_out(torch.randn(2, count, channels).to(device, dtype), layout).requires_grad_()
    kept, indices, scores = select_tokens(tokens, k, similarity)

    assert indices.dtype == torch.int64
    assert all(len(set(row)) == k for row in indices.tolist())
    assert torch.equal(scores.gather(1, indices), scores.sort(descending=True).values[:, :k])
    expected = torch.stack([sample[row] for sample, row in zip(tokens, indices, strict=True)])
    assert torch.equal(kept, expected)
    grad = torch.randn_like(kept)
    assert torch.equal(*(torch.autograd.grad(result, tokens, grad)[0] for result in (kept, expected)))


@given(st.sampled_from([1, 49, 196, 256, 257]), st.integers(1, 99), st.sampled_from(FLOATS), layouts)
def test_the_mean_of_the_kept_and_its_gradient(device, count, channels, dtype, layout):
    tokens = laid_out(torch.randn(2, count, channels).to(device, dtype), layout).requires_grad_()
    layer, tolerance = FFA(min(count, 70), "distance", "mean"), 4 * torch.finfo(dtype).eps
    indices = layer.select(tokens).indices
    expected = torch.stack(
        [sample[row].double().mean(0) for sample, row in zip(tokens, indices, strict=True)]
    )
    grad = torch.randn(2, channels).to(tokens)
    assert layer(tokens).dtype == dtype
    torch.testing.assert_close(layer(tokens).double(), expected, rtol=tolerance, atol=tolerance)
    assert_near(*(torch.autograd.grad(y, tokens, grad)[0] for y in (layer(tokens), expected)), tolerance)


@pytest.mark.parametrize("similarity", ["cosine", "distance"])
@pytest.mark.parametrize("layout", ["dense", "permuted"])
def test_scores_of_hard_values(device, similarity, layout):
    tokens = torch.randn(5, 196, 70, device=device)
    tokens[0] += 1000
    tokens[1, 3] = 0
    tokens[2] *= 1e14
    tokens[3, 5, 69], tokens[4, 195, 0] = torch.nan, torch.inf
    _, indices, scores = select_tokens(laid_out(tokens, layout), 30, similarity)
    for sample, found in zip(tokens[:3], scores, strict=False):
        assert_near(found[None], references.scores(sample[None], similarity), 1e-3)
    assert scores[3:].isnan().all()
    assert all(len(set(row) & set(range(196))) == 30 for row in indices.tolist())


@pytest.mark.parametrize("reduce", ["none", "mean"])
def test_a_second_derivative_on_every_path(device, reduce):
    tokens = torch.randn(2, 3, 6, device=device).mT.requires_grad_()
    layer = FFA(2, reduce=reduce)
    kept = tokens.take_along_dim(layer.select(tokens).indices[:, :, None], 1)

    def second(output):
        (first,) = torch.autograd.grad(output.pow(3).sum(), tokens, create_graph=True)
        return torch.autograd.grad(first.square().sum(), tokens)[0]

    torch.testing.assert_close(second(layer(tokens)), second(kept.mean(1) if reduce == "mean" else kept))


def test_more_tokens_than_one_block_holds(device):
    tokens = torch.randn(1, 9000, 2, device=device)
    tokens[0, [8999, 10, 5000]] = torch.tensor([[90.0], [80], [70]], device=device)
    assert select_tokens(tokens, 3, "distance").indices.tolist() == [[8999, 10, 5000]]


def test_ties_fall_the_same_way_every_time(device):
    tokens = torch.ones(2, 40, 4, device=device)
    first, second = (select_tokens(tokens, 33).indices for _ in range(2))
    assert torch.equal(first, second)
    assert first[0].unique().numel() == 33


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_first_and_second_derivatives(similarity):
    tokens = torch.randn(2, 6, 3, dtype=torch.float64, requires_grad=True)

    def squared(x):
        return select_tokens(x, 2, similarity).tokens ** 2

    assert torch.autograd.gradcheck(squared, tokens)
    assert torch.autograd.gradgradcheck(squared, tokens)


def test_works_under_function_transforms():
    tokens = torch.randn(3, 2, 6, 4)
    per_sample = torch.func.vmap(torch.func.grad(lambda x: select_tokens(x, 2).tokens.square().sum()))(tokens)
    flat = tokens.flatten(0, 1).requires_grad_()
    select_tokens(flat, 2).tokens.square().sum().backward()
    torch.testing.assert_close(per_sample.flatten(0, 1), flat.grad)


@pytest.mark.parametrize(
    ("tokens", "k", "error", "message"),
    [
        (torch.ones(2, 5, 3), 6, ValueError, "exceed the 5 tokens.*k=6.*lower k"),
        (torch.ones(2, 5, 3), 0, ValueError, "at least 1, got 0"),
        (torch.ones(2, 5, 3), 2.0, TypeError, "int, got 2.0"),
        (torch.ones(5, 3), 2, ValueError, r"\(B, N, C\), got \(5, 3\)"),
        (torch.ones(2, 5, 3).long(), 2, TypeError, "floating point, got torch.int64"),
        ([[1.0]], 1, TypeError, "tensor.*got list"),
    ],
)
def test_bad_input(tokens, k, error, message):
    with pytest.raises(error, match=message):
        select_tokens(tokens, k)


@pytest.mark.parametrize("k", [30, 300])
def test_the_best_tokens_may_recur_at_a_fixed_step(device, k):
    # The kernel deals tokens into lanes, and these crowd a few of them.
    tokens = torch.randn(1, 2048, 2, device=device)
    tokens.view(8, 256, 2)[:, :20] *= 100
    _, indices, scores = select_tokens(tokens, k, "distance")
    assert torch.equal(scores.gather(1, indices), scores.topk(k).values)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fgvc_layers.functional import select_tokens
from tests.references import FLOATS, SIMILARITIES, laid_out, layouts


@given(st.data(), st.integers(1, 70), st.integers(1, 300), st.sampled_from(FLOATS), layouts)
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

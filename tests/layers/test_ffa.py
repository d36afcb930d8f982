import pytest
import torch

from fgvc_layers import FFA
from tests import references
from tests.references import SIMILARITIES


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_a_cubic_map_is_read_row_by_row_in_the_stated_layout(device, similarity):
    nhwc = torch.randn(2, 8, 8, 8, device=device)
    expected = references.scores(nhwc.reshape(2, 64, 8), similarity).topk(5).indices
    assert torch.equal(FFA(5, similarity, input_fmt="NHWC").select(nhwc).indices.cpu(), expected)
    assert torch.equal(
        FFA(5, similarity).select(nhwc.permute(0, 3, 1, 2).contiguous()).indices.cpu(), expected
    )


def test_prefix_tokens_are_neither_scored_nor_counted(device):
    patches = torch.randn(2, 10, 4, device=device)
    tokens = torch.cat([torch.full((2, 3, 4), torch.nan, device=device), patches], dim=1)
    torch.testing.assert_close(FFA(4, num_prefix_tokens=3).select(tokens), FFA(4).select(patches))


def test_reductions():
    tokens = torch.randn(2, 10, 4)
    kept = FFA(3)(tokens)
    assert torch.equal(FFA(3, reduce="mean")(tokens), kept.mean(1))
    assert torch.equal(FFA(3, reduce="flatten")(tokens), kept.reshape(2, 12))


def test_ranks_as_the_papers_formula_while_its_sums_are_positive():
    tokens = torch.rand(2, 20, 6, dtype=torch.float64)
    paper = 1 / torch.cosine_similarity(tokens[:, None], tokens[:, :, None], dim=3).sum(2)
    assert torch.equal(FFA(20).select(tokens).indices, paper.argsort(descending=True))


def test_keeps_the_odd_token_whose_sum_is_negative():
    tokens = torch.tensor([[[1.0, 0], [1, 0.1], [1, -0.1], [-1, 0]]])
    assert FFA(1).select(tokens).indices.item() == 3


@pytest.mark.parametrize(
    "option",
    [{"k": 0}, {"similarity": "dot"}, {"reduce": "sum"}, {"input_fmt": "NLC"}, {"num_prefix_tokens": -1}],
)
def test_bad_options_are_named(option):
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=f"{name} must.*got {value!r}"):
        FFA(**option)


def test_a_map_has_no_prefix_tokens():
    with pytest.raises(ValueError, match="no prefix tokens"):
        FFA(2, num_prefix_tokens=1)(torch.ones(1, 3, 4, 4))

import pytest
import torch

from fgvc_layers import MAPLoss


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_follows_the_definition(reduction, softmax):
    logits, labels = torch.randn(4, 3, dtype=torch.float64, requires_grad=True), torch.tensor([2, 0, 1, 1])
    weights = [torch.randn(2, 2, dtype=torch.float64, requires_grad=True), torch.randn(3).double()]
    rows = logits.exp() / logits.exp().sum(1, keepdim=True) if softmax else logits
    each = torch.stack(
        [
            sum((p - int(c == label)) ** 2 for c, p in enumerate(row)) / 2
            for row, label in zip(rows, labels.tolist(), strict=True)
        ]
    )
    expected = {"mean": each.mean(), "sum": each.sum(), "none": each}[reduction]
    expected = expected + 0.1 * sum(weight.norm() ** 2 for weight in weights)
    for target in (labels, labels.int(), torch.eye(3)[labels]):
        actual = MAPLoss(0.1, reduction, softmax)(logits, target, iter(weights))
        torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss.sum(), [logits, weights[0]]) for loss in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_half_precision_is_widened_and_compiles():
    loss = torch.compile(MAPLoss(softmax=False), fullgraph=True, backend="eager")
    assert loss(torch.tensor([[1.0, 1000]]).half(), torch.tensor([0])).item() == 500_000


@pytest.mark.parametrize(
    ("eta", "target", "parameters", "error", "message"),
    [
        (0.1, [0, 1], None, ValueError, "needs parameters"),
        (0.1, [0, 1], iter([]), ValueError, "needs parameters"),
        (-1, [0, 1], None, ValueError, "at least 0"),
        (0, [0, 3], None, ValueError, "0 to 2, got 3"),
        (0, [0], None, ValueError, r"got \(1,\)"),
        (0, [0.0, 1.0], None, TypeError, "integers"),
    ],
)
def test_bad_input(eta, target, parameters, error, message):
    with pytest.raises(error, match=message):
        MAPLoss(eta)(torch.zeros(2, 3), torch.tensor(target), parameters)

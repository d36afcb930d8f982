import copy

import pytest
import torch
import torch.nn.functional as F

from fgvc_layers import JigsawShuffle, progressive_step
from tests.tiny import build


@pytest.fixture
def batch():
    return torch.randn(4, 3, 64, 64), torch.tensor([0, 1, 2, 3])


def sgd(model, **options):
    return torch.optim.SGD(model.parameter_groups(1e-3, 1e-2), momentum=0.9, weight_decay=0.01, **options)


def trained(model, batch, steps=1, fused=False, **options):
    model = copy.deepcopy(model)
    optimizer = sgd(model, fused=fused)
    torch.manual_seed(1)
    for _ in range(steps):
        losses = progressive_step(model, *batch, optimizer, **options)
    return losses, dict(model.named_parameters())


JOINT = (1, {0: 1, 1: 1, 2: 1, 3: 2})


@pytest.mark.parametrize(
    ("options", "updates"),
    [
        ({}, [(8, {0: 1}), (4, {1: 1}), (2, {2: 1}), (1, {3: 2})]),
        ({"jigsaw": False}, [(1, {0: 1}), (1, {1: 1}), (1, {2: 1}), (1, {3: 2})]),
        ({"schedule": "rotate", "iteration": 4}, [(4, {1: 1}), JOINT]),
        ({"schedule": "joint"}, [JOINT]),
        ({"grids": (3, 1, 5)}, [(3, {0: 1}), (1, {1: 1}), (5, {2: 1}), (1, {3: 2})]),
        ({"grids": [2, 2, 16], "schedule": "rotate", "iteration": 2}, [(16, {2: 1}), JOINT]),
    ],
)
def test_each_schedule_equals_its_updates_written_out(batch, options, updates):
    model, (images, labels) = build("pmg").double(), (batch[0].double(), batch[1])
    losses, weights = trained(model, (images, labels), **options)

    optimizer, expected = sgd(model), []
    torch.manual_seed(1)
    for grid, head_weights in updates:
        optimizer.zero_grad()
        shown = JigsawShuffle(grid)(images) if grid > 1 else images
        loss = sum(
            weight * F.cross_entropy(model(shown, step=head), labels) for head, weight in head_weights.items()
        )
        loss.backward()
        optimizer.step()
        expected.append(loss.detach())
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(weights, dict(model.named_parameters()))
    assert not any(loss.requires_grad for loss in losses)


def test_takes_any_module_with_heads():
    class Heads(torch.nn.ModuleList):
        num_stages = 2

        def forward(self, images, step):
            return self[step](images.mean((2, 3)))

    model = Heads(torch.nn.Linear(3, 4) for _ in range(3))
    images, labels = torch.randn(4, 3, 8, 8), torch.arange(4)
    expected = [
        weight * F.cross_entropy(model(images, step), labels) for step, weight in enumerate([1, 1, 2])
    ]
    torch.testing.assert_close(
        progressive_step(model, images, labels, torch.optim.SGD(model.parameters())), expected
    )
    assert F.cross_entropy(model(images, 0), labels) < expected[0]


def test_fused_sgd_trains_as_the_plain_one(batch):
    model, batch = build("pmg").double(), (batch[0].double(), batch[1])
    torch.testing.assert_close(
        trained(model, batch, 2, fused=True), trained(model, batch, 2), rtol=1e-4, atol=1e-5
    )


def test_an_autocast_block_around_the_step_serves_no_stale_weights(batch):
    model = build("pmg")
    expected = trained(model, batch, autocast_dtype=torch.bfloat16)

    def backward(loss):
        with torch.autocast("cpu", enabled=False):
            loss.backward()

    with torch.autocast("cpu", torch.bfloat16):
        actual = trained(model, batch, backward=backward)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert actual[0][0] != trained(model, batch)[0][0]


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_bounds_the_true_gradient(batch, scaled):
    model = build("pmg")
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    progressive_step(model, *batch, optimizer, schedule="joint", max_grad_norm=0.1, scaler=scaler)
    moved = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.1, rel=1e-3)


def test_takes_a_compiled_model_and_a_custom_backward(batch):
    model, seen = torch.compile(build("pmg"), backend="eager"), []
    losses = progressive_step(
        model, *batch, sgd(model), schedule="joint", backward=lambda loss: seen.append(loss)
    )
    assert seen == losses
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("method", "size", "options", "error", "message"),
    [
        ("plain", 4, {}, TypeError, "num_stages.*got Plain"),
        ("pmg", 1, {}, ValueError, "drop_last"),
        ("pmg", 4, {"schedule": "rotate"}, ValueError, "needs iteration"),
        ("pmg", 4, {"schedule": "fast"}, ValueError, "got 'fast'"),
        ("pmg", 4, {"grids": (4, 2)}, ValueError, r"each of the 3 stage heads, got \(4, 2\)"),
        ("pmg", 4, {"grids": 4}, ValueError, "each of the 3 stage heads, got 4"),
        ("pmg", 4, {"grids": (4, 2, 0)}, ValueError, "grids must be at least 1, got 0"),
        ("pmg", 4, {"max_grad_norm": 0}, ValueError, "above 0"),
    ],
)
def test_bad_input(batch, method, size, options, error, message):
    model = build(method)
    with pytest.raises(error, match=message):
        progressive_step(model, batch[0][:size], batch[1][:size], sgd(model), **options)

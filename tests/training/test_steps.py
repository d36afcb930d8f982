import copy
from functools import partialmethod

import pytest
import torch

from fgvc_layers import PredictStep, TrainStep
from fgvc_layers.models.compilation import compile_blocks, repeated_blocks
from fgvc_layers.training.replay import DeviceRates
from tests.tiny import BACKBONES, build


def train(model, compile, optimizer_class=torch.optim.SGD, steps=3, **options):
    """Train a copy under a falling rate; return the losses, the weights and the step."""
    model = copy.deepcopy(model)
    device = next(model.parameters()).device
    optimizer = optimizer_class(model.parameter_groups(1e-3, 1e-3), fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step, losses = TrainStep(model, optimizer, compile=compile, **options), []
    images = torch.randn(steps, 4, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    for batch in images:
        losses.append(step(batch, torch.arange(4, device=device)))
        scheduler.step()
    return torch.stack(losses), model.state_dict(), step


@pytest.fixture
def graphs(monkeypatch):
    """Trace as usual, but count the graphs instead of generating code for them."""
    found = []
    torch.compiler.reset()
    counting = partialmethod(torch.nn.Module.compile, backend=lambda graph, _: found.append(graph) or graph)
    monkeypatch.setattr(torch.nn.Module, "compile", counting)
    return found


def test_rotate_takes_turns_by_itself():
    model, seen = build("pmg"), []
    model.register_forward_pre_hook(lambda _, __, kwargs: seen.append(kwargs["step"]), with_kwargs=True)
    train(model, False, steps=4, schedule="rotate")
    assert seen == [0, "all", 1, "all", 2, "all", 0, "all"]


def test_compiled_training_equals_eager_training(graphs):
    model = build("pmg")
    torch.testing.assert_close(*(train(model, compile, jigsaw=False)[:2] for compile in (True, False)))
    assert graphs


def test_the_innermost_repeated_blocks_are_chosen():
    assert {type(block).__name__ for block in repeated_blocks(build("transifc", "swin"))} == {
        "SwinTransformerBlock"
    }


def test_blocks_that_differ_in_drop_path_alone_share_a_compilation(graphs):
    model = build("plain", "vit", drop_path_rate=0.5, backbone_args={**BACKBONES["vit"][1], "depth": 6})
    names = list(model.state_dict())
    compile_blocks(model)
    model(torch.randn(2, 3, 64, 64))
    assert len(graphs) == 2  # the first block drops nothing
    assert list(model.state_dict()) == names
    values = model.backbone.net.blocks[5].drop_path1(torch.ones(10_000, 1))
    assert values.unique().tolist() == [0, 2]
    assert values.mean().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("stages", [[2, 3, 4], [0, 4]], ids=["stem joined", "stem read"])
def test_compiling_twice_changes_no_name_and_no_output(graphs, stages):
    model, images = build("transifc", stages=stages).eval(), torch.randn(2, 3, 64, 64)
    names, expected = list(model.state_dict()), model(images)
    compile_blocks(model)
    compile_blocks(model)
    copied, converted = (
        copy.deepcopy(model),
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)),
    )
    torch.testing.assert_close([m(images) for m in (model, copied, converted)], [expected] * 3)
    assert list(model.state_dict()) == names
    assert any("max_pool2d" in graph.code for graph in graphs) == (0 not in stages)


def test_prediction_needs_eval_mode_and_keeps_no_graph():
    model, images = build("pmg"), torch.randn(2, 3, 64, 64)
    with pytest.raises(ValueError, match=r"model.eval\(\)"):
        PredictStep(model)(images)
    logits = PredictStep(model.eval())(images, step="all")
    assert torch.equal(logits, model(images, step="all"))
    assert not logits.requires_grad


def test_device_rates_follow_the_optimisers_and_are_given_back():
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], lr=0.5, fused=True)
    rates, group = DeviceRates(optimizer, torch.device("cpu")), optimizer.param_groups[0]
    with rates:
        recorded = group["lr"]
    assert (type(group["lr"]), group["capturable"]) == (float, False)
    group["lr"] = 0.25
    with rates:
        assert recorded.item() == 0.25
    with pytest.raises(ValueError, match="fused=True"):
        DeviceRates(torch.optim.SGD(group["params"]), torch.device("cpu"))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("method", "optimizer_class", "schedule"),
    [
        ("pmg", torch.optim.SGD, "paper"),
        ("pmg", torch.optim.SGD, "rotate"),
        ("plain", torch.optim.AdamW, "paper"),
    ],
)
def test_replays_follow_the_schedule_and_train_as_eager_steps_do(graphs, method, optimizer_class, schedule):
    model = build(method, drop_path_rate=0).cuda()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        graphed, eager = (
            train(model, on, optimizer_class, 15, schedule=schedule, jigsaw=False) for on in (True, False)
        )
    assert len(graphed[2].replay.recordings) == (3 if schedule == "rotate" else 1)
    torch.testing.assert_close(graphed[:2], eager[:2], rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
def test_replays_draw_fresh_jigsaws():
    model = build("pmg").cuda()
    step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0, momentum=0.9, fused=True), compile=True)
    batch = torch.randn(4, 3, 64, 64, device="cuda"), torch.arange(4, device="cuda")
    *_, first, second = (step(*batch) for _ in range(6))
    assert (first[:3] != second[:3]).all()
    torch.testing.assert_close(first[3], second[3])


@pytest.mark.cuda
def test_replayed_predictions_equal_eager_ones():
    model = build("transifc", "swin").cuda().eval()
    step, batches = (
        PredictStep(copy.deepcopy(model), compile=True),
        torch.randn(6, 2, 3, 64, 64, device="cuda"),
    )
    torch.testing.assert_close([step(x) for x in batches], [model(x) for x in batches], rtol=1e-3, atol=1e-3)
    assert len(step.replay.recordings) == 1

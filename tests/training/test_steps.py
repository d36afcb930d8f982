import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fgvc_layers import PredictStep, TrainStep
from fgvc_layers.models import Plain
from fgvc_layers.training.compilation import CompiledBlocks, repeated_blocks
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
    counting = partial(torch.compile, backend=lambda graph, _: found.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", counting)
    return found


def test_rotate_takes_turns_by_itself():
    model, seen = build("pmg"), []
    model.register_forward_pre_hook(lambda _, __, kwargs: seen.append(kwargs["step"]), with_kwargs=True)
    train(model, False, steps=4, schedule="rotate")
    assert seen == [0, "all", 1, "all", 2, "all", 0, "all"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def test_each_stage_head_is_shown_its_grid():
    model, images, seen = build("pmg"), torch.randn(4, 3, 64, 64), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    TrainStep(model, sgd(model), grids=(2, 1, 4))(images, torch.arange(4))

    def tiles(x, grid):
        return sorted(F.avg_pool2d(x, 64 // grid).flatten().tolist())

    assert [torch.equal(shown, images) for shown in seen] == [False, True, False, True]
    assert tiles(seen[0], 2) == tiles(images, 2)
    assert tiles(seen[2], 4) == tiles(images, 4)
    assert tiles(seen[2], 2) != tiles(images, 2)


@pytest.mark.parametrize("options", [{"schedule": "paper"}, {"jigsaw": False}, {"grids": (2, 2, 2)}], ids=str)
@pytest.mark.parametrize("method", ["plain", "transifc", "focus", "any module"])
def test_pmgs_options_are_refused_for_other_models(method, options):
    model = torch.nn.Linear(2, 2) if method == "any module" else build(method)
    with pytest.raises(TypeError, match=f"^{type(model).__name__} takes no .*{next(iter(options))}.*PMG"):
        TrainStep(model, sgd(model), **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schedule": "fast"}, ValueError, "schedule must be one of.*'fast'"),
        ({"grids": (4, 2)}, ValueError, "each of the 3 stage heads"),
        ({"grids": (4, 2, 1.5)}, TypeError, "^each of grids must be an int"),
        ({"max_norm": 1}, TypeError, "max_norm"),
    ],
)
def test_bad_options_for_pmg_are_refused_before_the_first_batch(options, error, message):
    model = build("pmg")
    with pytest.raises(error, match=message):
        TrainStep(model, sgd(model), **options)


def test_losses_may_be_a_plain_function_with_more_keywords():
    class Weighted(Plain):
        def losses(self, forward, images, labels, criterion, *, iteration, weight):
            logits = forward(images)
            assert logits.dtype == torch.bfloat16
            return [weight * criterion(logits, labels)]

    model, batch = (
        Weighted(build("plain").backbone, 5, None, 0.0),
        (torch.randn(4, 3, 64, 64), torch.arange(4)),
    )
    with torch.autocast("cpu", torch.bfloat16):
        expected = 3 * F.cross_entropy(model(batch[0]), batch[1])
    step = TrainStep(model, sgd(model), weight=3, autocast_dtype=torch.bfloat16)
    torch.testing.assert_close(step(*batch), expected[None])


def test_any_other_module_gets_one_update():
    model, images, labels = torch.nn.Linear(3, 4), torch.randn(4, 3), torch.arange(4)
    before = F.cross_entropy(model(images), labels)
    torch.testing.assert_close(TrainStep(model, sgd(model))(images, labels), before[None])
    assert F.cross_entropy(model(images), labels) < before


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
    with CompiledBlocks(model).in_use():
        model(torch.randn(2, 3, 64, 64))
        values = model.backbone.net.blocks[5].drop_path1(torch.ones(10_000, 1))
    assert len(graphs) == 2  # the first block drops nothing
    assert values.unique().tolist() == [0, 2]
    assert values.mean().item() == pytest.approx(1, abs=0.05)


def test_a_compiled_step_leaves_the_model_as_it_was(graphs):
    model, images = build("transifc", "swin").eval(), torch.randn(2, 3, 64, 64)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    torch.testing.assert_close(
        PredictStep(model, compile=True)(images), pickle.loads(pickle.dumps(model))(images)
    )
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    compilations = len(graphs)
    model(torch.randn(3, 3, 64, 64))
    assert len(graphs) == compilations > 0


def test_a_missing_compiler_gets_one_line(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch._inductor.config.cpp, "cxx", ("no-such-compiler",))
    monkeypatch.setattr(torch._inductor.config, "force_disable_caches", True)
    with pytest.raises(OSError, match=r"^compiling failed.*C\+\+ compiler.*off$"):
        PredictStep(build("plain").eval(), compile=True)(torch.randn(1, 3, 64, 64))


def test_prediction_needs_eval_mode_and_keeps_no_graph():
    model, images = build("pmg"), torch.randn(2, 3, 64, 64)
    with pytest.raises(ValueError, match=r"model.eval\(\)"):
        PredictStep(model)(images)
    logits = PredictStep(model.eval())(images, step="all")
    assert torch.equal(logits, model(images, step="all"))
    assert not logits.requires_grad
    assert torch.equal(PredictStep(model)(images, method="forward_features"), model.forward_features(images))


def test_device_rates_follow_the_optimisers_and_are_given_back():
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], lr=0.5, fused=True)
    rates, group = DeviceRates(optimizer, torch.device("cpu")), optimizer.param_groups[0]
    with rates.in_use():
        recorded = group["lr"]
    assert (type(group["lr"]), group["capturable"]) == (float, False)
    group["lr"] = 0.25
    with rates.in_use():
        assert recorded.item() == 0.25
    with pytest.raises(ValueError, match="fused=True"):
        DeviceRates(torch.optim.SGD(group["params"]), torch.device("cpu"))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("method", "optimizer_class", "schedule"),
    [
        ("pmg", torch.optim.SGD, "paper"),
        ("pmg", torch.optim.SGD, "rotate"),
        ("plain", torch.optim.AdamW, None),
    ],
)
def test_replays_follow_the_schedule_and_train_as_eager_steps_do(graphs, method, optimizer_class, schedule):
    model = build(method, drop_path_rate=0).cuda()
    options = {"schedule": schedule, "jigsaw": False} if schedule else {}
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        graphed, eager = (train(model, on, optimizer_class, 15, **options) for on in (True, False))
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


@pytest.mark.cuda
def test_a_replay_under_the_callers_autocast_reads_the_current_weights(graphs):
    model, images = build("plain").cuda().eval(), torch.randn(2, 3, 64, 64, device="cuda")
    step = PredictStep(model, compile=True)
    with torch.autocast("cuda", torch.bfloat16):
        for _ in range(5):
            step(images)
        model.fc.weight.data.zero_()
        torch.testing.assert_close(step(images)[0], model.fc.bias.bfloat16())

import pytest
import torch

from fgvc_layers import MAPLoss, TrainStep
from fgvc_layers.workflow.train.settings import Settings
from tests import tiny


def build(method, recipe="default", **given):
    return Settings(method, recipe, tiny.settings(method) | given, None, {}).build(2, 0)


def test_pmgs_paper_recipe():
    model, recipe = build("pmg", "pmg_paper")
    optimizer = recipe.make_optimizer(model)
    assert type(optimizer) is torch.optim.SGD
    assert [(g["lr"], g["momentum"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (2e-4, 0.9, 5e-4),
        (2e-3, 0.9, 5e-4),
    ]
    assert (recipe.epochs, recipe.batch_size, recipe.label_smoothing) == (200, 16, 0)
    assert recipe.loss_options["schedule"] == "paper"
    assert 448 / recipe.crop_pct == pytest.approx(550)
    assert {module.momentum for module in model.heads.modules() if hasattr(module, "momentum")} == {0.1}


def test_transifcs_paper_recipe_builds_its_literal_model_unless_told_otherwise():
    model, recipe = build("transifc", "transifc_paper", similarity="cosine")
    assert (model.ffa.reduce, model.ffa.similarity, model.last_average) == ("flatten", "cosine", False)
    assert (recipe.batch_size, recipe.backbone_lr, recipe.head_lr) == (8, 1e-4, 1e-4)
    assert isinstance(recipe.make_criterion(), MAPLoss)
    assert build("plain", "transifc_paper")[1] == recipe


@pytest.mark.parametrize(("recipe", "method"), [("pmg_paper", "pmg"), ("transifc_paper", "transifc")])
def test_a_papers_recipe_brings_its_method_and_none_of_our_defaults(recipe, method):
    chosen = Settings(None, recipe, {}, None, {})
    assert chosen.method == method
    assert not chosen.model_args.keys() & {"backbone", "img_size", "drop_path_rate"}
    ours = ("frozen_fit", "freeze_norms", "balance", "min_crop_area", "max_grad_norm", "trivial_augment")
    assert ([getattr(chosen.recipe, name) for name in ours], chosen.recipe.layer_decay) == ([0] * 6, 1)


def test_the_backbone_looks_at_224_px_by_default():
    sizes = {
        method: Settings(method, "default", {}, None, {}).model_args["img_size"] for method in (None, "plain")
    }
    assert sizes == {None: 448, "plain": 224}


@pytest.mark.parametrize(("method", "recipe"), [("pmg", "paper"), ("pgm", "default"), ("pgm", "pmg_paper")])
def test_unknown_names(method, recipe):
    with pytest.raises(ValueError, match="must be one of"):
        Settings(method, recipe, {}, None, {})


@pytest.mark.parametrize(
    ("given", "updates"), [({}, 1), ({"grids": [4, 2, 1]}, 2), ({"schedule": "paper"}, 4)]
)
def test_pmgs_default_makes_one_update_unless_jigsaws_are_asked_for(given, updates):
    model, recipe = build("pmg", **given)
    step = TrainStep(model, recipe.make_optimizer(model), **recipe.loss_options)
    assert len(step(torch.randn(2, 3, 64, 64), torch.arange(2))) == updates


@pytest.mark.parametrize(("recipe", "widths"), [("default", (128, 512)), ("pmg_paper", (512, 1024))])
def test_only_the_default_recipe_narrows_pmgs_heads(recipe, widths):
    given = {"backbone": "test_resnet", "img_size": 32, "pretrained_backbone": False}
    model, _ = Settings("pmg", recipe, given, None, {}).build(2, 0)
    assert (model.heads[0].project.conv.out_channels, model.heads[0].conv.out_channels) == widths

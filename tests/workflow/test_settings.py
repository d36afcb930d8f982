import pytest
import torch

from fgvc_layers import MAPLoss
from fgvc_layers.workflow.settings import Settings
from tests import tiny

CLASSES = ["a", "b"]


def build(method, recipe="default", recorded=None, **given):
    return Settings(method, recipe, tiny.settings(method) | given).build(CLASSES, 0, recorded)


def test_pmgs_paper_recipe():
    model, recipe = build("pmg", "pmg_paper")
    optimizer = recipe.make_optimizer(model)
    assert type(optimizer) is torch.optim.SGD
    assert [(g["lr"], g["momentum"], g["weight_decay"]) for g in optimizer.param_groups] == [
        (2e-4, 0.9, 5e-4),
        (2e-3, 0.9, 5e-4),
    ]
    assert (recipe.epochs, recipe.batch_size, recipe.schedule, recipe.label_smoothing) == (
        200,
        16,
        "paper",
        0,
    )
    assert 448 / model.pretrained_cfg["crop_pct"] == pytest.approx(550)
    assert {module.momentum for module in model.heads.modules() if hasattr(module, "momentum")} == {0.1}


def test_transifcs_paper_recipe_builds_its_literal_model_unless_told_otherwise():
    model, recipe = build("transifc", "transifc_paper", similarity="cosine")
    assert (model.ffa.reduce, model.ffa.similarity, model.last_average) == ("flatten", "cosine", False)
    assert (recipe.batch_size, recipe.backbone_lr, recipe.head_lr) == (8, 1e-4, 1e-4)
    assert isinstance(recipe.make_criterion(), MAPLoss)
    assert build("plain", "transifc_paper")[1] == recipe


def test_a_run_keeps_its_recorded_defaults_but_not_over_a_users_word():
    recorded = {"head_lr": 0.5, "epochs": 7, "crop_mode": "squash", "seed": 3}
    model, recipe = build("plain", recorded=recorded, epochs=9)
    assert (recipe.head_lr, recipe.epochs, model.pretrained_cfg["crop_mode"]) == (0.5, 9, "squash")
    assert build("plain", "pmg_paper", recorded)[1].head_lr == 2e-3


@pytest.mark.parametrize(("method", "recipe"), [("pmg", "paper"), ("pgm", "default"), ("pgm", "pmg_paper")])
def test_unknown_names(method, recipe):
    with pytest.raises(ValueError, match="must be one of"):
        Settings(method, recipe, {})

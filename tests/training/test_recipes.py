from dataclasses import replace

import pytest

from fgvc_layers.training import default_recipe
from tests.tiny import build


def test_the_rate_warms_up_then_follows_a_cosine():
    factors = [replace(default_recipe("plain"), warmup=0.2).lr_factor(step, 10) for step in range(10)]
    assert factors[:3] == [0.5, 1, 1]
    assert factors[6] == pytest.approx(0.5)
    assert 0 < factors[9] < 0.05


def test_adamw_decays_neither_norms_nor_positions():
    model = build("transifc", "swin")
    groups = (
        replace(default_recipe("transifc"), backbone_lr=1e-4, head_lr=1e-3).make_optimizer(model).param_groups
    )
    of = {id(p): (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    net = model.backbone.net
    assert of[id(net.patch_embed.proj.weight)] == (1e-4, 0.05)
    assert (
        of[id(net.layers[0].blocks[0].attn.relative_position_bias_table)]
        == of[id(net.norm.weight)]
        == (1e-4, 0)
    )
    assert of[id(net.patch_embed.added_position)] == (1e-3, 0)
    assert of[id(model.head.fc.weight)] == (1e-3, 0.05)


def test_the_backbones_rate_follows_the_size_of_its_weights():
    model, recipe = build("plain"), default_recipe("plain")
    rates = []
    for size in (0.02, 0.2):
        for parameter in model.backbone.parameters():
            parameter.data.fill_(-size if parameter.ndim > 1 else 100)
        rates.append(recipe.make_optimizer(model).param_groups[0]["lr"])
    assert rates == pytest.approx([6e-5, 6e-4])
    assert replace(recipe, optimizer="sgd").resolved_for(model).backbone_lr == 2e-4
    assert replace(recipe, backbone_lr=0.5).resolved_for(model).backbone_lr == 0.5


@pytest.mark.parametrize(
    ("method", "features", "rate"),
    [
        *(("transifc", *pair) for pair in [(16, 3e-3), (512, 3e-3), (1472, 1e-3), (5888, 3e-4)]),
        *(("plain", *pair) for pair in [(16, 1e-2), (512, 8e-3), (2048, 2e-3)]),
    ],
)
def test_the_heads_rate_falls_as_its_input_widens(method, features, rate):
    model = build(method)
    model.num_features = features
    assert default_recipe(method).make_optimizer(model).param_groups[-1]["lr"] == rate


@pytest.mark.parametrize("change", [{"epochs": 0}, {"head_lr": -1}, {"optimizer": "lion"}, {"crop_pct": 0}])
def test_bad_fields(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} must"):
        replace(default_recipe("pmg"), **change)

from dataclasses import replace

import pytest
import torch
import torchvision

from fgvc_layers import plain
from fgvc_layers.workflow.train.settings import Settings
from tests.tiny import build


def default_recipe(method):
    return Settings(method, "default", {}, None, {}).recipe


def test_the_rate_warms_up_then_follows_a_cosine():
    factors = [replace(default_recipe("plain"), warmup=0.2).lr_factor(step, 10) for step in range(10)]
    assert factors[:3] == [0.5, 1, 1]
    assert factors[6] == pytest.approx(0.5)
    assert 0 < factors[9] < 0.05


def test_adamw_decays_neither_norms_nor_positions():
    model = build("transifc", "swin")
    groups = (
        replace(default_recipe("transifc"), backbone_lr=1e-4, head_lr=1e-3, layer_decay=1)
        .make_optimizer(model)
        .param_groups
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
        rates.append(recipe.resolved_for(model).backbone_lr)
    assert rates == pytest.approx([3e-5, 3e-4])
    assert replace(recipe, optimizer="sgd").resolved_for(model).backbone_lr == 2e-4
    assert replace(recipe, backbone_lr=0.5).resolved_for(model).backbone_lr == 0.5


@pytest.mark.parametrize(
    ("features", "rate", "after_fit"), [(16, 3e-3, 3e-3), (1472, 1e-3, 2e-4), (5888, 3e-4, 4e-5)]
)
def test_the_heads_rate_falls_as_its_input_widens_and_after_a_frozen_fit(features, rate, after_fit):
    model = build("plain")
    model.num_features = features
    assert (
        replace(default_recipe("plain"), frozen_fit=False).make_optimizer(model).param_groups[-1]["lr"]
        == rate
    )
    assert default_recipe("plain").resolved_for(model).head_lr == after_fit


@pytest.mark.parametrize(
    "change",
    [
        {"epochs": -1},
        {"head_lr": -1},
        {"optimizer": "lion"},
        {"crop_pct": 0},
        {"flip": "no"},
        {"layer_decay": 2},
    ],
)
def test_bad_fields(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} must"):
        replace(default_recipe("pmg"), **change)


@pytest.mark.parametrize("backbone", ["resnet", "convnext", "swin", "vit"])
def test_the_rate_falls_towards_the_input_by_the_same_amount_at_any_depth(backbone):
    model = build("plain", backbone)
    groups = (
        replace(default_recipe("plain"), backbone_lr=1, layer_decay=0.5).make_optimizer(model).param_groups
    )
    rate_of = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    rates = [rate_of[parameter] for parameter in model.backbone.parameters()]
    assert rates == sorted(rates)
    assert (rates[0], rates[-1]) == (0.5**12, 1)


def rates_by_name(model):
    recipe = replace(default_recipe("plain"), backbone_lr=1, head_lr=2, layer_decay=0.5)
    rate_of = {p: group["lr"] for group in recipe.make_optimizer(model).param_groups for p in group["params"]}
    return {name.removeprefix("backbone.net."): rate_of[p] for name, p in model.named_parameters()}


def test_layer_decay_follows_a_group_matcher_that_is_a_function():
    args = {"embed_dim": 16, "depth": 4}
    rates = rates_by_name(
        plain("cait_xxs24_224", 2, pretrained_backbone=False, img_size=32, backbone_args=args)
    )
    layers = ["patch_embed.proj", *(f"blocks.{i}.mlp.fc1" for i in range(4)), "fc"]
    assert [rates[f"{layer}.weight"] for layer in layers] == [2**-12, 2**-9, 2**-6, 2**-3, 1, 2]


def test_layer_decay_takes_each_child_or_listed_block_of_another_module_as_a_layer():
    rates = rates_by_name(plain(torchvision.models.resnet18(), 2, stages=["layer3", "layer4"], img_size=32))
    blocks = [f"layer{stage}.{block}.conv2" for stage in range(1, 5) for block in range(2)]
    expected = [0.5 ** (12 * (1 - depth / 10)) for depth in range(10)]  # its unused `fc` is the eleventh
    assert [rates[f"{layer}.weight"] for layer in ["conv1", "bn1", *blocks]] == pytest.approx(expected)


def test_the_order_of_the_groups_is_that_of_saved_runs():
    """A checkpoint keys the optimiser's state by position."""
    model = build("plain", "vit", backbone_args={"embed_dim": 24, "depth": 2, "num_heads": 2}, stages=[1])
    names = {p: name.removeprefix("backbone.net.") for name, p in model.named_parameters()}
    groups = default_recipe("plain").make_optimizer(model).param_groups
    assert [names[group["params"][0]] if group["params"] else None for group in groups] == [
        *("patch_embed.proj.weight", "cls_token"),
        *("blocks.0.attn.qkv.weight", "blocks.0.norm1.weight"),
        *("blocks.1.attn.qkv.weight", "blocks.1.norm1.weight"),
        *("fc.weight", "fc.bias"),
    ]


@pytest.mark.parametrize(("backbone", "has_norms"), [("resnet", True), ("convnext", False), ("swin", False)])
def test_only_a_network_whose_batch_norms_have_learned_is_tuned_boldly(backbone, has_norms):
    def choices(recipe):
        found = recipe.resolved_for(model)
        return found.backbone_lr, found.layer_decay, found.trivial_augment, found.freeze_norms

    model, recipe = build("plain", backbone), default_recipe("plain")
    for parameter in model.backbone.parameters():
        parameter.data.fill_(0.04)
    assert choices(recipe) == (6e-5, 0.8, True, False)
    model(torch.randn(2, 3, 64, 64))
    assert choices(recipe) == ((9e-5, 1, False, True) if has_norms else (6e-5, 0.8, True, False))
    assert choices(replace(recipe, layer_decay=0.5, trivial_augment=True))[1:3] == (0.5, True)


def test_balancing_makes_equal_logits_the_best_for_a_blank_photo_and_spares_even_data():
    recipe, labels = default_recipe("plain"), torch.tensor([0] * 9 + [1])
    logits = torch.zeros(1, 2, requires_grad=True)
    recipe.make_criterion(labels.bincount())(logits.expand(10, 2), labels).backward()
    assert logits.grad.abs().max() < 1e-6
    logits = torch.randn(10, 2)
    assert recipe.make_criterion(torch.tensor([5, 5]))(logits, labels) == recipe.make_criterion()(
        logits, labels
    )

import pytest
import timm
import torch

from fgvc_layers import load, plain, pmg, save, transifc
from tests.tiny import BACKBONES, build


@pytest.mark.parametrize(
    ("backbone", "sides"),
    [("resnet", [8, 4, 2]), ("swin", [8, 4, 2]), ("convnext", [8, 4, 2]), ("vgg", [16, 8, 4])],
)
def test_stages_differ_in_resolution_and_all_learn(backbone, sides):
    maps = build("pmg", backbone).backbone(torch.randn(2, 3, 64, 64))
    assert [stage.shape[2:] for stage in maps] == [(side, side) for side in sides]


def test_a_vits_stages_are_spread_over_its_depth():
    assert build("transifc", "vit").backbone.stages == [1, 3, 5, 7]
    assert build("pmg", "vit").backbone.stages == [3, 5, 7]


@pytest.mark.parametrize("fused", [False, True])
def test_swins_last_map_is_normalised_and_equals_stock_timms(fused):
    adapter, images = build("pmg", "swin").backbone.eval(), torch.randn(2, 3, 64, 64)
    name, args = BACKBONES["swin"]
    stock = timm.create_model(name, img_size=64, num_classes=0, **args).eval()
    stock.load_state_dict(adapter.net.state_dict())
    for module in adapter.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused
    expected = stock.forward_features(images).permute(0, 3, 1, 2)
    torch.testing.assert_close(adapter(images)[-1], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("backbone", ["swin", "vit"])
def test_the_choice_of_attention_survives_a_move(backbone, fused):
    model = build("transifc", backbone)
    layers = [module for module in model.modules() if hasattr(module, "fused_attn")]
    for layer in layers:
        layer.fused_attn = fused
    for target in (torch.float64, "cpu", "meta"):
        model.to(target)
        assert {layer.fused_attn for layer in layers} == {fused}


@pytest.mark.parametrize("backbone", ["efficientnet", "vit"])
def test_plain_keeps_timms_own_head(backbone):
    model, images = build("plain", backbone, img_size=56).eval(), torch.randn(2, 3, 56, 56)
    name, args = BACKBONES[backbone]
    stock = timm.create_model(
        name, num_classes=0, **args, **({"img_size": 56} if backbone == "vit" else {})
    ).eval()
    stock.load_state_dict(model.backbone.net.state_dict())
    torch.testing.assert_close(model.forward_features(images), stock(images))


def test_a_backbone_from_a_folder_is_loaded_and_not_needed_again(tmp_path):
    source = timm.create_model("test_resnet")
    timm.models.save_for_hf(source, tmp_path / "source", safe_serialization=True)
    model = transifc(f"local-dir:{tmp_path / 'source'}", 3, img_size=32)
    assert torch.equal(model.backbone.net.layer1[0].conv1.weight, source.layer1[0].conv1.weight)
    save(model, tmp_path / "saved")
    (tmp_path / "source").rename(tmp_path / "moved")
    torch.testing.assert_close(load(tmp_path / "saved").state_dict(), model.state_dict())


def test_builds_without_gradients_and_on_the_meta_device():
    with torch.no_grad():
        assert all(parameter.requires_grad for parameter in build("pmg").parameters())
    with torch.inference_mode():
        assert build("transifc", "vgg").backbone.stages == [1, 2, 3, 4]
    with torch.device("meta"):
        assert transifc(pretrained_backbone=False)(torch.empty(2, 3, 448, 448)).shape == (2, 1000)


def test_swin_takes_other_sizes_on_request():
    args = {**BACKBONES["swin"][1], "strict_img_size": False}
    assert build("pmg", "swin", backbone_args=args)(torch.randn(2, 3, 96, 128)).shape == (2, 5)


def test_swin_keeps_its_pretrained_window_at_another_size():
    narrow = {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 1, 1]}
    model = plain("swin_base_patch4_window12_384", 2, pretrained_backbone=False, backbone_args=narrow)
    assert {block.window_size for stage in model.backbone.net.layers for block in stage.blocks} == {(12, 12)}
    assert model.backbone.sizes == [(112, 112), (56, 56), (28, 28), (14, 14)]


def test_a_size_that_the_patches_do_not_divide_gives_the_maps_that_it_says():
    model = build("transifc", "vit", img_size=64)  # DINOv2's patches are 14 px
    assert [tuple(x.shape[2:]) for x in model.backbone(torch.randn(1, 3, 64, 64))] == [(4, 4)] * 4
    assert model.backbone.sizes == [(4, 4)] * 4


def test_checkpointing_saves_memory_or_says_why_not():
    def saved_elements(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            model(torch.randn(2, 3, 64, 64))
        return sum(sizes)

    model = build("transifc", "swin")
    before = saved_elements(model)
    model.set_grad_checkpointing()
    assert saved_elements(model) < before / 2
    with pytest.raises(ValueError, match="no gradient checkpointing for 'vgg11_bn"):
        build("pmg", "vgg").set_grad_checkpointing()


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (plain, {"backbone": "resnet19"}, "^backbone 'resnet19': there is no such backbone.*'resnet18'"),
        (plain, {"backbone": "resnet19.a1_in1k"}, "no such backbone.*'resnet18'"),
        (plain, {"backbone": "facebook/dinov2-small"}, "no such backbone"),
        (plain, {"backbone": "hub:timm/resnet18"}, "no such backbone"),
        (plain, {"backbone": ""}, "no such backbone"),
        (plain, {"backbone": "resnet18.nope"}, "unknown tag.*resnet18.a1_in1k"),
        (plain, {"backbone": "vgg11", "drop_path_rate": 0.2}, "no drop path"),
        (pmg, {"backbone": "test_resnet", "num_stages": 9}, "5 stages, and 9"),
        (pmg, {"backbone": "test_resnet", "stages": [3, 2]}, "rising"),
        (pmg, {"backbone": "test_resnet", "stages": [2, 8]}, "below 5"),
        (pmg, {"backbone": "test_resnet", "stages": [2, 3], "num_stages": 3}, "must match"),
        (pmg, {"backbone": "test_vit", "img_size": 4}, "cannot be used at 4 x 4"),
    ],
)
def test_refusals_give_the_reason(factory, options, message):
    with pytest.raises(ValueError, match=message):
        factory(**{"pretrained_backbone": False, "img_size": 32, **options})


@pytest.mark.parametrize("backbone", ["resnet", "convnext", "efficientnet", "swin", "vit"])
def test_one_pass_gives_the_networks_own_pooled_feature_and_its_maps(backbone):
    adapter, images = build("plain", backbone, img_size=56).backbone.eval(), torch.randn(2, 3, 56, 56)
    torch.testing.assert_close(adapter.pool_with_maps(images), (adapter.net(images), adapter(images)))


def test_weights_that_cannot_be_fetched_name_the_backbone(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no route to host")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    with pytest.raises(OSError, match="'resnet18'.*no route to host.*--backbone"):
        plain("resnet18")

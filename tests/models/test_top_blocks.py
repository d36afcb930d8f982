import pytest
import torch

from fgvc_layers import save
from tests import tiny


def block_outputs(net, images):
    outputs = []
    hooks = [block.register_forward_hook(lambda *call: outputs.append(call[-1])) for block in net.blocks]
    pooled = net(images)
    for hook in hooks:
        hook.remove()
    return pooled, outputs


def build(method="plain", **options):
    model = tiny.build(method, "vit", img_size=56, **{"hsfa_blocks": "auto"} | options).eval()
    for block in model.backbone.net.blocks:  # DINOv2's blocks start as the identity
        torch.nn.init.ones_(block.ls1.gamma)
        torch.nn.init.ones_(block.ls2.gamma)
    return model


@pytest.mark.parametrize("count", [1, 2, 4, 8])
@pytest.mark.parametrize("pool", ["token", "avg", "map"])
def test_features_are_timms_and_then_each_blocks_mean_patch(count, pool):
    args = tiny.BACKBONES["vit"][1] | {"global_pool": pool}
    model, images = build(hsfa_blocks=count, backbone_args=args), torch.randn(2, 3, 56, 56)
    net = model.backbone.net
    pooled, outputs = block_outputs(net, images)
    expected = torch.cat([pooled, *(net.norm(x)[:, -16:].mean(1) for x in outputs[-count:])], dim=1)
    assert model.num_features == 24 * (1 + count)
    torch.testing.assert_close(model.forward_features(images), expected)
    torch.testing.assert_close(model.backbone.top_blocks.pool_tokens(net, outputs[-count]), expected)


def test_the_second_looks_crop_is_the_same_with_hsfa():
    joined, bare, images = build("focus"), build("focus", hsfa_blocks=0), torch.randn(2, 3, 56, 56)
    bare.backbone.load_state_dict(joined.backbone.state_dict())
    looks = joined.forward_features(images).view(2, 2, -1)
    torch.testing.assert_close(looks[:, :, :24].flatten(1), bare.forward_features(images))


@pytest.mark.parametrize("method", ["plain", "focus"])
def test_the_logits_are_the_sum_of_every_classifiers(method):
    model, images = build(method), torch.randn(2, 3, 56, 56)
    pairs = zip(
        model.classifiers().values(), model.classifier_inputs(model.forward_features(images)), strict=True
    )
    torch.testing.assert_close(sum(layer(x) for layer, x in pairs), model(images))
    assert {layer.in_features for layer in model.classifiers().values()} == {24, 120}


@pytest.mark.parametrize("method", ["plain", "focus"])
def test_it_reopens_exports_and_compiles(method, tmp_path):
    model, images = build(method), torch.randn(2, 3, 56, 56)
    save(model, tmp_path)
    assert model.factory_args["hsfa_blocks"] == 4
    exported = torch.export.export(model, (images,)).module()
    for other in (
        *tiny.reopenings(tmp_path),
        exported,
        torch.compile(model, fullgraph=True, backend="eager"),
    ):
        torch.testing.assert_close(other(images), model(images))


@pytest.mark.parametrize(
    ("backbone", "options"),
    [("resnet", {}), ("swin", {}), ("vit", {"pool": "gem"}), ("vit", {"stages": ["blocks.3", "blocks.7"]})],
)
def test_only_a_vit_under_its_own_pooling_has_top_blocks(backbone, options):
    assert tiny.build("plain", backbone, hsfa_blocks="auto", **options).factory_args["hsfa_blocks"] == 0
    with pytest.raises(ValueError, match="hsfa_blocks needs a timm ViT.*got 2"):
        tiny.build("plain", backbone, hsfa_blocks=2, **options)


@pytest.mark.parametrize("count", [9, -1, 1.5, "all"])
def test_bad_counts(count):
    with pytest.raises((ValueError, TypeError), match="hsfa_blocks"):
        build(hsfa_blocks=count)

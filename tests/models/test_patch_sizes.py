"""Image sizes that a network's patches do not divide. DINOv2's are 14 px, so it would see 56 of 64."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from fgvc_layers import Backbone, load, plain, register, save
from tests.models.test_own_backbones import NETWORKS, Mirrored
from tests.tiny import BACKBONES, METHODS, build, edit_saved_args, reopenings


def timm_dinov2():
    name, args = BACKBONES["vit"]
    return timm.create_model(name, img_size=64, **args)


MODELS = {
    **{method: lambda method=method: build(method, "vit") for method in METHODS},
    "timm module": lambda: plain(timm_dinov2(), 5, img_size=64),
    "Hugging Face module": lambda: plain(NETWORKS["hf-dinov2"][0](), 5, stages=["layernorm"], img_size=64),
}


def pixels_seen(features_of, height=64, width=64):
    images = torch.randn(1, 3, height, width, requires_grad=True)
    features = features_of(images)
    (features * torch.randn_like(features)).sum().backward()
    return images.grad.abs().sum((0, 1)) > 0


@pytest.mark.parametrize("name", MODELS)
def test_every_pixel_is_seen(name):
    model = MODELS[name]().eval()
    assert pixels_seen(lambda images: model.forward_features(images)).all()


def test_a_convolutional_network_with_patches_sees_every_pixel_at_any_size():
    net = nn.Sequential(nn.Conv2d(3, 4, 8, 8))
    backbone = Backbone(net, stages=["0"], img_size=64)
    assert pixels_seen(lambda images: backbone(images)[0], 39, 70).all()


def test_a_vit_that_takes_any_whole_number_of_patches_takes_any_size():
    model = build("transifc", "vit", backbone_args={**BACKBONES["vit"][1], "dynamic_img_size": True}).eval()
    assert pixels_seen(model, 75, 60).all()
    assert model.stage_layers()


def test_a_network_that_pads_gets_the_image_as_it_is():
    args = {**BACKBONES["vit"][1], "dynamic_img_size": True, "dynamic_img_pad": True}
    model, images = build("plain", "vit", backbone_args=args).eval(), torch.randn(1, 3, 64, 64)
    assert torch.equal(model.forward_features(images), model.backbone.net(images))


def test_the_features_are_those_of_the_image_shrunk_to_whole_patches():
    model, smaller = (build("plain", "vit", img_size=size).eval() for size in ((64, 80), (56, 70)))
    smaller.load_state_dict(model.state_dict())
    images = torch.randn(2, 3, 64, 80)
    expected = smaller.backbone.net(F.interpolate(images, (56, 70), mode="bilinear"))
    torch.testing.assert_close(model.forward_features(images), expected)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for traced in (compiled, torch.export.export(model, (images,)).module()):
        torch.testing.assert_close(traced(images), model(images))


def test_the_focus_box_lies_on_a_subject_in_the_last_corner():
    model = build("focus", "vit", img_size=160).eval()  # the backbone takes 80 px: 5 patches, and 10 px more
    model.backbone.net.pos_embed.data.zero_()
    images = torch.zeros(1, 3, 160, 160)
    images[:, 0, 96:, 96:] = 1
    box = model.overlays(images)["the second look"][0]
    torch.testing.assert_close(box, torch.tensor([0.6, 0.6, 1, 1]), rtol=0, atol=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_saved_before_images_were_resized_keeps_its_logits(method, tmp_path):
    model, images = build(method, "vit").eval(), torch.randn(2, 3, 64, 64)
    former = build(method, "vit", resize_to_patches=False).eval()
    former.load_state_dict(model.state_dict())
    assert not pixels_seen(lambda x: former.backbone(x)[-1], *former.backbone.input_size[1:])[-1].any()
    save(model, tmp_path)
    for opened in reopenings(tmp_path):
        assert torch.equal(opened(images), model(images))
    edit_saved_args(tmp_path, lambda args: args.pop("resize_to_patches"))
    for opened in reopenings(tmp_path):
        assert torch.equal(opened(images), former(images))


@pytest.mark.filterwarnings("ignore:Overwriting")
def test_so_does_one_whose_factory_passes_no_keywords_on(tmp_path):
    @register
    def closed(backbone="test_convnext", num_classes=3):
        return Mirrored(Backbone(backbone, pretrained_backbone=False, img_size=35), num_classes, 1.0)

    save(closed(), tmp_path)
    assert pixels_seen(load(tmp_path), 35, 35).all()
    edit_saved_args(tmp_path, lambda args: args.pop("resize_to_patches"))
    for opened in reopenings(tmp_path):
        assert pixels_seen(opened, 35, 35).sum() == 32 * 32

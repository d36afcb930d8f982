import copy
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from fgvc_layers.models import METHODS
from fgvc_layers.workflow import explain
from fgvc_layers.workflow.data.loaders import Normalise, Photos
from fgvc_layers.workflow.explain import score_cam
from tests import tiny


@pytest.fixture
def photo(tmp_path):
    """A wide grey photo with one red spot, right of centre and high."""
    pixels = np.full((128, 256, 3), 128, np.uint8)
    pixels[24:38, 152:166] = (255, 0, 0)
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    return tmp_path / "wide.png"


@pytest.mark.parametrize("backbone", ["resnet", "swin", "vit"])
@pytest.mark.parametrize("method", ["pmg", "transifc", "plain", "focus"])
def test_maps_every_stage_and_leaves_the_model_as_it_was(method, backbone, photo):
    model = tiny.build(method, backbone, img_size=(64, 96)).requires_grad_(method != "plain")
    state, hooks = copy.deepcopy(model.state_dict()), [len(m._forward_hooks) for m in model.modules()]
    with torch.no_grad():
        (result,) = explain(model, photo)
    assert [cam.shape for cam in result.cams.values()] == model.backbone.sizes
    assert max(cam.max() for cam in result.cams.values()) == 1
    assert (result.kept is not None) == (method == "transifc")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [len(m._forward_hooks) for m in model.modules()] == hooks
    assert all(m.training for m in model.modules())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_ffas_token_lies_on_the_odd_spot_of_the_photo(photo, crop_mode):
    model = tiny.build("transifc", "swin", stages=[0], k=1, pos_embed="none")
    model.pretrained_cfg.update(crop_mode=crop_mode, crop_pct=0.8)
    (result,) = explain(model, photo)
    left, top, right, bottom = result.box
    ((row, column),) = result.kept.nonzero().tolist()
    assert 148 < left + (column + 0.5) / 16 * (right - left) < 170
    assert 20 < top + (row + 0.5) / 16 * (bottom - top) < 42


def test_grad_cam_of_an_average_pooled_model_is_its_classic_cam(photo):
    model = tiny.build("plain", img_size=128).eval()
    (result,) = explain(model, photo)
    last = model.backbone.net.forward_features(Normalise(model)(Photos(model, [photo])[0][0][None]))[0]
    cam = torch.einsum("c,chw->hw", model.fc.weight[int(result.label)], last).relu()
    assert cam.max() > cam.min()
    torch.testing.assert_close(result.cams[3], (cam - cam.min()) / (cam.max() - cam.min()), atol=1e-4, rtol=0)


def test_score_cam_favours_the_channel_whose_mask_keeps_the_evidence():
    looks_left = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False))
    looks_left[1].weight.data = torch.tensor([[1.0, -1], [0, 0]])
    left_and_right = torch.tensor([[[[1.0, 0]], [[0, 1]]]])
    assert score_cam(left_and_right, looks_left, torch.ones(1, 1, 1, 2), target=0).tolist() == [[1, 0]]
    assert score_cam(left_and_right, looks_left, torch.ones(1, 1, 1, 2), target=1).tolist() == [[0, 1]]


def test_draws_a_row_for_each_photo_whatever_the_class_names(photo, tmp_path):
    model = tiny.build("transifc", num_classes=2, img_size=32)
    model.pretrained_cfg["label_names"] = [r"$\broken{$", r"$\also{$"]
    explain(model, [photo, photo], tmp_path / "new" / "why.png", cam="score")
    with Image.open(tmp_path / "new" / "why.png") as picture:
        assert picture.size == pytest.approx((7 * 220, 2 * 240), abs=1)


def test_never_draws_over_its_own_photo(photo):
    with pytest.raises(FileExistsError, match="would overwrite"):
        explain(tiny.build("plain"), photo, photo)


def test_the_second_looks_box_holds_the_odd_spot(photo, tmp_path):
    model = tiny.build("focus", "swin", img_size=128, stages=[0])
    model.pretrained_cfg.update(crop_mode="squash", crop_pct=1.0)
    (result,) = explain(model, photo, tmp_path / "why.png")
    left, top, right, bottom = (
        result.overlays["the second look"] * torch.tensor([256, 128, 256, 128])
    ).tolist()
    assert 100 < left < 152 < 166 < right < 220
    assert top < 24 < 38 < bottom < 70
    assert (np.array(Image.open(tmp_path / "why.png").convert("RGB")) == (255, 255, 0)).all(2).any()


@pytest.mark.parametrize("method", ["plain", "transifc"])
@pytest.mark.parametrize("backbone", ["pit_ti_224", "coat_lite_tiny", "twins_pcpvt_small"])
def test_stages_that_return_tuples_or_that_timm_misnames(method, backbone, photo):
    model = METHODS[method].factory(backbone, 3, pretrained_backbone=False, img_size=64)
    (result,) = explain(model, photo)
    # PiT's last patches never reach its class token.
    assert [cam.shape for cam in result.cams.values()][:2] == model.backbone.sizes[:2]


def test_any_class_name_gives_a_well_formed_svg(photo, tmp_path):
    model = tiny.build("plain", num_classes=2)
    model.pretrained_cfg["label_names"] = ["a\x00--\x1b<", "b\x0c-->\udcff"]
    explain(model, photo, tmp_path / "why.svg")
    assert ElementTree.parse(tmp_path / "why.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
@pytest.mark.parametrize("size", [(20000, 1), (1, 20000)])
def test_a_thin_strip_gives_a_picture_in_little_memory(size, crop_mode, tmp_path, monkeypatch):
    model, resize = tiny.build("plain"), Image.Image.resize
    model.pretrained_cfg.update(crop_mode=crop_mode)

    def resize_to_a_megapixel_at_most(photo, size, *args, **options):
        assert size[0] * size[1] < 10**6
        return resize(photo, size, *args, **options)

    monkeypatch.setattr(Image.Image, "resize", resize_to_a_megapixel_at_most)
    explain(model, tiny.write(Image.new("RGB", size, "red"), tmp_path / "strip.png"), tmp_path / "why.png")
    assert (np.array(Image.open(tmp_path / "why.png").convert("RGB")) == (255, 0, 0)).all(2).any()


def test_a_centre_crop_of_a_strip_is_its_middle():
    model, strip = tiny.build("plain"), np.zeros((4, 4001, 3), np.uint8)
    model.pretrained_cfg.update(crop_mode="center")
    strip[:, 1995:2006] = 255
    assert Photos(model, [strip])[0][0].min() == 255


def test_a_backbone_that_ends_in_a_neck(photo):
    small = {"embed_dim": 16, "depth": 4, "num_heads": 2, "neck_chans": 12, "global_attn_indexes": [1, 3]}
    options = {"pretrained_backbone": False, "img_size": 64, "backbone_args": small}
    (result,) = explain(METHODS["plain"].factory("samvit_base_patch16", 3, **options), photo)
    assert {stage: cam.shape for stage, cam in result.cams.items()} == {3: (4, 4)}

import inspect
import json

import pytest
import timm
import torch
import torch.nn.functional as F

from fgvc_layers import FFA, GeMPool, load, save, transifc
from fgvc_layers.models import METHODS as REGISTERED
from fgvc_layers.models import saving
from tests.tiny import BACKBONES, METHODS, build, edit_saved_args, reopenings

NAMES = ['Brewer\'s "Blackbird"', "メジロ", "$x$", "=1+1", "a\nb"]
FORMAT = f'_format": {saving.FORMAT_VERSION}'.encode()


@pytest.mark.parametrize("method", METHODS)
def test_every_argument_is_saved_as_resolved(method, tmp_path):
    save(build(method), tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["model_args"]
    factory = transifc if method == "transifc_plus" else REGISTERED[method].factory
    shared = {"pretrained_backbone", "img_size", "in_chans", "stages", "drop_path_rate", "backbone_args"}
    shared.add("resize_to_patches")
    assert saved.keys() == inspect.signature(factory).parameters.keys() - {"backbone_options"} | shared
    assert [key for key, value in saved.items() if value == "auto"] == ["pool"] * (method == "plain")
    assert saved["pretrained_backbone"] is False


def test_options_names_and_preprocessing_survive_two_round_trips(tmp_path):
    model = build("transifc", "swin", img_size=(64, 96), k=3, reduce="flatten", pos_embed="sine").eval()
    model.pretrained_cfg.update(mean=(0.1, 0.2, 0.3), crop_mode="squash")
    images = torch.randn(2, 3, 64, 96)
    expected = model(images)
    save(torch.compile(model.to(memory_format=torch.channels_last)), tmp_path / "a #1", NAMES)
    save(load(tmp_path / "a #1"), tmp_path / "b")
    for opened in (
        load(tmp_path / "b"),
        timm.create_model(f"local-dir:{tmp_path / 'b'}", pretrained=True).eval(),
    ):
        assert torch.equal(opened(images), expected)
        assert opened.pretrained_cfg["label_names"] == NAMES
        assert timm.data.resolve_model_data_config(opened) == timm.data.resolve_model_data_config(model)


@pytest.mark.parametrize("method", METHODS)
def test_timm_reopens_a_model_for_other_classes(method, tmp_path):
    model, images = build(method).eval(), torch.randn(2, 3, 64, 64)
    save(model, tmp_path, NAMES)
    reopened = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=3).eval()
    assert reopened(images).shape == (2, 3)
    assert torch.equal(reopened.forward_features(images), model.forward_features(images))
    assert "label_names" not in reopened.pretrained_cfg


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        ("pmg_resnet50", "resnet50.tv_in1k"),
        ("pmg_vgg16_bn", "vgg16_bn.tv_in1k"),
        ("transifc_swin_tiny", "swin_tiny_patch4_window7_224.ms_in1k"),
        ("transifc_swin_base", "swin_base_patch4_window12_384.ms_in22k"),
        ("transifc_plus_swin_base", "swin_base_patch4_window12_384.ms_in22k"),
    ],
)
def test_named_models_fetch_their_backbone_only_when_asked(name, backbone, pretrained, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        timm.models._builder,
        "load_pretrained",
        lambda _, pretrained_cfg, **__: fetched.append(pretrained_cfg["hf_hub_id"]),
    )
    with torch.device("meta"):
        model = timm.create_model(name, pretrained=pretrained, num_classes=7, img_size=64)
    assert model.num_classes == 7
    assert fetched == [f"timm/{backbone}"] * pretrained


def test_a_failed_save_leaves_the_earlier_model(tmp_path, monkeypatch):
    model = build("plain")
    save(model, tmp_path)

    def run_out_of_space(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(saving, "save_file", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        save(build("pmg"), tmp_path)
    torch.testing.assert_close(load(tmp_path).state_dict(), model.state_dict())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "model.safetensors is damaged"),
        ("config.json", lambda data: data[:-100], "config.json is damaged"),
        ("config.json", lambda data: data.replace(FORMAT, b'_format": 99'), "format 99.*upgrade"),
    ],
)
def test_damaged_folders_are_named(file, damage, message, tmp_path):
    save(build("plain"), tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_pickled_weights_are_never_read(tmp_path):
    model = build("plain")
    save(model, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="no model.safetensors"):
        load(tmp_path)


def test_class_names_must_fit(tmp_path):
    with pytest.raises(ValueError, match="all 5 classes, got 2"):
        save(build("plain"), tmp_path, ["a", "b"])
    with pytest.raises(TypeError, match="list of strings"):
        save(build("plain"), tmp_path, "abcde")
    assert list(tmp_path.iterdir()) == []


def test_the_weights_are_as_readable_as_any_new_file(tmp_path):
    save(build("plain"), tmp_path)
    (tmp_path / "ordinary").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("method", METHODS)
def test_timms_own_saving_round_trips(method, tmp_path):
    model, images = build(method).eval(), torch.randn(2, 3, 64, 64)
    save(model, tmp_path / "ours", NAMES)
    timm.models.save_for_hf(load(tmp_path / "ours"), tmp_path / "hub", safe_serialization="both")
    for opened in (
        timm.create_model(f"local-dir:{tmp_path / 'hub'}", pretrained=True),
        load(tmp_path / "hub"),
    ):
        assert torch.equal(opened.eval()(images), model(images))
        assert opened.pretrained_cfg["label_names"] == NAMES


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"method": "transifc"}, lambda model: setattr(model, "ffa", FFA(3, "cosine", "mean"))),
        ({"method": "transifc"}, lambda model: setattr(model.hsfa.pools[0], "kind", "avg")),
        ({"method": "transifc"}, lambda model: setattr(model, "ffa", GeMPool())),
        (
            {"method": "plain", "backbone": "vit"},
            lambda model: setattr(model.backbone.net, "global_pool", "avg"),
        ),
    ],
)
def test_a_model_that_its_arguments_would_not_rebuild_is_refused(options, change, tmp_path):
    model = build(**options)
    change(model)
    with pytest.raises(ValueError, match="(?s)rebuild.*@register"):
        save(model, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_saving_takes_any_precision_and_changes_nothing(dtype, tmp_path):
    model = build("transifc", "swin").to(dtype)
    state = torch.get_rng_state()
    save(model, tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in model.modules())
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_a_saved_folder_needs_no_checkpoint_file(tmp_path):
    source = timm.create_model("test_resnet", num_classes=0)
    torch.save(source.state_dict(), tmp_path / "mine.pt")
    args = {"checkpoint_path": tmp_path / "mine.pt", "pretrained_cfg_overlay": {"mean": (0.1, 0.2, 0.3)}}
    save(build("plain", backbone_args=args), tmp_path / "saved")
    (tmp_path / "mine.pt").unlink()
    torch.testing.assert_close(load(tmp_path / "saved").backbone.net.state_dict(), source.state_dict())
    assert load(tmp_path / "saved").pretrained_cfg["mean"] == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(
    ("backbone", "table"), [("swin", "patch_embed.added_position"), ("vit", "pos_embed")]
)
@pytest.mark.parametrize("size", [56, 224])
def test_timm_reopens_a_model_at_another_size(backbone, table, size, tmp_path):
    model = build("transifc", backbone, img_size=112)
    model.backbone.net.get_parameter(table).data.fill_(0.5)
    save(model, tmp_path)
    resized = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=size).eval()
    assert resized(torch.randn(1, 3, size, size)).shape == (1, 5)
    assert resized.backbone.net.get_parameter(table).flatten().tolist()[:50] == pytest.approx([0.5] * 50)
    assert timm.data.resolve_model_data_config(resized)["input_size"] == (3, size, size)


@pytest.mark.parametrize("method", METHODS)
def test_timms_usual_arguments_apply(method, monkeypatch, tmp_path):
    caches = []
    monkeypatch.setattr(
        timm.models._builder, "load_pretrained", lambda *_, cache_dir, **__: caches.append(cache_dir)
    )
    options = {"backbone": "test_resnet", "img_size": 32, "drop_rate": 0.3, "cache_dir": tmp_path}
    model = timm.create_model(f"fgvc_{method}", True, pretrained_cfg_overlay={"mean": (0, 1, 2)}, **options)
    assert (caches, model.drop.p) == ([tmp_path], 0.3)
    assert timm.data.resolve_model_data_config(model)["mean"] == (0, 1, 2)
    assert "cache_dir" not in model.factory_args


def resized_table(table, rows, columns, size):
    """Tokens (1, rows * columns, C), resized as an image is."""
    image = table.reshape(1, rows, columns, -1).permute(0, 3, 1, 2)
    return F.interpolate(image, size, mode="bicubic", antialias=True).flatten(2).mT


@pytest.mark.parametrize(
    ("args", "prefix"),
    [
        ({}, 1),
        ({"class_token": False, "global_pool": "avg"}, 0),
        ({"reg_tokens": 4}, 5),
        ({"reg_tokens": 4, "no_embed_class": True}, 0),
    ],
)
@pytest.mark.parametrize(
    ("method", "saved", "grid", "opened"),
    [
        ("plain", (64, 256), (4, 16), 128),  # as many tokens as before
        ("plain", (110, 40), (6, 2), 128),
        ("focus", (128, 512), (4, 16), 256),
    ],
)
def test_a_vits_positions_are_resampled_from_their_true_grid(
    args, prefix, method, saved, grid, opened, tmp_path
):
    options = {"backbone_args": {"depth": 4, **args}, "img_size": saved, "pretrained_backbone": False}
    model = REGISTERED[method].factory("test_vit", 2, **options)
    table = model.backbone.net.pos_embed.data.normal_()
    save(model, tmp_path)
    resized = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=opened)
    expected = torch.cat([table[:, :prefix], resized_table(table[:, prefix:], *grid, (8, 8))], dim=1)
    torch.testing.assert_close(resized.backbone.net.pos_embed.data, expected)


@pytest.mark.parametrize(
    ("backbone", "args", "patch"),
    [(*BACKBONES["swin"], 4), ("test_vit", {"pos_embed": "none", "depth": 4}, 16)],
    ids=["a map", "tokens"],
)
def test_transifcs_position_is_resampled_from_its_true_grid(backbone, args, patch, tmp_path):
    model = transifc(backbone, 2, backbone_args=args, img_size=(64, 256), pretrained_backbone=False)
    table = model.backbone.net.patch_embed.added_position.data.normal_()
    save(model, tmp_path)
    resized = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=128)
    torch.testing.assert_close(
        resized.backbone.net.patch_embed.added_position.data.flatten(1, -2),
        resized_table(table, 64 // patch, 256 // patch, (128 // patch, 128 // patch)),
    )


@pytest.mark.parametrize("opened", [(128, 128), (256, 64)])
def test_swins_relative_positions_are_resampled_from_their_true_window(opened, tmp_path):
    model = build("plain", "swin", img_size=(64, 256))
    attention = model.backbone.net.layers[2].blocks[0].attn
    assert attention.window_size == (4, 7)
    attention.relative_position_bias_table.data[:] = torch.arange(7.0).repeat_interleave(13)[:, None]
    save(model, tmp_path)
    resized = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=opened)
    table = resized.backbone.net.layers[2].blocks[0].attn.relative_position_bias_table[:, 0].reshape(13, -1)
    # The bias depended on the vertical offset alone, and still does.
    torch.testing.assert_close(table, table[:, :1].expand_as(table))
    assert table[[0, 6, 12], 0].tolist() == pytest.approx([0, 3, 6], abs=0.01)


def test_a_position_table_that_ignores_img_size_is_left_alone(tmp_path):
    args = {**BACKBONES["vit"][1], "img_size": 56, "dynamic_img_size": True}
    model = build("plain", "vit", img_size=(28, 112), backbone_args=args)
    save(model, tmp_path)
    resized = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=84)
    assert torch.equal(resized.backbone.net.pos_embed, model.backbone.net.pos_embed)


@pytest.mark.parametrize("method", ["transifc", "transifc_plus"])
def test_a_model_saved_with_a_pool_size_that_was_ignored_opens(method, tmp_path):
    model, images = build(method, pool="ffa", residual=False).eval(), torch.randn(2, 3, 64, 64)
    save(model, tmp_path)
    edit_saved_args(tmp_path, lambda args: args.update(pool_size=3))
    for opened in reopenings(tmp_path):
        assert torch.equal(opened(images), model(images))

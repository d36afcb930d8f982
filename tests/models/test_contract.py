"""What every model promises, on every kind of backbone."""

import copy
import pickle

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2

from fgvc_layers import load, save
from tests.tiny import BACKBONES, METHODS, build

every_method = pytest.mark.parametrize("method", METHODS)


@every_method
@pytest.mark.parametrize("backbone", BACKBONES)
def test_contract(method, backbone, tmp_path):
    model, images = build(method, backbone), torch.randn(3, 3, 64, 64)
    assert all(module.training for module in model.modules())
    assert not any(count for name, count in model.named_buffers() if name.endswith("batches_tracked"))

    logits = model(images)
    assert logits.shape == (3, 5)
    logits.square().sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    groups = model.parameter_groups(1e-4, 1e-3)
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
    assert {id(p) for p in model.get_classifier().parameters()} <= {id(p) for p in groups[1]["params"]}
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-2, weight_decay=0.05, layer_decay=0.7)
    assert len({group["lr_scale"] for group in optimizer.param_groups}) > 2
    optimizer.step()

    logits, features = model.eval()(images), model.forward_features(images)
    assert features.shape == (3, model.num_features)
    assert torch.equal(model.forward_head(features), logits)
    assert model.forward_head(features, pre_logits=True) is features
    torch.testing.assert_close(model(images[1:2]), logits[1:2], rtol=1e-3, atol=1e-4)

    save(model, tmp_path)
    for other in (load(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(images), logits)

    model.reset_classifier(1011)
    assert model(images).shape == (3, 1011)
    model.reset_classifier(0)
    assert torch.equal(model(images), features)
    model.reset_classifier(2)
    assert model(images).shape == (3, 2)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize(
    ("method", "size", "in_chans", "num_classes"),
    [
        ("pmg", (224, 320), 1, 2),
        ("transifc", (224, 320), 4, 1011),
        ("transifc_plus", (448, 448), 3, 0),
        ("pmg", (384, 384), 3, 0),
        ("plain", (224, 224), 4, 2),
        ("focus", (224, 320), 1, 0),
    ],
)
def test_sizes_channels_and_classes(method, backbone, size, in_chans, num_classes):
    model = build(method, backbone, num_classes, size, in_chans=in_chans).eval()
    config = timm.data.resolve_model_data_config(model)
    assert config["input_size"] == (in_chans, *size)
    assert len(config["mean"]) == len(config["std"]) == in_chans
    with torch.no_grad():
        assert model(torch.randn(1, in_chans, *size)).shape == (1, num_classes or model.num_features)


@every_method
def test_the_backbones_normalisation_is_inherited(method):
    model = build(method)
    assert model.pretrained_cfg["mean"] == timm.get_pretrained_cfg("test_resnet").mean == (0.5, 0.5, 0.5)


@every_method
def test_compiles_as_one_graph(method):
    torch.compiler.reset()
    model, images = build(method, "swin", drop_path_rate=0).eval(), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


@every_method
def test_autocast_channels_last_and_an_empty_batch(method):
    model = build(method).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(torch.randn(2, 3, 64, 64).contiguous(memory_format=torch.channels_last))
    logits.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.eval()(torch.empty(0, 3, 64, 64)).shape == (0, 5)


@pytest.mark.parametrize(
    ("images", "error", "message"),
    [
        (torch.ones(3, 64, 64), ValueError, "batch axis"),
        (torch.ones(1, 64, 64, 3), ValueError, "channels second"),
        (torch.ones(1, 3, 64, 64, dtype=torch.uint8), TypeError, "floating point"),
        (torch.ones(1, 3, 96, 64), ValueError, "64 x 64 px images only"),
    ],
)
@pytest.mark.parametrize("method", ["pmg", "transifc", "plain"])
def test_bad_images(method, images, error, message):
    with pytest.raises(error, match=message):
        build(method, "swin")(images)


@every_method
def test_dropout_acts_in_training_alone(method):
    model, images = build(method, drop_rate=0.5, drop_path_rate=0), torch.randn(4, 3, 64, 64)
    for layer in model.classifiers().values():
        layer.reset_parameters()
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


@pytest.mark.parametrize("pool", ["gem", "covariance", "bilinear", "attention"])
@pytest.mark.parametrize("backbone", ["resnet", "vit"])
def test_plain_with_each_pool(pool, backbone, tmp_path):
    model, images = build("plain", backbone, pool=pool).eval(), torch.randn(2, 3, 64, 64)
    model(images).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    save(model, tmp_path)
    assert torch.equal(load(tmp_path)(images), model(images))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {}) for method in METHODS),
        ("plain", {"pool": "covariance"}),
        ("pmg", {"combine": "probs"}),
        ("pmg", {"combine": "concat"}),
        ("transifc", {"hidden_dim": 6}),
        ("transifc", {"residual": False}),
        ("transifc", {"residual": False, "hidden_dim": 0}),
        ("transifc", {"ffa": False, "hsfa": False}),
        ("transifc", {"last_average": False, "reduce": "flatten"}),
    ],
    ids=str,
)
def test_classifier_inputs_are_what_the_classifiers_read(method, options):
    model, images, read = build(method, drop_rate=0.5, **options).eval(), torch.randn(2, 3, 64, 64), {}
    layers = list(model.classifiers().values())
    for layer in layers:
        layer.reset_parameters()  # TransIFC's start at zero
    inputs = model.classifier_inputs(model.forward_features(images))
    parts = torch.stack([layer(x) for layer, x in zip(layers, inputs, strict=True)])

    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, args: read.update({layer: args[0]}))
    if method == "pmg":
        torch.testing.assert_close(parts, model(images, step="all"))
    else:
        torch.testing.assert_close(parts.sum(0), model(images))
    torch.testing.assert_close(inputs, [read[layer] for layer in layers])


@every_method
def test_exports(method):
    model, images = build(method, img_size=64).eval(), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(torch.export.export(model, (images,)).module()(images), model(images))


@pytest.mark.parametrize("backbone", ["resnet", "vit"])
def test_plain_traces_with_fx(backbone):
    model, images = build("plain", backbone).eval(), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(images), model(images))


def test_the_models_classes_can_be_imported():
    from fgvc_layers.models import PMG, Focus, Plain, TransIFC

    built = [type(build(method)) for method in ("pmg", "focus", "plain", "transifc")]
    assert built == [PMG, Focus, Plain, TransIFC]

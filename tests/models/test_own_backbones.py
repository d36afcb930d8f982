"""Any module as the backbone, and any method in one file."""

import copy
import json
import pickle

import pytest
import timm
import torch
import torchvision
from torch import nn

from fgvc_layers import Backbone, Classifier, GeMPool, load, plain, pmg, register, save
from fgvc_layers.models import METHODS as REGISTERED
from fgvc_layers.workflow import evaluate, explain, export, train
from tests import tiny


def hugging_face(name, **config):
    import transformers

    return getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**config))


NETWORKS = {
    "resnet": (torchvision.models.resnet18, ["layer2", "layer3"], [(128, 8, 8), (256, 4, 4)]),
    "swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 16, [1, 1], [1, 1], [4, 4]),
        ["features.1", "norm"],
        [(16, 16, 16), (32, 8, 8)],
    ),
    "hf-dinov2": (
        lambda: hugging_face(
            "Dinov2", hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=64
        ),
        ["encoder.layer.0", "layernorm"],
        [(16, 4, 4)] * 2,
    ),
    "hf-resnet": (
        lambda: hugging_face("ResNet", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        ["encoder.stages.0", "encoder"],
        [(8, 16, 16), (16, 8, 8)],
    ),
    "timm": (lambda: timm.create_model("test_resnet"), [3, 4], [(192, 4, 4), (96, 2, 2)]),
}


def state_of(net):
    layers = [(type(m), m.training, len(m._forward_hooks)) for m in net.modules()]
    return layers, [(name, p.requires_grad) for name, p in net.named_parameters()]


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("method", tiny.METHODS)
def test_builds_explains_saves_and_leaves_the_module_alone(method, name, photos, tmp_path):
    make, stages, shapes = NETWORKS[name]
    net, size = make(), 128 if method == "focus" else 64
    before, images = state_of(net), torch.randn(2, 3, size, size)
    model = REGISTERED[method].factory(net, 3, stages=stages, img_size=size)
    assert [x.shape[1:] for x in model.backbone(torch.randn(2, 3, 64, 64))] == shapes
    model(images).sum().backward()
    assert (model.backbone.net, state_of(net)) == (net, before)
    assert explain(model, photos / "red" / "0.png")[0].cams

    save(model, tmp_path)
    assert torch.equal(load(tmp_path, backbone=make())(images), model.eval()(images))
    with pytest.raises(ValueError, match=r"load\(folder, backbone="):
        load(tmp_path)


def test_stages_are_the_submodules_outputs_and_nothing_runs_after_the_last():
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2), nn.ReLU(inplace=True), nn.Conv2d(4, 5, 1), nn.Flatten(0), nn.Linear(1, 1)
    )
    adapter, images = Backbone(net, stages=["0", "2"], img_size=32, pooled=True), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(adapter(images), [net[0](images), net[:3](images)])
    torch.testing.assert_close(adapter.pool(images), net[:3](images).mean((2, 3)))
    torch.testing.assert_close(torch.compile(adapter, backend="eager")(images), adapter(images))


def test_a_class_token_is_the_pooled_feature_and_no_patch():
    net, images = NETWORKS["hf-dinov2"][0]().eval(), torch.randn(2, 3, 56, 84)
    pooled, (last,) = Backbone(net, stages=["layernorm"], img_size=(56, 84), pooled=True).pool_with_maps(
        images
    )
    output = net(images)
    torch.testing.assert_close(pooled, output.pooler_output)
    torch.testing.assert_close(last, output.last_hidden_state[:, 1:].mT.reshape(2, 16, 4, 6))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("auto", "must list the submodules.*'layer4'"),
        (["layer5"], r"got \['layer5'\].*'layer4'"),
        (["layer3", "layer2"], "in the order"),
        (["layer1.0.relu", "layer2"], "run once"),
        (["fc"], r"maps or tokens.*\(1, 1000\)"),
    ],
)
def test_bad_stages(stages, message):
    with pytest.raises(ValueError, match=message):
        pmg(torchvision.models.resnet18(), 3, stages=stages, img_size=64)


def test_a_built_model_trains_in_place_and_exports(photos, tmp_path):
    stages, widths = ["layer1", "layer2"], {"hidden_channels": 8, "feature_dim": 16}
    model = pmg(torchvision.models.resnet18(), stages=stages, img_size=32, **widths)
    before = copy.deepcopy(model.backbone.net)
    assert train(photos, tmp_path / "run", model=model, epochs=1)[-1]["val_top1"] == 100
    assert not torch.equal(model.backbone.net.layer2[0].conv1.weight, before.layer2[0].conv1.weight)
    opened = load(tmp_path / "run", backbone=before)
    torch.testing.assert_close(opened.state_dict(), model.state_dict())
    assert evaluate(opened, photos).photos == 6
    export(opened, tmp_path / "model.pt2")
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(images), opened(images))


class Mirrored(Classifier):
    """Overrides the updates, the named logits and the overlays."""

    def __init__(self, backbone, num_classes, weight):
        super().__init__(backbone, num_classes, backbone.channels[-1])
        self.weight = weight

    def forward_features(self, images):
        return self.weight * self.backbone(images)[-1].mean((2, 3))

    def losses(self, forward, images, labels, criterion, **options):
        for shown in (images, images.flip(3)):
            yield criterion(forward(shown), labels)

    def named_logits(self, features):
        return {"contrary": -self.fc(features)}

    def overlays(self, images):
        return {"red": images[:, 0]}


@pytest.mark.filterwarnings("ignore:Overwriting")
def test_a_registered_method_does_all_that_ours_do(photos, tmp_path):
    @register(recipes={"default": {"batch_size": 12}})
    def mirrored(backbone, num_classes, *, weight=1.0, **options):
        return Mirrored(Backbone(backbone, stages=[2], **options), num_classes, weight)

    train(photos, tmp_path, method="mirrored", weight=2.0, epochs=1, **tiny.settings("mirrored"))
    model = load(tmp_path)
    assert (type(model), model.weight) == (Mirrored, 2.0)
    assert type(timm.create_model(f"local-dir:{tmp_path}", pretrained=True)) is Mirrored
    # Three batches to learn BatchNorm's statistics from all 30 photos, then two updates for each of two.
    assert model.backbone.net.bn1.num_batches_tracked == 3 + 2 * 2
    result = evaluate(tmp_path, photos)
    assert (result.top1, result.heads) == (100, {"contrary": 0})
    assert explain(tmp_path, photos / "red" / "0.png")[0].overlays["red"].shape == (64, 64)

    del REGISTERED["mirrored"]
    with pytest.raises(ValueError, match="method 'mirrored'; first import"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:Overwriting")
def test_a_factory_may_change_one_of_ours(tmp_path):
    @register
    def sharper(backbone, num_classes, **options):
        model = plain(backbone, num_classes, pool="covariance", **options)
        model.pool, model.num_features = GeMPool(6), model.backbone.channels[-1]
        model.reset_classifier(num_classes)
        return model

    save(sharper(num_classes=3, **tiny.settings("plain")), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architecture"] == "fgvc_sharper"
    assert type(load(tmp_path).pool) is GeMPool


def test_an_unregistered_model_is_refused_before_it_trains(photos, tmp_path):
    model = Mirrored(Backbone(**tiny.settings("plain")), 3, 1.0)
    for call in (lambda: save(model, tmp_path), lambda: train(photos, tmp_path, model=model)):
        with pytest.raises(ValueError, match="Mirrored.*@register"):
            call()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["resnet", "timm"])
def test_a_supplied_module_keeps_its_hooks_and_can_be_copied_and_exported(name):
    make, stages, _ = NETWORKS[name]
    net, images = make(), torch.randn(2, 3, 64, 64)
    model = plain(net, 3, stages=stages, img_size=64).eval()
    unhooked = model(images)
    net.layer1.register_forward_hook(doubled)
    expected = model(images)
    assert not torch.allclose(expected, unhooked)
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.compile(model, backend="eager", fullgraph=name == "timm"),
        torch.export.export(model, (images,)).module(),
    ):
        torch.testing.assert_close(other(images), expected)


def doubled(layer, inputs, output):
    return 2 * output


class TwoLayers(Classifier):
    """Passes `num_features`, and has heads that `Classifier` knows nothing about."""

    def __init__(self, num_classes):
        backbone = Backbone(**tiny.settings("plain"))
        super().__init__(backbone, num_classes, num_features=backbone.channels[-1])

    def forward_features(self, images):
        return self.backbone(images)[-1].mean((2, 3))

    def forward_head(self, features, pre_logits=False):
        return self.heads[1](features.square()) + self.heads[0](features[:, :7].tanh())

    def get_classifier(self):
        return self.heads

    def replace_classifier(self, num_classes):
        self.heads = nn.ModuleList(self.new_linear(width, num_classes) for width in (7, self.num_features))


def test_an_overridden_replace_classifier_builds_the_first_classifier_too():
    model = TwoLayers(3)
    assert not hasattr(model, "fc")
    assert model(torch.randn(2, 3, 64, 64)).shape == (2, 3)


def test_the_classifiers_inputs_are_found_behind_an_overridden_head():
    model = TwoLayers(3).eval()
    features = torch.randn(2, model.num_features)
    assert list(model.classifiers()) == ["heads.0", "heads.1"]
    torch.testing.assert_close(model.classifier_inputs(features), [features[:, :7].tanh(), features.square()])

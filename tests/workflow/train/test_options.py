"""Every documented option, and a user's own model, through `train`."""

import json
import warnings

import pytest
import torch
from PIL import Image
from torch import nn

from fgvc_layers import Backbone, Classifier, load, register
from fgvc_layers.layers.jigsaw_shuffle import JigsawShuffle
from fgvc_layers.workflow import evaluate, predict, train
from tests import tiny
from tests.workflow.train.test_run import sabotage

OPTIONS = [
    ("pmg", {"combine": "concat", "schedule": "joint", "num_stages": 2, "drop_rate": 0.1}),
    ("pmg", {"combine": "probs", "jigsaw": False, "optimizer": "sgd", "label_smoothing": 0.1}),
    ("pmg", {"recipe": "pmg_paper"}),
    ("transifc", {"recipe": "transifc_paper"}),
    ("transifc", {"ffa": False, "pool": "avg", "pool_size": 2, "branch_norm": False, "hidden_dim": 8}),
    ("transifc", {"hsfa": False, "similarity": "l2", "reduce": "flatten", "k": 2, "residual": False}),
    ("transifc", {"pool": "ffa", "last_average": False, "similarity": "cosine", "shrink_k": True}),
    ("focus", {"in_chans": 1, "img_size": (64, 96), "drop_path_rate": 0.1, "stages": [2, 3]}),
    ("plain", {"pool": "gem", "loss": "map", "balance": False, "crop_mode": "center", "crop_pct": 0.9}),
    ("plain", {"pool": "bilinear", "layer_decay": 1, "warmup": 0, "max_grad_norm": 0}),
    ("plain", {"pool": "attention", "min_crop_area": 0, "trivial_augment": False, "freeze_norms": True}),
]


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return tiny.write_photos(tmp_path_factory.mktemp("few"), 5)


@pytest.mark.parametrize(("method", "options"), OPTIONS)
def test_each_option_trains_and_the_last_line_describes_the_saved_model(method, options, few, tmp_path):
    metrics = train(few, tmp_path, method=method, epochs=1, precision="no", **tiny.settings(method) | options)
    assert metrics[-1]["val_top1"] == evaluate(tmp_path, few, precision="no").top1
    assert metrics[0]["frozen_top1"] == (None if "recipe" in options else 100)
    assert predict(tmp_path, few / "red" / "0.png")[0].unknown is not None


def test_a_backbone_whose_layer_groups_are_a_function_trains(few, tmp_path):
    args = {"backbone_args": {"embed_dim": 16, "depth": 2, "num_heads": 2}, "pretrained_backbone": False}
    metrics = train(few, tmp_path, backbone="cait_xxs24_224", img_size=64, epochs=1, **args)
    assert metrics[0]["epoch"] == 1


def test_grids_reach_the_jigsaw_and_the_record(few, tmp_path, monkeypatch):
    grids, shuffle = set(), JigsawShuffle.forward
    monkeypatch.setattr(JigsawShuffle, "forward", lambda self, x: grids.add(self.grid) or shuffle(self, x))
    settings = {"method": "pmg", "schedule": "paper", "grids": (3, (2, 4), 1), **tiny.settings("pmg")}
    metrics = train(few, tmp_path, epochs=1, **settings)
    assert grids == {(3, 3), (2, 4)}
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["grids"] == [3, [2, 4], 1]
    assert train(few, tmp_path, resume=True, **settings) == metrics


@pytest.mark.parametrize("option", [{"schedule": "joint"}, {"jigsaw": False}, {"grids": [4, 2, 1]}])
@pytest.mark.parametrize("method", ["plain", "transifc"])
def test_other_methods_refuse_pmgs_options(method, option, few, tmp_path):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        train(few, tmp_path / "run", method=method, epochs=0, **tiny.settings(method), **option)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flip", [False, True])
def test_flip_decides_whether_training_mirrors(flip, tmp_path, monkeypatch):
    for number in range(16):
        picture = Image.linear_gradient("L").rotate(90).resize((40 + number, 40))  # dark on the left
        tiny.write(picture, tmp_path / "data" / "ab"[number % 2] / f"{number}.png")
    mirrored = set()

    def look(_, args):
        mirrored.update((args[0][..., 0].mean((1, 2)) > args[0][..., -1].mean((1, 2))).tolist())

    sabotage(monkeypatch, 1, lambda loop: loop.model.backbone.net.conv1.register_forward_pre_hook(look))
    settings = {"epochs": 1, "trivial_augment": False, "flip": flip, **tiny.settings("plain")}
    train(tmp_path / "data", tmp_path / "run", method="plain", **settings)
    assert mirrored == {False, flip}


class OneHead(Classifier):
    def __init__(self, backbone, num_classes):
        super().__init__(backbone, num_classes, num_features=backbone.channels[-1])

    def forward_features(self, images):
        return self.backbone(images)[-1].mean((2, 3))


class TwoHeads(OneHead):
    """One classifier behind a hidden layer, and one beside it."""

    sums_classifiers = True

    def replace_classifier(self, num_classes):
        self.hidden = getattr(self, "hidden", nn.Sequential(nn.Linear(self.num_features, 12), nn.Tanh()))
        self.heads = nn.ModuleList(self.new_linear(width, num_classes) for width in (12, self.num_features))

    def get_classifier(self):
        return self.heads

    def forward_head(self, features, pre_logits=False):
        return self.heads[0](self.hidden(features)) + self.heads[1](features)


class SharedHead(OneHead):
    """One classifier, on each half of the features."""

    def replace_classifier(self, num_classes):
        self.fc = self.new_linear(self.num_features // 2, num_classes)

    def forward_head(self, features, pre_logits=False):
        return self.fc(features.unflatten(1, (2, -1))).mean(1)


class NoBias(OneHead):
    def replace_classifier(self, num_classes):
        self.fc = nn.Linear(self.num_features, num_classes, bias=False)


def register_as_mine(kind):
    def mine(backbone="resnet50", num_classes=1000, **backbone_options):
        return kind(Backbone(backbone, **backbone_options), num_classes)

    with warnings.catch_warnings(action="ignore"):  # timm remembers the name from an earlier test
        register(mine)


@pytest.mark.parametrize("kind", [OneHead, TwoHeads, SharedHead])
def test_a_users_model_is_fitted_tuned_and_grown(kind, few, tmp_path):
    register_as_mine(kind)
    metrics = train(few, tmp_path / "run", method="mine", epochs=1, **tiny.settings("mine"))
    assert (metrics[0]["frozen_top1"], metrics[-1]["val_top1"]) == (100, 100)
    new = tiny.write_photos(tmp_path / "new", 5, {"amber": (200, 200, 40)})
    assert train(new, tmp_path / "grown", init=tmp_path / "run")[-1]["val_top1"] == 100
    assert predict(tmp_path / "grown", few / "red" / "0.png")[0].unknown is not None


def test_a_head_that_cannot_be_fitted_trains_without_the_frozen_fit(few, tmp_path):
    register_as_mine(NoBias)
    for settings in ({}, {"epochs": 0, "frozen_fit": False}):
        with pytest.raises(ValueError, match="with a bias; set frozen_fit=false"):
            train(few, tmp_path / "run", method="mine", **settings, **tiny.settings("mine"))
    assert not (tmp_path / "run").exists()
    train(few, tmp_path / "run", method="mine", epochs=1, frozen_fit=False, **tiny.settings("mine"))
    assert torch.isfinite(load(tmp_path / "run").fc.weight).all()

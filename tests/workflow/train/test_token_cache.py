import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch

from fgvc_layers import load
from fgvc_layers.workflow import embed, evaluate, predict, train
from fgvc_layers.workflow.data import loaders
from fgvc_layers.workflow.train import folder, token_cache
from fgvc_layers.workflow.train.settings import Settings
from tests import tiny
from tests.workflow.train.test_run import (
    FINISHED,
    assert_same_run,
    contents,
    exact_on_a_cpu,
    lines,
    sabotage,
    train_in_two_processes,
)

for_each_method = pytest.mark.parametrize("method", ["plain", "focus"])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return tiny.pretrained_vit(tmp_path_factory.mktemp("vit")) | {"epochs": 2, "precision": "no"}


@for_each_method
def test_only_the_top_blocks_and_the_heads_change(method, settings, photos, tmp_path):
    train(photos, tmp_path, method=method, **settings)
    before = timm.create_model(settings["backbone"], pretrained=True).state_dict()
    after = load(tmp_path).backbone.net.state_dict()
    changed = {name for name in before if name != "pos_embed" and not torch.equal(before[name], after[name])}
    assert {name.removeprefix("blocks.").split(".")[0] for name in changed} == {"5", "6", "7", "norm"}


@pytest.mark.parametrize(("method", "passes"), [("plain", 1), ("focus", 2)])
def test_photos_are_read_once_and_again_only_if_the_crop_can_move(
    method, passes, settings, photos, tmp_path, monkeypatch
):
    reads, read = [], loaders.Photos.read
    monkeypatch.setattr(loaders.Photos, "read", lambda *args: reads.append(1) or read(*args))
    train(photos, tmp_path, method=method, workers=0, **settings | {"epochs": 3})
    assert len(reads) == 30 * passes


@for_each_method
def test_what_a_run_stores_is_true_of_its_saved_model(method, settings, tmp_path):
    for number in range(36):  # scenes with random labels, so that the accuracy is sensitive
        tiny.write(tiny.scene(number), tmp_path / "data" / "abc"[number % 3] / f"{number}.png")
    metrics = train(tmp_path / "data", run := tmp_path / "run", method=method, backbone_lr=1e-2, **settings)
    assert metrics[-1]["val_top1"] == evaluate(run, tmp_path / "data", precision="no").top1
    embed(run, tmp_path / "data", tmp_path / "fresh.npz", precision="no")
    fresh = torch.from_numpy(np.load(tmp_path / "fresh.npz")["features"])
    stored = torch.cat([torch.from_numpy(x.features) for x in folder.stored_features(run, load(run))[:2]])
    assert len(stored) == 36
    assert torch.cdist(stored, fresh).amin(1).max() < 2e-3 * fresh.norm(dim=1).min()
    assert None not in {one.unknown for one in predict(run, tmp_path / "data")}


@for_each_method
def test_a_tuned_run_grows_by_one_class(method, settings, photos, tmp_path):
    train(photos, tmp_path / "first", method=method, **settings)
    data = tiny.write_photos(tmp_path / "data", 10, {"yellow": (215, 215, 40)}, seed=1)
    train(data, tmp_path / "run", init=tmp_path / "first", precision="no")
    found = predict(tmp_path / "run", [photos, data], precision="no")
    assert [one.label for one in found] == [one.path.parent.name for one in found]


@exact_on_a_cpu
@for_each_method
def test_a_run_resumes_from_every_state_to_the_same_weights(method, settings, photos, tmp_path, monkeypatch):
    out, states, replace = tmp_path / "run", [], Path.replace
    settings = settings | {"method": method, "backbone_lr": 1e-2}
    monkeypatch.setattr(folder, "draw_curves", lambda metrics, kept, path: path.write_text(str(kept)))

    def copying_first(path, target):
        states.append(shutil.copytree(out, tmp_path / f"state{len(states)}"))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying_first)
        train(photos, out, **settings)
    assert len(states) > 2 * len(FINISHED)
    for state in states[::2]:
        train(photos, state, resume=True, **settings)
        assert_same_run(out, state)


@exact_on_a_cpu
@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="lists the open files as Linux does")
def test_a_large_cache_is_a_nameless_file_that_changes_nothing(settings, photos, tmp_path, monkeypatch):
    def nameless_files(*_):
        links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        seen.append(sum(link.startswith(str(tmp_path)) and link.endswith("(deleted)") for link in links))

    seen = []
    sabotage(monkeypatch, 1, nameless_files)
    train(photos, tmp_path / "memory", method="plain", **settings)
    monkeypatch.setattr(token_cache, "MOST_BYTES_IN_MEMORY", 10_000)
    train(photos, tmp_path / "disk", method="plain", **settings)
    nameless_files()
    assert seen == [0, 1, 0]
    assert_same_run(tmp_path / "memory", tmp_path / "disk")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["disk", "memory"]


def test_two_processes_tune_from_caches_of_their_own(settings, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "data")
    weights = train_in_two_processes(tmp_path, method="plain", **settings)
    before = timm.create_model(settings["backbone"], pretrained=True).state_dict()
    for block, is_same in ((4, True), (5, False)):
        name = f"blocks.{block}.mlp.fc1.weight"
        assert torch.equal(weights[f"backbone.net.{name}"], before[name]) == is_same
    assert [(line["val_top1"], line["val_photos"]) for line in lines(tmp_path / "run")] == [(100, 6)] * 2


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"precision": "fp16"}, {"backbone_lr": 0}])
def test_other_ways_to_compute(options, settings, photos, tmp_path):
    last = train(photos, tmp_path, method="focus", grad_checkpointing=True, **settings | options)[-1]
    assert (last["epoch"], last["val_top1"]) == (2, 100)


def test_a_disk_without_room_is_named_before_anything_is_written(settings, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "MOST_BYTES_IN_MEMORY", 10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20_000))
    with pytest.raises(OSError, match=f"GB free in {tmp_path}; or set tune=all"):
        train(photos, tmp_path / "run", method="plain", **settings)
    assert contents(tmp_path) == {}


def test_training_sees_the_prefix_and_a_fresh_half_of_the_patches():
    tokens = torch.arange(2 * 21.0).view(2, 21, 1)
    cache = SimpleNamespace(read=lambda digest: tokens, prefix=5)
    photos = token_cache.HalfOfTheTokens(cache, ["digest"], [7])
    draws = [photos[0, seed] for seed in range(40)]
    for kept, target in draws:
        assert (kept[0, :5, 0].tolist(), len(kept[0].unique()), target) == ([0, 1, 2, 3, 4], 5 + 8, 7)
    assert torch.equal(torch.cat([kept for kept, _ in draws]).unique(), tokens.flatten())
    assert torch.equal(photos[0, 3][0], draws[3][0])


@pytest.mark.parametrize(
    ("method", "given", "expected"),
    [
        ("plain", {}, "top"),
        ("focus", {"flip": False}, "top"),
        ("plain", {"trivial_augment": "auto"}, "top"),
        ("plain", {"tune": "all"}, "all"),
        ("plain", {"hsfa_blocks": 0}, "all"),
        ("plain", {"frozen_fit": False}, "all"),
        ("plain", {"pretrained_backbone": False}, "all"),
        ("plain", {"trivial_augment": True}, "all"),
        ("plain", {"min_crop_area": 0.3}, "all"),
        ("plain", {"flip": True}, "all"),
        ("pmg", {}, "all"),
        ("transifc", {}, "all"),
    ],
)
def test_the_whole_network_is_tuned_where_the_cache_cannot_serve(method, given, expected, settings):
    given = {key: settings[key] for key in ("backbone", "img_size")} | given
    assert Settings(method, "default", given, None, {}).build(3, 0)[1].tune == expected


def test_a_run_from_before_the_cache_goes_on_with_the_whole_network(settings, photos, tmp_path, monkeypatch):
    settings = settings | {"method": "focus", "hsfa_blocks": 0, "tune": "all"}
    train(photos, tmp_path / "unbroken", **settings)
    with monkeypatch.context() as patch:
        sabotage(patch, 2, lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(photos, tmp_path / "old", **settings)
    record = json.loads((path := tmp_path / "old" / "run.json").read_text())
    del record["settings"]["tune"], record["settings"]["hsfa_blocks"]
    path.write_text(json.dumps(record))
    train(photos, tmp_path / "old", resume=True)
    torch.testing.assert_close(*(load(tmp_path / name).state_dict() for name in ("unbroken", "old")))


def test_asking_for_the_top_of_another_backbone_is_refused(photos, tmp_path):
    with pytest.raises(ValueError, match="tune='top' needs.*ViT"):
        train(photos, tmp_path / "run", method="plain", tune="top", **tiny.settings("plain"))

"""Epoch 0, and what goes on from it."""

import csv

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors import SafetensorError

from fgvc_layers import load, save
from fgvc_layers.models import saving
from fgvc_layers.workflow import evaluate, predict, train
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.train import folder, stages
from fgvc_layers.workflow.train.frozen_fit import FrozenFit
from tests import tiny
from tests.workflow.train import gaussian
from tests.workflow.train.test_run import contents, lines, sabotage

PLAIN = {"method": "plain", **tiny.settings("plain")}


@pytest.mark.parametrize(
    ("method", "options"), [*((method, {}) for method in tiny.METHODS), ("plain", {"pool": "covariance"})]
)
def test_no_epochs_give_a_usable_model(method, options, photos, tmp_path):
    metrics = train(photos, tmp_path, method=method, epochs=0, **tiny.settings(method), **options)
    assert lines(tmp_path) == metrics
    assert [(line["epoch"], line["val_top1"]) for line in metrics] == [(0, 100)]
    assert evaluate(tmp_path, photos).top1 == 100
    assert train(photos, tmp_path, resume=True) == metrics


def test_the_whole_photo_is_seen(tmp_path):
    for number in range(20):
        picture = tiny.scene(number, (300, 60))
        picture.paste("red" if number % 2 else "blue", (0, 0, 40, 60))
        tiny.write(picture, tmp_path / "data" / str(number % 2) / f"{number}.png")
    model = tiny.build("plain")
    seen = []
    model.backbone.net.conv1.register_forward_pre_hook(
        lambda _, args: seen.append(args[0][:, :, :, :4].mean((2, 3)))
    )
    train(tmp_path / "data", tmp_path / "run", model=model, epochs=0)
    assert seen[-1][:, 1].tolist() == pytest.approx([-1] * 4, abs=0.05)  # no green at the left edge


def test_a_run_that_collapses_says_so_and_keeps_epoch_0(photos, tmp_path, monkeypatch, caplog):
    train(photos, tmp_path / "frozen", epochs=0, **PLAIN)
    drawn = []
    monkeypatch.setattr(folder, "draw_curves", lambda *args: drawn.append(args))
    sabotage(monkeypatch, 2, lambda loop: loop.model.fc.bias.data[0].fill_(1e4))
    metrics = train(photos, tmp_path / "run", epochs=2, backbone_lr=0, **PLAIN)
    assert [(line["epoch"], line["kept_epoch"]) for line in metrics] == [(1, 1), (2, 0), (0, 0)]
    assert (metrics[-1]["val_top1"], lines(tmp_path / "run")) == (100, metrics)
    assert "below epoch 0's 100.0%" in caplog.text
    torch.testing.assert_close(*(load(tmp_path / name).state_dict() for name in ("run", "frozen")))
    assert predict(tmp_path / "run", Image.new("RGB", (48, 40), "white"))[0].unknown is True
    assert drawn[-1][1] == 0
    assert [line["epoch"] for line in drawn[-1][0]] == [0, 1, 2]


def test_a_dip_in_a_runs_first_half_is_no_cause_for_a_warning(photos, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(stages, "_has_collapsed", lambda line: line["epoch"] < 4)
    train(photos, tmp_path, epochs=4, backbone_lr=0, **PLAIN)
    assert [line["kept_epoch"] for line in lines(tmp_path)] == [0, 0, 0, 4]
    assert caplog.text.count("below epoch 0's") == 1  # for epoch 3


def test_a_frozen_backbone_keeps_its_statistics_and_gets_no_gradient(photos, tmp_path):
    for backbone in ("resnet", "swin"):
        model, graphs = tiny.build("transifc", backbone), []
        model(torch.randn(4, 3, 64, 64))
        before = {name: tensor.clone() for name, tensor in model.backbone.state_dict().items()}
        model.backbone.taps[-1].register_forward_hook(lambda _, __, x, to=graphs: to.append(x.requires_grad))
        train(photos, tmp_path / backbone, model=model, epochs=1, backbone_lr=0, freeze_norms=False)
        torch.testing.assert_close(model.backbone.state_dict(), before, rtol=0, atol=0)
        assert set(graphs) == {False}
        assert all(parameter.requires_grad for parameter in model.parameters())


def test_fine_tuning_keeps_learned_statistics_and_moves_the_weights(photos, tmp_path):
    model = tiny.build("plain")
    model(torch.randn(4, 3, 64, 64))
    norm = model.backbone.net.bn1
    variance, weight = norm.running_var.clone(), norm.weight.clone()
    train(photos, tmp_path, model=model, epochs=1, frozen_fit=False)
    assert (torch.equal(norm.running_var, variance), torch.equal(norm.weight, weight)) == (True, False)


def test_photos_that_cannot_be_validated_still_train(tmp_path):
    (line,) = train(tiny.write_photos(tmp_path / "data", 1), tmp_path / "run", epochs=1, **PLAIN)
    assert (line["val_top1"], line["kept_epoch"]) == (None, 1)


def test_a_built_model_is_never_swapped_for_another(photos, tmp_path):
    with pytest.raises(ValueError, match="has its arguments already.*img_size"):
        train(photos, tmp_path, model=tiny.build("plain"), img_size=32)


def test_a_full_disk_loses_nothing_and_a_failed_start_can_be_corrected(photos, tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        raise SafetensorError("I/O error: No space left on device")

    def fill_the_disk(_):
        kept.update(contents(tmp_path))
        patch.setattr(saving, "save_file", fail)

    with monkeypatch.context() as patch:
        kept = {}
        sabotage(patch, 1, fill_the_disk)
        with pytest.raises(OSError, match="No space left"):
            train(photos, tmp_path, epochs=1, frozen_fit=False, **PLAIN)
    with monkeypatch.context() as patch:
        sabotage(patch, 1, fill_the_disk)
        with pytest.raises(OSError, match="No space left"):
            train(photos, tmp_path, epochs=2, **PLAIN)
    assert contents(tmp_path) == kept
    assert evaluate(tmp_path, photos).top1 == 100


def test_a_resumed_run_keeps_its_precision(photos, tmp_path, monkeypatch):
    dtypes = set()
    with monkeypatch.context() as patch:
        sabotage(patch, 1, lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(photos, tmp_path, epochs=1, precision="bf16", **PLAIN)

    def watch(loop):
        loop.model.backbone.net.conv1.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))

    sabotage(monkeypatch, 1, watch)
    train(photos, tmp_path, resume=True, precision="no")
    assert dtypes == {torch.bfloat16}


def test_the_callers_accelerator_is_no_obstacle(photos, tmp_path):
    try:
        Accelerator(mixed_precision="bf16")
        assert train(photos, tmp_path, epochs=1, **PLAIN)[0]["val_top1"] == 100
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("count", "spread", "tolerance", "settings"),
    [
        (12, 0.4, 5, {"epochs": 0}),
        (2, 0.7, 12, {"epochs": 0}),
        (25, 0.35, 5, {"epochs": 2, "backbone_lr": 1e-3, "batch_size": 32}),
        (25, 0.35, 5, {"epochs": 2, "frozen_fit": False, "head_lr": 0.02, "batch_size": 32}),
    ],
)
def test_confidence_follows_accuracy(count, spread, tolerance, settings, tmp_path):
    world = gaussian.World(30, spread)
    data = world.write(tmp_path / "data", range(30), count)
    assert gaussian.train(data, tmp_path / "run", **settings)[-1]["epoch"] == settings["epochs"]
    found, right = world.predict(tmp_path / "run", range(30))
    assert 0.2 < right.mean() < 0.95  # or any temperature would pass
    assert 100 * abs(np.mean([one.probability for one in found]) - right.mean()) < tolerance


def test_classes_that_are_one_group_each_are_calibrated_between_their_photos(tmp_path):
    world = gaussian.World(30, 0.4)
    paths = world.write(tmp_path, range(30), 12).glob("*/*.png")
    rows = [f"{path},{path.parent.name},site of {path.parent.name}" for path in sorted(paths)]
    (tmp_path / "table.csv").write_text("\n".join(["path,label,group", *rows]))
    assert gaussian.train(tmp_path / "table.csv", tmp_path / "run", epochs=0)[-1]["val_top1"] is None
    found, right = world.predict(tmp_path / "run", range(30))
    assert abs(np.mean([one.probability for one in found]) - right.mean()) < 0.05
    assert found[0].unknown is not None


@pytest.mark.parametrize("epochs", [0, 1])
def test_unknown_marks_a_twentieth_of_known_photos_and_nearly_all_others(epochs, tmp_path):
    world = gaussian.World(20, 1.2)
    metrics = gaussian.train(world.write(tmp_path / "data", range(20), 30), tmp_path / "run", epochs=epochs)
    assert metrics[-1]["epoch"] == epochs
    save(gaussian.load(tmp_path / "run"), tmp_path / "copy")
    for name in ("run", "copy"):
        known, others = (
            w.predict(tmp_path / name, range(20))[0] for w in (world, gaussian.World(20, 1.2, 1))
        )
        assert (
            0.015 < np.mean([one.unknown for one in known]) < (0.12 if epochs else 0.08)
        )  # from 120 photos, or 600
        assert np.mean([one.unknown for one in others]) > 0.95


@pytest.mark.parametrize(
    "change",
    [
        lambda model: next(model.backbone.parameters()).data.add_(0.01),
        lambda model: model.reset_classifier(4),
        lambda model: model.pretrained_cfg.update(crop_pct=0.5),
    ],
)
def test_a_changed_model_cannot_tell_unknown_photos(change, run, photos, tmp_path):
    model, photo = load(run), photos / "red" / "0.png"
    save(model, tmp_path)
    assert predict(tmp_path, photo)[0].unknown is not None
    change(model)
    save(model, tmp_path)
    assert [predict(source, photo)[0].unknown for source in (model, tmp_path)] == [None, None]


def test_a_change_to_any_row_of_a_weight_is_noticed(run, photos):
    model = load(run)
    model.backbone.net.conv1[0].weight.data[-1] += 0.1
    assert {one.unknown for one in predict(model, photos / "red")} == {None}


def test_a_tuned_backbones_training_photos_do_not_set_the_bar_for_unknown():
    def draw(count, deviation):
        labels = np.arange(count) % 5
        features = means[labels] + deviation * torch.randn(count, model.num_features)
        digests = [f"{deviation}-{row}" for row in range(count)]
        return Fingerprints.of(digests, labels=labels.astype(str), features=features.numpy())

    model = tiny.build("plain").eval()
    means, shares = torch.randn(5, model.num_features), []
    fit, val, fresh = FrozenFit(model, draw(800, 0.5), balance=True), draw(200, 1), draw(1000, 1)
    for is_tuned in (True, False):
        fit.review(val, is_tuned)
        cosines = fit.cv.judge(fit.cv.fits, [torch.from_numpy(fresh.features)])[1]
        shares.append((cosines < model.unknown_check["threshold"]).float().mean().item())
    assert (0.02 < shares[0] < 0.09, shares[1] > 0.15) == (True, True)


def test_one_photo_a_class_is_learned_but_cannot_tell_unknown_photos(photos, tmp_path):
    train(tiny.write_photos(tmp_path / "data", 1, seed=1), tmp_path / "run", epochs=0, **PLAIN)
    found = predict(tmp_path / "run", photos)
    assert [(one.label, one.unknown) for one in found] == [(one.path.parent.name, None) for one in found]


@pytest.mark.parametrize("epochs", [0, 1])
def test_wrong_labels_lead_the_suspects(epochs, tmp_path):
    data = gaussian.World(6, 0.7).write(tmp_path / "data", range(6), 20)
    moved = {
        (data / f"c{c}" / f"{c}-0-{c}.png").rename(data / f"c{c + 1}" / "wrong.png"): c for c in range(4)
    }
    gaussian.train(data, tmp_path / "run", epochs=epochs)
    rows = list(csv.DictReader((tmp_path / "run" / "suspects.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0]) == ["path", "label", "predicted", "probability"]
    expected = {(str(path), f"c{c + 1}", f"c{c}") for path, c in moved.items()}
    assert {(row["path"], row["label"], row["predicted"]) for row in rows[:4]} == expected
    chances = [float(row["probability"]) for row in rows]
    assert (chances, len(rows) < 12) == (sorted(chances, reverse=True), True)

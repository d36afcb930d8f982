"""Epoch 0, and what goes on from it."""

import json
import shutil

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors import SafetensorError

from fgvc_layers import load
from fgvc_layers.models import saving
from fgvc_layers.workflow import evaluate, predict, train
from fgvc_layers.workflow.data.files import find_photos
from fgvc_layers.workflow.data.fingerprints import check_photos
from tests import tiny
from tests.workflow.train.test_run import contents, sabotage

PLAIN = {"method": "plain", **tiny.settings("plain")}


def lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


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
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0][:, :, :, :4].mean((2, 3))))
    train(tmp_path / "data", tmp_path / "run", model=model, epochs=0)
    assert seen[-1][:, 1].tolist() == pytest.approx([-1] * 4, abs=0.05)  # no green at the left edge


def test_a_run_that_collapses_says_so_and_keeps_epoch_0(photos, tmp_path, monkeypatch, caplog):
    train(photos, tmp_path / "frozen", epochs=0, **PLAIN)
    sabotage(monkeypatch, 2, lambda loop: loop.model.fc.bias.data[0].fill_(1e4))
    metrics = train(photos, tmp_path / "run", epochs=2, backbone_lr=0, **PLAIN)
    assert [(line["epoch"], line["kept_epoch"]) for line in metrics] == [(1, 1), (2, 0)]
    assert "below epoch 0's 100.0%" in caplog.text
    torch.testing.assert_close(*(load(tmp_path / name).state_dict() for name in ("run", "frozen")))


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


def test_init_keeps_matching_classes_and_learns_new_ones(run, tmp_path):
    colours = {"Red": tiny.COLOURS["red"], "amber": (200, 200, 40), "blue": tiny.COLOURS["blue"]}
    data = tiny.write_photos(tmp_path / "data", 10, colours, seed=1)
    assert train(data, tmp_path / "run", init=run, epochs=0)[0]["val_top1"] == 100
    before, after = load(run), load(tmp_path / "run")
    assert after.pretrained_cfg["label_names"] == ["Red", "amber", "blue"]
    for old, new in zip(before.classifiers().values(), after.classifiers().values(), strict=True):
        assert torch.equal(new.weight[[0, 2]], old.weight[[2, 0]])
    torch.testing.assert_close(after.backbone.state_dict(), before.backbone.state_dict())


def test_init_at_another_size(photos, tmp_path):
    train(photos, tmp_path / "small", method="focus", epochs=0, **tiny.settings("focus", "vit", 56))
    train(photos, tmp_path / "large", init=tmp_path / "small", img_size=112, epochs=1)
    assert load(tmp_path / "large").input_size == (3, 112, 112)
    assert predict(tmp_path / "large", photos / "red" / "0.png")[0].label == "red"


@pytest.mark.parametrize("change", [{"method": "pmg"}, {"backbone": "test_convnext"}, {"hidden_dim": 7}])
def test_init_refuses_another_model(change, run, photos, tmp_path):
    with pytest.raises(ValueError, match="leave (it )?out"):
        train(photos, tmp_path, init=run, **change)


def test_a_built_model_is_never_swapped_for_another(photos, tmp_path):
    with pytest.raises(ValueError, match="has its arguments already.*img_size"):
        train(photos, tmp_path, model=tiny.build("plain"), img_size=32)


def test_nothing_that_any_earlier_run_trained_on_is_ever_scored(run, photos, tmp_path):
    trained = {sample.path.read_bytes() for sample in tiny.split(photos).train}
    train(tiny.write_photos(tmp_path / "other", 5, seed=1), tmp_path / "second", init=run, epochs=0)
    assert evaluate(tmp_path / "second", photos).photos == 6

    train(photos, tmp_path / "third", init=tmp_path / "second", epochs=0, seed=5)
    evaluate(tmp_path / "third", photos, csv=tmp_path / "rows.csv")
    scored = {sample.path.read_bytes() for sample in tiny.open_dataset(tmp_path / "rows.csv").splits["all"]}
    assert (len(scored), scored & trained) == (6, set())

    tiny.write_photos(tmp_path / "given" / "train", 3, seed=2)
    shutil.copytree(photos, tmp_path / "given" / "val")
    assert len(tiny.split(tmp_path / "given", earlier=tiny.split(photos).trained_on).val) == 6
    everything = check_photos(find_photos(photos))
    held_out = tiny.split(tmp_path / "given", earlier=everything).val
    assert [sample.path.parents[1].name for sample in held_out] == ["train"] * 3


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
    dtypes = []
    with monkeypatch.context() as patch:
        sabotage(patch, 1, lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(photos, tmp_path, epochs=1, precision="bf16", **PLAIN)
    sabotage(monkeypatch, 1, lambda loop: dtypes.append(loop.machine.autocast_dtype))
    train(photos, tmp_path, resume=True, precision="no")
    assert dtypes == [torch.bfloat16]


def test_the_callers_accelerator_is_no_obstacle(photos, tmp_path):
    try:
        Accelerator(mixed_precision="bf16")
        assert train(photos, tmp_path, epochs=1, **PLAIN)[0]["val_top1"] == 100
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)

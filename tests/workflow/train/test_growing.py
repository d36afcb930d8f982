"""`init`: what a run keeps of an earlier one, and what it adds."""

import hashlib
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from fgvc_layers import load, save
from fgvc_layers.workflow import evaluate, predict, train
from fgvc_layers.workflow.train.folder import photos_trained_on
from tests import tiny
from tests.workflow.train import gaussian
from tests.workflow.train.test_run import contents

WORLD, OLD = gaussian.World(8, 0.6), range(6)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A frozen fit of the classes `OLD`, on the 20 photos each of `../data`, and `../bare`, a saved copy."""
    root = tmp_path_factory.mktemp("first")
    gaussian.train(WORLD.write(root / "data", OLD, 20), root / "run", epochs=0)
    save(gaussian.load(root / "run"), root / "bare")
    return root / "run"


def names(run):
    return json.loads((run / "config.json").read_text())["label_names"]


def recall(run, classes):
    return 100 * WORLD.predict(run, classes, 100)[1].mean()


def assert_same_fit(*runs):
    """The folds differ, and so the temperature may a little."""
    ours, theirs = (gaussian.load(run).fc for run in runs)
    ours, theirs = (torch.cat([fc.weight, fc.bias[:, None]], 1).flatten() for fc in (ours, theirs))
    torch.testing.assert_close(F.normalize(ours, dim=0), F.normalize(theirs, dim=0), rtol=0, atol=1e-4)
    assert (ours.norm() / theirs.norm()).item() == pytest.approx(1, abs=0.25)


def test_two_generations_of_one_new_class_give_the_fit_on_all_photos(first, tmp_path):
    gaussian.train(WORLD.write(tmp_path / "6", [6], 20), tmp_path / "second", first)
    (line,) = gaussian.train(WORLD.write(tmp_path / "7", [7], 20), tmp_path / "third", tmp_path / "second")
    (whole,) = gaussian.train(WORLD.write(tmp_path / "all", range(8), 20), tmp_path / "whole", epochs=0)
    assert_same_fit(tmp_path / "third", tmp_path / "whole")
    assert (line["epoch"], line["val_photos"], line["val_top1"]) == (0, 32, whole["val_top1"])
    assert sum(one.unknown for one in WORLD.predict(tmp_path / "third", [6, 7])[0]) < 16


@pytest.mark.parametrize("old_photos", [0, 1])
@pytest.mark.parametrize("source", ["run", "bare"])
def test_absent_classes_are_kept_and_new_ones_learned(source, old_photos, first, tmp_path, caplog):
    data = WORLD.write(tmp_path / "data", [6, 7], 20)
    WORLD.write(data, OLD if old_photos else [], old_photos, seed=1)
    metrics = gaussian.train(data, tmp_path / "run", first.parent / source, epochs=2)
    assert names(tmp_path / "run") == [f"c{number}" for number in range(8)]
    assert recall(tmp_path / "run", OLD) > recall(first, OLD) - 5
    assert recall(tmp_path / "run", [6, 7]) > 75
    assert [line["epoch"] for line in metrics] == [0]
    assert "stopping at the frozen fit: fine-tuning would erase 6 class(es)" in caplog.text
    assert ("6 class(es) with no stored features" in caplog.text) == (source == "bare")
    assert (WORLD.predict(tmp_path / "run", [0], 1)[0][0].unknown is None) == (source == "bare")


def test_kept_classes_outlive_a_second_run_on_the_same_new_photos(first, tmp_path):
    data = WORLD.write(tmp_path / "data", [6], 20)
    gaussian.train(data, tmp_path / "second", first.parent / "bare")
    gaussian.train(WORLD.write(data, [7], 20), tmp_path / "third", tmp_path / "second")
    assert torch.equal(gaussian.load(tmp_path / "third").fc.weight[:6], gaussian.load(first).fc.weight)
    assert recall(tmp_path / "third", [6, 7]) > 75


def test_a_run_that_stopped_early_resumes_with_the_same_command(run, tmp_path):
    data = tiny.write_photos(tmp_path / "data", 5, {"amber": (200, 200, 40)}, seed=1)
    metrics = train(data, tmp_path / "run", init=run, epochs=3, resume=True)
    before = contents(tmp_path / "run")
    assert train(data, tmp_path / "run", init=run, epochs=3, resume=True) == metrics
    assert (contents(tmp_path / "run"), len(metrics)) == (before, 1)


def test_nothing_is_said_to_stop_where_no_epochs_were_asked_for(first, tmp_path, caplog):
    gaussian.train(WORLD.write(tmp_path / "data", [6], 10), tmp_path / "run", first, epochs=0)
    assert (len(names(tmp_path / "run")), "stopping" in caplog.text) == (7, False)


def test_forget_drops_absent_classes_and_fine_tunes(first, tmp_path):
    data = WORLD.write(tmp_path / "data", [0, 6], 6, seed=1)
    assert gaussian.train(data, tmp_path / "run", first, epochs=1, forget=True)[0]["epoch"] == 1
    assert names(tmp_path / "run") == ["c0", "c6"]
    with pytest.raises(ValueError, match="two classes or more"):
        gaussian.train(WORLD.write(tmp_path / "one", [6], 6), tmp_path / "refused", first, forget=True)


@pytest.mark.parametrize("with_the_old", [False, True])
def test_more_photos_are_learned_from(with_the_old, tmp_path):
    gaussian.train(WORLD.write(tmp_path / "few", OLD, 2), tmp_path / "first", epochs=0)
    data = WORLD.write(tmp_path / ("few" if with_the_old else "more"), OLD, 20, seed=1)
    gaussian.train(data, tmp_path / "run", tmp_path / "first", epochs=0)
    assert recall(tmp_path / "run", OLD) > recall(tmp_path / "first", OLD) + 5
    # The same training photos, given as a split so that none is held out.
    trained_on = photos_trained_on(tmp_path / "run")
    for path in [*tmp_path.glob("few/*/*"), *tmp_path.glob("more/*/*")]:
        split = "train" if hashlib.sha256(path.read_bytes()).hexdigest()[:16] in trained_on.digests else "val"
        tiny.write(Image.open(path), tmp_path / "all" / split / path.parent.name / path.name)
    gaussian.train(tmp_path / "all", tmp_path / "whole", epochs=0)
    assert_same_fit(tmp_path / "run", tmp_path / "whole")


def test_a_few_more_photos_erase_nothing_of_a_model_without_stored_features(first, tmp_path):
    shutil.copytree(first, old := tmp_path / "old", ignore=shutil.ignore_patterns("features.*"))
    gaussian.train(WORLD.write(tmp_path / "data", OLD, 3, seed=1), tmp_path / "second", old)
    assert not torch.equal(gaussian.load(tmp_path / "second").fc.weight, gaussian.load(first).fc.weight)
    gaussian.train(WORLD.write(tmp_path / "new", [6], 20), tmp_path / "third", tmp_path / "second")
    assert min(recall(tmp_path / name, OLD) for name in ("second", "third")) > recall(first, OLD) - 5
    with pytest.raises(ValueError, match="knows these classes from more photos"):
        gaussian.train(WORLD.write(tmp_path / "one", [0], 3, seed=1), tmp_path / "refused", old)
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("only_those", [False, True])
def test_corrected_labels_replace_the_wrong_ones(only_those, tmp_path):
    data = WORLD.write(tmp_path / "data", OLD, 20)
    for path in sorted(data.glob("c0/*"))[:12]:
        path.rename(data / "c1" / path.name)
    gaussian.train(data, tmp_path / "first", epochs=0)
    corrected = tmp_path / "corrected" if only_those else data
    (corrected / "c0").mkdir(parents=True, exist_ok=True)
    for path in data.glob("c1/0-*"):
        path.rename(corrected / "c0" / path.name)
    gaussian.train(corrected, tmp_path / "run", tmp_path / "first", epochs=0)
    assert recall(tmp_path / "run", [0, 1]) > max(recall(tmp_path / "first", [0, 1]) + 5, 85)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])  # the same bytes, and saved again
def test_renamed_classes_keep_their_training_photos(suffix, tmp_path):
    for number in range(20):
        tiny.write(tiny.scene(number), tmp_path / "data" / "ab"[number % 2] / f"{number}.png")
        tiny.write(tiny.scene(number), tmp_path / "renamed" / "xy"[number % 2] / f"{number}{suffix}")
    train(tmp_path / "data", tmp_path / "first", method="plain", epochs=0, **tiny.settings("plain"))
    metrics = train(tmp_path / "renamed", tmp_path / "run", init=tmp_path / "first", epochs=1, seed=3)
    assert (names(tmp_path / "run"), metrics[0]["epoch"], metrics[0]["val_photos"]) == (["x", "y"], 1, 4)
    assert evaluate(tmp_path / "run", tmp_path / "renamed").photos == 4
    both = photos_trained_on(tmp_path / "run")
    assert len(both) == (16 if suffix == ".png" else 32)


@pytest.mark.parametrize("count", [2, 20])
def test_a_bare_model_can_be_fitted_again_on_its_photos(count, tmp_path):
    data = WORLD.write(tmp_path / "data", OLD, count)
    gaussian.train(data, tmp_path / "first", epochs=0)
    save(gaussian.load(tmp_path / "first"), tmp_path / "bare")
    gaussian.train(data, tmp_path / "run", tmp_path / "bare", epochs=0)
    assert_same_fit(tmp_path / "run", tmp_path / "first")


def test_a_fine_tuned_run_grows_under_any_spelling_of_its_classes(run, photos, tmp_path):
    colours = {"Red": tiny.COLOURS["red"], "amber": (200, 200, 40), "blue": tiny.COLOURS["blue"]}
    data = tiny.write_photos(tmp_path / "data", 10, colours, seed=1)
    assert train(data, tmp_path / "run", init=run, epochs=0)[0]["val_top1"] == 100
    assert names(tmp_path / "run") == ["Red", "amber", "blue", "green"]
    assert evaluate(tmp_path / "run", photos).top1 == 100
    torch.testing.assert_close(load(tmp_path / "run").backbone.state_dict(), load(run).backbone.state_dict())


def test_without_the_frozen_fit_matching_classes_start_from_their_weights(run, tmp_path):
    colours = {"Red": tiny.COLOURS["red"], "amber": (200, 200, 40), "blue": tiny.COLOURS["blue"]}
    data, still = tiny.write_photos(tmp_path / "data", 4, colours, seed=1), {"head_lr": 0, "backbone_lr": 0}
    train(data, tmp_path / "run", init=run, forget=True, frozen_fit=False, epochs=1, **still)
    for old, new in zip(*(load(x).classifiers().values() for x in (run, tmp_path / "run")), strict=True):
        torch.testing.assert_close(F.normalize(new.weight[[0, 2]]), F.normalize(old.weight[[2, 0]]))


def test_init_at_another_size(photos, tmp_path):
    train(photos, tmp_path / "small", method="focus", epochs=0, **tiny.settings("focus", "vit", 56))
    train(photos, tmp_path / "large", init=tmp_path / "small", img_size=112, epochs=1)
    assert load(tmp_path / "large").input_size == (3, 112, 112)
    assert predict(tmp_path / "large", photos / "red" / "0.png")[0].label == "red"


@pytest.mark.parametrize("change", [{"method": "pmg"}, {"backbone": "test_convnext"}, {"hidden_dim": 7}])
def test_init_refuses_another_model(change, run, photos, tmp_path):
    with pytest.raises(ValueError, match="leave (it )?out"):
        train(photos, tmp_path, init=run, **change)


def test_nothing_that_any_earlier_run_trained_on_is_ever_scored(run, photos, tmp_path):
    train(tiny.write_photos(tmp_path / "other", 5, seed=1), tmp_path / "second", init=run, epochs=0)
    assert evaluate(tmp_path / "second", photos).photos == 6

    train(photos, tmp_path / "third", init=tmp_path / "second", epochs=0, seed=5)
    assert evaluate(tmp_path / "third", photos).photos == 6
    assert len(photos_trained_on(tmp_path / "third")) == len(photos_trained_on(tmp_path / "second"))

    tiny.write_photos(tmp_path / "given" / "train", 3, seed=2)
    shutil.copytree(photos, tmp_path / "given" / "val")
    assert train(tmp_path / "given", tmp_path / "fourth", init=run, epochs=0)[0]["val_photos"] == 6

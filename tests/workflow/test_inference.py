import shutil

import pytest
import timm
import torch
from PIL import Image

from fgvc_layers import load
from fgvc_layers.workflow import evaluate, predict
from tests import tiny


def test_predictions_equal_timms_pipeline(run, photos):
    model = load(run)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    results = predict(model, [photos / "red", photos / "blue" / "3.png"], top_k=2, batch_size=4)
    assert [result.label for result in results] == ["red"] * 10 + ["blue"]
    for result in results:
        expected = model(transform(Image.open(result.path))[None]).softmax(1)[0].topk(2)
        assert [label for label, _ in result.top] == [["blue", "green", "red"][i] for i in expected.indices]
        assert [chance for _, chance in result.top] == pytest.approx(expected.values.tolist(), abs=1e-4)


def test_a_model_in_training_is_left_as_it_was(photos):
    model = tiny.build("pmg", in_chans=1)
    model.heads[0].eval()
    modes = [module.training for module in model.modules()]
    assert len(predict(model, photos / "red" / "0.png")[0].top) == 5
    assert [module.training for module in model.modules()] == modes


def test_figures_on_photos_with_known_mistakes(run, photos, tmp_path):
    shutil.copytree(photos / "green", tmp_path / "test" / "green")
    (tmp_path / "test" / "red").mkdir()
    for number, colour in enumerate(["red", "blue", "blue", "green"]):
        shutil.copy(photos / colour / f"{number}.png", tmp_path / "test" / "red")
    result = evaluate(run, tmp_path, batch_size=3)
    assert (result.split, result.photos, result.top5) == ("test", 14, 100)
    assert result.top1 == pytest.approx(100 * 11 / 14)
    assert result.mean_per_class == pytest.approx((100 + 25) / 2)
    assert result.confused == [("red", "blue", 2), ("red", "green", 1)]


def test_photos_trained_on_are_left_out_unless_asked_for(run, photos):
    results = [evaluate(run, photos), evaluate(run, photos, split="all")]
    assert [(result.split, result.photos) for result in results] == [("held-out", 6), ("all", 30)]


def test_each_pmg_head_and_top_5(tmp_path):
    for count, name in enumerate("0126", 1):
        tiny.write_photos(tmp_path, count, {name: (99, 99, 99)})
    model = tiny.build("pmg", num_classes=7)
    for favourite, layer in zip((0, 1, 2, 2), model.get_classifier(), strict=True):
        layer.weight.data.zero_()
        layer.bias.data = 10 * torch.eye(7)[favourite] - torch.arange(7) / 10
    result = evaluate(model, tmp_path)
    assert result.heads == pytest.approx({"stage 0": 10, "stage 1": 20, "stage 2": 30, "concat": 30})
    assert (result.top1, result.top5) == pytest.approx((30, 60))


def test_unknown_classes_and_splits_are_named(run, tmp_path):
    tiny.write_photos(tmp_path, 1, {"teal": (50, 150, 150)})
    with pytest.raises(ValueError, match="lacks.*'teal'"):
        evaluate(run, tmp_path)
    with pytest.raises(ValueError, match="got 'val'"):
        evaluate(run, tmp_path, split="val")

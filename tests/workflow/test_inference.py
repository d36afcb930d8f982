import csv
import shutil
import threading

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps

from fgvc_layers import load
from fgvc_layers.workflow import embed, evaluate, explain, export, open_photo, predict, train
from tests import tiny


def test_predictions_equal_timms_pipeline(run, photos):
    model = load(run)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    results = predict(
        model, [photos / "red", photos / "blue" / "3.png"], top_k=2, batch_size=4, precision="no"
    )
    assert [result.label for result in results] == ["red"] * 10 + ["blue"]
    for result in results:
        expected = model(transform(Image.open(result.path))[None]).softmax(1)[0].topk(2)
        assert [label for label, _ in result.top] == [["blue", "green", "red"][i] for i in expected.indices]
        assert [chance for _, chance in result.top] == pytest.approx(expected.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_the_backbone_takes_bf16_where_it_is_native_and_the_head_never(run, photos, has_bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    model, dtypes = load(run), {}
    exact = predict(model, photos, precision="no")
    for name, module in (("backbone", model.backbone.taps[-1]), ("head", model.fc)):
        module.register_forward_hook(lambda _, __, output, name=name: dtypes.update({name: output.dtype}))
    results = predict(model, photos)
    assert dtypes == {"backbone": torch.bfloat16 if has_bf16 else torch.float32, "head": torch.float32}
    assert [result.label for result in results] == [result.label for result in exact]
    assert [r.probability for r in results] == pytest.approx([r.probability for r in exact], abs=0.02)


def test_the_next_batch_is_decoded_while_the_model_runs(run, photos, monkeypatch):
    model, second_is_read, overlapped = load(run), threading.Event(), []

    def spy(path, min_side):
        if path.name == "1.png":
            second_is_read.set()
        return open_photo(path, min_side)

    monkeypatch.setattr("fgvc_layers.workflow.data.loaders.open_photo", spy)
    model.ffa.register_forward_hook(lambda *_: overlapped.append(second_is_read.wait(20)))
    predict(model, [photos / "red" / "0.png", photos / "red" / "1.png"], batch_size=1)
    assert overlapped == [True, True]


def test_a_model_in_training_is_left_as_it_was(photos):
    model = tiny.build("pmg", in_chans=1)
    model.heads[0].eval()
    modes = [module.training for module in model.modules()]
    assert len(predict(model, photos / "red" / "0.png")[0].top) == 5
    assert [module.training for module in model.modules()] == modes


def test_figures_on_photos_with_known_mistakes(run, tmp_path):
    fresh, data = tiny.write_photos(tmp_path / "fresh", 10, seed=1), tmp_path / "data"
    shutil.copytree(fresh / "green", data / "test" / "green")
    (data / "test" / "Red").mkdir()
    for number, colour in enumerate(["red", "blue", "blue", "green"]):
        shutil.copy(fresh / colour / f"{number}.png", data / "test" / "Red")
    result = evaluate(run, data, batch_size=3, csv=tmp_path / "rows.csv")
    assert (result.split, result.photos, result.top5) == ("test", 14, 100)
    assert result.top1 == pytest.approx(100 * 11 / 14)
    assert result.mean_per_class == pytest.approx((100 + 25) / 2)
    assert result.confused == [("red", "blue", 2), ("red", "green", 1)]
    assert result.classes == {"green": {"photos": 10, "recall": 100}, "red": {"photos": 4, "recall": 25}}
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [row["label"] == row["predicted"] for row in rows] == [False] * 3 + [True] * 11
    chances = [float(row["probability"]) for row in rows]
    assert chances == [*sorted(chances[:3], reverse=True), *sorted(chances[3:])]


def test_predictions_and_features_as_files(run, photos, tmp_path):
    results = predict(run, photos, csv=tmp_path / "rows.csv", batch_size=7)
    rows = list(csv.reader((tmp_path / "rows.csv").read_text().splitlines()))
    assert rows == [
        ["path", "label", "probability"],
        *([str(r.path), r.label, f"{r.probability:.6f}"] for r in results),
    ]
    embed(run, photos, tmp_path / "features.npz", batch_size=7)
    with np.load(tmp_path / "features.npz") as arrays:
        assert arrays["paths"].tolist() == [str(result.path) for result in results]
        chances = load(run).forward_head(torch.from_numpy(arrays["features"])).softmax(1).amax(1)
    assert chances.tolist() == pytest.approx([result.probability for result in results], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("a.png", lambda run, photos, out: explain(run, photos / "red" / "0.png", out)),
        ("a.csv", lambda run, photos, out: predict(run, photos, csv=out)),
        ("a.csv", lambda run, photos, out: evaluate(run, photos, csv=out)),
        ("a.npz", embed),
        ("a.pt2", lambda run, photos, out: export(run, out)),
    ],
)
def test_a_command_overwrites_its_own_result_and_nothing_else(name, command, run, photos, tmp_path):
    for _ in range(2):
        command(run, photos, tmp_path / name)
    edited = (tmp_path / name).read_bytes() + b"mine"
    (tmp_path / name).write_bytes(edited)
    with pytest.raises(FileExistsError, match=f"overwrite.*{name}"):
        command(run, photos, tmp_path / name)
    assert (tmp_path / name).read_bytes() == edited


def test_twins_of_training_photos_are_not_scored(tmp_path, caplog):
    for number in range(8):
        tiny.write(
            tiny.scene(number),
            tmp_path / "data" / ("train" if number < 6 else "val") / f"c{number % 2}" / f"{number}.png",
        )
    train(tmp_path / "data", tmp_path / "run", method="plain", epochs=0, **tiny.settings("plain"))
    later = tmp_path / "later" / "test"
    tiny.write(tiny.scene(0, (64, 48)), later / "c0" / "smaller.jpg")
    tiny.write(ImageOps.mirror(tiny.scene(1)), later / "c1" / "mirrored.png")
    tiny.write(tiny.scene(2), later / "c1" / "relabelled.bmp")
    tiny.write(tiny.scene(99), later / "c1" / "fresh.png")
    for model in (tmp_path / "run", load(tmp_path / "run")):
        result = evaluate(model, later.parent)
        assert (result.photos, result.left_out) == (1, 3)
    assert "leaving out 3 of 4 photos" in caplog.text
    shutil.copytree(tmp_path / "data" / "train", tmp_path / "data" / "test")
    assert evaluate(tmp_path / "run", tmp_path / "data").split == "val"
    with pytest.raises(ValueError, match="every photo of the test split is a twin"):
        evaluate(tmp_path / "run", tmp_path / "data", split="test")


def test_a_published_split_is_scored_whole(tmp_path):
    tiny.write(tiny.scene(0), tmp_path / "images" / "a.png")
    index = {
        "classes": "1 0",
        "images": "1 a.png\n2 a.png",
        "image_class_labels": "1 1\n2 1",
        "train_test_split": "1 1\n2 0",
    }
    for name, text in index.items():
        (tmp_path / f"{name}.txt").write_text(text)
    assert evaluate(tiny.build("plain"), tmp_path).photos == 1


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

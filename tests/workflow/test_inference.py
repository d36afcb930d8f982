import csv
import io
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps

from fgvc_layers import load
from fgvc_layers.workflow import embed, evaluate, open_photo, predict, train
from tests import tiny
from tests.workflow.data.helpers import before_a_camera, in_a_dish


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
    # Eleven were called green, ten of them rightly; one was called red, rightly.
    figures = {
        name: [row[x] for x in ("photos", "recall", "precision", "f1")]
        for name, row in result.classes.items()
    }
    assert figures == {"green": pytest.approx([10, 100, 1000 / 11, 2000 / 21]), "red": [4, 25, 100, 40]}
    assert (result.precision, result.f1) == pytest.approx(((1000 / 11 + 100) / 2, (2000 / 21 + 40) / 2))
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [row["label"] == row["predicted"] for row in rows] == [False] * 3 + [True] * 11
    chances = [float(row["probability"]) for row in rows]
    assert chances == [*sorted(chances[:3], reverse=True), *sorted(chances[3:])]


def test_predictions_and_features_as_files(run, photos, tmp_path):
    results = predict(run, photos, csv=tmp_path / "rows.csv", batch_size=7)
    rows = list(csv.reader((tmp_path / "rows.csv").read_text().splitlines()))
    assert rows == [
        ["path", "label", "probability", "unknown"],
        *([str(r.path), r.label, f"{r.probability:.6f}", str(r.unknown).lower()] for r in results),
    ]
    embed(run, photos, tmp_path / "features.npz", batch_size=7)
    with np.load(tmp_path / "features.npz") as arrays:
        assert arrays["paths"].tolist() == [str(result.path) for result in results]
        chances = load(run).forward_head(torch.from_numpy(arrays["features"])).softmax(1).amax(1)
    assert chances.tolist() == pytest.approx([result.probability for result in results], abs=1e-3)


def test_copies_of_training_photos_are_not_scored(tmp_path, caplog):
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
    with pytest.raises(ValueError, match="every photo of the test split duplicates a training photo"):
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


def frozen_run(data, folder):
    train(data, folder, method="plain", epochs=0, **tiny.settings("plain"))
    return folder


@pytest.mark.parametrize("draw", [before_a_camera, in_a_dish])
def test_later_photos_on_the_same_backdrop_are_scored_whole(draw, tmp_path):
    for number in range(80):
        tiny.write(
            draw(number), tmp_path / ("first", "later")[number // 40] / str(number % 2) / f"{number}.png"
        )
    run = frozen_run(tmp_path / "first", tmp_path / "run")
    assert 8 <= evaluate(run, tmp_path / "first").photos <= 10
    result = evaluate(run, tmp_path / "later")
    assert (result.photos, result.left_out) == (40, 0)


def test_only_copies_and_named_groups_are_left_out(tmp_path):
    def table(name, rows):
        paths = [tiny.write(row[0], tmp_path / f"{name}{n}.png").name for n, row in enumerate(rows)]
        lines = [
            f"{path},{label},{group},{name}" for path, (_, label, group) in zip(paths, rows, strict=True)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,label,group,split", *lines]))
        return tmp_path / f"{name}.csv"

    # Each class is one group, so every photo is trained on.
    run = frozen_run(
        table("train", [(tiny.scene(n), n % 2, f"site {n % 2}") for n in range(10)]), tmp_path / "run"
    )
    next_frame, copy = tiny.scene(0).crop((3, 0, 96, 72)), tiny.scene(2, (64, 48))
    later = [(next_frame, 0, ""), (tiny.scene(20), 1, "site 2"), (tiny.scene(21), 1, "Site 1"), (copy, 0, "")]
    assert evaluate(run, table("test", later), csv=tmp_path / "rows.csv").left_out == 2
    rows = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert {Path(row["path"]).name for row in rows} == {"test0.png", "test1.png"}


def test_a_burst_counts_once_in_the_interval(run, tmp_path):
    for number in range(8):
        for frame in range(5):
            photo = tiny.scene(number).crop((frame, 0, 90 + frame, 72))
            tiny.write(photo, tmp_path / ("red", "blue")[number % 2] / f"{number}-{frame}.png")
    result = evaluate(run, tmp_path)
    assert (result.photos, result.groups) == (40, 8)
    assert result.intervals["top5"] == pytest.approx((100 * 8 / (8 + 1.96**2), 100))


def test_photos_in_memory_get_their_files_answer(tmp_path):
    model, path, exif = tiny.build("plain"), tmp_path / "sideways.jpg", Image.Exif()
    model(torch.randn(8, 3, 64, 64))  # moves the running statistics off their start
    exif[0x0112] = 6
    tiny.scene(0).save(path, exif=exif)
    (expected,) = predict(model, path, precision="no")
    image, upright = Image.open(path), np.array(ImageOps.exif_transpose(Image.open(path)))
    forms = [
        image,
        image,
        path.read_bytes(),
        bytearray(path.read_bytes()),
        upright,
        np.asfortranarray(upright),
    ]
    together = predict(model, [*forms, path], precision="no")
    assert [(result.index, result.path) for result in together] == [*enumerate([None] * 6 + [path])]
    for result in [*together, *(predict(model, form, precision="no")[0] for form in forms)]:
        assert dict(result.top) == pytest.approx(dict(expected.top), abs=1e-6)
    assert dict(predict(model, np.array(image), precision="no")[0].top) != pytest.approx(
        dict(expected.top), abs=1e-6
    )
    assert (image.size, image.getexif()[0x0112]) == ((96, 72), 6)
    assert image.tobytes() == Image.open(path).tobytes()
    assert predict(model, np.array([str(path)]))[0].path == path


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        (np.zeros((8, 8, 3)), r"uint8 \(H, W, 3\), got float64"),
        *(
            (np.zeros(shape, "u1"), r"uint8 \(H, W, 3\), got uint8")
            for shape in [(3, 8, 8), (2, 8, 8, 3), (0, 8, 3), 8]
        ),
        (torch.zeros(3, 8, 8), "a path, a PIL image, bytes or an array, got.*Tensor"),
        (io.BytesIO(b"a\nb"), "got.*BytesIO"),
        (None, "got.*NoneType"),
    ],
)
def test_a_wrong_array_or_type_is_an_error_even_among_good_photos(photo, message, run):
    for photos in (photo, [tiny.scene(0), photo]):
        with pytest.raises((TypeError, ValueError), match=message):
            predict(run, photos)


def test_unreadable_photos_are_skipped_unless_all_are(run, photos):
    reasons, mixed = [], [b"junk", photos / "red" / "0.png", b"", b"", photos / "blue" / "0.png"]
    results = predict(run, mixed, batch_size=2, on_skip=reasons.append)
    assert [(result.index, result.label) for result in results] == [(1, "red"), (4, "blue")]
    assert [reason.rpartition("(")[2] for reason in reasons] == ["photo 0)", "photo 2)", "photo 3)"]
    for given, options in ((b"junk", {}), ([b"junk", b""], {}), (mixed, {"on_skip": None})):
        with pytest.raises(ValueError, match="cannot read the bytes in memory"):
            predict(run, given, **options)


def test_an_overflow_names_the_precision(photos, tmp_path):
    model, photo = tiny.build("plain", num_classes=3), photos / "red" / "0.png"
    next(model.backbone.parameters()).data *= 1e6
    assert predict(model, photo, precision="no")[0].probability <= 1
    with pytest.raises(FloatingPointError, match="fp16; try --precision no"):
        predict(model, photo, precision="fp16")
    with pytest.raises(FloatingPointError, match="fp16"):
        embed(model, photo, tmp_path / "features.npz", precision="fp16")
    assert list(tmp_path.iterdir()) == []


def test_a_photo_unlike_every_class_is_unknown(run, tmp_path):
    known = predict(run, tiny.write_photos(tmp_path, 10, seed=1))
    strangers = predict(run, [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "grey")])
    assert sum(result.unknown for result in known) <= 9
    assert [result.unknown for result in strangers] == [True] * 3
    assert predict(tiny.build("plain"), tiny.scene(0))[0].unknown is None

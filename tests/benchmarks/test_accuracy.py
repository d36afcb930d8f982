import pytest
import torch
from PIL import Image

from benchmarks.accuracy.focus import BoxShare
from benchmarks.accuracy.results import key_of, read_results, run_in_turn
from benchmarks.accuracy.rows import Row, tables
from benchmarks.accuracy.trial import hold_out
from fgvc_layers.workflow.batches import Photos
from fgvc_layers.workflow.splitting import read_training_data
from tests import tiny


def test_hold_outs_come_from_the_training_photos_alone_and_cover_them(photos):
    data = read_training_data(photos, seed=0)
    folds = [hold_out(data, seed) for seed in range(3)]
    assert all(sorted(fold.train + fold.val) == sorted(data.train) for fold in folds)
    assert sorted(sample for fold in folds for sample in fold.val) == sorted(data.train)


def test_a_box_is_followed_through_the_resize_and_the_crop(tmp_path):
    # The crop is the photo's middle, x from 75 to 125 and y from 25 to 75; the box holds its top right.
    (tmp_path / "images").mkdir()
    Image.new("RGB", (200, 100)).save(tmp_path / "images" / "bird.png")
    (tmp_path / "images.txt").write_text("1 bird.png\n")
    (tmp_path / "bounding_boxes.txt").write_text("1 105 30 10 10\n")
    model = tiny.build("transifc", k=1)
    model.pretrained_cfg.update(crop_pct=0.5, crop_mode="center")
    for (row, column), expected in [((0, 1), 100), ((1, 0), 0)]:
        boxes = BoxShare(model, Photos(model, [tmp_path / "images" / "bird.png"]), tmp_path)
        last_map = torch.zeros(1, 4, 2, 2)
        last_map[0, :, row, column] = 1
        model.ffa(last_map)
        assert boxes.shares() == {"in_box": expected, "in_box_by_chance": 25}


def test_a_trial_learns_and_is_recorded_under_a_key_of_its_own(photos, tmp_path):
    data, results = read_training_data(photos, seed=0), tmp_path / "results.jsonl"
    settings = tiny.settings("plain") | {"epochs": 8, "batch_size": 6, "backbone_lr": 3e-3, "head_lr": 1e-2}
    row = Row("tiny", "plain", "default", "", settings)
    key = key_of(row, 0, data)
    run_in_turn({key: (row, 0, data)}, photos, results, workers=0)
    assert read_results(results)[key]["top1"] == 100
    changed = row._replace(settings=settings | {"warmup": 0.5})
    assert len({key, key_of(row, 1, data), key_of(changed, 0, data), key_of(row, 0, hold_out(data, 0))}) == 4


@pytest.mark.parametrize("name", tables(6, 448))
def test_no_two_rows_of_a_table_train_the_same_thing(name, photos):
    rows, data = tables(6, 448)[name], read_training_data(photos, seed=0)
    assert len({key_of(row, 0, data) for row in rows}) == len({row.label for row in rows}) == len(rows)

"""What each format version wrote still opens, whole. The files in formats/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image, ImageOps

from fgvc_layers import load
from fgvc_layers.models.saving import read_tensors, write_tensors
from fgvc_layers.workflow import evaluate, open_photo, predict, train
from tests import tiny

FORMATS = Path(__file__).parent / "formats"
PHOTOS = FORMATS / "1" / "photos"
IMAGES = torch.arange(3 * 32 * 32.0).sin().view(1, 3, 32, 32)
SAVED = sorted(path.parent.relative_to(FORMATS).as_posix() for path in FORMATS.glob("*/*/config.json"))
RUN = {
    "method": "pmg",
    "backbone": "test_resnet",
    "backbone_args": {"channels": [4, 4, 4, 4], "stem_width": 4},
    "pretrained_backbone": False,
    "img_size": 32,
    "hidden_channels": 4,
    "feature_dim": 4,
    "epochs": 2,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_gives_the_logits_that_it_gave(name):
    folder = FORMATS / name
    expected = json.loads((folder.parent / "logits.json").read_text())[folder.name]
    for model in (load(folder), timm.create_model(f"local-dir:{folder}", pretrained=True).eval()):
        assert model(IMAGES)[0].tolist() == pytest.approx(expected, abs=1e-4)
        assert model.pretrained_cfg["label_names"] == ["blue", "green", "red"]


@pytest.mark.parametrize(("name", "settings"), [("1/pmg-run", RUN), ("1/pmg-run", {}), ("2/focus-run", {})])
def test_a_half_finished_run_resumes(name, settings, tmp_path):
    run = shutil.copytree(FORMATS / name, tmp_path / "run")
    first_epoch = json.loads((run / "metrics.jsonl").read_text())
    metrics = train(PHOTOS, run, resume=True, **settings)
    assert (metrics[0], metrics[1]["epoch"]) == (first_epoch, 2)
    assert metrics[-1]["epoch"] == metrics[1]["kept_epoch"]
    assert evaluate(run, PHOTOS).photos == 3


def test_a_format_1_run_can_be_grown(tmp_path):
    train(PHOTOS, tmp_path, init=FORMATS / "1" / "pmg-run", epochs=1, seed=7)
    before, after = (
        json.loads((run / "run.json").read_text()) for run in (FORMATS / "1" / "pmg-run", tmp_path)
    )
    assert sorted(after["trained_on"]) == before["trained_on"]


def test_a_format_2_run_knows_its_photos_by_their_looks(tmp_path):
    for path in PHOTOS.glob("*/*"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        ImageOps.mirror(open_photo(path)).save(tmp_path / path.parent.name / path.name)
    assert evaluate(FORMATS / "2" / "focus-run", tmp_path).left_out == 6


@pytest.mark.parametrize("name", ["1/plain", "1/pmg-run", "2/transifc", "2/focus-run"])
def test_an_old_model_cannot_tell_unknown_photos_until_it_is_fitted_again(name, tmp_path):
    assert {one.unknown for one in predict(FORMATS / name, PHOTOS)} == {None}
    assert [line["epoch"] for line in train(PHOTOS, tmp_path, init=FORMATS / name, epochs=0)] == [0]
    found = predict(tmp_path, PHOTOS)
    assert None not in {one.unknown for one in found}
    assert [one.label for one in found] == [one.path.parent.name for one in found]


@pytest.mark.parametrize("name", ["1/plain", "1/pmg-run", "2/transifc", "2/focus-run"])
def test_an_old_model_keeps_its_classes_beside_a_new_one(name, tmp_path):
    data = tiny.write_photos(tmp_path / "data", 10, {"white": (215, 215, 215)})
    assert [line["epoch"] for line in train(data, tmp_path / "run", init=FORMATS / name)] == [0]
    before, after = load(FORMATS / name), load(tmp_path / "run")
    assert after.pretrained_cfg["label_names"] == ["blue", "green", "red", "white"]
    torch.testing.assert_close(after(IMAGES)[:, :3], before(IMAGES))
    assert "white" in {one.label for one in predict(after, data)}


@pytest.mark.parametrize("kept_epoch", [0, 1])
def test_resuming_a_finished_format_2_run_loses_nothing(kept_epoch, tmp_path):
    """Such a run kept its checkpoint. This one ends at epoch 1, and its epoch0.safetensors is deleted."""
    run = shutil.copytree(FORMATS / "2" / "focus-run", tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace('"epochs": 2', '"epochs": 1'))
    tensors, facts = read_tensors(run / "checkpoint.safetensors")
    facts["metrics"][0]["kept_epoch"] = kept_epoch
    write_tensors(tensors, run / "checkpoint.safetensors", **facts)
    (run / "metrics.jsonl").write_text(json.dumps(facts["metrics"][0]) + "\n")
    if kept_epoch == 0:
        shutil.copy(run / "epoch0.safetensors", run / "model.safetensors")
    (run / "epoch0.safetensors").unlink()
    before = load(run).state_dict()
    for _ in range(2):
        assert train(PHOTOS, run, resume=True)[-1]["epoch"] == kept_epoch
        torch.testing.assert_close(load(run).state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["transifc", "plain-run", "focus-run"])
def test_a_format_3_model_marks_the_photos_unknown_that_it_did(name):
    blank = [Image.new("RGB", (32, 32), colour) for colour in ("white", "black", "yellow")]
    found = predict(FORMATS / "3" / name, [*sorted(PHOTOS.glob("*/0.png")), *blank], precision="no")
    assert [one.unknown for one in found] == json.loads((FORMATS / "3" / "unknown.json").read_text())[name]


@pytest.mark.parametrize("version", "34")
@pytest.mark.parametrize("name", ["plain-run", "focus-run"])  # finished, and half finished
def test_a_run_with_stored_features_resumes(name, version, tmp_path):
    run = shutil.copytree(FORMATS / version / name, tmp_path / "run")
    before = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    metrics = train(PHOTOS, run, resume=True)
    assert (metrics[: len(before)], metrics[1]["epoch"]) == (before, 2)
    assert None not in {one.unknown for one in predict(run, PHOTOS)}
    assert not (run / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("version", "34")
def test_a_run_grows_from_its_stored_features(version, tmp_path):
    data = tiny.write_photos(tmp_path / "data", 5, {"yellow": (215, 215, 40)})
    train(data, tmp_path / "run", init=FORMATS / version / "plain-run", precision="no")
    found = predict(tmp_path / "run", [PHOTOS, data], precision="no")
    assert [one.label for one in found] == [one.path.parent.name for one in found]
    assert None not in {one.unknown for one in found}

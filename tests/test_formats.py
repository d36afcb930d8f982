"""What each format version wrote still opens, whole. The files in formats/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import ImageOps

from fgvc_layers import load
from fgvc_layers.workflow import evaluate, open_photo, train

FORMATS = Path(__file__).parent / "formats"
PHOTOS = FORMATS / "1" / "photos"
IMAGES = torch.arange(3 * 32 * 32.0).sin().view(1, 3, 32, 32)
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


@pytest.mark.parametrize(
    "name", ["1/plain", "1/transifc", "1/pmg-run", "2/plain", "2/transifc", "2/focus-run"]
)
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
    assert (len(metrics), metrics[0]) == (2, first_epoch)
    assert evaluate(run, PHOTOS).photos == 3


def test_a_format_1_run_can_be_grown(tmp_path):
    train(PHOTOS, tmp_path, init=FORMATS / "1" / "pmg-run", epochs=1, seed=7)
    before, after = (
        json.loads((run / "run.json").read_text()) for run in (FORMATS / "1" / "pmg-run", tmp_path)
    )
    assert after["trained_on"] == before["trained_on"]


def test_a_format_2_run_knows_its_photos_by_their_looks(tmp_path):
    for path in PHOTOS.glob("*/*"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        ImageOps.mirror(open_photo(path)).save(tmp_path / path.parent.name / path.name)
    assert evaluate(FORMATS / "2" / "focus-run", tmp_path).left_out == 6

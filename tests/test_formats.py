"""What each format version wrote still opens, whole. The files in formats/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fgvc_layers import load
from fgvc_layers.workflow import evaluate, train

FORMAT_1 = Path(__file__).parent / "formats" / "1"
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


@pytest.mark.parametrize("name", ["plain", "transifc", "pmg-run"])
def test_a_saved_model_gives_the_logits_that_it_gave(name):
    expected = json.loads((FORMAT_1 / "logits.json").read_text())[name]
    model = load(FORMAT_1 / name)
    assert model(IMAGES)[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert model.pretrained_cfg["label_names"] == ["blue", "green", "red"]


def test_a_half_finished_run_resumes(tmp_path):
    run = shutil.copytree(FORMAT_1 / "pmg-run", tmp_path / "run")
    first_epoch = json.loads((run / "metrics.jsonl").read_text())
    metrics = train(FORMAT_1 / "photos", run, resume=True, **RUN)
    assert (len(metrics), metrics[0]) == (2, first_epoch)
    assert evaluate(run, FORMAT_1 / "photos").photos == 3

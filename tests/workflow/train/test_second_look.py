import json

import numpy as np
import pytest
import torch
from PIL import Image

from fgvc_layers import load
from fgvc_layers.workflow import train
from tests import tiny


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return tiny.pretrained_vit(tmp_path_factory.mktemp("vit")) | {"img_size": 224, "epochs": 0}


def write_subjects(folder, side):
    """Coloured squares, a `side` of the photo's, on grey."""
    rng, pixels = np.random.default_rng(0), round(224 * side)
    for name, colour in tiny.COLOURS.items():
        for number in range(5):
            photo, tiles = Image.new("RGB", (224, 224), "grey"), rng.integers(-40, 40, (8, 8, 3)) + colour
            subject = Image.fromarray(tiles.astype(np.uint8)).resize(
                (pixels, pixels), Image.Resampling.NEAREST
            )
            photo.paste(subject, tuple(rng.integers(0, 225 - pixels, 2)))
            tiny.write(photo, folder / name / f"{number}.png")
    return folder


@pytest.mark.parametrize(
    ("side", "forced", "method", "said"),
    [
        (0.3, None, "focus", ["taking the second look"]),
        (1.0, None, "plain", ["taking one look, without the second look"]),
        (0.3, "plain", "plain", []),
        (1.0, "focus", "focus", []),
    ],
)
def test_small_subjects_get_the_second_look(side, forced, method, said, settings, tmp_path, caplog):
    caplog.set_level("INFO", "fgvc_layers")
    train(write_subjects(tmp_path / "data", side), run := tmp_path / "run", method=forced, **settings)
    assert json.loads((run / "run.json").read_text())["settings"]["method"] == method
    assert load(run).input_size == (3, 224, 224)
    assert [line.partition(": ")[2] for line in caplog.messages if "typical subject" in line] == said


def test_choosing_one_look_is_the_same_as_asking_for_it(settings, tmp_path):
    data = write_subjects(tmp_path / "data", 1.0)
    for method in (None, "plain"):
        train(data, tmp_path / str(method), method=method, **settings)
    torch.testing.assert_close(*(load(tmp_path / name).state_dict() for name in ("None", "plain")))


def test_an_earlier_run_has_chosen_already(settings, tmp_path):
    train(write_subjects(tmp_path / "small", 0.3), tmp_path / "first", **settings)
    train(write_subjects(tmp_path / "large", 1.0), tmp_path / "run", init=tmp_path / "first", epochs=0)
    assert load(tmp_path / "run").pretrained_cfg["architecture"] == "fgvc_focus"

"""The commands from start to exit, on phone-sized JPEGs, beside a plain loop over the same saved model."""

import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.cases import HALF
from benchmarks.timing import Timer
from fgvc_layers import focus, save

pytestmark = pytest.mark.skipif("config.getoption('compile_only')")


def write_photos(folder, count):
    """12 megapixels in about 4 MB, as a phone saves them. All are links to one file."""
    coarse = Image.merge("RGB", [Image.effect_noise((200, 150), 60) for _ in "rgb"])
    grain = Image.effect_noise((4000, 3000), 30).convert("RGB")
    folder.mkdir(parents=True)
    photo = Image.blend(coarse.resize(grain.size, Image.Resampling.BICUBIC), grain, 0.15)
    photo.save(folder / "0.jpg", quality=92)
    for number in range(1, count):
        (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")


def timed(command, turns):
    timer = Timer(lambda _: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), [None], warm_up=1)
    if turns == 1:
        return {"seconds": timer.first_call}
    for _ in range(turns):
        timer.take_turn()
    return timer.summary()


@pytest.mark.parametrize(("count", "turns"), [(1, 5), (1000, 1)])
def test_commands(record, count, turns, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    model, photos = tmp_path / "model", tmp_path / "photos"
    save(focus(num_classes=2, pretrained_backbone=False), model, ["crow", "rook"])
    write_photos(photos / "test" / "crow", count)
    loop = timed(
        [sys.executable, "-m", "benchmarks.timm_loop", model, photos, *["--bf16"] * bool(HALF)], turns
    )
    for name, options in {"predict": [], "embed": ["--out", tmp_path / "out.npz"], "evaluate": []}.items():
        ours = timed([Path(sys.executable).with_name("fgvc-layers"), name, model, photos, *options], turns)
        record("Commands, on 12-megapixel JPEGs", f"{name}, {count:,}", {"ours": ours, "best": loop})

"""The commands from start to exit, on phone-sized JPEGs, beside a plain loop over the same saved model."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.cases import HALF
from fgvc_layers import focus, save


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    save(focus(num_classes=2, pretrained_backbone=False), folder, ["crow", "rook"])
    return folder


def write_photos(folder, count):
    """12 megapixels in about 4 MB, as a phone saves them. All are links to one file."""
    coarse = Image.merge("RGB", [Image.effect_noise((200, 150), 60) for _ in "rgb"])
    grain = Image.effect_noise((4000, 3000), 30).convert("RGB")
    folder.mkdir(parents=True)
    photo = Image.blend(coarse.resize(grain.size, Image.Resampling.BICUBIC), grain, 0.15)
    photo.save(folder / "0.jpg", quality=92)
    for number in range(1, count):
        (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")


@pytest.mark.parametrize("name", ["predict", "embed", "evaluate", "timm_loop"])
@pytest.mark.parametrize(("count", "rounds"), [(1, 3), (100, 1)], ids=["one_photo", "100_photos"])
def test_command(benchmark, model, name, count, rounds, tmp_path):
    photos, calls = tmp_path / "photos", itertools.count()
    write_photos(photos / "test" / "crow", count)

    def run():
        if name == "timm_loop":
            arguments = ["benchmarks.timm_loop", model, photos, *["--bf16"] * bool(HALF)]
        else:
            out = ["--out", tmp_path / f"{next(calls)}.npz"] if name == "embed" else []
            arguments = ["fgvc_layers", name, model, photos, *out]
        command = [sys.executable, "-m", *arguments]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True, stdout=subprocess.DEVNULL)

    benchmark.group = f"Commands: {count} x 12-megapixel JPEG"
    benchmark.pedantic(run, rounds=rounds)

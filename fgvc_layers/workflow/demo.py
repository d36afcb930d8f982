"""A whole run on drawn birds that differ in one small part."""

import itertools
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFilter

from fgvc_layers.workflow.data.files import StrPath
from fgvc_layers.workflow.explain import explain
from fgvc_layers.workflow.outputs import unused_path
from fgvc_layers.workflow.train.run import train

# Each class has one red patch, so only its position tells them apart: (left, top, right, bottom).
_PATCHES = {
    "red-capped": (146, 59, 172, 75),
    "red-throated": (150, 98, 170, 120),
    "red-winged": (96, 121, 124, 137),
    "red-tailed": (38, 102, 62, 120),
}
_PHOTOS_PER_CLASS = {"train": 40, "val": 20}
_SIDE = 256


def demo(out: StrPath | None = None) -> tuple[Path, float]:
    """Draw the birds, train TransIFC on ResNet-18 and explain one bird of each class.

    Returns the folder written, by default a new `fgvc-demo` one, and the held-out top-1 in per cent.
    """
    folder = Path(out) if out is not None else unused_path("fgvc-demo")
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; choose another folder")
    rng = random.Random(0)
    for (split, count), (name, patch) in itertools.product(_PHOTOS_PER_CLASS.items(), _PATCHES.items()):
        (folder / "photos" / split / name).mkdir(parents=True)
        for number in range(count):
            _draw_bird(patch, rng).save(folder / "photos" / split / name / f"{number:02}.jpg", quality=90)

    # The last stage is left out: it would have only 4 x 4 tokens to choose from.
    model: Any = {"method": "transifc", "backbone": "resnet18.a1_in1k", "stages": [1, 2, 3], "k": 6}
    metrics = train(folder / "photos", folder / "run", **model, img_size=128, epochs=6, backbone_lr=1e-3)
    examples = [folder / "photos" / "val" / name / "00.jpg" for name in _PATCHES]
    explain(folder / "run", examples, folder / "explanation.png")
    return folder, metrics[-1]["val_top1"]


def _draw_bird(patch: tuple[int, int, int, int], rng: random.Random) -> Image.Image:
    def shade(red: int, green: int, blue: int, jitter: int = 25) -> tuple[int, ...]:
        return tuple(value + rng.randint(-jitter, jitter) for value in (red, green, blue))

    scene = Image.new("RGB", (_SIDE, _SIDE), shade(170, 200, 215))
    draw = ImageDraw.Draw(scene)
    for _ in range(30):
        x, y, radius = rng.randrange(_SIDE), rng.randrange(_SIDE), rng.randint(10, 35)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), shade(125, 170, 115, jitter=35))
    scene = scene.filter(ImageFilter.GaussianBlur(5))

    bird = Image.new("RGBA", scene.size)
    draw, plumage = ImageDraw.Draw(bird), shade(150, 130, 105)
    for x in (112, 130):
        draw.line((x, 160, x - 3, 192, x + 9, 194), "#3a3028", width=3)
    draw.polygon([(34, 98), (95, 118), (88, 148), (38, 122)], plumage)
    draw.ellipse((72, 96, 168, 168), plumage)
    draw.ellipse((132, 60, 182, 110), plumage)
    draw.ellipse((82, 112, 144, 148), shade(95, 80, 65))
    draw.polygon([(179, 78), (202, 87), (179, 93)], "#e0b040")
    draw.ellipse((163, 77, 171, 85), "black")
    draw.ellipse(patch, shade(215, 45, 40))
    shift = (rng.randint(-12, 24), rng.randint(-24, 24))
    bird = bird.rotate(rng.uniform(-25, 25), Image.Resampling.BICUBIC, translate=shift)
    scene.paste(bird, mask=bird)
    return scene.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else scene

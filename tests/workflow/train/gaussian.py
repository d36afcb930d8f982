"""Photos of 8 x 8 grey pixels that are Gaussian about their class's mean, and a model that reads them."""

import numpy as np
from PIL import Image
from torch import nn

import fgvc_layers
from fgvc_layers import workflow


def backbone():
    """Its 64 features are the pixels."""
    layer = nn.Conv2d(64, 64, 1)
    nn.init.dirac_(layer.weight)
    nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.PixelUnshuffle(8), layer)


def load(folder):
    return fgvc_layers.load(folder, backbone())


def train(data, out, init=None, **settings):
    model = load(init) if init else fgvc_layers.plain(backbone(), 2, stages=["1"], img_size=8, in_chans=1)
    model.pretrained_cfg.update(mean=(0.5,), std=(0.1,))
    unchanged = {"flip": False, "trivial_augment": False, "min_crop_area": 1}
    return workflow.train(data, out, model=model, precision="no", **unchanged | settings)


class World:
    """Class `n` is named `cn`. `spread` is the deviation of the means, in that of the photos."""

    def __init__(self, classes, spread, seed=0):
        self.means = spread * np.random.default_rng(seed).normal(size=(classes, 8, 8))

    def photos(self, number, count, seed):
        pixels = self.means[number] + np.random.default_rng([number, seed, 1]).normal(size=(count, 8, 8))
        return [Image.fromarray(x) for x in (128 + 20 * pixels).clip(0, 255).astype(np.uint8)]

    def write(self, folder, classes, count, seed=0):
        for number in classes:
            (folder / f"c{number}").mkdir(parents=True, exist_ok=True)
            for index, photo in enumerate(self.photos(number, count, seed)):
                photo.save(folder / f"c{number}" / f"{number}-{seed}-{index}.png")
        return folder

    def predict(self, run, classes, count=40):
        """Predictions on new photos, and whether each is right, as (classes, count)."""
        photos = [photo for number in classes for photo in self.photos(number, count, seed=99)]
        found = workflow.predict(load(run), photos, precision="no", batch_size=256)
        labels = np.array([one.label for one in found]).reshape(-1, count)
        return found, labels == np.array([[f"c{number}"] for number in classes])

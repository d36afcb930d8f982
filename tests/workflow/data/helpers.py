"""The steps of `train` that read and split the data, without a model."""

from dataclasses import replace

import numpy as np

from fgvc_layers.workflow.data.datasets import open_dataset
from fgvc_layers.workflow.data.fingerprints import Fingerprints, check_photos
from fgvc_layers.workflow.data.splits import given_splits, split_photos
from tests.tiny import scene

NONE = Fingerprints.of()


def split(data, seed=0, features_of=None):
    """The photos to train on and to validate on. `features_of` gives a path's features."""
    train, val = given_splits(open_dataset(data))
    photos = check_photos(train + val, NONE)
    if features_of:
        photos = replace(photos, features=np.array([features_of(path) for path in photos.paths], np.float32))
    return split_photos(photos, len(train), NONE, NONE, seed, resuming=False, is_published=False)


def before_a_camera(number, backdrop=1000):
    """A small subject, somewhere on a backdrop that never changes."""
    rng, photo = np.random.default_rng(number), scene(backdrop)
    photo.paste(scene(number, (20, 15)), (int(rng.integers(76)), int(rng.integers(57))))
    return photo


def in_a_dish(number):
    photo = scene(0).point(lambda _: 30)
    photo.paste("white", (6, 4, 90, 68))
    photo.paste(scene(number, (40, 32)), (28, 20))
    return photo

"""Whether a set's subjects are small enough for the second look to be worth its cost."""

import torch

from fgvc_layers.models import Classifier
from fgvc_layers.workflow.data.fingerprints import Fingerprints
from fgvc_layers.workflow.data.loaders import Normalise, Photos
from fgvc_layers.workflow.progress import log

_SAMPLE = 32
_LARGEST_AREA = 0.45  # a crop that covers more of the photo enlarges its subject under 1.5 times


@torch.no_grad()
def second_look_pays(model: Classifier, photos: Fingerprints) -> bool:
    """Measure the crops that `model` would take from a sample of the photos, and say what they show."""
    reader, sample = Photos(model.eval(), photos.paths.tolist()), photos.digests.argsort()[:_SAMPLE]
    images = (Normalise(model)(reader[row][0][None]) for row in sample)
    boxes = torch.cat([model.overlays(image)["the second look"] for image in images])
    area = (boxes[:, 2:] - boxes[:, :2]).prod(1).median().item()
    choice = "taking the second look" if area < _LARGEST_AREA else "taking one look, without the second look"
    log.info(f"a typical subject covers {area:.0%} of its photo: {choice}")
    return area < _LARGEST_AREA

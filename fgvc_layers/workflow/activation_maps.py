"""Class activation maps: which regions of each stage's map speak for a class."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.models import Classifier
from fgvc_layers.workflow.progress import progress

_SCORE_CAM_BATCH = 16


def grad_cam(maps: Tensor, gradient: Tensor) -> Tensor:
    """Grad-CAM (Selvaraju et al. 2017): weigh each channel of (1, C, H, W) by its mean gradient."""
    return _weighted_sum(maps, gradient[0].float().mean((1, 2)))


@torch.no_grad()
def score_cam(maps: Tensor, model: Classifier, image: Tensor, target: int) -> Tensor:
    """Score-CAM (Wang et al. 2020): weigh each channel by the class's probability under it as a mask."""
    weights = []
    for channels in progress(maps[0].split(_SCORE_CAM_BATCH), "Score-CAM"):
        masks = _unit_range(F.interpolate(channels[:, None].float(), image.shape[2:], mode="bilinear"))
        weights.append(model(image * masks.to(image.dtype)).float().softmax(1)[:, target])
    return _weighted_sum(maps, torch.cat(weights))


def _weighted_sum(maps: Tensor, weights: Tensor) -> Tensor:
    return _unit_range((maps[0].detach().float() * weights[:, None, None]).sum(0).relu()).cpu()


def _unit_range(maps: Tensor) -> Tensor:
    maps = maps - maps.amin((-2, -1), keepdim=True)
    return maps / maps.amax((-2, -1), keepdim=True).clamp(min=torch.finfo(maps.dtype).tiny)

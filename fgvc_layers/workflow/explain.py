"""What a model looked at."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.models import Classifier
from fgvc_layers.models.probe import evaluating, recording
from fgvc_layers.workflow.data.files import StrPath, find_photos
from fgvc_layers.workflow.data.images import open_photo
from fgvc_layers.workflow.data.loaders import Normalise, Photos
from fgvc_layers.workflow.inference import ModelOrFolder, class_names, open_model
from fgvc_layers.workflow.outputs import check_output
from fgvc_layers.workflow.pictures import PICTURE_SUFFIXES, draw_explanations
from fgvc_layers.workflow.progress import progress

_CAM_NAMES = {"grad": "Grad-CAM", "score": "Score-CAM"}
_MAX_ROWS, _SCORE_CAM_BATCH = 64, 16


@dataclass(frozen=True)
class Explanation:
    """Why a photo got its label. Every map covers `box`.

    Attributes:
        box: The part of the upright photo that the model saw: (left, top, right, bottom) in pixels.
        cams: A class activation map (H, W) from 0 to 1 for each stage that reaches the output.
        overlays: What the model itself shows, by title: see `Classifier.overlays`.
    """

    path: Path
    label: str
    probability: float
    box: tuple[float, float, float, float]
    cams: dict[int, Tensor]
    overlays: dict[str, Tensor]

    @property
    def kept(self) -> Tensor | None:
        """The first spotlight (H, W) among the overlays, such as the tokens that FFA kept."""
        return next((x for x in self.overlays.values() if x.dtype == torch.bool), None)


def explain(
    model: ModelOrFolder,
    photos: StrPath | Iterable[StrPath],
    out: StrPath | None = None,
    *,
    cam: str = "grad",
    overwrite: bool = False,
) -> list[Explanation]:
    """Explain each photo's predicted class, and draw a row for each into the picture `out`.

    The model keeps its mode, gradients and statistics, and no hook stays on it.

    Args:
        cam: "grad" for Grad-CAM, or "score" for Score-CAM, which takes a forward pass per channel.
    """
    check_choice("cam", cam, tuple(_CAM_NAMES))
    paths = find_photos(photos)
    check_output(out, overwrite, *PICTURE_SUFFIXES)
    if out is not None and len(paths) > _MAX_ROWS:
        raise ValueError(f"one picture holds up to {_MAX_ROWS} photos, got {len(paths)}; pass fewer")
    classifier = open_model(model)
    inputs = Photos(classifier, paths)
    with evaluating(classifier), torch.inference_mode(False), torch.enable_grad():
        layers = classifier.stage_layers()
        explanations = [_explain(classifier, layers, inputs, index, cam) for index in range(len(paths))]
    if out is not None:
        draw_explanations(explanations, _CAM_NAMES[cam], Path(out), overwrite)
    return explanations


def _explain(model: Classifier, layers: list[nn.Module], inputs: Photos, index: int, cam: str) -> Explanation:
    path: Any = inputs.paths[index]
    box = inputs.crop_box(open_photo(path))
    # The image's gradient keeps a graph even through a frozen model.
    image = Normalise(model)(inputs[index][0][None]).requires_grad_()
    with recording(layers) as recorded:
        logits = model(image)[0]
    stages, target = [stage for stage, layer in enumerate(layers) if layer in recorded], int(logits.argmax())
    outputs = [recorded[layers[stage]][0] for stage in stages]  # the first call is on the whole image
    gradients = torch.autograd.grad(logits[target], outputs, allow_unused=True)

    cams = {}
    for stage, output, gradient in zip(stages, outputs, gradients, strict=True):
        maps = model.as_map(output.detach(), stage)
        if cam == "score":
            cams[stage] = score_cam(maps, model, image, target)
        elif gradient is not None:  # Grad-CAM (Selvaraju et al. 2017) weighs a channel by its mean gradient
            cams[stage] = _weighted_sum(maps, model.as_map(gradient, stage)[0].float().mean((1, 2)))

    with torch.no_grad():
        overlays = {title: x[0].cpu() for title, x in model.overlays(image).items()}
    overlays = {title: x.float() if x.is_floating_point() else x for title, x in overlays.items()}
    probability = logits.detach().float().softmax(0)[target].item()
    return Explanation(path, class_names(model)[target], probability, box, cams, overlays)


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

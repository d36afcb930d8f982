"""What a model looked at."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_choice
from fgvc_layers.models import Classifier
from fgvc_layers.models.probe import evaluating, recording
from fgvc_layers.workflow.activation_maps import grad_cam, score_cam
from fgvc_layers.workflow.data.files import StrPath, find_photos
from fgvc_layers.workflow.data.images import open_photo
from fgvc_layers.workflow.data.loaders import Normalise, Photos
from fgvc_layers.workflow.inference import ModelOrFolder, class_names, open_model
from fgvc_layers.workflow.outputs import check_output
from fgvc_layers.workflow.pictures import PICTURE_SUFFIXES, Row, draw_rows

_CAM_NAMES = {"grad": "Grad-CAM", "score": "Score-CAM"}
_MAX_ROWS = 64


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
        draw_rows([_row(explanation, _CAM_NAMES[cam]) for explanation in explanations], Path(out), overwrite)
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
        elif gradient is not None:
            cams[stage] = grad_cam(maps, model.as_map(gradient, stage))

    with torch.no_grad():
        overlays = {title: x[0].cpu() for title, x in model.overlays(image).items()}
    overlays = {title: x.float() if x.is_floating_point() else x for title, x in overlays.items()}
    probability = logits.detach().float().softmax(0)[target].item()
    return Explanation(path, class_names(model)[target], probability, box, cams, overlays)


def _row(explanation: Explanation, cam_name: str) -> Row:
    cams = {f"{cam_name}, stage {stage}": cam for stage, cam in explanation.cams.items()}
    title = f"{explanation.label} ({explanation.probability:.0%})"
    return Row(explanation.path, title, explanation.box, explanation.overlays | cams)

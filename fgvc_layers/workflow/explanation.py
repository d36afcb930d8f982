"""What a model looked at."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from fgvc_layers.functional.checks import check_choice
from fgvc_layers.models import Classifier, TransIFC
from fgvc_layers.models.probe import evaluating
from fgvc_layers.workflow.activation_maps import grad_cam, recording, score_cam
from fgvc_layers.workflow.batches import Normalise, Photos
from fgvc_layers.workflow.inference import ModelOrFolder, class_names, open_model
from fgvc_layers.workflow.photos import StrPath, check_photos, find_photos, open_photo
from fgvc_layers.workflow.pictures import Row, check_picture_path, draw_rows

_CAM_NAMES = {"grad": "Grad-CAM", "score": "Score-CAM"}
_MAX_ROWS = 64


@dataclass(frozen=True)
class Explanation:
    """Why a photo got its label. Every map covers `box`.

    Attributes:
        box: The part of the upright photo that the model saw: (left, top, right, bottom) in pixels.
        cams: A class activation map (H, W) from 0 to 1 for each stage that reaches the output.
        scores, kept: Where the model has FFA, its score map (H, W), and True at the tokens it kept.
    """

    path: Path
    label: str
    probability: float
    box: tuple[float, float, float, float]
    cams: dict[int, Tensor]
    scores: Tensor | None
    kept: Tensor | None


def explain(
    model: ModelOrFolder,
    photos: StrPath | Iterable[StrPath],
    out: StrPath | None = None,
    *,
    cam: str = "grad",
) -> list[Explanation]:
    """Explain each photo's predicted class, and draw a row for each into the picture `out`.

    The model keeps its mode, gradients and statistics, and no hook stays on it.

    Args:
        cam: "grad" for Grad-CAM, or "score" for Score-CAM, which takes a forward pass per channel.
    """
    check_choice("cam", cam, tuple(_CAM_NAMES))
    paths = find_photos(photos)
    if out is not None:
        check_picture_path(Path(out), sources=paths)
        if len(paths) > _MAX_ROWS:
            raise ValueError(f"one picture holds up to {_MAX_ROWS} photos, got {len(paths)}; pass fewer")
    classifier = open_model(model)
    check_photos(paths)
    inputs = Photos(classifier, paths)
    with evaluating(classifier), torch.inference_mode(False), torch.enable_grad():
        explanations = [_explain(classifier, inputs, index, cam) for index in range(len(paths))]
    if out is not None:
        draw_rows([_row(explanation, _CAM_NAMES[cam]) for explanation in explanations], Path(out))
    return explanations


def _explain(model: Classifier, inputs: Photos, index: int, cam: str) -> Explanation:
    # The image's gradient keeps a graph even through a frozen model.
    image = Normalise(model)(inputs[index][0][None]).requires_grad_()
    layers = model.stage_layers()
    with recording(layers) as recorded:
        logits = model(image)[0]
    outputs, target = [recorded[layer] for layer in layers], int(logits.argmax())
    gradients = torch.autograd.grad(logits[target], outputs, allow_unused=True)

    cams = {}
    for stage, (output, gradient) in enumerate(zip(outputs, gradients, strict=True)):
        maps = model.as_map(output.detach(), stage)
        if cam == "score":
            cams[stage] = score_cam(maps, model, image, target)
        elif gradient is not None:
            cams[stage] = grad_cam(maps, model.as_map(gradient, stage))

    scores = kept = None
    if isinstance(model, TransIFC) and model.ffa is not None:
        selection = model.ffa.select(outputs[-1].detach())
        scores = selection.scores.cpu().view(outputs[-1].shape[2:])
        kept = torch.zeros_like(scores, dtype=torch.bool)
        kept.view(-1)[selection.indices[0].cpu()] = True

    probability = logits.detach().float().softmax(0)[target].item()
    path = inputs.paths[index]
    box = inputs.crop_box(open_photo(path))
    return Explanation(path, class_names(model)[target], probability, box, cams, scores, kept)


def _row(explanation: Explanation, cam_name: str) -> Row:
    overlays = {f"{cam_name}, stage {stage}": cam for stage, cam in explanation.cams.items()}
    if explanation.kept is not None and explanation.scores is not None:
        count = int(explanation.kept.sum())
        overlays = {f"FFA's {count} tokens": explanation.kept, "FFA's scores": explanation.scores, **overlays}
    title = f"{explanation.label} ({explanation.probability:.0%})"
    return Row(explanation.path, title, explanation.box, overlays)

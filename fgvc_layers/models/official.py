"""The PMG authors' weights, in our model."""

import re
from collections.abc import Mapping

from torch import Tensor

from fgvc_layers.models.pmg import PAPER_CROP, PMG, pmg

_BLOCK_LAYERS = {"0.conv": "project.conv", "0.bn": "project.norm", "1.conv": "conv", "1.bn": "norm"}
_CLASSIFIER_LAYERS = {"0": "in_norm", "1": "hidden", "2": "norm", "4": "fc"}
_LAST_LAYER = "classifier_concat.4.weight"


def from_official_pmg(state_dict: Mapping[str, Tensor]) -> PMG:
    """Build our ResNet-50 PMG, in eval mode, from a `state_dict` of the authors' model.

    Reads the class count from the weights, accepts a `module.` prefix, sets the authors'
    preprocessing (mean and std 0.5, 448 px cropped from 550 x 550) and downloads nothing.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(state_dict).__name__}; use .state_dict()")
    theirs = {name.removeprefix("module."): tensor for name, tensor in state_dict.items()}
    if _LAST_LAYER not in theirs:
        raise ValueError(f"state_dict must be the authors' PMG, with {_LAST_LAYER!r}, got {list(theirs)[:3]}")
    model = pmg("resnet50.tv_in1k", len(theirs[_LAST_LAYER]), pretrained_backbone=False)
    # Their backbone keeps its ImageNet classifier and never calls it.
    ours = {_our_name(name): tensor for name, tensor in theirs.items() if not name.startswith("features.fc.")}
    try:
        model.load_state_dict(ours)
    except RuntimeError as error:
        raise ValueError(f"state_dict must be that of the authors' ResNet-50 PMG: {error}") from error
    model.pretrained_cfg.update(PAPER_CROP, mean=(0.5,) * 3, std=(0.5,) * 3, interpolation="bilinear")
    return model.eval()


def _our_name(name: str) -> str:
    if match := re.fullmatch(r"conv_block(\d)\.([01]\.(?:conv|bn))\.(\w+)", name):
        return f"heads.{int(match[1]) - 1}.{_BLOCK_LAYERS[match[2]]}.{match[3]}"
    if match := re.fullmatch(r"classifier(\d|_concat)\.([0124])\.(\w+)", name):
        owner = "concat_head" if match[1] == "_concat" else f"heads.{int(match[1]) - 1}.classifier"
        return f"{owner}.{_CLASSIFIER_LAYERS[match[2]]}.{match[3]}"
    return re.sub(r"^features\.", "backbone.net.", name)

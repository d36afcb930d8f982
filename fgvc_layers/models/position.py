"""TransIFC's position embedding, added to a backbone's patch projection."""

from typing import Any

import torch
from timm.layers import build_sincos2d_pos_embed
from torch import Tensor, nn

from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.probe import blank_image, evaluating

POSITION_EMBEDDINGS = ("auto", "learnable", "sine", "none")


def add_position_embedding(backbone: Backbone, kind: str) -> str:
    """Add an embedding of `kind` after the patch projection, and return what "auto" came to."""
    patches = None if kind == "none" else _patches_without_position(backbone)
    if patches is None:
        if kind in ("auto", "none"):
            return "none"
        raise ValueError(
            f"pos_embed={kind!r} needs a backbone with a patch projection and no position embedding "
            f"of its own, got {backbone.args['backbone']!r}; use 'auto' or 'none'"
        )
    # It lives on the projection itself, so that copies and replicas of the model each add their own.
    projection = backbone.net.patch_embed
    if kind == "sine":
        projection.register_buffer("added_position", _sine_like(patches, projection))
    else:
        # Zero at first, so that the pretrained weights are undisturbed.
        projection.added_position = nn.Parameter(patches.new_zeros(patches.shape))
    projection.register_forward_hook(_add_position)
    backbone.fixed_input_size = True
    return "sine" if kind == "sine" else "learnable"


def _add_position(projection: Any, _: Any, patches: Tensor) -> Tensor:
    return patches + projection.added_position.to(patches.dtype)


def _patches_without_position(backbone: Backbone) -> Tensor | None:
    """The projection's output for one image, if the backbone has a projection and no embedding."""
    net = backbone.net
    projection = getattr(net, "patch_embed", None)
    has_embedding = any(getattr(net, name, None) is not None for name in ("pos_embed", "absolute_pos_embed"))
    if projection is None or has_embedding:
        return None
    outputs: list[Any] = []
    hook = projection.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    with hook, evaluating(backbone), torch.no_grad():
        backbone(blank_image(net, backbone.input_size), stage=0)
    return outputs[0] if len(outputs) == 1 and isinstance(outputs[0], Tensor) else None


def _sine_like(patches: Tensor, projection: Any) -> Tensor:
    channels_last = patches.ndim == 3 or getattr(projection, "output_fmt", None) == "NHWC"
    like = patches if channels_last else patches.permute(0, 2, 3, 1)
    grid = projection.grid_size if like.ndim == 3 else like.shape[1:3]
    channels = like.shape[-1]
    table = build_sincos2d_pos_embed(list(grid), dim=(channels + 3) // 4 * 4)[:, :channels]
    table = table.reshape(like.shape).to(patches)
    return (table if channels_last else table.permute(0, 3, 1, 2)).contiguous()

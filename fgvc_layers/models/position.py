"""Position tables: adding TransIFC's to a patch projection, and resampling any for another image size."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import build_sincos2d_pos_embed, resample_abs_pos_embed, resize_rel_pos_bias_table
from torch import Tensor, nn

from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.classifier import ADDED_POSITION, NET_PREFIX, Classifier
from fgvc_layers.models.probe import blank_image, evaluating, recording
from fgvc_layers.models.timm_stages import create_network


def add_position_embedding(backbone: Backbone, kind: str) -> str:
    """Add an embedding of `kind` after the patch projection, and return the kind that was added."""
    patches = None if kind == "none" else _patches_without_position(backbone)
    if patches is None:
        if kind in ("auto", "none"):
            return "none"
        rule = "a backbone with a patch projection and no position embedding, given by its timm name"
        raise ValueError(f"pos_embed={kind!r} needs {rule}, got {backbone.args['backbone']!r}; use 'auto'")
    # It lives on the projection itself, so that copies and replicas of the model each add their own.
    projection = backbone.net.patch_embed
    if kind == "sine":
        axes, grid = _grid_of(patches, projection)
        channels = patches.numel() // (grid["h"] * grid["w"])
        table = build_sincos2d_pos_embed(list(grid.values()), dim=(channels + 3) // 4 * 4)[:, :channels]
        table = rearrange(table, f"(h w) c -> {axes}", **grid)
        projection.register_buffer("added_position", table.to(patches).contiguous())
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
    if projection is None or has_embedding or backbone.is_user_supplied:
        return None
    with recording([projection], lambda *call: call[-1]) as calls, evaluating(backbone), torch.no_grad():
        backbone(blank_image(net, backbone.input_size), stage=0)
    outputs = calls.get(projection, [])
    return outputs[0] if len(outputs) == 1 and isinstance(outputs[0], Tensor) else None


def _grid_of(table: Tensor, projection: Any) -> tuple[str, dict[str, int]]:
    """A table's axes as einops names them, and the size of its grid."""
    if table.ndim == 3:
        return "1 (h w) c", dict(zip("hw", projection.grid_size, strict=True))
    is_nhwc = getattr(projection, "output_fmt", None) == "NHWC"
    grid = table.shape[1:3] if is_nhwc else table.shape[2:]
    return "1 h w c" if is_nhwc else "1 c h w", dict(zip("hw", grid, strict=True))


def fit_positions(weights: dict[str, Tensor], model: Classifier, saved_size: Any) -> dict[str, Tensor]:
    """The `weights` of a model for images of `saved_size` (C, H, W), resampled for `model`'s image size."""
    net, fresh = model.backbone.net, model.backbone.net.state_dict()
    saved = {name: weights[NET_PREFIX + name] for name in fresh if NET_PREFIX + name in weights}
    tables = [name for name in saved if "pos" in name]
    if not tables or tuple(saved_size[1:]) == model.input_size[1:]:
        return weights
    # A flat table does not show its grid, and timm would take it to be square. So ask a network of that size.
    former = _network_for(model, saved_size)
    for name in tables:
        table, is_added, owner = saved[name], name.endswith(ADDED_POSITION), name.rpartition(".")[0]
        if is_added and not isinstance(net.patch_embed.added_position, nn.Parameter):
            saved[name] = fresh[name]  # the sine table
        elif is_added and table.ndim == 4:
            axes, size = _grid_of(fresh[name], net.patch_embed)
            table = rearrange(table, f"{axes} -> 1 c h w").float()
            table = F.interpolate(table, list(size.values()), mode="bicubic", antialias=True)
            saved[name] = rearrange(table, f"1 c h w -> {axes}")
        elif (is_added or name == "pos_embed") and table.ndim == 3:
            new, old = (getattr(getattr(n, "patch_embed", None), "grid_size", None) for n in (net, former))
            if new and new != old:
                saved[name] = resample_abs_pos_embed(table, new, old, fresh[name].shape[1] - new[0] * new[1])
        elif name.endswith("relative_position_bias_table"):
            new, old = (getattr(n.get_submodule(owner), "window_size", None) for n in (net, former))
            if isinstance(new, tuple) and new != old:
                saved[name] = resize_rel_pos_bias_table(table, new, fresh[name].shape, old)
    # Each of timm's families can resize its other tables.
    adapt = getattr(sys.modules[type(net).__module__], "checkpoint_filter_fn", None)
    if adapt and (misfits := [name for name in tables if saved[name].shape != fresh[name].shape]):
        saved |= {name: table for name, table in adapt(dict(saved), net).items() if name in misfits}
    return weights | {NET_PREFIX + name: saved[name] for name in tables}


def _network_for(model: Classifier, input_size: Sequence[int]) -> nn.Module:
    """`model`'s network, untrained, as it is built for another input. `focus` gives it half the side."""
    backbone, args = model.backbone, model.backbone.args
    if backbone.is_user_supplied:
        return backbone.net
    scale = model.input_size[1] // backbone.input_size[1]
    size = (input_size[0], input_size[1] // scale, input_size[2] // scale)
    return create_network(args["backbone"], False, size, 0, args["backbone_args"], None)[0]

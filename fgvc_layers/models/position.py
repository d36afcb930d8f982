"""Position tables: adding TransIFC's to a patch projection, and resampling any for another image size."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import build_sincos2d_pos_embed, resample_abs_pos_embed
from torch import Tensor, nn

from fgvc_layers.models.backbone import Backbone
from fgvc_layers.models.hooked_stages import patch_grid
from fgvc_layers.models.probe import blank_image, evaluating, recording

POSITION_EMBEDDINGS = ("auto", "learnable", "sine", "none")


def add_position_embedding(backbone: Backbone, kind: str) -> str:
    """Add an embedding of `kind` after the patch projection, and return what "auto" came to."""
    patches = None if kind == "none" else _patches_without_position(backbone)
    if patches is None:
        if kind in ("auto", "none"):
            return "none"
        raise ValueError(
            f"pos_embed={kind!r} needs a backbone with a patch projection and no position embedding, "
            f"given by its timm name, got {backbone.args['backbone']!r}; use 'auto' or 'none'"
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


def _sine_like(patches: Tensor, projection: Any) -> Tensor:
    axes, grid = _grid_of(patches, projection)
    channels = patches.numel() // (grid["h"] * grid["w"])
    table = build_sincos2d_pos_embed(list(grid.values()), dim=(channels + 3) // 4 * 4)[:, :channels]
    return rearrange(table, f"(h w) c -> {axes}", **grid).to(patches).contiguous()


def resample_positions(weights: dict[str, Tensor], net: Any, saved_size: Sequence[int]) -> dict[str, Tensor]:
    """Fit the `weights` of a network for images of `saved_size` to `net`, which takes another size."""
    fresh, resampled = net.state_dict(), {}
    grid = getattr(getattr(net, "patch_embed", None), "grid_size", None)
    tables = [name for name in weights.keys() & fresh.keys() if "pos" in name]
    for name in tables:
        table, is_added = weights[name], name.endswith("added_position")
        if is_added and not isinstance(net.patch_embed.added_position, nn.Parameter):
            resampled[name] = fresh[name]  # the sine table
        elif grid and table.ndim == 3 and (is_added or name == "pos_embed"):
            # A table of tokens does not show its grid, and timm would take it to be square.
            prefix = fresh[name].shape[1] - grid[0] * grid[1]
            saved_grid = patch_grid(table.shape[1] - prefix, saved_size)
            resampled[name] = resample_abs_pos_embed(table, grid, list(saved_grid), prefix)
        elif is_added:
            axes, size = _grid_of(fresh[name], net.patch_embed)
            table = rearrange(table, f"{axes} -> 1 c h w").float()
            table = F.interpolate(table, list(size.values()), mode="bicubic", antialias=True)
            resampled[name] = rearrange(table, f"1 c h w -> {axes}")
    weights = weights | resampled
    # Each of timm's families knows its other tables, such as relative positions.
    adapt = getattr(sys.modules[type(net).__module__], "checkpoint_filter_fn", None)
    if adapt and (misfits := [name for name in tables if weights[name].shape != fresh[name].shape]):
        weights |= {name: table for name, table in adapt(dict(weights), net).items() if name in misfits}
    return weights

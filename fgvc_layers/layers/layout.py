"""Views of a stage as tokens or as a map, and the precision that sums over it take."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fgvc_layers.layers.checks import check_choice, check_count, check_tensor
from fgvc_layers.layers.dispatch import is_eager_cpu


def check_layout(num_prefix_tokens: int, input_fmt: str) -> tuple[int, str]:
    check_choice("input_fmt", input_fmt, ("NCHW", "NHWC"))
    return check_count("num_prefix_tokens", num_prefix_tokens, minimum=0), input_fmt


def without_prefix(x: Tensor, num_prefix_tokens: int, input_fmt: str) -> Tensor:
    """Check that `x` is tokens or a map, and drop the class and register tokens."""
    check_tensor("input", x, "(B, N, C)", "(B, C, H, W)" if input_fmt == "NCHW" else "(B, H, W, C)")
    if not num_prefix_tokens:
        return x
    if x.ndim == 4:
        fix = f"pass tokens (B, N, C), or set num_prefix_tokens={num_prefix_tokens} to 0"
        raise ValueError(f"a map has no prefix tokens, got shape {tuple(x.shape)}; {fix}")
    if num_prefix_tokens >= x.shape[1]:
        raise ValueError(f"num_prefix_tokens must be below the {x.shape[1]} tokens, got {num_prefix_tokens}")
    return x[:, num_prefix_tokens:]


def as_tokens(x: Tensor, num_prefix_tokens: int = 0, input_fmt: str = "NCHW") -> Tensor:
    """View tokens or a map as patch tokens (B, N, C), row by row."""
    x = without_prefix(x, num_prefix_tokens, input_fmt)
    if x.ndim == 3:
        return x
    return rearrange(x, "b c h w -> b (h w) c" if input_fmt == "NCHW" else "b h w c -> b (h w) c")


def as_map(x: Tensor, num_prefix_tokens: int = 0, input_fmt: str = "NCHW") -> Tensor:
    """View a map, or the tokens of a square one, as (B, C, H, W)."""
    x = without_prefix(x, num_prefix_tokens, input_fmt)
    if x.ndim == 4:
        return x if input_fmt == "NCHW" else rearrange(x, "b h w c -> b c h w")
    side = round(math.sqrt(x.shape[1]))
    if side * side != x.shape[1]:
        found = f"{x.shape[1]} after {num_prefix_tokens} prefix tokens"
        raise ValueError(f"tokens must fill a square grid, got {found}; set num_prefix_tokens, or pass a map")
    return rearrange(x, "b (h w) c -> b c h w", h=side)


def global_max(maps: Tensor) -> Tensor:
    """Each channel's largest value in (B, C, H, W): (B, C). Of tied values, the first gets the gradient."""
    if not maps.requires_grad:
        return maps.amax((2, 3))  # needs no index, but its backward pass is slow
    # On a CPU, pooling is several times faster than `max` for channels-last maps.
    return F.adaptive_max_pool2d(maps, 1).flatten(1) if is_eager_cpu(maps) else maps.flatten(2).max(2).values


def working_dtype(x: Tensor) -> torch.dtype:
    """The dtype that sums over `x` accumulate in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()

"""Views and groupings of feature maps."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from einops import rearrange
from torch import Tensor

from fgvc_layers.functional.checks import check_choice, check_count, check_tensor
from fgvc_layers.functional.dispatch import is_eager_cpu

# A group this size, with its float32 temporaries, stays in a CPU's last-level cache.
_GROUP_ELEMENTS = 2**19


def check_layout(num_prefix_tokens: int, input_fmt: str) -> tuple[int, str]:
    check_choice("input_fmt", input_fmt, ("NCHW", "NHWC"))
    return check_count("num_prefix_tokens", num_prefix_tokens, minimum=0), input_fmt


def without_prefix(x: Tensor, num_prefix_tokens: int, input_fmt: str) -> Tensor:
    """Check that `x` is tokens or a map, and drop the class and register tokens."""
    check_tensor("input", x, "(B, N, C)", "(B, C, H, W)" if input_fmt == "NCHW" else "(B, H, W, C)")
    if not num_prefix_tokens:
        return x
    if x.ndim == 4:
        raise ValueError(
            f"a map has no prefix tokens, got shape {tuple(x.shape)} with num_prefix_tokens="
            f"{num_prefix_tokens}; pass tokens (B, N, C), or set it to 0"
        )
    if num_prefix_tokens >= x.shape[1]:
        raise ValueError(
            f"num_prefix_tokens must be below the {x.shape[1]} tokens, got {num_prefix_tokens}; lower it"
        )
    return x[:, num_prefix_tokens:]


def as_tokens(x: Tensor, num_prefix_tokens: int = 0, input_fmt: str = "NCHW") -> Tensor:
    """View tokens or a map as patch tokens (B, N, C), row by row."""
    x = without_prefix(x, num_prefix_tokens, input_fmt)
    if x.ndim == 3:
        return x
    # Not einops: this stands before every kernel's launch, where microseconds count.
    return (x.permute(0, 2, 3, 1) if input_fmt == "NCHW" else x).flatten(1, 2)


def as_map(x: Tensor, num_prefix_tokens: int = 0, input_fmt: str = "NCHW") -> Tensor:
    """View a map, or the tokens of a square one, as (B, C, H, W)."""
    x = without_prefix(x, num_prefix_tokens, input_fmt)
    if x.ndim == 4:
        return x if input_fmt == "NCHW" else rearrange(x, "b h w c -> b c h w")
    side = round(math.sqrt(x.shape[1]))
    if side * side != x.shape[1]:
        raise ValueError(
            f"tokens must fill a square grid, got {x.shape[1]} after {num_prefix_tokens} prefix tokens; "
            "set num_prefix_tokens, or pass a 4-D map"
        )
    return rearrange(x, "b (h w) c -> b c h w", h=side)


def as_column(tokens: Tensor) -> Tensor:
    """View tokens (B, N, C) as a map (B, C, N, 1) that torch's operators know to be channels-last."""
    return tokens.unsqueeze(2).permute(0, 3, 1, 2)


def working_dtype(x: Tensor) -> torch.dtype:
    """The dtype that sums over `x` accumulate in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def sample_groups(x: Tensor, *alongside: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut the batch, and `alongside` like it, so that several passes over a group cost one trip to memory.

    Only an eager CPU gains by it: anything else takes the batch whole.
    """
    if not is_eager_cpu(x) or x.numel() <= _GROUP_ELEMENTS:
        return [(x, *alongside)]
    size = max(1, _GROUP_ELEMENTS * len(x) // x.numel())
    return list(zip(*(tensor.split(size) for tensor in (x, *alongside)), strict=True))

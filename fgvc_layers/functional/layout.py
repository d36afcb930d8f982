"""Views and groupings of feature maps."""

import torch
from torch import Tensor

from fgvc_layers.functional.checks import check_tensor
from fgvc_layers.functional.dispatch import is_exporting

INPUT_FORMATS = ("NCHW", "NHWC")

# A group this size, with its float32 temporaries, stays in a CPU's last-level cache.
_GROUP_ELEMENTS = 2**19


def check_tokens_or_map(name: str, x: Tensor, input_fmt: str) -> None:
    check_tensor(name, x, "(B, N, C)", "(B, C, H, W)" if input_fmt == "NCHW" else "(B, H, W, C)")


def as_tokens(x: Tensor, input_fmt: str) -> Tensor:
    """View a map as tokens (B, N, C), row by row. Tokens pass through."""
    check_tokens_or_map("input", x, input_fmt)
    if x.ndim == 3:
        return x
    return (x.permute(0, 2, 3, 1) if input_fmt == "NCHW" else x).flatten(1, 2)


def working_dtype(x: Tensor) -> torch.dtype:
    """The dtype that sums over `x` accumulate in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def sample_groups(x: Tensor, *alongside: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut the batch, and `alongside` like it, so that several passes over a group cost one trip to memory.

    Only a CPU gains by it: any other device, and an exported graph, take the batch whole.
    """
    if not x.is_cpu or is_exporting() or x.numel() <= _GROUP_ELEMENTS:
        return [(x, *alongside)]
    size = max(1, _GROUP_ELEMENTS * len(x) // x.numel())
    return list(zip(*(tensor.split(size) for tensor in (x, *alongside)), strict=True))

"""Pooling of tokens and maps, each in its fastest exportable form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.functional.dispatch import is_eager_cpu, is_exporting
from fgvc_layers.functional.layout import as_column, as_tokens, sample_groups, working_dtype

_GEM_FLOOR = 1e-6


def max_and_place(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's largest value in tokens (B, N, C), and its index: both (B, C)."""
    if tokens.is_cpu and tokens.stride(2) == 1:
        # A CPU's argmax across rows is scalar, and its channels-last max pool is vectorised.
        values, place = F.adaptive_max_pool2d(as_column(tokens), 1, return_indices=True)
        return values.flatten(1), place.flatten(1)
    # Reduced along memory, so that the gradient has the input's layout.
    return tokens.mT.max(2) if tokens.stride(1) == 1 else tokens.max(1)


def global_pool(x: Tensor, pool: str, input_fmt: str = "NCHW") -> Tensor:
    """Each channel's "max" or "avg" over tokens (B, N, C) or a map: (B, C)."""
    positions = (1,) if x.ndim == 3 else (2, 3) if input_fmt == "NCHW" else (1, 2)
    if pool == "avg":
        return x.mean(positions)
    # The gradient of `amax` takes three passes over the input to find the winners again.
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    if (needs_gradient or x.stride(positions[-1]) != 1) and is_eager_cpu(x) and x.numel():
        return _max_by_pooling(as_column(x) if x.ndim == 3 else x if input_fmt == "NCHW" else x.movedim(3, 1))
    if needs_gradient and not is_exporting():
        return max_and_place(as_tokens(x, 0, input_fmt))[0]
    return x.amax(positions)


def _max_by_pooling(maps: Tensor) -> Tensor:
    """A CPU pools a channels-last window on one thread, so a small batch is cut into bands."""
    bands = max(torch.get_num_threads() // len(maps), 1) if maps.stride(1) == 1 else 1
    if bands > 1:
        maps = F.adaptive_max_pool2d(maps, (bands, 1))
    return F.adaptive_max_pool2d(maps, 1).flatten(1)


def adaptive_pool(x: Tensor, pool: str, size: tuple[int, int]) -> Tensor:
    """Adaptive "max" or "avg" pooling of a map (B, C, H, W)."""
    if not is_exporting():
        return F.adaptive_max_pool2d(x, size) if pool == "max" else F.adaptive_avg_pool2d(x, size)
    # ONNX has no adaptive pooling for sizes that do not divide, so spell the windows out.
    reduce = torch.amax if pool == "max" else torch.mean
    for dim, cells in zip((2, 3), size, strict=True):
        side = x.shape[dim]
        bounds = [(cell * side // cells, ((cell + 1) * side + cells - 1) // cells) for cell in range(cells)]
        x = torch.stack([reduce(x.narrow(dim, start, end - start), dim) for start, end in bounds], dim)
    return x


def generalised_mean(tokens: Tensor, p: Tensor) -> Tensor:
    """`mean(x ** p) ** (1 / p)` over tokens (B, N, C), with x floored just above zero: (B, C)."""
    means = []
    for (group,) in sample_groups(tokens):
        floored = group.to(working_dtype(group)).clamp(min=_GEM_FLOOR)
        largest = floored.detach().amax(1, keepdim=True)  # factored out, so that no power overflows
        # On a CPU this takes little over half the time of `pow`.
        powers = (floored.div_(largest).log2_() * p).exp2_()
        means.append(powers.mean(1).pow(p.to(powers.dtype).reciprocal()) * largest.squeeze(1))
    return (means[0] if len(means) == 1 else torch.cat(means)).to(tokens.dtype)

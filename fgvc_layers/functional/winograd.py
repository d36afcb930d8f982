"""A 3 x 3 convolution in a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016).

PMG's stage heads do over half of that model's arithmetic in such convolutions. cuDNN has the
algorithm, and torch's CPU convolutions do not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.functional.dispatch import has_exact_cpu_matmul, is_exporting

_TILE, _PATCH = 4, 6  # the sides of a piece of the output, and of the input that it depends on
# Below these, the transforms cost more than they save.
_FEWEST_PIXELS, _SHORTEST_SIDE, _FEWEST_CHANNELS = 1024, 7, 256
_TILES_AT_ONCE = 1024  # bounds the temporaries, which are several times the output


def _evaluation(terms: int) -> Tensor:
    """The matrix that evaluates a polynomial in two variables, of `terms` terms in each, at 6 x 6 points."""
    # The last row stands for infinity. These points round less than the usual 0, ±1, ±2.
    rows = [[point**power for power in range(terms)] for point in (0, 1, -1, 0.5, -2)]
    one_axis = torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64, device="cpu")
    return torch.kron(one_axis, one_axis)


# Lists, since a tensor made at import would keep whatever mode torch was in then.
_OF_PATCH = _evaluation(_PATCH).inverse().T.round(decimals=13).tolist()
_OF_WEIGHT = _evaluation(3).tolist()
_TO_TILE = _evaluation(_TILE).T.tolist()


def winograd_pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `winograd_conv` beats torch's own here. It is for float32 alone, as it magnifies rounding."""
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not is_exporting()
        and not torch.is_autocast_enabled("cpu")
        and has_exact_cpu_matmul()
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and min(x.shape[2:]) >= _SHORTEST_SIDE
        and x.shape[0] * x.shape[2] * x.shape[3] >= _FEWEST_PIXELS
    )


def winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    """`F.conv2d(x, weight, padding=1)` for a 3 x 3 weight, laid out channels-last."""
    weights = x.new_tensor(_OF_WEIGHT) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    weights = weights.view(_PATCH**2, *weight.shape[:2])
    samples = max(1, _TILES_AT_ONCE * _TILE**2 // (x.shape[2] * x.shape[3]))
    parts = [_convolve(group, weights) for group in x.permute(0, 2, 3, 1).split(samples)]
    return (torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()).permute(0, 3, 1, 2)


def _convolve(x: Tensor, weights: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    rows, columns = -(-height // _TILE), -(-width // _TILE)
    padded = F.pad(x, (0, 0, 1, 1 + columns * _TILE - width, 1, 1 + rows * _TILE - height))
    # Gathered by number, since the gradient of `unfold` is slow.
    pixels = torch.arange(padded.numel() // channels, device=x.device).view(padded.shape[:3])
    pixels = pixels.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).permute(3, 4, 0, 1, 2)
    patches = padded.reshape(-1, channels).index_select(0, pixels.flatten())

    patches = (x.new_tensor(_OF_PATCH) @ patches.view(_PATCH**2, -1)).view(_PATCH**2, -1, channels)
    tiles = x.new_tensor(_TO_TILE) @ patches.bmm(weights.mT).flatten(1)
    tiles = tiles.view(_TILE, _TILE, batch, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, rows * _TILE, columns * _TILE, -1)[:, :height, :width]

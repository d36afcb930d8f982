"""Generalised-mean pooling."""

import math

import torch
from torch import Tensor, fx, nn

from fgvc_layers.layers.checks import list_settings
from fgvc_layers.layers.layout import as_tokens, check_layout, working_dtype

fx.wrap("as_tokens")


class GeMPool(nn.Module):
    """`mean(x ** p) ** (1 / p)` over the tokens: (B, C) (Radenović et al. 2018).

    Takes tokens or a map, as `FFA` does. Values under 1e-6, negative ones too, count as 1e-6.

    Args:
        p: Where the learnable power starts. 1 is the average, and a large one approaches the max.

    >>> GeMPool(p=2)(torch.tensor([[[1.0], [7.0]]])).round().tolist()
    [[5.0]]
    """

    def __init__(self, p: float = 3.0, num_prefix_tokens: int = 0, input_fmt: str = "NCHW") -> None:
        super().__init__()
        if not 0 < p < math.inf:
            raise ValueError(f"p must be a finite number above 0, got {p!r}")
        self.num_prefix_tokens, self.input_fmt = check_layout(num_prefix_tokens, input_fmt)
        self.p = nn.Parameter(torch.tensor(float(p)))

    def forward(self, x: Tensor) -> Tensor:
        return _generalised_mean(as_tokens(x, self.num_prefix_tokens, self.input_fmt), self.p)

    extra_repr = list_settings


@fx.wrap
def _generalised_mean(tokens: Tensor, p: Tensor) -> Tensor:
    floored = tokens.to(working_dtype(tokens)).clamp(min=1e-6)
    largest = floored.detach().amax(1, keepdim=True)  # factored out, so that no power overflows
    powers = (floored.div_(largest).log2_() * p).exp2_()  # twice as fast as `pow` on a CPU
    return (powers.mean(1).pow(1 / p.to(powers.dtype)) * largest.squeeze(1)).to(tokens.dtype)

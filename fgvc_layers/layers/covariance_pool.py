"""Second-order pooling: the products of channels, averaged over the tokens."""

import torch
from torch import Tensor, fx, nn

from fgvc_layers.layers.checks import check_channels, check_choice, check_count, list_settings
from fgvc_layers.layers.layout import as_tokens, check_layout, without_autocast, working_dtype

fx.wrap("as_tokens")
fx.wrap("check_channels")

_FLOOR = 1e-12  # keeps the roots' gradients finite at zero
# Rounding leaves a low-rank covariance with tiny negative eigenvalues, which further steps blow up.
_MOST_STEPS = 18


class CovariancePool(nn.Module):
    """Project to `dim` channels, and pool the product of each pair: (B, dim * (dim + 1) / 2).

    Takes tokens or a map, as `FFA` does. All but the projection runs in float32 at least.

    Args:
        normalization: "sqrt" is the covariance's matrix square root (iSQRT-COV, Li et al. 2018).
            "bilinear" is the uncentred product, with a signed root and unit length (B-CNN, Lin et al. 2015).
        steps: The Newton-Schulz steps of "sqrt", up to 18. Each reaches eigenvalues 2.25 times smaller.

    >>> CovariancePool(64, dim=4)(torch.randn(2, 64, 7, 7)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self,
        in_channels: int,
        dim: int = 128,
        normalization: str = "sqrt",
        num_prefix_tokens: int = 0,
        input_fmt: str = "NCHW",
        steps: int = 10,
    ) -> None:
        super().__init__()
        check_choice("normalization", normalization, ("sqrt", "bilinear"))
        self.normalization, self.steps = normalization, check_count("steps", steps)
        if steps > _MOST_STEPS:
            raise ValueError(f"steps must be at most {_MOST_STEPS}, got {steps}; more add rounding error")
        self.num_prefix_tokens, self.input_fmt = check_layout(num_prefix_tokens, input_fmt)
        self.in_channels = check_count("in_channels", in_channels)
        self.project = nn.Linear(in_channels, check_count("dim", dim), bias=False)
        self.out_features = dim * (dim + 1) // 2

    def forward(self, x: Tensor) -> Tensor:
        tokens = check_channels(as_tokens(x, self.num_prefix_tokens, self.input_fmt), 2, self.in_channels)
        return _second_order_pool(self.project(tokens), self.normalization, self.steps)

    extra_repr = list_settings


@fx.wrap
def _second_order_pool(tokens: Tensor, normalization: str, steps: int) -> Tensor:
    """The upper triangle of the normalised channel products of (B, N, C): (B, C * (C + 1) / 2)."""
    with without_autocast(tokens):
        x = tokens.to(working_dtype(tokens))
        if normalization == "sqrt":
            x = x - x.mean(1, keepdim=True)
            return _upper_triangle(_square_root(x.mT @ x / x.shape[1], steps)).to(tokens.dtype)
        products = _upper_triangle(x.mT @ x / x.shape[1])
        # Shares whose absolute values sum to 1 have square roots of unit length.
        shares = products / products.abs().sum(1, keepdim=True).clamp(min=_FLOOR)
        return (shares * shares.abs().clamp(min=_FLOOR).rsqrt()).to(tokens.dtype)


def _square_root(matrices: Tensor, steps: int) -> Tensor:
    """Coupled Newton-Schulz steps, which converge for eigenvalues from 0 to 1."""
    norm = matrices.square().sum((1, 2), keepdim=True).clamp(min=_FLOOR**2).sqrt()
    identity = torch.eye(matrices.shape[1], device=matrices.device, dtype=matrices.dtype)
    root = matrices / norm
    inverse_root = correction = 1.5 * identity - 0.5 * root
    for step in range(1, steps):
        root = root @ correction
        if step > 1:
            inverse_root = correction @ inverse_root
        correction = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
    return root @ correction * norm.sqrt()


def _upper_triangle(matrices: Tensor) -> Tensor:
    side = matrices.shape[1]
    rows, columns = torch.triu_indices(side, side, device=matrices.device)
    return matrices.flatten(1).index_select(1, rows * side + columns)

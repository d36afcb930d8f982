"""Second-order pooling: the products of channels, averaged over the tokens."""

import torch
from torch import Tensor

from fgvc_layers.functional.layout import without_autocast, working_dtype

# Keeps the roots' gradients finite at zero.
_FLOOR = 1e-12


def second_order_pool(tokens: Tensor, normalization: str, steps: int) -> Tensor:
    """The upper triangle of tokens' (B, N, C) "sqrt" or "bilinear" matrix: (B, C * (C + 1) / 2)."""
    with without_autocast(tokens):
        x = tokens.to(working_dtype(tokens))
        if normalization == "sqrt":
            x = x - x.mean(1, keepdim=True)
            return _upper_triangle(_square_root(x.mT @ x / x.shape[1], steps)).to(tokens.dtype)
        products = _upper_triangle(x.mT @ x / x.shape[1])
        # The roots' squares are the products' sizes, so this gives the roots unit length.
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

"""Second-order pooling."""

from torch import Tensor, fx, nn

from fgvc_layers.functional.checks import check_channels, check_choice, check_count
from fgvc_layers.functional.covariance import second_order_pool
from fgvc_layers.functional.layout import as_tokens, check_layout

fx.wrap("as_tokens")
fx.wrap("check_channels")
fx.wrap("second_order_pool")


class CovariancePool(nn.Module):
    """Project to `dim` channels, and pool the product of each pair: (B, dim * (dim + 1) / 2).

    Takes tokens or a map, as `FFA` does. All but the projection runs in float32 at least.

    Args:
        normalization: "sqrt" is the covariance's matrix square root (iSQRT-COV, Li et al. 2018).
            "bilinear" is the uncentred product, with a signed root and unit length (B-CNN, Lin et al. 2015).
        steps: The Newton-Schulz steps of "sqrt". Each one reaches eigenvalues 2.25 times smaller.

    >>> import torch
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
        self.num_prefix_tokens, self.input_fmt = check_layout(num_prefix_tokens, input_fmt)
        self.in_channels = check_count("in_channels", in_channels)
        self.project = nn.Linear(in_channels, check_count("dim", dim), bias=False)
        self.out_features = dim * (dim + 1) // 2

    def forward(self, x: Tensor) -> Tensor:
        tokens = check_channels(as_tokens(x, self.num_prefix_tokens, self.input_fmt), 2, self.in_channels)
        return second_order_pool(self.project(tokens), self.normalization, self.steps)

    def extra_repr(self) -> str:
        return (
            f"normalization={self.normalization!r}, steps={self.steps}, "
            f"num_prefix_tokens={self.num_prefix_tokens}, input_fmt={self.input_fmt!r}"
        )

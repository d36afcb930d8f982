"""TransIFC's token selection."""

from torch import Tensor, fx, nn

from fgvc_layers.functional import Selection
from fgvc_layers.functional.checks import check_choice, check_count
from fgvc_layers.functional.layout import as_tokens, check_layout
from fgvc_layers.functional.selection import keep_tokens
from fgvc_layers.functional.similarity import SIMILARITIES

fx.wrap("as_tokens")
fx.wrap("keep_tokens")


class FeatureFocusingAggregation(nn.Module):
    """Keep the `k` tokens least like the rest (TransIFC, Liu et al. 2023). Has no parameters.

    Takes tokens (B, N, C), or a 4-D map laid out as `input_fmt` and read row by row.

    Args:
        k: How many tokens to keep.
        similarity: "cosine" and "l2" are the paper's. Prefer "distance": it picks nearly what "l2"
            picks in linear time, while "cosine" ignores a token's strength and so tends to pick
            faint background.
        reduce: "none" returns (B, k, C), best first; "mean" (B, C); "flatten" (B, k * C).
        num_prefix_tokens: Class and register tokens to drop from the front of (B, N, C).
        input_fmt: "NCHW" or "NHWC". It is never guessed, since H, W and C can be equal.

    >>> import torch
    >>> FFA(k=8, similarity="distance")(torch.randn(2, 64, 14, 14)).shape
    torch.Size([2, 8, 64])
    """

    def __init__(
        self,
        k: int = 30,
        similarity: str = "cosine",
        reduce: str = "none",
        num_prefix_tokens: int = 0,
        input_fmt: str = "NCHW",
    ) -> None:
        super().__init__()
        check_choice("similarity", similarity, SIMILARITIES)
        check_choice("reduce", reduce, ("none", "mean", "flatten"))
        self.k = check_count("k", k)
        self.similarity = similarity
        self.reduce = reduce
        self.num_prefix_tokens, self.input_fmt = check_layout(num_prefix_tokens, input_fmt)

    def select(self, x: Tensor) -> Selection:
        """Return the kept tokens, their indices and all scores. Both count patch tokens only."""
        kept = self._keep(as_tokens(x, self.num_prefix_tokens, self.input_fmt), mean=False)
        return Selection(kept[0], kept[1], kept[2])

    def forward(self, x: Tensor) -> Tensor:
        kept = self._keep(as_tokens(x, self.num_prefix_tokens, self.input_fmt), self.reduce == "mean")[0]
        return kept.flatten(1) if self.reduce == "flatten" else kept

    def _keep(self, tokens: Tensor, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
        return keep_tokens(tokens, self.k, self.similarity, mean)

    def extra_repr(self) -> str:
        return (
            f"k={self.k}, similarity={self.similarity!r}, reduce={self.reduce!r}, "
            f"num_prefix_tokens={self.num_prefix_tokens}, input_fmt={self.input_fmt!r}"
        )


FFA = FeatureFocusingAggregation

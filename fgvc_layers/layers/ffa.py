"""TransIFC's token selection: score how unlike the rest each token is, and keep the top k."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.linalg import vector_norm

from fgvc_layers.layers.checks import check_choice, check_count, check_tensor, list_settings
from fgvc_layers.layers.dispatch import is_eager_cpu, use_triton
from fgvc_layers.layers.layout import as_tokens, check_layout, without_autocast, working_dtype

fx.wrap("as_tokens")

_GROUP_ELEMENTS = 2**21
_KERNEL_CHANNELS = 8192  # the kernel holds a whole token in registers
_L2_ROWS = 256
_L2_FLOOR = 1e-4  # the least distance, as a share of the tokens' RMS distance from their mean


class Selection(NamedTuple):
    """The kept tokens (B, k, C), best first; their indices (B, k); and every token's score (B, N)."""

    tokens: Tensor
    indices: Tensor
    scores: Tensor


class FeatureFocusingAggregation(nn.Module):
    """Keep the `k` tokens least like the rest (TransIFC, Liu et al. 2023). Has no parameters.

    Takes tokens (B, N, C), or a 4-D map laid out as `input_fmt` and read row by row. An optional
    boolean `mask`, (B, N) over the patches or (B, H, W), is True for real tokens and False for padding.

    Args:
        k: How many tokens to keep.
        similarity: "cosine" and "l2" are the paper's. Prefer "distance": it picks nearly what "l2"
            picks in linear time, while "cosine" ignores a token's norm and tends to pick background.
        reduce: "none" returns (B, k, C), best first; "mean" (B, C); "flatten" (B, k * C).
        num_prefix_tokens: Class and register tokens to drop from the front of (B, N, C).
        input_fmt: "NCHW" or "NHWC". It is never guessed, since H, W and C can be equal.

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
        check_choice("similarity", similarity, SCORERS)
        check_choice("reduce", reduce, ("none", "mean", "flatten"))
        self.k, self.similarity, self.reduce = check_count("k", k), similarity, reduce
        self.num_prefix_tokens, self.input_fmt = check_layout(num_prefix_tokens, input_fmt)

    def select(self, x: Tensor, mask: Tensor | None = None) -> Selection:
        """Return the kept tokens, their indices and all scores. Both count patch tokens only."""
        tokens = as_tokens(x, self.num_prefix_tokens, self.input_fmt)
        return select_tokens(tokens, self.k, self.similarity, _flatten_mask(mask, x, self.input_fmt))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        kept = self.select(x, mask).tokens
        if self.reduce == "mean":
            return _mean_of_real(kept, mask)
        return kept.flatten(1) if self.reduce == "flatten" else kept

    extra_repr = list_settings


FFA = FeatureFocusingAggregation


@fx.wrap
def select_tokens(
    tokens: Tensor, k: int, similarity: str = "cosine", mask: Tensor | None = None
) -> Selection:
    """Keep the `k` tokens of (B, N, C) with the highest `discrimination_scores`.

    The kept tokens are exact copies and carry the gradient. Padding is kept, as zeros, only where
    fewer than k tokens are real. A NaN or infinity in a real token turns its sample's tokens to NaN.

    >>> select_tokens(torch.tensor([[[1.0, 0], [2, 0], [0, 1], [3, 0]]]), k=1).indices
    tensor([[2]])
    """
    _check(tokens, similarity, mask)
    batch, count, channels = tokens.shape
    if check_count("k", k) > count:
        fix = "lower k, or use a larger image or an earlier stage"
        raise ValueError(f"k must not exceed the {count} tokens of {tuple(tokens.shape)}, got k={k}; {fix}")
    if use_triton(tokens) and similarity != "l2" and mask is None and channels <= _KERNEL_CHANNELS:
        from fgvc_layers.kernels.score_topk import score_topk

        scores, indices = score_topk(tokens.detach(), k, similarity == "cosine")
    else:
        scores = discrimination_scores(tokens, similarity, mask)
        indices = scores.topk(k).indices
    if tokens.is_cpu:  # indexing is twice as fast there, but on a GPU its backward pass sorts
        kept = tokens[torch.arange(batch, device="cpu")[:, None], indices]
    else:
        kept = tokens.gather(1, indices[:, :, None].expand(-1, -1, channels))
    if mask is not None:
        kept = kept.where(mask.gather(1, indices)[:, :, None], 0)
    # Multiply by NaN where a score is NaN or inf, or a bad token that was not kept would go unnoticed.
    highest = scores.amax(1).clamp(min=1).view(-1, 1, 1)
    one_or_nan = (highest / highest).to(kept.dtype)
    return Selection(kept.mul_(one_or_nan), indices, scores)


def discrimination_scores(tokens: Tensor, similarity: str = "cosine", mask: Tensor | None = None) -> Tensor:
    """Score tokens (B, N, C) by `-sum_j Sim(i, j) / N`: (B, N), highest for the most distinct.

    The paper prints `1 / sum_j Sim(i, j)`. The order is the same while the sums are positive, and
    this formula stays right when they are not. Scores are float32 (float64 for float64 tokens)
    whatever autocast says, and carry no gradient. Tokens that `mask` (B, N) marks False score -inf.

    >>> discrimination_scores(torch.tensor([[[1.0, 0], [2, 0], [3, 0], [0, 1]]]))
    tensor([[-0.7500, -0.7500, -0.7500, -0.2500]])
    """
    _check(tokens, similarity, mask)
    tokens, dtype = tokens.detach(), working_dtype(tokens)
    # A token's weight in the average over j: 1 / N, or 0 for padding.
    if mask is None:
        weights = tokens.new_ones(tokens.shape[:2], dtype=dtype) / tokens.shape[1]
    else:
        tokens, weights = tokens.where(mask[:, :, None], 0), F.normalize(mask.to(dtype), p=1)
    with without_autocast(tokens):
        if is_eager_cpu(tokens) and tokens.numel() > 4 * _GROUP_ELEMENTS:
            # A few samples at a time: a CPU takes longer to allocate a temporary over 32 MB than to fill it.
            size = max(_GROUP_ELEMENTS // tokens[0].numel(), 1)
            groups = zip(tokens.split(size), weights.split(size), strict=True)
            scores = torch.cat([SCORERS[similarity](x.to(dtype), w) for x, w in groups])
        else:
            scores = SCORERS[similarity](tokens.to(dtype), weights)
    return scores if mask is None else scores.where(mask, -torch.inf)


def _cosine(x: Tensor, weights: Tensor) -> Tensor:
    """For unit tokens u, the mean of cos(i, j) over j is the dot product of u_i with the mean u."""
    norms = vector_norm(x, dim=2)
    # 0 for a zero token, and NaN for a norm that overflowed.
    inverse_norms = norms / norms.square().clamp(min=torch.finfo(x.dtype).tiny)
    mean_unit = (weights * inverse_norms).unsqueeze(1).bmm(x)
    return -mean_unit.bmm(x.mT).squeeze(1) * inverse_norms


def _distance(x: Tensor, weights: Tensor) -> Tensor:
    """The mean of |x_i - x_j|^2 over j is the squared distance to the mean token, plus the variance."""
    mean = x.sum(1, keepdim=True) * weights.amax(1).view(-1, 1, 1)  # padding is zeros, and adds nothing
    squares = vector_norm(x - mean, dim=2).square()
    return squares + (weights * squares).sum(1, keepdim=True)


def _l2(x: Tensor, weights: Tensor) -> Tensor:
    """1 / distance needs every pair. A strip of rows at a time keeps the memory linear."""
    x = x - weights[:, None] @ x  # or |a|^2 + |b|^2 - 2ab would cancel
    squares = vector_norm(x, dim=2).square()
    floor = (_L2_FLOOR**2 * (weights * squares).sum(1)).clamp(min=1e-30)[:, None, None]
    # Subtracting more than the rounding error gives exact duplicates the least distance.
    squares = squares * (1 - 8 * torch.finfo(x.dtype).eps)
    sums = torch.zeros_like(squares)
    for start in range(0, x.shape[1], _L2_ROWS):
        # Distance is symmetric, so a strip starts at the diagonal, and adds to its columns' sums too.
        rows, columns, end = slice(start, start + _L2_ROWS), slice(start, None), start + _L2_ROWS
        pairs = torch.baddbmm(squares[:, None, columns], x[:, rows], x[:, columns].mT, alpha=-2)
        inverse = pairs.add_(squares[:, rows, None]).clamp_min_(floor).rsqrt_()
        inverse *= 1 - torch.eye(*inverse.shape[1:], dtype=x.dtype, device=x.device)  # leaves out j = i
        sums[:, rows] += (weights[:, None, columns] @ inverse.mT)[:, 0]
        sums[:, end:] += (weights[:, None, rows] @ inverse[:, :, _L2_ROWS:])[:, 0]
    return -sums


SCORERS = {"cosine": _cosine, "l2": _l2, "distance": _distance}


def _check(tokens: Tensor, similarity: str, mask: Tensor | None) -> None:
    check_tensor("tokens", tokens, "(B, N, C)")
    check_choice("similarity", similarity, SCORERS)
    if mask is None:
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(f"mask must be a bool tensor, True for real tokens, got {found}; use .bool()")
    if mask.shape != tokens.shape[:2]:
        found = f"got {tuple(mask.shape)}; give one entry a patch, and none for prefix tokens"
        raise ValueError(f"mask must be (B, N) = {tuple(tokens.shape[:2])}, or a map's (B, H, W), {found}")


@fx.wrap
def _flatten_mask(mask: Tensor | None, x: Tensor, input_fmt: str) -> Tensor | None:
    shape = (x.shape[0], *x.shape[2:]) if input_fmt == "NCHW" else x.shape[:3]
    return mask.flatten(1) if isinstance(mask, Tensor) and x.ndim == 4 and mask.shape == shape else mask


@fx.wrap
def _mean_of_real(kept: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return kept.mean(1)
    real = mask.flatten(1).sum(1, keepdim=True).clamp(1, kept.shape[1])
    return (kept.sum(1, dtype=working_dtype(kept)) / real).to(kept.dtype)

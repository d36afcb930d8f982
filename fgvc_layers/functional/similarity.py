"""FFA's scores: how unlike the rest each token is, without the N x N matrix."""

import math
from collections.abc import Callable
from itertools import combinations_with_replacement

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.functional.checks import check_choice, check_tensor
from fgvc_layers.functional.dispatch import (
    as_operator,
    is_eager_cpu,
    needs_plain_operations,
    uses_kernel,
    with_kernel,
)
from fgvc_layers.functional.layout import as_column, sample_groups, without_autocast, working_dtype

SIMILARITIES = ("cosine", "l2", "distance")

# No two tokens count as closer than this share of their root-mean-square distance from the mean.
L2_FLOOR = 1e-4
_L2_TILE = 640


def discrimination_scores(tokens: Tensor, similarity: str = "cosine") -> Tensor:
    """Score tokens (B, N, C) by `-sum_j Sim(i, j) / N`: (B, N), highest for the most distinct.

    The paper prints `1 / sum_j Sim(i, j)`. The order is the same while the sums are positive, and
    this form stays right when they are not. Scores are float32 (float64 for float64 tokens)
    whatever autocast says, and carry no gradient.

    Args:
        similarity: "cosine"; "l2", the inverse distance to every other token; or "distance", minus
            the squared distance, which picks nearly what "l2" picks in linear time.

    >>> discrimination_scores(torch.tensor([[[1.0, 0], [2, 0], [3, 0], [0, 1]]]))
    tensor([[-0.7500, -0.7500, -0.7500, -0.2500]])
    """
    check_tensor("tokens", tokens, "(B, N, C)")
    check_choice("similarity", similarity, SIMILARITIES)
    return score_tokens(tokens, similarity)


def score_tokens(tokens: Tensor, similarity: str) -> Tensor:
    return _scores(tokens.detach(), similarity)


def score_by(tokens: Tensor, similarity: str) -> Tensor:
    if similarity == "l2":
        # Rounding leaves up to about eight epsilons in |a|^2 + |b|^2 - 2ab. Taking that much off
        # the norms puts exact duplicates on the floor, rather than somewhere near it.
        return l2_scores(tokens, L2_FLOOR, 1 - 8 * torch.finfo(working_dtype(tokens)).eps)
    return cosine_scores(tokens) if similarity == "cosine" else distance_scores(tokens)


def _is_hidden(tokens: Tensor, similarity: str) -> bool:
    # A compiler would spend minutes on L2's loop over tiles, and gain nothing.
    return uses_kernel(tokens) or (similarity == "l2" and not needs_plain_operations())


def _fake_scores(tokens: Tensor, _: str) -> Tensor:
    return tokens.new_empty(tokens.shape[:2], dtype=working_dtype(tokens))


_scores = as_operator("scores", score_by, _fake_scores, hides=_is_hidden)


def _fits_registers(tokens: Tensor, *_: float) -> bool:
    """The kernels hold whole tokens there."""
    return tokens.shape[2] <= 8192


def _per_group(score: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """Apply `score` to groups of samples at full precision."""
    dtype = working_dtype(tokens)
    with without_autocast(tokens):
        scores = [score(x if x.dtype == dtype else x.to(dtype)) for (x,) in sample_groups(tokens)]
    return scores[0].contiguous() if len(scores) == 1 else torch.cat(scores)


def _centred(tokens: Tensor, in_place: bool) -> Tensor:
    mean = tokens.mean(1, keepdim=True)
    return tokens.sub_(mean) if in_place else tokens - mean


def _squared_norms(tokens: Tensor, in_place: bool = False) -> Tensor:
    # On a CPU, `vector_norm` is vectorised along adjacent elements only.
    if tokens.stride(2) == 1:
        norms = torch.linalg.vector_norm(tokens, dim=2)
        return norms.mul_(norms)
    return (tokens.mul_(tokens) if in_place else tokens * tokens).sum(2)


def _dots_with_weighted_sum(tokens: Tensor, weights: Tensor) -> Tensor:
    """Each token's dot product with the sum of its sample's tokens under `weights` (B, N)."""
    batch, count, channels = tokens.shape
    # A CPU gives each product of a batch one thread, so a lone sample is cut into parts.
    parts = math.gcd(count, 8) if batch == 1 and tokens.stride(2) == 1 and is_eager_cpu(tokens) else 1
    if parts == 1:
        return weights.unsqueeze(1).bmm(tokens).bmm(tokens.mT).squeeze(1)
    tokens = tokens.view(parts, count // parts, channels)
    total = weights.view(parts, 1, count // parts).bmm(tokens).sum(0)
    return total.expand(parts, 1, channels).bmm(tokens.mT).view(1, count)


@with_kernel("similarity", _fits_registers)
def cosine_scores(tokens: Tensor) -> Tensor:
    def score(group: Tensor) -> Tensor:
        # For unit tokens u, sum_j cos(i, j) = u_i . sum_j u_j.
        squares = _squared_norms(group)
        # 0 for a zero token; and NaN for a norm that overflowed, which 1 / x would pass off as one.
        inverse_norms = squares.sqrt().div_(squares.clamp(min=torch.finfo(squares.dtype).tiny))
        return _dots_with_weighted_sum(group, inverse_norms).mul_(inverse_norms)

    return _per_group(score, tokens).div_(-tokens.shape[1])


@with_kernel("similarity", _fits_registers)
def distance_scores(tokens: Tensor) -> Tensor:
    is_copied = tokens.dtype != working_dtype(tokens)
    to_mean = _per_group(lambda group: _squared_norms(_centred(group, is_copied), in_place=True), tokens)
    return to_mean.add_(to_mean.mean(1, keepdim=True))


@with_kernel("pairs", _fits_registers)
def l2_scores(tokens: Tensor, floor: float, norm_scale: float) -> Tensor:
    clamp = Tensor.clamp if needs_plain_operations() else Tensor.clamp_  # `vmap` has no rule for the faster
    count, side = tokens.shape[1], _tile_side(*tokens.shape[1:])
    convolves = is_eager_cpu(tokens) and 2 * side > _L2_TILE  # a small product does not repay the set-up
    subtract_products = _subtract_by_convolution if convolves else _subtract_by_matmul
    norm_scale = norm_scale**2 if convolves else norm_scale  # its one long sum rounds twice as far

    def score(group: Tensor) -> Tensor:
        group = _centred(group, in_place=False)  # or |a|^2 + |b|^2 - 2ab cancels
        group = group.contiguous() if convolves else group
        squares = _squared_norms(group)
        least = (squares.mean(1) * floor**2).clamp(min=1e-30)[:, None, None]
        spans = [slice(start, start + side) for start in range(0, max(count, 1), side)]
        norms = squares * norm_scale
        sums = [torch.zeros_like(norms[:, span]) for span in spans]
        # Distance is symmetric, so each pair of tiles serves both its rows and its columns.
        for (i, rows), (j, columns) in combinations_with_replacement(enumerate(spans), 2):
            pairs = norms[:, rows, None] + norms[:, None, columns]
            pairs = clamp(subtract_products(pairs, group[:, rows], group[:, columns]), min=least).rsqrt_()
            if i == j:
                pairs = _without_diagonal(pairs)
            else:
                sums[j] += pairs.sum(1)
            sums[i] += pairs.sum(2)
        return torch.cat(sums, dim=1) / -count

    return _per_group(score, tokens)


def _tile_side(count: int, channels: int) -> int:
    if 128 <= count <= _L2_TILE // 2 and channels >= 256:  # two tiles spare a quarter of a long product
        return math.ceil(count / 2)
    return math.ceil(count / math.ceil(count / _L2_TILE)) if count else 1


def _subtract_by_matmul(pairs: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`pairs - 2 * first @ second.mT`, in place where that is allowed."""
    baddbmm = Tensor.baddbmm if needs_plain_operations() else Tensor.baddbmm_
    return baddbmm(pairs, first, second.mT, alpha=-2)


def _subtract_by_convolution(pairs: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """On an AMD CPU, a 1 x 1 convolution takes half of the time of the BLAS library's product."""
    for target, a, b in zip(pairs, first, second, strict=True):
        target.sub_(F.conv2d(as_column(a[None]), b[:, :, None, None])[0, :, :, 0].T, alpha=2)
    return pairs


def _without_diagonal(pairs: Tensor) -> Tensor:
    if needs_plain_operations():
        return pairs * (1 - torch.eye(pairs.shape[1], device=pairs.device))
    pairs.diagonal(dim1=1, dim2=2).mul_(0)  # not `zero_`: a lone token's NaN must show
    return pairs

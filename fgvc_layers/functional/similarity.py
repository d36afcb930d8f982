"""FFA's scores: how unlike the rest each token is, without the N x N matrix."""

from collections.abc import Callable
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from fgvc_layers.functional.checks import check_choice, check_tensor
from fgvc_layers.functional.dispatch import as_operator, needs_plain_operations, uses_kernel, with_kernel
from fgvc_layers.functional.layout import sample_groups, without_autocast, working_dtype

SIMILARITIES = ("cosine", "l2", "distance")

# No two tokens count as closer than this share of their root-mean-square distance from the mean.
L2_FLOOR = 1e-4
_L2_TILE = 384
_MOST_CHANNELS = 8192  # the kernels hold whole tokens in registers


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
    # A compiler would spend minutes on L2's loop over tiles, and gain nothing.
    hides_loop = similarity == "l2" and torch.compiler.is_compiling() and not needs_plain_operations()
    return (_score_operator if hides_loop or uses_kernel(tokens) else score_by)(tokens.detach(), similarity)


def score_by(tokens: Tensor, similarity: str) -> Tensor:
    if similarity == "l2":
        # Rounding leaves up to about eight epsilons in |a|^2 + |b|^2 - 2ab. Taking that much off
        # the norms puts exact duplicates on the floor, rather than somewhere near it.
        return l2_scores(tokens, L2_FLOOR, 1 - 8 * torch.finfo(working_dtype(tokens)).eps)
    return cosine_scores(tokens) if similarity == "cosine" else distance_scores(tokens)


_score_operator = as_operator(
    "scores", score_by, fake=lambda tokens, _: tokens.new_empty(tokens.shape[:2], dtype=working_dtype(tokens))
)


def _per_group(score: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    """Apply `score` to groups of samples at full precision."""
    with without_autocast(tokens):
        scores = [score(group.to(working_dtype(tokens))) for (group,) in sample_groups(tokens)]
    return scores[0].contiguous() if len(scores) == 1 else torch.cat(scores)


def _centred(tokens: Tensor) -> Tensor:
    return tokens - tokens.mean(1, keepdim=True)


def _squared_norms(tokens: Tensor) -> Tensor:
    # On a CPU, `vector_norm` is vectorised along adjacent elements only.
    if tokens.stride(2) == 1:
        return torch.linalg.vector_norm(tokens, dim=2).square()
    return (tokens * tokens).sum(2)


@with_kernel("similarity", _MOST_CHANNELS)
def cosine_scores(tokens: Tensor) -> Tensor:
    def score(group: Tensor) -> Tensor:
        # For unit tokens u, sum_j cos(i, j) = u_i . sum_j u_j.
        squares = _squared_norms(group).unsqueeze(1)
        # 0 for a zero token; and NaN for a norm that overflowed, which 1 / x would pass off as one.
        inverse_norms = squares.sqrt().div_(squares.clamp(min=torch.finfo(squares.dtype).tiny))
        return inverse_norms.bmm(group).bmm(group.mT).mul_(inverse_norms).squeeze(1).div_(-group.shape[1])

    return _per_group(score, tokens)


@with_kernel("similarity", _MOST_CHANNELS)
def distance_scores(tokens: Tensor) -> Tensor:
    to_mean = _per_group(lambda group: _squared_norms(_centred(group)), tokens)
    return to_mean + to_mean.mean(1, keepdim=True)


@with_kernel("pairs", _MOST_CHANNELS)
def l2_scores(tokens: Tensor, floor: float, norm_scale: float) -> Tensor:
    # `vmap` has no rules for the faster forms, which work in place.
    baddbmm, clamp = (
        (Tensor.baddbmm, Tensor.clamp) if needs_plain_operations() else (Tensor.baddbmm_, Tensor.clamp_)
    )

    def score(group: Tensor) -> Tensor:
        group = _centred(group)  # or |a|^2 + |b|^2 - 2ab cancels
        squares = _squared_norms(group)
        least = (squares.mean(1) * floor**2).clamp(min=1e-30)[:, None, None]
        # Slices, not `split`: onnxscript 0.6 exports a short last tile with the wrong shape.
        spans = [slice(start, start + _L2_TILE) for start in range(0, group.shape[1], _L2_TILE)] or [slice(0)]
        tiles, norms = [group[:, span] for span in spans], [squares[:, span] * norm_scale for span in spans]
        sums = [torch.zeros_like(tile_norms) for tile_norms in norms]
        # Distance is symmetric, so each pair of tiles serves both its rows and its columns.
        for i, j in combinations_with_replacement(range(len(tiles)), 2):
            pairs = norms[i][:, :, None] + norms[j][:, None]
            pairs = clamp(baddbmm(pairs, tiles[i], tiles[j].mT, alpha=-2), min=least).rsqrt_()
            if i == j:
                pairs.mul_(1 - torch.eye(pairs.shape[1], device=pairs.device))
            else:
                sums[j] += pairs.sum(1)
            sums[i] += pairs.sum(2)
        return torch.cat(sums, dim=1) / -group.shape[1]

    return _per_group(score, tokens)

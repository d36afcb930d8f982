"""FFA's selection: the k best-scored tokens."""

from inspect import unwrap
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fgvc_layers.functional.checks import check_choice, check_count, check_tensor
from fgvc_layers.functional.dispatch import as_operator, is_eager_cpu, uses_kernel, with_kernel
from fgvc_layers.functional.layout import working_dtype
from fgvc_layers.functional.similarity import SIMILARITIES, score_tokens

# Up to here one program takes a whole sample: the last stage of most networks, to 16 x 16.
_FEW_TOKENS, _FEW_KEPT, _FEW_ELEMENTS = 256, 128, 2**19


class Selection(NamedTuple):
    """The kept tokens (B, k, C), best first; their indices (B, k); and every token's score (B, N)."""

    tokens: Tensor
    indices: Tensor
    scores: Tensor


def select_tokens(tokens: Tensor, k: int, similarity: str = "cosine") -> Selection:
    """Keep the `k` tokens of (B, N, C) with the highest `discrimination_scores`.

    The kept tokens are exact copies and carry the gradient. Indices are distinct and in range
    whatever the values, and ties fall the same way on every call.

    >>> select_tokens(torch.tensor([[[1.0, 0], [2, 0], [0, 1], [3, 0]]]), k=1).indices
    tensor([[2]])
    """
    check_tensor("tokens", tokens, "(B, N, C)")
    check_choice("similarity", similarity, SIMILARITIES)
    return Selection(*keep_tokens(tokens, check_count("k", k), similarity, False))


def keep_tokens(tokens: Tensor, k: int, similarity: str, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`select_tokens` for options that have been checked. `mean` gives the kept tokens' mean: (B, C)."""
    if k > tokens.shape[1]:
        raise ValueError(
            f"k must not exceed the {tokens.shape[1]} tokens of an input {tuple(tokens.shape)} read as "
            f"(B, N, C), got k={k}; lower k, or use a larger image or an earlier stage"
        )
    if tokens.requires_grad and torch.is_grad_enabled() and _spreads_faster(tokens):
        return _Select.apply(tokens, k, similarity, mean)
    return _select(tokens, k, similarity, mean)


def _spreads_faster(tokens: Tensor) -> bool:
    """Autograd adds the gradient into place, which on a CPU is quick for whole rows only."""
    return uses_kernel(tokens) or (is_eager_cpu(tokens) and not tokens.is_contiguous())


def _has_few_tokens(tokens: Tensor, k: int, similarity: str, _mean: bool) -> bool:
    _, count, channels = tokens.shape
    return (
        similarity != "l2" and count <= _FEW_TOKENS and k <= _FEW_KEPT and count * channels <= _FEW_ELEMENTS
    )


@with_kernel("few_tokens", _has_few_tokens)
def score_and_keep(tokens: Tensor, k: int, similarity: str, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    scores = score_tokens(tokens, similarity)
    return *top_tokens(tokens, scores, k, mean), scores


@with_kernel("selection")
def top_tokens(tokens: Tensor, scores: Tensor, k: int, mean: bool) -> tuple[Tensor, Tensor]:
    indices = scores.topk(k).indices
    kept = _gather(tokens, indices)
    return (kept.mean(1) if mean else kept).contiguous(), indices


def _gather(tokens: Tensor, indices: Tensor) -> Tensor:
    batch, count, channels = tokens.shape
    if not is_eager_cpu(tokens):
        return tokens.gather(1, indices.unsqueeze(2).expand(-1, -1, channels))
    # A CPU gathers element by element, and these two take a token at a time.
    if not tokens.is_contiguous():
        return tokens[_sample_numbers(tokens), indices]
    rows = indices if batch == 1 else indices.add(_sample_numbers(tokens), alpha=count)
    return F.embedding(rows, tokens.view(batch * count, channels))


def _sample_numbers(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], device=x.device).unsqueeze(1)


@with_kernel("selection")
def spread_tokens(grad: Tensor, indices: Tensor, count: int, channels_first: bool) -> Tensor:
    """The gradient of all `count` tokens, from that of the kept ones (B, k, C) or of their mean (B, C)."""
    if grad.ndim == 2:
        grad = (grad / indices.shape[1]).unsqueeze(1).expand(*indices.shape, -1)
    spread = _fake_spread(grad, indices, count, channels_first).zero_()
    return spread.index_put_((_sample_numbers(grad), indices), grad)


def _fake_select(tokens: Tensor, k: int, similarity: str, mean: bool) -> tuple[Tensor, Tensor, Tensor]:
    batch, count, channels = tokens.shape
    return (
        tokens.new_empty((batch, channels) if mean else (batch, k, channels)),
        tokens.new_empty(batch, k, dtype=torch.int64),
        tokens.new_empty(batch, count, dtype=working_dtype(tokens)),
    )


def _fake_spread(grad: Tensor, indices: Tensor, count: int, channels_first: bool) -> Tensor:
    batch, channels = grad.shape[0], grad.shape[-1]
    if channels_first:
        return grad.new_empty(batch, channels, count).mT
    return grad.new_empty(batch, count, channels)


_select = as_operator("select", score_and_keep, fake=_fake_select)
_spread = as_operator("select_backward", spread_tokens, fake=_fake_spread)


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, k: int, similarity: str, mean: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        kept, indices, scores = _select(tokens, k, similarity, mean)
        ctx.save_for_backward(indices)
        ctx.mark_non_differentiable(scores)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # or zeros are written for the indices and the scores
        ctx.count, ctx.channels_first = tokens.shape[1], tokens.stride(1) == 1
        return kept, indices, scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        # Only plain operations have the second derivative that may be coming.
        spread = unwrap(spread_tokens) if grad.requires_grad else _spread
        return spread(grad, ctx.saved_tensors[0], ctx.count, ctx.channels_first), None, None, None

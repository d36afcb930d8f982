"""FFA's selection: the k best-scored tokens."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fgvc_layers.functional.checks import check_choice, check_count, check_tensor
from fgvc_layers.functional.dispatch import is_exporting, operator, twin_of
from fgvc_layers.functional.layout import working_dtype
from fgvc_layers.functional.similarity import SIMILARITIES, score_by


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
    k = check_count("k", k)
    if k > tokens.shape[1]:
        raise ValueError(
            f"k must not exceed the {tokens.shape[1]} tokens of an input {tuple(tokens.shape)} read as "
            f"(B, N, C), got k={k}; lower k, or use a larger image or an earlier stage"
        )
    if is_exporting():
        return Selection(*_select(tokens, k, similarity))
    if tokens.requires_grad and torch.is_grad_enabled():
        return Selection(*_Select.apply(tokens, k, similarity))
    return Selection(*_select_operator(tokens, k, similarity))


def _select(tokens: Tensor, k: int, similarity: str) -> tuple[Tensor, Tensor, Tensor]:
    scores = score_by(tokens.detach() if tokens.requires_grad else tokens, similarity)
    return *top_tokens(tokens, scores, k), scores


@twin_of("selection")
def top_tokens(tokens: Tensor, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    indices = scores.topk(k).indices
    return tokens[_sample_numbers(tokens), indices].contiguous(), indices


def _sample_numbers(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], device=x.device)[:, None]


def _fake_select(tokens: Tensor, k: int, similarity: str) -> tuple[Tensor, Tensor, Tensor]:
    batch, count, channels = tokens.shape
    return (
        tokens.new_empty(batch, k, channels),
        tokens.new_empty(batch, k, dtype=torch.int64),
        tokens.new_empty(batch, count, dtype=working_dtype(tokens)),
    )


_select_operator = operator("select", fake=_fake_select)(_select)


class _Select(torch.autograd.Function):
    """Keeps only the indices for the backward pass, where `gather` would keep the whole input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tokens: Tensor, k: int, similarity: str) -> tuple[Tensor, Tensor, Tensor]:
        return _select_operator(tokens, k, similarity)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        ctx.save_for_backward(output[1])
        ctx.mark_non_differentiable(output[2])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # or zeros are written for the indices and the scores
        ctx.count, ctx.channels_first = inputs[0].shape[1], inputs[0].stride(1) == 1

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        (indices,) = ctx.saved_tensors
        batch, _k, channels = grad.shape
        # Laid out as the input was, so that the layer before need not copy it.
        if ctx.channels_first:
            spread = grad.new_zeros(batch, channels, ctx.count).mT
        else:
            spread = grad.new_zeros(batch, ctx.count, channels)
        if grad.is_cpu:  # there this copies whole rows; on a GPU it is one more launch
            return spread.index_put_((_sample_numbers(grad), indices), grad), None, None
        return spread.scatter_(1, indices[:, :, None].expand_as(grad), grad), None, None


# `apply` asks for this at every call, and working it out takes longer than the kernels do.
_Select.forward.__signature__ = inspect.signature(_Select.forward)  # type: ignore[attr-defined]

"""TransIFC's loss."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fgvc_layers.layers.checks import check_choice, check_tensor, list_settings
from fgvc_layers.layers.layout import working_dtype


class MAPLoss(nn.Module):
    """Half the squared distance from softmax(logits) to the target, plus `eta` times the squared weights.

    Takes logits (B, num_classes), and class indices (B,) or soft targets (B, num_classes).
    Computes in float32 at least.

    Args:
        eta: The weight of the parameters' summed squares. Above 0, pass `parameters` to each call.
        reduction: "mean", "sum" or "none", over the batch.
        softmax: The paper does not say whether its prediction is a softmax; False takes raw logits.

    >>> MAPLoss()(torch.zeros(1, 2), torch.tensor([0]))
    tensor(0.2500)
    """

    def __init__(self, eta: float = 0.0, reduction: str = "mean", softmax: bool = True) -> None:
        super().__init__()
        if not eta >= 0:
            raise ValueError(f"eta must be at least 0, got {eta}")
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.eta, self.reduction, self.softmax = eta, reduction, softmax

    def forward(self, logits: Tensor, target: Tensor, parameters: Iterable[Tensor] | None = None) -> Tensor:
        check_tensor("logits", logits, "(B, num_classes)")
        check_tensor("target", target, "(B)", "(B, num_classes)", floating=False)
        dtype = working_dtype(logits)
        prediction = logits.softmax(1, dtype) if self.softmax else logits.to(dtype)
        losses = 0.5 * (prediction - _dense(target, prediction)).square().sum(1)
        loss = losses if self.reduction == "none" else getattr(losses, self.reduction)()
        if self.eta == 0:
            return loss
        weights = [] if parameters is None else list(parameters)
        if not weights:
            raise ValueError(f"eta={self.eta} needs parameters, got none; pass model.parameters() each time")
        return loss + self.eta * sum(weight.to(working_dtype(weight)).square().sum() for weight in weights)

    extra_repr = list_settings


def _dense(target: Tensor, like: Tensor) -> Tensor:
    if (shape := target.shape) == like.shape:
        return target.to(like.dtype)
    if shape != like.shape[:1]:
        raise ValueError(f"target must have shape ({len(like)},) or {tuple(like.shape)}, got {tuple(shape)}")
    if target.is_floating_point():
        raise TypeError(f"class indices must be integers, got {target.dtype}; convert them with .long()")
    if target.is_cpu and not torch.compiler.is_compiling():
        outside = target[(target < 0) | (target.long() >= like.shape[1])]
        if len(outside):
            raise ValueError(f"class indices must be from 0 to {like.shape[1] - 1}, got {int(outside[0])}")
    return torch.zeros_like(like).scatter(1, target.long()[:, None], 1)

"""Updating the weights once for each of a batch's losses, with mixed precision and clipping."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from fgvc_layers.models.classifier import Criterion
from fgvc_layers.models.pmg import progressive_losses


def progressive_step(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    optimizer: Optimizer,
    *,
    schedule: str = "paper",
    iteration: int | None = None,
    backward: Callable[[Tensor], object] | None = None,
    criterion: Criterion = F.cross_entropy,
    jigsaw: bool = True,
    grids: Sequence[int] | str = "auto",
    autocast_dtype: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    max_grad_norm: float | None = None,
) -> list[Tensor]:
    """Train on one batch as PMG does, and return the detached loss of each update made.

    Each stage head's loss has weight 1, and the concat head's weight 2. docs/training.md describes
    `backward` (for accelerate or Lightning), `criterion`, `autocast_dtype`, `scaler` and `max_grad_norm`.

    Args:
        model: Has `num_stages`, S, and gives head i's logits for `model(images, step=i)`, the concat
            head's for i = S, and for "rotate" and "joint" all of them for `step="all"`. It may be
            compiled, or in DDP with `find_unused_parameters=True`.
        schedule: "paper" makes S + 1 updates: each stage head on its jigsaw, then the concat head
            on the intact images. "joint" makes one, of all heads on the intact images. "rotate"
            makes two: one stage head's, taking turns by `iteration`, then the joint one.
            "auto" is "rotate" if `grids` are given, and otherwise "joint".
        jigsaw: False shows every head the intact images.
        grids: Each stage head's jigsaw, shallow to deep; 1 leaves the image intact. "auto" is 2^(S - i).

    >>> from fgvc_layers import pmg
    >>> model = pmg("resnet18", 10, pretrained_backbone=False, img_size=32)
    >>> optimizer = torch.optim.SGD(model.parameter_groups(2e-4, 2e-3), momentum=0.9)
    >>> len(progressive_step(model, torch.randn(4, 3, 32, 32), torch.arange(4), optimizer))
    4
    """
    staged: Any = next((module for module in model.modules() if hasattr(module, "num_stages")), None)
    if staged is None:
        raise TypeError(f"model must have num_stages and take step=, as PMG does, got {type(model).__name__}")
    check_batch(staged, images)
    options = {"schedule": schedule, "iteration": iteration, "jigsaw": jigsaw, "grids": grids}
    losses = progressive_losses(model, staged.num_stages, images, labels, criterion, **options)
    return Update(optimizer, backward, autocast_dtype, scaler, max_grad_norm)(losses, images.device)


def autocast_to(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[object]:
    """Autocast to `dtype`; with None, leave any autocast of the caller's as it is."""
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def check_batch(model: object, images: Tensor) -> None:
    if len(images) < (fewest := getattr(model, "min_batch_size", 1)):
        raise ValueError(f"a batch must have at least {fewest} images, got {len(images)}; use drop_last=True")


@dataclass
class Update:
    """A backward pass and an optimiser step for each of a batch's losses."""

    optimizer: Optimizer
    backward: Callable[[Tensor], object] | None = None
    autocast_dtype: torch.dtype | None = None
    scaler: torch.amp.GradScaler | None = None
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, or None, got {self.max_grad_norm}")

    def __call__(self, losses: Iterator[Tensor], device: torch.device) -> list[Tensor]:
        """Compute each loss after the update for the one before, and return them all detached."""
        done: list[Tensor] = []
        while True:
            with autocast_to(self.autocast_dtype, device):
                loss = next(losses, None)
            if loss is None:
                return done
            self._descend(loss)
            done.append(loss.detach())

    def _descend(self, loss: Tensor) -> None:
        # None, not zero: momentum and weight decay would go on moving heads that this update skips.
        self.optimizer.zero_grad(set_to_none=True)
        scaler = self.scaler or torch.amp.GradScaler(enabled=False)
        (self.backward or Tensor.backward)(scaler.scale(loss))
        if self.max_grad_norm is not None:
            scaler.unscale_(self.optimizer)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        _start_momentum(self.optimizer)
        scaler.step(self.optimizer)
        scaler.update()
        # An autocast block around the caller would reuse its casts of the old weights.
        torch.clear_autocast_cache()


def _start_momentum(optimizer: Optimizer) -> None:
    """Fused SGD fails when only some parameters have a momentum buffer, as after one head's update."""
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum"):
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

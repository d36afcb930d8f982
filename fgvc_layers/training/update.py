"""Updating the weights, with mixed precision and clipping."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def autocast_to(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[object]:
    """Autocast to `dtype`; with None, leave any autocast of the caller's as it is."""
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


def check_batch(model: object, images: Tensor) -> None:
    if len(images) < (fewest := getattr(model, "min_batch_size", 1)):
        raise ValueError(
            f"{type(model).__name__} needs {fewest} images a batch or more, got {len(images)}; "
            "use drop_last=True"
        )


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
        """Each loss is computed only once the one before has moved the weights. Returns them detached."""
        done: list[Tensor] = []
        while True:
            with autocast_to(self.autocast_dtype, device):
                loss = next(losses, None)
            if loss is None:
                return done
            self._descend(loss)
            done.append(loss.detach())

    def _descend(self, loss: Tensor) -> None:
        # None, not zero: momentum and weight decay would go on moving the heads that sit an update out.
        self.optimizer.zero_grad(set_to_none=True)
        scaled = loss if self.scaler is None else self.scaler.scale(loss)
        (self.backward or Tensor.backward)(scaled)
        if self.max_grad_norm is not None:
            if self.scaler is not None:
                self.scaler.unscale_(self.optimizer)
            parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
        _start_momentum(self.optimizer)
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        # An autocast block around the caller would keep serving the weights from before this step.
        torch.clear_autocast_cache()


def _start_momentum(optimizer: Optimizer) -> None:
    """Fused SGD fails when only some parameters have a momentum buffer, as after one head's update."""
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum"):
            for parameter in group["params"]:
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

"""Progressive training of one batch, for any module with a head on each stage."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from fgvc_layers.models.classifier import Criterion
from fgvc_layers.models.progressive import progressive_losses
from fgvc_layers.training.update import Update, check_batch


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
    autocast_dtype: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    max_grad_norm: float | None = None,
) -> list[Tensor]:
    """Train on one batch as PMG does, and return the detached loss of each update made.

    Stage head i has weight 1 and a jigsaw of grid 2^(S - i); the concat head has weight 2.

    Args:
        model: Has `num_stages`, S, and gives head i's logits for `model(images, step=i)`, the concat
            head's for i = S, and for "rotate" and "joint" all of them for `step="all"`. Pass it as
            you hold it: bare, compiled, or in DDP with `find_unused_parameters=True`.
        schedule: "paper" makes S + 1 updates: each stage head on its jigsaw, then the concat head
            on the intact images. "joint" makes one, of all heads on the intact images. "rotate"
            makes two: one stage head's, taking turns by `iteration`, then the joint one.
        backward: Called in place of `loss.backward()`, for accelerate or Lightning.
        criterion: Called as `criterion(logits, labels)`.
        jigsaw: False shows every head the intact images.
        autocast_dtype: Mixed precision for each forward pass.
        scaler: Loss scaling, for float16.
        max_grad_norm: Clip each update's gradients to this norm.

    >>> from fgvc_layers import pmg
    >>> model = pmg("resnet18", 10, pretrained_backbone=False, img_size=32)
    >>> optimizer = torch.optim.SGD(model.parameter_groups(2e-4, 2e-3), momentum=0.9)
    >>> len(progressive_step(model, torch.randn(4, 3, 32, 32), torch.arange(4), optimizer))
    4
    """
    staged = next((module for module in model.modules() if hasattr(module, "num_stages")), None)
    if staged is None:
        raise TypeError(f"model must have num_stages and take step=, as PMG does, got {type(model).__name__}")
    check_batch(staged, images)
    options: dict[str, Any] = {"schedule": schedule, "iteration": iteration, "jigsaw": jigsaw}
    losses = progressive_losses(model, cast(int, staged.num_stages), images, labels, criterion, **options)
    return Update(optimizer, backward, autocast_dtype, scaler, max_grad_norm)(losses, images.device)

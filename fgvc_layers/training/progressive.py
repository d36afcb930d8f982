"""PMG's progressive training of one batch."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from fgvc_layers.functional.checks import check_choice, check_count
from fgvc_layers.layers import JigsawShuffle
from fgvc_layers.models import PMG
from fgvc_layers.training.update import Update

SCHEDULES = ("paper", "rotate", "joint")
_CONCAT_WEIGHT = 2

Criterion = Callable[[Tensor, Tensor], Tensor]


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
    """Train a PMG model on one batch, and return the detached loss of each update made.

    Stage head i has weight 1 and a jigsaw of grid 2^(S - i); the concat head has weight 2.

    Args:
        model: As you hold it: bare, compiled, or in DDP with `find_unused_parameters=True`.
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
    check_choice("schedule", schedule, SCHEDULES)
    num_stages = PMG.inside(model).num_stages
    if schedule == "rotate" and iteration is None:
        raise ValueError("schedule='rotate' needs iteration, got None; pass the number of batches so far")
    if len(images) < 2:
        raise ValueError(
            f"PMG's BatchNorm needs 2 images a batch or more, got {len(images)}; use drop_last=True"
        )
    update = Update(optimizer, backward, autocast_dtype, scaler, max_grad_norm)

    def stage_loss(stage: int) -> Tensor:
        shown = JigsawShuffle(2 ** (num_stages - stage))(images) if jigsaw else images
        return criterion(model(shown, step=stage), labels)

    def concat_loss() -> Tensor:
        return _CONCAT_WEIGHT * criterion(model(images, step=num_stages), labels)

    def joint_loss() -> Tensor:
        *stage_losses, concat = (criterion(logits, labels) for logits in model(images, step="all"))
        return sum(stage_losses) + _CONCAT_WEIGHT * concat

    if schedule == "paper":
        stages = list(range(num_stages))
    else:
        stages = [check_count("iteration", iteration, minimum=0) % num_stages] if schedule == "rotate" else []
    losses = [update(partial(stage_loss, stage), images.device) for stage in stages]
    return [*losses, update(concat_loss if schedule == "paper" else joint_loss, images.device)]

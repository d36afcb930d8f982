"""The losses of PMG's updates, for any module with a head on each stage."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from fgvc_layers.functional.checks import check_choice, check_count
from fgvc_layers.layers import JigsawShuffle
from fgvc_layers.models.classifier import Criterion

SCHEDULES = ("paper", "rotate", "joint")
_CONCAT_WEIGHT = 2


def progressive_losses(
    forward: Callable[..., Any],
    num_stages: int,
    images: Tensor,
    labels: Tensor,
    criterion: Criterion,
    *,
    schedule: str = "paper",
    iteration: int | None = None,
    jigsaw: bool = True,
) -> Iterator[Tensor]:
    """Yield each update's loss; `progressive_step` describes them."""
    check_choice("schedule", schedule, SCHEDULES)
    if schedule == "rotate" and iteration is None:
        raise ValueError("schedule='rotate' needs iteration, got None; pass the number of batches so far")
    if schedule == "paper":
        stages = list(range(num_stages))
    else:
        stages = [check_count("iteration", iteration, minimum=0) % num_stages] if schedule == "rotate" else []
    for stage in stages:
        shown = JigsawShuffle(2 ** (num_stages - stage))(images) if jigsaw else images
        yield criterion(forward(shown, step=stage), labels)
    if schedule == "paper":
        yield _CONCAT_WEIGHT * criterion(forward(images, step=num_stages), labels)
    else:
        *stage_losses, concat = (criterion(logits, labels) for logits in forward(images, step="all"))
        yield sum(stage_losses) + _CONCAT_WEIGHT * concat

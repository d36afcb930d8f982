"""Learning what a timm network offers by running it once, rather than by its name."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fgvc_layers.models.submodules import first_tensor


@dataclass(frozen=True)
class Tap:
    """One of the maps that `forward_intermediates` can return."""

    shape: torch.Size  # (C, H, W)
    parameters: frozenset[int]  # the ids of those that it depends on


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, then return each submodule to the mode it had."""
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for submodule, training in modes:
            submodule.train(training)


def blank_image(net: nn.Module, input_size: Sequence[int]) -> Tensor:
    return next(net.parameters(), torch.empty(0)).new_zeros(1, *input_size)


def find_taps(net: Any, image: Tensor) -> list[Tap]:
    if not hasattr(net, "forward_intermediates"):
        raise ValueError("this timm gives no access to its stages; name the submodules in stages=[...]")
    with evaluating(net), torch.enable_grad():
        maps = net.forward_intermediates(image, norm=True, intermediates_only=True)
    if not all(isinstance(stage, Tensor) and stage.ndim == 4 for stage in maps):
        raise ValueError("its stages are not single (B, C, H, W) maps")
    return [Tap(x.shape[1:], parameters_behind(x)) for x in maps]


def find_producers(
    net: Any, image: Tensor, stage: int, channels: int, size: tuple[int, int]
) -> list[nn.Module]:
    """The modules that give a stage's shape on the way to it, the last first. timm's own list has gaps."""
    calls: Counter[nn.Module] = Counter()
    fitting = []

    def note(module: nn.Module, _: Any, output: Any) -> None:
        calls[module] += 1
        shape: tuple[int, ...] = getattr(first_tensor(output), "shape", ())[1:]
        is_tokens = len(shape) == 2 and shape[0] >= size[0] * size[1] and shape[1] == channels
        if is_tokens or shape in ((channels, *size), (*size, channels)):
            fitting.append(module)

    with ExitStack() as hooks, evaluating(net), torch.no_grad():
        for module in net.modules():
            hooks.enter_context(module.register_forward_hook(note))
        net.forward_intermediates(image, indices=[stage], stop_early=True, intermediates_only=True)
    return [module for module in reversed(fitting) if calls[module] == 1]


def parameters_behind(output: Tensor) -> frozenset[int]:
    """The ids of the parameters in `output`'s autograd graph."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return frozenset(id(node.variable) for node in seen if hasattr(node, "variable"))


def choose_stages(taps: Sequence[Tap], count: int | None) -> list[int]:
    """Pick the last `count` stages as the papers mean them, or up to four for None.

    A stage ends where the resolution is about to change. A network of one resolution, such as a
    ViT, is cut into equal runs of blocks instead: its last three blocks are nearly the same map.
    """
    # A tap that learns nothing beyond the one before, like VGG's last max pool, is no stage.
    learning = [i for i, tap in enumerate(taps) if i == 0 or tap.parameters - taps[i - 1].parameters]
    learning = learning if taps[-1].parameters else list(range(len(taps)))  # a frozen network shows none
    ends = sorted({taps[i].shape[1:]: i for i in learning}.values())
    if len(ends) >= (count or 3):
        return ends[-(count or 4) :]
    if count is not None and count > len(learning):
        raise ValueError(f"it has {len(learning)} stages, and {count} were asked for")
    runs = min(max(count or 4, 4), len(learning))
    return [learning[len(learning) * (run + 1) // runs - 1] for run in range(runs)][-(count or runs) :]

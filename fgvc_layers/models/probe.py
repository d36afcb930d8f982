"""Running a network to see what it does, and leaving it as it was."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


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


@contextmanager
def recording(
    layers: Iterable[nn.Module], keep: Callable[..., Any] = lambda layer, inputs, output: first_tensor(output)
) -> Iterator[dict[nn.Module, list[Any]]]:
    """Collect what `keep` takes from each call of each layer, in the order in which they first finish."""
    calls: dict[nn.Module, list[Any]] = {}
    wanted, thread = dict.fromkeys(layers), threading.get_ident()

    def hook(layer: nn.Module, inputs: Any, output: Any) -> None:
        if layer in wanted and threading.get_ident() == thread:  # not a replica's call, or another thread's
            calls.setdefault(layer, []).append(keep(layer, inputs, output))

    with ExitStack() as hooks:
        for layer in wanted:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield calls


def first_tensor(output: Any) -> Tensor:
    """Blocks often return a tuple or a record, whose first entry is the hidden state."""
    while isinstance(output, (Mapping, tuple, list)) and output:
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output


def blank_image(net: nn.Module, input_size: Sequence[int]) -> Tensor:
    return next(net.parameters(), torch.empty(0)).new_zeros(1, *input_size)


def parameters_behind(output: Tensor) -> frozenset[int]:
    """The ids of the parameters in `output`'s autograd graph."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return frozenset(id(node.variable) for node in seen if hasattr(node, "variable"))

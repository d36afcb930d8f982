"""Launching a kernel cheaply. On small inputs the host's time is all of the time."""

from functools import lru_cache
from typing import Any

from torch import Tensor


def launch(kernel: Any, programs: int, tensors: tuple[Tensor, ...], *numbers: Any, **constants: Any) -> None:
    """Run `kernel(*tensors, *numbers, **constants)` on a one-dimensional grid.

    CUDA allows the other axes 65,535 programs only. Triton works out at every call which compiled
    variant the arguments need; here a call like an earlier one goes straight to that variant.
    """
    kinds = [(tensor.dtype, tensor.get_device(), tensor.data_ptr() % 16) for tensor in tensors]
    known = _slot(kernel.fn, programs, *kinds, *numbers, *constants.values())
    if known:
        run, rest = known[0]
        run(*tensors, *rest)
    # The interpreter compiles nothing.
    elif compiled := kernel[(programs,)](*tensors, *numbers, **constants):
        named = (constants[name] for name in kernel.arg_names[len(tensors) + len(numbers) :])
        known.append((compiled[(programs, 1, 1)], (*numbers, *named)))


@lru_cache(maxsize=1024, typed=True)
def _slot(*_: Any) -> list[Any]:
    return []

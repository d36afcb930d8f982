"""The one place that chooses between a Triton kernel and its PyTorch form."""

import importlib
import importlib.util
import os
import shutil
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

NO_KERNELS_VARIABLE = "FGVC_LAYERS_NO_KERNELS"
# Where the plain BatchNorm and pool take an H100 as long as launching the fused form takes its host.
LAUNCH_BOUND_ELEMENTS = 24 * 2**20


# The decorator has `torch.compile` call this instead of tracing it. Traced, torch 2.11's
# `is_exporting` is True for any compilation.
@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether the graph being traced must run without this package, and so without its operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def needs_plain_operations() -> bool:
    """Exporters, `torch.func` and forward-mode gradients know PyTorch's own operations, and not ours."""
    return is_exporting() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@cache
def runs_triton(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        # Triton builds its launchers with one of these.
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    )


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return runs_triton(device) and os.environ.get(NO_KERNELS_VARIABLE, "0") in ("", "0")


def uses_kernel(x: Tensor) -> bool:
    return (
        _has_kernels(x.device)
        and not needs_plain_operations()
        and x.dtype != torch.float64  # the kernels compute in float32
        and x.numel() > 0
    )


def is_bound_by_launches(x: Tensor) -> bool:
    """Whether an eager GPU would finish a few passes over `x` before Python had launched our kernels."""
    return x.is_cuda and not torch.compiler.is_compiling() and x.numel() < LAUNCH_BOUND_ELEMENTS


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `x` has values that Python can read for free, and no compiler will fuse passes over it."""
    return x.is_cpu and not torch.compiler.is_compiling() and not needs_plain_operations()


@cache
def _kernels(module: str) -> ModuleType:
    return importlib.import_module(f"fgvc_layers.kernels.{module}")


def with_kernel(module: str, takes: Callable[..., bool] = lambda *_: True) -> Callable[[Function], Function]:
    """Run the launcher of the same name in `kernels.<module>` instead, where the first argument allows it.

    `torch.compile` cannot trace a launcher, so call it through `as_operator`.

    Args:
        takes: Whether the kernel serves these arguments.
    """

    def decorate(pytorch_form: Function) -> Function:
        @wraps(pytorch_form)
        def run(x: Tensor, *args: Any) -> Any:
            if not uses_kernel(x) or not takes(x, *args):
                return pytorch_form(x, *args)
            with torch.cuda.device_of(x):  # Triton launches on the current device
                return getattr(_kernels(module), pytorch_form.__name__)(x, *args)

        return cast(Function, run)

    return decorate


def as_operator(
    name: str,
    function: Function,
    fake: Callable[..., Any],
    hides: Callable[..., bool] = lambda x, *_: uses_kernel(x),
) -> Function:
    """`function`, which a tracer sees as the one operator `fgvc_layers::name` wherever `hides` holds.

    The operator has no gradient: callers pass detached tensors, or sit in an `autograd.Function`.

    Args:
        fake: Gives the output's shapes.
    """
    qualified = f"fgvc_layers::{name}"
    torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(qualified, "CompositeExplicitAutograd", function)
    torch.library.register_fake(qualified, fake)
    operator = getattr(torch.ops.fgvc_layers, name).default

    def run(*args: Any) -> Any:
        # An eager call skips the dispatcher, which takes as long as a small kernel.
        return (operator if hides(*args) and _is_intercepted(args) else function)(*args)

    return cast(Function, run)


def _is_intercepted(args: tuple[Any, ...]) -> bool:
    """By a compiler, a dispatch mode, a subclass of Tensor, or a batch of gradients, which has no storage."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return not all(type(x) in (Tensor, nn.Parameter) and torch._C._has_storage(x) for x in tensors)

"""The one place that chooses between a Triton kernel and its PyTorch twin."""

import importlib
import importlib.util
import math
import os
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Twin = TypeVar("Twin", bound=Callable[..., Any])

NO_KERNELS_VARIABLE = "FGVC_LAYERS_NO_KERNELS"
# Where the plain BatchNorm and pool take an H100 as long as launching the fused form takes its host.
LAUNCH_BOUND_ELEMENTS = 24 * 2**20


@cache
def runs_triton(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
    )


def uses_kernel(x: Tensor) -> bool:
    return (
        runs_triton(x.device)
        and x.dtype != torch.float64  # the kernels compute in float32
        and x.numel() > 0
        and os.environ.get(NO_KERNELS_VARIABLE, "0") in ("", "0")
    )


def is_bound_by_launches(x: Tensor) -> bool:
    """Whether an eager GPU would finish a few passes over `x` before Python had launched our kernels."""
    return x.is_cuda and not torch.compiler.is_compiling() and x.numel() < LAUNCH_BOUND_ELEMENTS


# Traced, torch 2.11's own function says True under `torch.compile` too; this way it is really called.
@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether the graph being traced must run without this package, and so without its operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


@torch.compiler.assume_constant_result
def has_exact_cpu_matmul() -> bool:
    """False once `set_float32_matmul_precision` lets a CPU round float32 products to fewer bits."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


@cache
def _kernels(module: str) -> ModuleType:
    return importlib.import_module(f"fgvc_layers.kernels.{module}")


def twin_of(kernel_module: str, widest: float = math.inf) -> Callable[[Twin], Twin]:
    """Run the function of the same name in `kernels.<kernel_module>` where the first argument allows it.

    Call the result from inside a custom operator: `torch.compile` then never traces the choice.

    Args:
        widest: The longest last axis that the kernel takes.
    """

    def decorate(twin: Twin) -> Twin:
        @wraps(twin)
        def run(x: Tensor, *args: Any) -> Any:
            if not uses_kernel(x) or x.shape[-1] > widest:
                return twin(x, *args)
            with torch.cuda.device_of(x):  # Triton launches on the current device
                return getattr(_kernels(kernel_module), twin.__name__)(x, *args)

        return cast(Twin, run)

    return decorate


def operator(name: str, fake: Callable[..., Any]) -> Callable[[Twin], Twin]:
    """Register a function as the operator `fgvc_layers::name`, whose output shapes `fake` gives.

    The operator has no gradient: callers pass detached tensors, or sit in an `autograd.Function`.
    `torch.library.custom_op` would add Python wrappers to every call.
    """

    def decorate(function: Twin) -> Twin:
        qualified = f"fgvc_layers::{name}"
        torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(qualified, "CompositeExplicitAutograd", function)
        torch.library.register_fake(qualified, fake)
        return cast(Twin, getattr(torch.ops.fgvc_layers, name).default)

    return decorate

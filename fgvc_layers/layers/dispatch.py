"""When a layer runs its Triton kernel, and when plain PyTorch."""

import importlib.util
import os
import warnings
from functools import cache

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual


def use_triton(x: Tensor, *others: Tensor) -> bool:
    """Whether a kernel can take `x`, and the `others` that also get a gradient."""
    return (
        _kernels_allowed(x.device)
        and x.dtype != torch.float64  # the kernels compute in float32
        and x.numel() > 0
        # A custom operator would silently drop a forward-mode gradient.
        and all(unpack_dual(tensor).tangent is None for tensor in (x, *others))
    )


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `x` is on the CPU, outside `torch.compile` and `torch.func`, so its values can be read."""
    return x.is_cpu and not torch.compiler.is_compiling() and not _in_torch_func()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether the graph being traced must run without this package, and so without its operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


@torch.compiler.assume_constant_result
def _kernels_allowed(device: torch.device) -> bool:
    is_off = os.environ.get("FGVC_LAYERS_NO_KERNELS", "0") not in ("", "0")
    return not is_off and triton_runs_on(device) and not is_exporting() and not _in_torch_func()


@cache
def triton_runs_on(device: torch.device) -> bool:
    """Launch an empty kernel once: Triton also needs a C compiler, Python's headers and libcuda."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        from fgvc_layers.kernels.tiling import OPTIONS, empty_kernel

        with torch.cuda.device(device):
            empty_kernel[(1,)](**OPTIONS)
    except Exception as error:  # each missing piece raises another kind
        warnings.warn(f"Triton cannot run here ({error!r}), so fgvc_layers uses PyTorch", stacklevel=1)
        return False
    return True


class _Probe(torch.autograd.Function):
    forward = staticmethod(lambda ctx: None)


def _in_torch_func() -> bool:
    """Whether `vmap`, `grad` or `jvp` is running: each refuses a Function that has no `setup_context`."""
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False

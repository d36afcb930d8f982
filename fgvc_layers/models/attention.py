"""Choosing between timm's fused and plain attention, where its own choice is the slower."""

from typing import Any

import torch
from timm.layers import Attention, use_fused_attn
from timm.models.swin_transformer import WindowAttention
from torch import nn

from fgvc_layers.functional.dispatch import is_exporting

# With more patches, plain attention's matrices outgrow a CPU's cache.
_MOST_PATCHES_UNFUSED = 400


def choose_attention(net: nn.Module) -> None:
    """Set each attention layer for the device that it is on. `TIMM_FUSED_ATTN=0` keeps all of them plain."""
    if not use_fused_attn():
        return
    patches = getattr(getattr(net, "patch_embed", None), "num_patches", None)
    is_short = isinstance(patches, int) and patches <= _MOST_PATCHES_UNFUSED
    for module in net.modules():
        fused: Any
        if isinstance(module, WindowAttention):
            fused = False if module.relative_position_bias_table.is_cpu else _TrueUnlessExporting()
        elif isinstance(module, Attention) and is_short:
            fused = _TrueUnlessBf16() if _fuses_bf16_slowly(next(module.parameters())) else True
        else:
            continue
        module.fused_attn = fused  # type: ignore[misc]


def _fuses_bf16_slowly(weight: torch.Tensor) -> bool:
    """A CPU's fused attention has fast bf16 products with AMX only, and `matmul` with AVX-512 too."""
    features = torch.cpu.get_capabilities()
    return weight.is_cpu and bool(features.get("avx512_bf16")) and not features.get("amx_bf16")


class _TrueUnlessExporting:
    """ONNX's exporter fails on fused attention with a learned bias."""

    def __bool__(self) -> bool:
        return not is_exporting()


class _TrueUnlessBf16:
    def __bool__(self) -> bool:
        return not (torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16)

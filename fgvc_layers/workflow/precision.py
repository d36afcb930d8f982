"""The mixed precision and the attention that are fastest on a device."""

import re

import torch
from timm.layers import Attention, use_fused_attn
from timm.models.swin_transformer import WindowAttention

from fgvc_layers.layers.checks import check_choice

AUTOCAST_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_PATCHES_UNFUSED = 400  # with more, the attention matrices outgrow a CPU's cache


def has_fast_bf16(device: torch.device) -> bool:
    """Where bfloat16 is only emulated, it is slower than float32."""
    if device.type == "cuda" and torch.version.hip:  # torch says yes for every AMD card
        return not re.match("gfx(8|90[0-79c]|10)", torch.cuda.get_device_properties(device).gcnArchName)
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def resolve_precision(precision: str, device: torch.device) -> str:
    check_choice("precision", precision, ("auto", *AUTOCAST_DTYPES))
    if precision != "auto":
        return precision
    return "bf16" if has_fast_bf16(device) else "fp16" if device.type == "cuda" else "no"


def prediction_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    """As for training, but "auto" never takes float16, where no scaler would catch an overflow."""
    dtype = AUTOCAST_DTYPES[resolve_precision(precision, device)]
    return None if precision == "auto" and dtype == torch.float16 else dtype


def choose_attention(net: torch.nn.Module, dtype: torch.dtype | None) -> None:
    """Set the attention of a network that a command built, where timm's choice is the slower."""
    is_cpu = next(net.parameters()).is_cpu
    patches = getattr(getattr(net, "patch_embed", None), "num_patches", None) or 2 * _MOST_PATCHES_UNFUSED
    # A CPU's fused attention has fast bf16 products with AMX only.
    unfused = is_cpu and dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("amx_bf16")
    for module in net.modules() if use_fused_attn() else ():
        if isinstance(module, WindowAttention) and not is_cpu:
            module.fused_attn = True  # type: ignore[misc]
        elif isinstance(module, Attention) and unfused and patches <= _MOST_PATCHES_UNFUSED:
            module.fused_attn = False  # type: ignore[misc]

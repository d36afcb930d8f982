"""Which mixed precision a device trains and predicts in."""

import torch

from fgvc_layers.functional.checks import check_choice

AUTOCAST_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_fast_bf16(device: torch.device) -> bool:
    """Where bfloat16 is only emulated, it is slower than float32."""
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

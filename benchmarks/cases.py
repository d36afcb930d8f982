"""The inputs that layers are timed on. A GPU takes large ones too."""

import math
from functools import cache, lru_cache
from importlib.metadata import version
from typing import NamedTuple

import torch

from fgvc_layers.workflow.precision import has_fast_bf16

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HALF = torch.bfloat16 if has_fast_bf16(DEVICE) else None

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "uint8": torch.uint8}
_CACHE_BYTES = (200 if ON_GPU else 64) * 2**20


class Case(NamedTuple):
    batch: int
    channels: int
    side: int
    dtype: str
    layout: str  # the order in memory
    quick: bool = False  # whether `benchmarks/run` times it

    def __str__(self):
        return f"{self.batch}x{self.channels}x{self.side}x{self.side}-{self.dtype}-{self.layout}"

    def inputs(self, requires_grad=False):
        """Maps (B, C, H, W), enough of them that a rotation overflows the cache."""
        return [x.detach().requires_grad_(requires_grad) for x in _maps(self)]


@lru_cache(maxsize=3)  # the rows of a table share their inputs, and HSFA takes three stages
def _maps(case):
    shape, dtype = (case.batch, case.channels, case.side, case.side), _DTYPES[case.dtype]
    memory_format = torch.channels_last if case.layout == "NHWC" else torch.contiguous_format
    first = torch.empty(shape, device=DEVICE, dtype=dtype, memory_format=memory_format)
    first = first.random_() if dtype == torch.uint8 else first.normal_()
    copies = min(math.ceil(_CACHE_BYTES / first.nbytes), 64)
    return [first, *(first.clone() for _ in range(copies - 1))]


@cache
def describe_machine():
    cpu = None if ON_GPU else f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    versions = (f"{name} {version(name)}" for name in ("torch", *["triton"] * ON_GPU, "timm"))
    return f"{torch.cuda.get_device_name() if ON_GPU else cpu}; {', '.join(versions)}"


QUICK = True


def _cases(everywhere, on_gpu):
    return [Case(*case) for case in everywhere + (on_gpu if ON_GPU else [])]


# Swin-B's four stages at 448 px, a ViT-B's 1,369 tokens, and an odd size.
FFA = _cases(
    [
        (16, 1024, 14, "fp32", "NHWC"),
        (16, 1024, 14, "bf16", "NCHW", QUICK),
        (16, 512, 28, "fp32", "NCHW"),
        (1, 256, 56, "fp32", "NHWC"),
        (1, 128, 112, "fp32", "NHWC"),
        (1, 768, 37, "bf16", "NHWC"),
        (3, 97, 23, "fp32", "NHWC"),
    ],
    on_gpu=[
        (16, 1024, 14, "bf16", "NHWC"),
        (64, 1024, 14, "bf16", "NCHW"),
        (64, 512, 28, "bf16", "NHWC"),
        (64, 256, 56, "bf16", "NCHW", QUICK),
        (16, 128, 112, "bf16", "NHWC"),
        (64, 768, 37, "fp32", "NHWC"),
    ],
)
JIGSAW = _cases(
    [
        (16, 3, 448, "fp32", "NCHW", QUICK),
        (64, 3, 448, "uint8", "NCHW", QUICK),
        (16, 3, 448, "fp32", "NHWC"),
        (1, 3, 224, "fp32", "NCHW"),
        (16, 3, 299, "fp32", "NCHW"),
    ],
    on_gpu=[(64, 3, 448, "fp32", "NCHW"), (64, 3, 448, "bf16", "NHWC"), (64, 3, 448, "uint8", "NHWC")],
)
# The maps that PMG's three heads pool at 448 px.
HEAD = _cases(
    [
        (16, 1024, 56, "fp32", "NHWC"),
        (16, 1024, 28, "fp32", "NCHW"),
        (16, 1024, 14, "fp32", "NHWC", QUICK),
        (64, 1024, 14, "bf16", "NHWC"),
        (1, 1024, 56, "fp32", "NCHW"),
    ],
    on_gpu=[(16, 1024, 56, "bf16", "NHWC", QUICK), (16, 1024, 56, "bf16", "NCHW")],
)
# Swin-B's first stage; HSFA takes it with the next two.
HSFA = _cases(
    [(16, 128, 112, "fp32", "NCHW"), (16, 128, 112, "bf16", "NHWC"), (1, 128, 112, "fp32", "NHWC")],
    on_gpu=[(64, 128, 112, "bf16", "NHWC")],
)
# The last stages of DINOv2-S at 224 px, ResNet-50 at 448 px, and ConvNeXt-T at 224 px.
POOL = _cases(
    [(16, 384, 16, "bf16", "NHWC"), (16, 2048, 14, "fp32", "NCHW"), (1, 768, 7, "fp32", "NHWC")],
    on_gpu=[(64, 2048, 14, "bf16", "NHWC")],
)
CROP = _cases(
    [(16, 3, 448, "fp32", "NHWC"), (16, 3, 448, "fp32", "NCHW"), (1, 3, 448, "fp32", "NCHW")],
    on_gpu=[(64, 3, 448, "fp32", "NHWC")],
)

"""Compile every kernel for one GPU architecture, with no GPU: `python -m tests.kernels.compile_all 90`.

Prints each variant's name, its registers a thread, and the bytes that it spills.
The real launchers run against a stand-in driver, so Triton specialises each argument as it would on a GPU.
"""

import re
import subprocess
import sys
import tempfile
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from fgvc_layers.kernels.jigsaw import move_tiles
from fgvc_layers.kernels.norm_max import norm_relu_max, norm_relu_max_backward
from fgvc_layers.kernels.score_topk import score_topk
from fgvc_layers.kernels.tiling import OPTIONS, empty_kernel

# What a block may use on the smallest card of these architectures.
SHARED_MEMORY = 99 * 1024


class Driver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def registers_and_spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def select(tokens, k=30):
    for cosine in (True, False):
        score_topk(tokens, min(k, tokens.shape[1]), cosine)


def launch_everything(tokens):
    batch, count, channels = tokens.shape
    select(tokens)
    vector = torch.empty(channels)
    for given in (None, vector):
        pooled, *saved = norm_relu_max(tokens, vector, vector, given, given, 1e-5)
        norm_relu_max_backward(tokens, pooled, vector, pooled, *saved, 1e-5, given is None)
    grid = min(7, count, channels)
    permutation = torch.empty(batch, grid**2, dtype=torch.int64)
    move_tiles(tokens[:, None], permutation, grid, grid, 0, 0, count // grid, channels // grid)


def main(architecture):
    triton.runtime.driver.set_active(Driver(architecture))
    warnings.simplefilter("error", UserWarning)  # or every user with a GPU would see it
    launched = []
    CompiledKernel._init_handles = CompiledKernel.launch_metadata = lambda *_: None
    CompiledKernel.run = lambda kernel, *args: launched.append(kernel)

    empty_kernel[(1,)](**OPTIONS)
    launch_everything(torch.empty(16, 3136, 256, dtype=torch.bfloat16))
    launch_everything(torch.empty(3, 1000, 197).mT)
    # Triton turns an argument equal to 1 into a constant, which has none of a tensor's methods.
    launch_everything(torch.empty(1, 1, 1, dtype=torch.float16))
    for kernel in dict.fromkeys(launched):
        print(kernel.name, *registers_and_spilled_bytes(kernel))

    # The narrowest and the widest tokens ask for the most shared memory. They may spill, but must fit.
    select(torch.empty(2, 65, 1))
    select(torch.empty(2, 256, 1), k=256)
    select(torch.empty(2, 196, 8192))
    select(torch.empty(2, 8192, 196).mT)
    for kernel in launched:
        assert kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, kernel.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Compile every kernel for one GPU architecture, with no GPU: `python -m tests.kernels.compile_all 90`.

Prints each variant's name, its registers a thread, and the bytes that it spills.
The real launchers run against a stand-in driver, so Triton specialises each argument as it would on a GPU.
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from fgvc_layers.kernels import few_tokens, norm_pool, pairs, selection, similarity, tiles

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


def launch_everything(tokens):
    batch, count, channels = tokens.shape
    similarity.cosine_scores(tokens)
    similarity.distance_scores(tokens)
    pairs.l2_scores(tokens, 1e-4, 1.0)
    for mean in (False, True):
        kept, indices = selection.top_tokens(tokens, torch.empty(batch, count), min(30, count), mean)
        selection.spread_tokens(kept, indices, count, tokens.stride(1) == 1)
    vector = torch.empty(channels)
    for given in (None, vector):
        pooled, *saved, mean, variance = norm_pool.pool_then_normalise(
            tokens, vector, vector, given, given, 1e-5
        )
        norm_pool.spread_gradient(tokens, pooled, pooled, *saved, vector, mean, variance, 1e-5, given is None)
    tiles.ranks(torch.empty(batch, min(count, 64)))
    grid = min(7, count, channels)
    permutation = torch.empty(batch, grid**2, dtype=torch.int64)
    tiles.move_tiles(tokens[:, None], permutation, grid, grid, 0, 0, channels // grid)


def launch_few(tokens):
    for scorer, mean in (("cosine", False), ("distance", True)):
        few_tokens.score_and_keep(tokens, min(30, tokens.shape[1]), scorer, mean)


def main(architecture):
    triton.runtime.driver.set_active(Driver(architecture))
    launches = []

    def record(kernel, *args):
        assert kernel.metadata.shared <= SHARED_MEMORY, (kernel.name, kernel.metadata.shared)
        launches.append([kernel, *(arg.shape if torch.is_tensor(arg) else arg for arg in args)])

    CompiledKernel._init_handles = CompiledKernel.launch_metadata = lambda *_: None
    CompiledKernel.run = record
    inputs = [
        torch.empty(16, 3136, 256, dtype=torch.bfloat16),
        torch.empty(3, 1000, 197).mT,
        # Triton turns an argument equal to 1 into a constant, which has none of a tensor's methods.
        torch.empty(1, 1, 1, dtype=torch.float16),
    ]
    few = [torch.empty(16, 1024, 196, dtype=torch.bfloat16).mT, torch.empty(2, 255, 97), inputs[-1]]

    def launch_all():
        for tokens in inputs:
            launch_everything(tokens)
        for tokens in few:
            launch_few(tokens)

    launch_all()

    for kernel in dict.fromkeys(kernel for kernel, *_ in launches):
        print(kernel.name, *registers_and_spilled_bytes(kernel))

    # Remembered launches must hand the driver just what Triton's own did, and without its help.
    by_triton, launches, JITFunction.run = launches, [], None
    launch_all()
    assert launches == by_triton


if __name__ == "__main__":
    main(int(sys.argv[1]))

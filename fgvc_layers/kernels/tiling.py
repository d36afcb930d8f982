"""What the kernels share: tile shapes, and 64-bit addressing under any strides."""

import triton
import triton.language as tl

# Given to every launch. Triton warns unless told whether to fuse multiplications and additions.
OPTIONS = {"enable_fp_fusion": True}


def fit(size: int, most: int = 2**31) -> int:
    """The smallest power of two that covers `size`, up to `most`."""
    return min(triton.next_power_of_2(size), most)


@triton.jit
def empty_kernel():
    pass


@triton.jit
def split_program(blocks):
    """This program's sample, and its block within the sample."""
    program = tl.program_id(0).to(tl.int64)
    return program // blocks, program % blocks


@triton.jit
def span(start, BLOCK: tl.constexpr):
    return start + tl.arange(0, BLOCK).to(tl.int64)


@triton.jit
def load_tile(sample, n, c, count, channels, stride_n, stride_c):
    """Tokens `n` and channels `c` of one sample as float32, with zeros beyond its ends; and that mask."""
    inside = (n < count)[:, None] & (c < channels)[None, :]
    tile = tl.load(sample + n[:, None] * stride_n + c[None, :] * stride_c, mask=inside, other=0.0)
    return tile.to(tl.float32), inside


@triton.jit
def load_vector(values, c, channels, stride_c=1):
    """Channels `c` of a vector, or of a sample's first token, as float32 with zeros beyond its end."""
    return tl.load(values + c * stride_c, mask=c < channels, other=0.0).to(tl.float32)

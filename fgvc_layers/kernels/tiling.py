"""What the kernels over tokens (B, N, C) share: tile shapes, and 64-bit addressing under any strides."""

import math

import triton
import triton.language as tl
from torch import Tensor


# Triton's own two helpers take a microsecond a call.
def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def fit(size: int, most: int = 2**31) -> int:
    """The smallest power of two that covers `size`, up to `most`."""
    return min(1 << (size - 1).bit_length(), most)


def tile_shape(tokens: Tensor, elements: int, widest: int) -> tuple[int, int]:
    """(tokens, channels) of a tile of about `elements`, up to `widest` along the axis adjacent in memory."""
    _, count, channels = tokens.shape
    if tokens.stride(1) < tokens.stride(2):
        block_n = fit(count, widest)
        return block_n, fit(channels, elements // block_n)
    block_c = fit(channels, widest)
    return fit(count, elements // block_c), block_c


def shared_multiple(count: int, strides: tuple[int, ...]) -> int:
    """Where tokens are adjacent in memory, the power of two that every run of them is aligned to."""
    return math.gcd(16, count, strides[0], strides[2]) if strides[1] == 1 else 1


@triton.jit
def multiples(count, stride_b, stride_c, OF: tl.constexpr):
    """The same numbers, with their divisor shown, for wide loads. Triton itself notes no divisor but 16."""
    return count // OF * OF, stride_b // OF * OF, stride_c // OF * OF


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

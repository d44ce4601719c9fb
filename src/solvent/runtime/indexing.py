"""Index arithmetic that kernels share, with the host code that prepares its arguments."""

from __future__ import annotations

import functools
from typing import NamedTuple

from solvent.runtime.language import jit, tl
from solvent.runtime.launch import INT32_LIMIT

INDEX_64_FROM = INT32_LIMIT - 2**20  # the margin covers a last, partly masked tile


class FastDivmod(NamedTuple):
    """A run-time divisor with its reciprocal: GPUs have no integer divider."""

    value: int
    magic: int
    shift: int


@functools.lru_cache(1024)
def divisor(value: int) -> FastDivmod:
    """Prepares exact division of any index below 2^31 (Granlund and Montgomery's method)."""
    shift = (value - 1).bit_length()
    magic = 2**32 * (2**shift - value) // value + 1
    return FastDivmod(value, magic - 2**32 if magic >= INT32_LIMIT else magic, shift)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()


def is_wide(*reaches: int) -> bool:
    """Whether indices up to these need 64 bits."""
    return max(reaches) >= INDEX_64_FROM


@jit
def program_index(INDEX_64: tl.constexpr) -> tl.tensor:
    index = tl.program_id(0)
    if INDEX_64:
        index = index.to(tl.int64)
    return index


@jit
def divide(index: tl.tensor, by: FastDivmod, INDEX_64: tl.constexpr) -> tl.tensor:
    """Quotient and remainder of an index that is not negative."""
    if INDEX_64:
        quotient = index // by.value
    else:
        unsigned = tl.cast(index, tl.uint32)
        high = tl.umulhi(unsigned, tl.cast(by.magic, tl.uint32))
        quotient = ((high + unsigned) >> tl.cast(by.shift, tl.uint32)).to(tl.int32)
    return quotient, index - quotient * by.value


@jit
def within(index: tl.tensor, size: tl.tensor, INDEX_64: tl.constexpr) -> tl.tensor:
    """0 <= index < size, in one comparison."""
    if INDEX_64:
        inside = index.to(tl.uint64) < tl.cast(size, tl.uint64)
    else:
        inside = index.to(tl.uint32) < tl.cast(size, tl.uint32)
    return inside

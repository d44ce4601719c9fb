"""Probabilities with an extended range, for kernels: pairs (mantissa, exponent) that stand for mantissa * 2^exponent.

Plain products underflow even in fp64. Logarithms do not, but lose a digit each time the loss grows tenfold. Here the
exponent is a whole number, whose sums are exact, so the mantissa keeps all its digits. The exponent is held as a float,
and is -inf for zero and NaN for NaN. The mantissa is always finite and positive.
"""

from __future__ import annotations

from solvent.kernels.fast_math import log2
from solvent.runtime.language import is_compiled_for_nvidia, jit, tl


@jit
def from_log(logarithm: tl.tensor) -> tl.tuple:
    # A sum with this number has no fraction. `floor` would compete with `exp2` for the special function units.
    ROUNDER: tl.constexpr = 1.5 * 2**logarithm.dtype.fp_mantissa_width
    scaled = logarithm * 1.4426950408889634
    exponent = scaled + ROUNDER - ROUNDER
    rest = scaled - exponent
    return tl.exp2(tl.where(tl.abs(rest) <= 1, rest, 0)), exponent


@jit
def to_log(a: tl.tuple) -> tl.tensor:
    return tl.log(a[0]) + a[1] * 0.6931471805599453


@jit
def plus(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    gap = a[1] - b[1]
    scale = tl.where(gap == gap, tl.exp2(-tl.abs(gap)), 0)  # the gap between two zeros is NaN
    mantissa = tl.where(gap > 0, a[0], b[0]) + scale * tl.where(gap > 0, b[0], a[0])
    return mantissa, tl.maximum(a[1], b[1], propagate_nan=tl.PropagateNan.ALL)


@jit
def times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0], a[1] + b[1]


@jit
def total(a: tl.tuple) -> tl.tuple:
    """The sum over a vector."""
    is_nan = a[1] != a[1]
    top = tl.max(tl.where(is_nan, float("-inf"), a[1]), 0)
    mantissa = tl.sum(a[0] * tl.where(a[1] == top, 1, tl.where(a[1] < top, tl.exp2(a[1] - top), 1)), 0)
    return mantissa, top + tl.sum(tl.where(is_nan, a[1], 0), 0)


@jit
def normalized(a: tl.tuple) -> tl.tuple:
    """The same number with a mantissa near 1. A frame changes a mantissa less than fivefold, so this can be rare."""
    shift = tl.floor(log2(a[0], is_compiled_for_nvidia() and a[0].dtype == tl.float32) + 0.5)
    return a[0] * tl.exp2(-shift), a[1] + shift


@jit
def either(condition: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])


@jit
def _packed(a: tl.tuple) -> tl.tensor:
    """An fp32 pair as one word, which halves the accesses to memory and the barriers of an exchange between warps."""
    return a[0].to(tl.uint32, bitcast=True).to(tl.uint64) | (a[1].to(tl.uint32, bitcast=True).to(tl.uint64) << 32)


@jit
def _unpacked(word: tl.tensor) -> tl.tuple:
    return word.to(tl.uint32).to(tl.float32, bitcast=True), (word >> 32).to(tl.uint32).to(tl.float32, bitcast=True)


@jit
def gathered(a: tl.tuple, index: tl.tensor) -> tl.tuple:
    if a[0].dtype == tl.float32:
        found = _unpacked(tl.gather(_packed(a), index, 0))
    else:
        found = tl.gather(a[0], index, 0), tl.gather(a[1], index, 0)
    return found


@jit
def load(array: tl.tensor, index: tl.tensor, mask: tl.tensor = None) -> tl.tuple:
    """Reads from an array of pairs. Masked elements are zero."""
    if array.dtype.element_ty == tl.float32:
        found = _unpacked(tl.load(array.to(tl.pointer_type(tl.uint64)) + index, mask))
    else:
        found = tl.load(array + 2 * index, mask), tl.load(array + 2 * index + 1, mask)
    if mask is not None:
        found = tl.where(mask, found[0], 1), tl.where(mask, found[1], float("-inf"))
    return found


@jit
def store(array: tl.tensor, index: tl.tensor, a: tl.tuple, mask: tl.tensor = None) -> None:
    if array.dtype.element_ty == tl.float32:
        tl.store(array.to(tl.pointer_type(tl.uint64)) + index, _packed(a), mask)
    else:
        tl.store(array + 2 * index, a[0], mask)
        tl.store(array + 2 * index + 1, a[1], mask)

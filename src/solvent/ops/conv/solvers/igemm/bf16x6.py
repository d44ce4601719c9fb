"""Strict fp32 products on tensor cores: each factor is split into three bf16 parts, which take six MMAs.

The parts add up to the factor exactly, and the three products that are left out are below fp32's rounding error. Tensor
cores truncate as they accumulate, so they sum only one step of K, and CUDA cores add up the steps.

A factor that is infinite, NaN or above 2^112 leaves a sum that is not finite, and so does a sum above 2^96. The kernels
repair those sums by computing them again on CUDA cores.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

import torch

from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.tiles import GemmTiling, mma, uses_tf32
from solvent.runtime.device import Device
from solvent.runtime.indexing import power_of_two_above
from solvent.runtime.language import VERSION, is_compiled_for_nvidia, jit, tl

T = TypeVar("T", bound=GemmTiling)

REPAIR_TERMS = tl.constexpr(8) if VERSION else 8
"""The step of K in a repair."""
_SCALE = tl.constexpr(2.0**16) if VERSION else 2.0**16
"""Lifts the last bit of the smallest fp32 number into bf16's range."""
_CHIPS = ("sm_80", "sm_90")
"""Their tensor cores are about 15 times as fast in bf16 as their CUDA cores in fp32."""


def split_tilings(tilings: Iterable[T], problem: ConvProblem, device: Device, m: int, n: int, k: int) -> list[T]:
    """The tilings with `bf16x6` set, shrunk to an m x n result of k terms. There are none where it would not pay."""
    # In a shorter sum, the tensor cores' one truncation outweighs the roundings that it replaces.
    if problem.dtype != torch.float32 or problem.tf32 or device.arch not in _CHIPS or k < 16:
        return []
    m, n, k = map(power_of_two_above, (max(64, m), max(16, n), k))  # WGMMA needs 64 rows

    def shrink(tiling: T) -> T:
        tile_m, tile_n = min(tiling.m, m), min(tiling.n, n)
        warps = tiling.warps if tile_m * tile_n > 128 * 64 else 4
        return replace(tiling, m=tile_m, n=tile_n, k=min(tiling.k, k, 8 * warps), warps=warps, bf16x6=1)

    return [tiling for tiling in dict.fromkeys(map(shrink, tilings)) if shared_bytes(tiling) <= device.shared_bytes]


def shared_bytes(tiling: GemmTiling) -> int:
    """The loads in flight, and the second factor's parts. Those of the first stay in registers."""
    return ((tiling.stages - 1) * (tiling.m + tiling.n) * 4 + 3 * tiling.n * 2) * tiling.k


def math_mode(problem: ConvProblem, device: Device, tiling: GemmTiling) -> str:
    """The MATH that `multiply_add` takes."""
    return "bf16x6" if tiling.bf16x6 else "tf32" if uses_tf32(problem, device) else "plain"


@jit
def _nearest_bf16(value: tl.tensor) -> tl.tuple:
    """The nearest bf16, and the rest. Left to itself, the compiler would convert singly, which is slow."""
    if is_compiled_for_nvidia():
        part, wide = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;",
            "=r,=r,=r,r,r",
            [value],
            (tl.bfloat16, tl.float32),
            True,
            2,
        )
    else:
        part = value.to(tl.bfloat16)
        wide = part.to(tl.float32)
    return part, value - wide


@jit
def _parts(value: tl.tensor) -> tl.tuple:
    high, rest = _nearest_bf16(value * _SCALE)
    middle, rest = _nearest_bf16(rest)
    return high, middle, _nearest_bf16(rest)[0]


@jit
def _scaled_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The largest product comes last, so that the others are truncated while the sum is still small."""
    a_high, a_middle, a_low = _parts(a)
    b_high, b_middle, b_low = _parts(b)
    product = tl.dot(a_low, b_high)
    product = tl.dot(a_high, b_low, product)
    product = tl.dot(a_middle, b_middle, product)
    product = tl.dot(a_middle, b_high, product)
    product = tl.dot(a_high, b_middle, product)
    return tl.dot(a_high, b_high, product)


@jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """Returns acc + a @ b. MATH is a `math_mode`, or "repair". The sums of "bf16x6" must go through `unscaled`."""
    if MATH == "bf16x6":
        acc += _scaled_product(a, b)
    elif MATH == "repair":  # one term at a time, as `tl.dot` on CUDA cores has no registers for so large a tile
        term = tl.arange(0, REPAIR_TERMS)
        for k in range(REPAIR_TERMS):
            column, row = tl.sum(tl.where(term[None, :] == k, a, 0), 1), tl.sum(tl.where(term[:, None] == k, b, 0), 0)
            acc += column[:, None] * row[None, :]
    else:
        acc = mma(a, b, acc, MATH == "tf32")
    return acc


@jit
def unscaled(sums: tl.tensor) -> tl.tensor:
    return sums * (1 / _SCALE / _SCALE)


@jit
def needs_repair(sums: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(tl.abs(sums) < float("inf"), 0, 1)) > 0


@jit
def repaired(sums: tl.tensor, again: tl.tensor) -> tl.tensor:
    """Keeps the finite sums, so that an infinity changes no bit of an output that does not depend on it."""
    return tl.where(tl.abs(sums) < float("inf"), sums, again)

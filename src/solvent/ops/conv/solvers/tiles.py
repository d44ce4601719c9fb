"""What the implicit GEMM kernels share: tile configs, their limits, and the MMA."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from solvent.core.solver import OPTIONAL, Config
from solvent.ops.conv.problem import ConvProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, power_of_two_above
from solvent.runtime.language import jit, tl


@dataclass(frozen=True)
class GemmTiling(Config):
    """A program computes an m x n tile, k terms at a time, with `stages` steps in flight."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    bf16x6: int = field(default=0, kw_only=True, metadata=OPTIONAL)
    """1 multiplies strict fp32 on tensor cores: see `igemm.bf16x6`."""


T = TypeVar("T", bound=GemmTiling)

_SHAPES = {
    4: ((64, 64), (128, 64), (64, 128), (128, 128)),
    8: ((128, 128), (256, 64), (64, 256), (128, 256), (256, 128)),
}
"""Tile shapes by warps. No thread holds more than 128 accumulators, beyond which registers spill."""
_SEARCHED = [
    GemmTiling(m, n, k, warps, stages)
    for warps, shapes in _SHAPES.items()
    for m, n in shapes
    for k, stages in ((64, 3), (64, 4), (32, 4))
]
_MAX_WASTE = 1.5
_MAX_SIDE = 1024


def kernel_refusal(dtype: torch.dtype, device: Device) -> str | None:
    return device.why_no_kernels() or ("has no fp64 kernel" if dtype == torch.float64 else None)


def uses_tf32(problem: ConvProblem, device: Device) -> bool:
    return problem.tf32 and device.is_nvidia


def fit(tilings: Iterable[T], problem: ConvProblem, device: Device, m: int, n: int, k: int) -> list[T]:
    """Shrinks tilings written for 16-bit data on Hopper to this type, device and matrix size."""
    sizes = (min(_MAX_SIDE, power_of_two_above(size)) for size in (m, n, k))
    return list(_fit(tuple(tilings), problem.dtype.itemsize, uses_tf32(problem, device), device, *sizes))


@functools.lru_cache(1024)
def _fit(tilings: tuple[T, ...], size: int, tf32: bool, device: Device, m: int, n: int, k: int) -> list[T]:
    """`fit` for a matrix whose sides are powers of two, so that other image sizes find the result cached."""
    # Without tensor cores, or with the smaller register files of other chips, large tiles spill
    # and take minutes to compile.
    area, step_bytes = (128 * 256 if device.arch == "sm_90" else 128 * 128), 128
    if device.arch.startswith("gfx1"):
        area, step_bytes = 64 * 64, 32 if device.arch.startswith("gfx10") else 64
    if size == 4 and not tf32:
        area, step_bytes = 64 * 64, 32

    def shrink(tiling: T) -> T:
        tile_m = min(tiling.m, max(16, m))
        tile_n = min(tiling.n, max(16, n))
        tile_k = min(min(tiling.k * 2, step_bytes) // size, k)
        while tile_m * tile_n > area:
            tile_m, tile_n = (tile_m // 2, tile_n) if tile_m > tile_n else (tile_m, tile_n // 2)
        stages = tiling.stages if device.is_nvidia else 2
        while stages > 2 and stages * (tile_m + tile_n) * tile_k * size > device.shared_bytes * 0.95:
            stages -= 1
        while stages * (tile_m + tile_n) * tile_k * size > device.shared_bytes and tile_k > 16:
            tile_k //= 2
        warps = tiling.warps if tile_m * tile_n >= 128 * 64 else 4
        return replace(tiling, m=tile_m, n=tile_n, k=max(tile_k, 16), warps=warps, stages=stages)

    return list(dict.fromkeys(map(shrink, tilings)))


def search_tilings(problem: ConvProblem, device: Device, m: int, n: int, k: int, split_k: bool) -> list[GemmTiling]:
    """Tilings of an m x n result of k terms that fit the chip and keep it busy with useful work."""
    tilings = fit(_SEARCHED, problem, device, m, n, k)

    def work(tiling: GemmTiling) -> int:
        """Results computed, counting the padding of tiles and, without split-K, idle SMs."""
        tiles = ceil_div(m, tiling.m) * ceil_div(n, tiling.n) * problem.groups
        return (tiles if split_k else ceil_div(tiles, device.num_sms)) * tiling.m * tiling.n

    works = list(map(work, tilings))
    most = _MAX_WASTE * min(works)
    return [tiling for tiling, amount in zip(tilings, works, strict=True) if amount <= most]


@jit
def nearest_tf32(value: tl.tensor) -> tl.tensor:
    """Rounds to TF32. Tensor cores would truncate, which shrinks every product."""
    bits = (value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(value == value, bits.to(tl.float32, bitcast=True), value)


@jit
def mma(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """Returns acc + a @ b."""
    if TF32:
        acc = tl.dot(nearest_tf32(a), nearest_tf32(b), acc, input_precision="tf32")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc

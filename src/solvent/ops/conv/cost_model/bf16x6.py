"""Rough times of the portable kernels where they multiply strict fp32 on tensor cores. The rates are an H100's."""

from __future__ import annotations

import math

from solvent.ops.conv.solvers.igemm.wgrad import WgradTiling
from solvent.ops.conv.solvers.tiles import GemmTiling
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

# Seconds on one SM, fitted to measured times.
_PRODUCT, _SPLIT, _STORE = 1.5e-12, 6.5e-11, 1.9e-10  # for each product, each value that is split and each result
_STEP = 7.3e-7  # a latency, which other programs on the SM hide
_NARROW, _CONFLICTING = 1.4, 4.9
"""How much longer a step takes with loads of single elements: in a 1x1 fprop or dgrad, and in any other, where they
conflict in the banks of shared memory."""


def gemm_seconds(tiling: GemmTiling, device: Device, programs: int, steps: float, is_narrow: bool, taps: int) -> float:
    area = tiling.m * tiling.n
    step = tiling.k * (area * _PRODUCT + (tiling.m + tiling.n) * _SPLIT)
    if is_narrow:
        step *= _CONFLICTING if taps > 1 or isinstance(tiling, WgradTiling) else _NARROW
    busy, waiting = steps * step + area * _STORE, steps * _STEP
    resident = 1 if tiling.warps == 8 else 2 if area > 64 * 64 else 3  # as the registers allow
    waves, rest = divmod(ceil_div(programs, device.num_sms), resident)
    return waves * math.hypot(resident * busy, waiting) + (rest and math.hypot(rest * busy, waiting))

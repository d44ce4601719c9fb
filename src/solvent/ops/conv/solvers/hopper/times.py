"""Rough times of the parts of a Hopper kernel, fitted to an H100. Rates are in cycles of one processor."""

from __future__ import annotations

from solvent.ops.conv.solvers.hopper.loads import Loads

_CYCLE = 6e-10
_PRODUCT_CYCLES = 13.4
_STEP_CYCLES = 19.9
_LEAST_STEP_CYCLES = 252.0
_WEIGHT_BYTE_CYCLES = 0.0104
_GRADIENT_BYTE_CYCLES = 0.008
_PIXEL_BYTE_CYCLES = 0.00992
_PIXEL_CYCLES = 1.76
_IM2COL_PIXEL_CYCLES = 0.33
_TRANSPOSED_BYTE_CYCLES = 0.0144
_ITEM_CYCLES = 2630.0
_STORED_BYTE_CYCLES = 0.0314
_STORE_CYCLES = 0.307
_STORED_WEIGHT_BYTE_CYCLES = 0.0435
_SHARED_STORING = 0.569
_BYTE_SECONDS = 3.75e-13
_PARTIAL_SECTOR_SECONDS = 4.43e-11
_PLANAR_PIXEL_CYCLES = 4.49
_PARTS_BYTE_SECONDS = 4e-13
_LAUNCH_SECONDS = 6.11e-7
_NEXT_LAUNCH_SECONDS = 2.71e-6


def _step(rows: int, columns: int, depth_bytes: int, other: float, pixels: float, size: int, loads: Loads) -> float:
    """A narrow product is bound by reading its rows from shared memory."""
    products = rows / 64 * depth_bytes / 32 * max(columns / 2, _PRODUCT_CYCLES + columns / 4) + _STEP_CYCLES
    loading = other + pixels * (size * _PIXEL_BYTE_CYCLES + _PIXEL_CYCLES + _IM2COL_PIXEL_CYCLES * bool(loads.walks))
    if loads.squares:  # their rows straddle cache lines
        products += pixels * size * _TRANSPOSED_BYTE_CYCLES
        loading += pixels * _PLANAR_PIXEL_CYCLES
    return _CYCLE * soft_max(max(products, _LEAST_STEP_CYCLES), loading)


def step(rows: int, columns: int, depth_bytes: int, weight_bytes: int, pixels: float, size: int, loads: Loads) -> float:
    """It loads `pixels` of `size` bytes. Weights cost less, as all processors ask for the same ones."""
    return _step(rows, columns, depth_bytes, weight_bytes * _WEIGHT_BYTE_CYCLES, pixels, size, loads)


def weights_step(
    rows: int, columns: int, depth_bytes: int, gradient_bytes: int, pixels: float, size: int, loads: Loads
) -> float:
    return _step(rows, columns, depth_bytes, gradient_bytes * _GRADIENT_BYTE_CYCLES, pixels, size, loads)


def storing(size: int, width: int) -> float:
    """By one warpgroup, `width` elements at a time."""
    return _CYCLE * (_ITEM_CYCLES + size * (_STORED_BYTE_CYCLES + _STORE_CYCLES / width))


def shared(seconds: float) -> float:
    """The time of `storing` by two warpgroups."""
    return seconds * _SHARED_STORING


def storing_weights(size: int) -> float:
    return _CYCLE * size * _STORED_WEIGHT_BYTE_CYCLES


def summing(parts_bytes: int) -> float:
    return _NEXT_LAUNCH_SECONDS + parts_bytes * _PARTS_BYTE_SECONDS


def copying(size: int) -> float:
    return _NEXT_LAUNCH_SECONDS + 2 * size * _BYTE_SECONDS


def launch(busy: float, least_bytes: int, partial_sectors: float = 0) -> float:
    return _LAUNCH_SECONDS + soft_max(busy, least_bytes * _BYTE_SECONDS + partial_sectors * _PARTIAL_SECTOR_SECONDS)


def soft_max(a: float, b: float) -> float:
    return float((a**6 + b**6) ** (1 / 6))

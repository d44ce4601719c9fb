"""Rough times of the parts of a Hopper kernel, fitted to an H100."""

from __future__ import annotations

_CYCLE = 1 / 1.75e9
_LOAD_BYTES, _STORE_BYTES = 56, 32  # in a cycle of one processor
_STEP_CYCLES = 150
_BYTES_PER_SECOND, _PARTS_BYTES_PER_SECOND = 2.8e12, 4e12
_LAUNCH, _NEXT_LAUNCH = 3e-6, 1.5e-6


def step(rows: int, columns: int, depth_bytes: int, loaded_bytes: float) -> float:
    """A narrow product is bound by reading its rows from shared memory."""
    products = rows / 64 * depth_bytes / 32 * max(columns / 2, 20 + columns / 3)
    return _CYCLE * _soft_max(max(products, _STEP_CYCLES), loaded_bytes / _LOAD_BYTES)


def storing(size: int) -> float:
    return _CYCLE * (200 + size / _STORE_BYTES)


def summing(parts_bytes: int) -> float:
    return _NEXT_LAUNCH + parts_bytes / _PARTS_BYTES_PER_SECOND


def copying(size: int) -> float:
    return _NEXT_LAUNCH + 2 * size / _BYTES_PER_SECOND


def launch(busy: float, least_bytes: int) -> float:
    return _LAUNCH + _soft_max(busy, least_bytes / _BYTES_PER_SECOND)


def _soft_max(a: float, b: float) -> float:
    return float((a**4 + b**4) ** 0.25)

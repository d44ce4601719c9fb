"""The geometry of a window that slides over an image."""

from __future__ import annotations

from solvent.core.tensor_spec import Shape
from solvent.errors import UsageError
from solvent.runtime.cache import by_sizes

GEOMETRY_LIMIT = 2**31
"""Stride, padding and the reach of a dilated window stay below this."""
MIN_GEOMETRY = {"stride": 1, "padding": 0, "dilation": 1}
"""The least value of each argument, which is also its default."""


def output_size(size: int, taps: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1


@by_sizes
def check_windows(taps: Shape, stride: Shape, padding: Shape, dilation: Shape) -> None:
    for (name, least), values in zip(MIN_GEOMETRY.items(), (stride, padding, dilation), strict=True):
        if len(values) != len(taps) or not all(least <= value < GEOMETRY_LIMIT for value in values):
            raise UsageError(f"{name} must be {len(taps)} values from {least} to 2^31 - 1, not {values}")
    if any(d * (r - 1) >= GEOMETRY_LIMIT for d, r in zip(dilation, taps, strict=True)):
        raise UsageError(f"dilation {dilation} stretches the filter beyond 2^31 - 1")

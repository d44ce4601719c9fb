"""Approximate instructions of NVIDIA's special function units, in place of long library routines."""

from __future__ import annotations

import torch

from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl


def can_approximate(device: Device, dtype: torch.dtype) -> bool:
    return device.is_nvidia and dtype == torch.float32


@jit
def log2(value: tl.tensor, APPROXIMATES: tl.constexpr) -> tl.tensor:
    """The base-2 logarithm. The approximation's error is at most 2^-22 times the larger of 1 and the result."""
    if APPROXIMATES:
        result = tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=r,r", [value], tl.float32, True, 1)
    else:
        result = tl.log2(value)
    return result

"""Rounds a kernel's accumulator to the type of its output."""

from __future__ import annotations

from solvent.runtime.language import jit, tl


@jit
def rounded_for(output: tl.tensor, value: tl.tensor) -> tl.tensor:
    if output.dtype.element_ty != tl.float64:  # not every chip can round fp64 to 16 bits
        value = value.to(tl.float32)
    return value.to(output.dtype.element_ty)

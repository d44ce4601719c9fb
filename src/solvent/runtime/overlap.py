"""Lets a kernel be set up while the one before it still runs, on NVIDIA chips from sm_90.

Such a kernel is launched with `overlaps`, and calls `wait_for_earlier` before it touches memory.
"""

from __future__ import annotations

from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl


def can_overlap(device: Device) -> bool:
    return device.capability >= 90 and not device.interpreted


@jit
def wait_for_earlier(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()


@jit
def admit_next(OVERLAPS: tl.constexpr) -> None:
    """The next kernel's programs may take their places, and wait there."""
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()

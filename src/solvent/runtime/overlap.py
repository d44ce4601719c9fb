"""Lets a kernel be set up while the one before it still runs, on NVIDIA chips from sm_90.

Such a kernel is launched with `overlaps`, and calls `wait_for_earlier` before it touches memory.
"""

from __future__ import annotations

from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl

_BRIEF_BYTES = 4 * 2**20


def can_overlap(device: Device) -> bool:
    return device.capability >= 90 and not device.interpreted


def is_worth_overlapping(device: Device, bytes_moved: int) -> bool:
    """For a copy or a sum. Set up early, it inherits a split of L1 and shared memory that slows a long run."""
    return can_overlap(device) and bytes_moved <= _BRIEF_BYTES


@jit
def wait_for_earlier(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()


@jit
def admit_next(OVERLAPS: tl.constexpr) -> None:
    """The next kernel's programs may take their places, and wait there."""
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()

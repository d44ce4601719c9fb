"""Lets a kernel be set up while the one before it still runs, on NVIDIA chips from sm_90.

Such a kernel is launched with `overlaps`, and calls `wait_for_earlier` before it touches memory.
"""

from __future__ import annotations

from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl

_BRIEF_BYTES = 4 * 2**20


def supports_pdl(device: Device) -> bool:
    return device.capability >= 90 and not device.interpreted


def is_pdl_worthwhile(device: Device, bytes_moved: int) -> bool:
    """For a copy or a sum. Set up early, it inherits a split of L1 and shared memory that slows a long run."""
    return supports_pdl(device) and bytes_moved <= _BRIEF_BYTES


@jit
def wait_for_earlier(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        tl.extra.cuda.gdc_wait()


@jit
def gdc_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """The next kernel's programs may take their places, and wait there."""
    if USE_PDL:
        tl.extra.cuda.gdc_launch_dependents()

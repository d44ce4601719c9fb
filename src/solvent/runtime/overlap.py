"""Programmatic dependent launch (PDL): a kernel is set up while the one before it still runs. It needs sm_90.

Such a kernel is launched with `overlaps`, and calls `wait_for_earlier` before it touches memory.
"""

from __future__ import annotations

from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl

_MAX_PDL_BYTES = 4 * 2**20


def supports_pdl(device: Device) -> bool:
    return device.capability >= 90


def is_pdl_worthwhile(device: Device, bytes_moved: int) -> bool:
    """Whether a copy or a reduction should use PDL.

    A kernel that is set up early inherits a split of L1 and shared memory that slows a long run.
    """
    return supports_pdl(device) and bytes_moved <= _MAX_PDL_BYTES


@jit
def wait_for_earlier(USE_PDL: tl.constexpr) -> None:
    """Waits until the previous kernel has ended and its writes are visible (`griddepcontrol.wait`)."""
    if USE_PDL:
        tl.extra.cuda.gdc_wait()


@jit
def gdc_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Lets the next kernel's programs become resident, and wait there."""
    if USE_PDL:
        tl.extra.cuda.gdc_launch_dependents()

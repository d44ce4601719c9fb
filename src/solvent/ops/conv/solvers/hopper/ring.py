"""Rings of shared-memory slots, which a loader fills and warpgroups empty.

Each slot has two barriers: one says that it is full, and the next that it is free. A cursor is a slot and the
parity of its lap.
"""

from __future__ import annotations

from typing import NamedTuple

from solvent.runtime import hopper
from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl

_MOST_SLOTS = 24
_BARRIER_BYTES = 1024


class Ring(NamedTuple):
    """`start` and `barriers` count from the reserved memory's start."""

    start: int
    barriers: int
    slots: int
    slot_bytes: int
    load_bytes: int


class Memory(NamedTuple):
    """One ring for each operand of the product. Two more pairs of barriers follow theirs."""

    size: int
    a: Ring
    b: Ring


def _slot_bytes(load_bytes: int) -> int:
    return load_bytes + -load_bytes % hopper.SWIZZLE_SPAN


def _room(device: Device, scratch_bytes: int) -> int:
    return device.shared_bytes - scratch_bytes - _BARRIER_BYTES - hopper.SWIZZLE_SPAN


def fits(device: Device, a_bytes: int, b_bytes: int, scratch_bytes: int) -> bool:
    """A slot is released a step late, so a ring that is used on every step needs three."""
    return 3 * _slot_bytes(a_bytes) + 2 * _slot_bytes(b_bytes) <= _room(device, scratch_bytes)


def memory(device: Device, a_bytes: int, b_bytes: int, b_steps: int, scratch_bytes: int) -> Memory:
    """Both rings get equally far ahead. A load of b lasts for `b_steps`, and Triton needs `scratch_bytes`."""
    sizes, slots, steps = (_slot_bytes(a_bytes), _slot_bytes(b_bytes)), [2, 2], (1, b_steps)
    left = _room(device, scratch_bytes) - 2 * sum(sizes)
    while growable := [i for i in (0, 1) if sizes[i] <= left and slots[i] < _MOST_SLOTS]:
        shortest = min(growable, key=lambda i: (slots[i] - 1) * steps[i])
        slots[shortest] += 1
        left -= sizes[shortest]
    a = Ring(_BARRIER_BYTES, 0, slots[0], sizes[0], a_bytes)
    b = Ring(a.start + a.slots * a.slot_bytes, 16 * a.slots, slots[1], sizes[1], b_bytes)
    return Memory(b.start + b.slots * b.slot_bytes, a, b)


def reserved_bytes(layout: Memory) -> int:
    return layout.size + hopper.SWIZZLE_SPAN


@jit
def make_barriers(layout: Memory, READERS: tl.constexpr) -> None:
    """READERS warpgroups read each slot."""
    hopper.make_barriers(hopper.shared_memory(layout.size), layout.a.slots + layout.b.slots + 2, 4 * READERS)


@jit
def spare_barrier(base: tl.tensor, layout: Memory, WHICH: tl.constexpr) -> tl.tensor:
    """It waits for as many warps as a slot's readers have."""
    return base + layout.b.barriers + 16 * (layout.b.slots + WHICH) + 8


@jit
def first_slot() -> tl.tuple:
    return tl.program_id(0) * 0, tl.program_id(0) * 0


@jit
def next_slot(ring: Ring, cursor: tl.tuple) -> tl.tuple:
    wraps = cursor[0] + 1 == ring.slots
    return tl.where(wraps, 0, cursor[0] + 1), cursor[1] ^ wraps.to(tl.int32)


@jit
def skip(ring: Ring, cursor: tl.tuple, count: tl.tensor) -> tl.tuple:
    laps = (cursor[0] + count) // ring.slots
    return cursor[0] + count - laps * ring.slots, cursor[1] ^ (laps & 1)


@jit
def wait_until_free(base: tl.tensor, ring: Ring, cursor: tl.tuple) -> tl.tuple:
    """The slot's address, and the barrier that its copies must signal."""
    full = base + ring.barriers + 16 * cursor[0]
    hopper.wait(full + 8, cursor[1] ^ 1)
    hopper.expect(full, ring.load_bytes)
    return base + ring.start + cursor[0] * ring.slot_bytes, full


@jit
def wait_until_full(base: tl.tensor, ring: Ring, cursor: tl.tuple) -> tl.tuple:
    """The slot's address, and the barrier that frees it."""
    full = base + ring.barriers + 16 * cursor[0]
    hopper.wait(full, cursor[1])
    return base + ring.start + cursor[0] * ring.slot_bytes, full + 8

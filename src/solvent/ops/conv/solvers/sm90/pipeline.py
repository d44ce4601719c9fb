"""Rings of shared-memory slots, which a loader fills and warpgroups empty.

Each slot has a barrier that says it is loaded, and one that says it is free. Channels-first loads are transposed
in between, which a third barrier tells. A cursor is a slot and the parity of its lap.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from solvent.kernels import sm90
from solvent.runtime.device import Device
from solvent.runtime.language import VERSION, jit, tl

_MAX_SLOTS = 40
_BARRIER_BYTES = 2048
_APART = tl.constexpr(768) if VERSION else 0
"""From one array of barriers to the next."""


class Ring(NamedTuple):
    """`start` and `barriers` count from the reserved memory's start."""

    start: int
    barriers: int
    slots: int
    slot_bytes: int
    load_bytes: int


class Memory(NamedTuple):
    """One ring for each operand of the product. The barriers come first, in three arrays."""

    size: int
    a: Ring
    b: Ring


def _slot_bytes(load_bytes: int) -> int:
    return load_bytes + -load_bytes % sm90.SWIZZLE_SPAN


def _room(device: Device, scratch_bytes: int) -> int:
    return device.shared_bytes - scratch_bytes - _BARRIER_BYTES - sm90.SWIZZLE_SPAN


def fits(device: Device, a_bytes: int, a_slots: int, b_bytes: int, b_slots: int, scratch_bytes: int) -> bool:
    needed = a_slots * _slot_bytes(a_bytes) + b_slots * _slot_bytes(b_bytes)
    return a_slots <= _MAX_SLOTS and needed <= _room(device, scratch_bytes)


@functools.lru_cache(1024)
def memory(device: Device, a_bytes: int, b_bytes: int, b_steps: int, scratch_bytes: int, a_slots: int = 0) -> Memory:
    """Both rings get equally far ahead, unless `a_slots` is given. A load of b lasts for `b_steps`."""
    sizes, slots, steps = (_slot_bytes(a_bytes), _slot_bytes(b_bytes)), [a_slots or 2, 2], (1, b_steps)
    left = _room(device, scratch_bytes) - slots[0] * sizes[0] - slots[1] * sizes[1]
    while growable := [i for i in range(bool(a_slots), 2) if sizes[i] <= left and slots[i] < _MAX_SLOTS]:
        shortest = min(growable, key=lambda i: (slots[i] - 1) * steps[i])
        slots[shortest] += 1
        left -= sizes[shortest]
    b = Ring(_BARRIER_BYTES, 0, slots[1], sizes[1], b_bytes)
    a = Ring(b.start + b.slots * b.slot_bytes, 8 * b.slots, slots[0], sizes[0], a_bytes)
    return Memory(a.start + a.slots * a.slot_bytes, a, b)


def reserved_bytes(layout: Memory) -> int:
    return layout.size + sm90.SWIZZLE_SPAN


@jit
def make_barriers(layout: Memory, READERS: tl.constexpr, SQUARES: tl.constexpr) -> None:
    """READERS warpgroups read each slot."""
    base, slots = sm90.shared_memory(layout.size), layout.a.slots + layout.b.slots
    sm90.mbarrier_init(base, slots, 1)
    sm90.mbarrier_init(base + _APART, slots + 2, 4 * READERS)
    if SQUARES > 0:
        sm90.mbarrier_init(base + 2 * _APART, layout.b.slots, 2)
    sm90.fence_proxy_async()


@jit
def spare_barrier(base: tl.tensor, layout: Memory, WHICH: tl.constexpr) -> tl.tensor:
    """One of two. It waits for as many warps as a slot's readers have."""
    return base + _APART + 8 * (layout.a.slots + layout.b.slots + WHICH)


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
def wait_until_free(base: tl.tensor, ring: Ring, cursor: tl.tuple, load_bytes: tl.tensor) -> tl.tuple:
    """The slot's address, and the barrier that copies of `load_bytes` must signal."""
    loaded = base + ring.barriers + 8 * cursor[0]
    sm90.mbarrier_wait(loaded + _APART, cursor[1] ^ 1)
    sm90.mbarrier_expect_tx(loaded, load_bytes)
    return base + ring.start + cursor[0] * ring.slot_bytes, loaded


@jit
def wait_until_full(base: tl.tensor, ring: Ring, cursor: tl.tuple, SQUARES: tl.constexpr) -> tl.tuple:
    """The slot's address, and the barrier that frees it."""
    loaded = base + ring.barriers + 8 * cursor[0]
    sm90.mbarrier_wait(loaded + (2 * _APART if SQUARES > 0 else 0), cursor[1])
    return base + ring.start + cursor[0] * ring.slot_bytes, loaded + _APART


@jit
def load_planes(
    source: tl.tensor,
    start: tl.tensor,
    rest: tl.tuple,
    slot: tl.tensor,
    loaded: tl.tensor,
    SQUARES: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Fills a slot with squares of channels by pixels. Copies must be aligned, so `start & 7` pixels come before."""
    for square in tl.static_range(SQUARES):
        corner: tl.tuple = ((start & -8) + square * SIDE,)
        sm90.tma_load(source, corner + rest, (), slot + square * 2 * SIDE * SIDE, loaded)


@jit
def transpose(base: tl.tensor, ring: Ring, cursor: tl.tuple, count: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """Makes the next `count` loads of planes channels last. It takes two warps."""
    for _ in range(count):
        slot, free = wait_until_full(base, ring, cursor, 0)
        sm90.transpose(slot, ring.load_bytes // (2 * SIDE * SIDE), 2 * SIDE)
        sm90.fence_proxy_async()
        sm90.mbarrier_arrive(free + _APART)
        cursor = next_slot(ring, cursor)
    return cursor

"""Multi-stage pipelines in shared memory, which a producer warp fills and consumer warpgroups empty.

Each stage has a buffer, a "full" mbarrier that TMA signals, and an "empty" one that the consumers signal. In between,
more warps may rewrite a load, to transpose NCHW or to apply a prologue, which a third mbarrier tells. The reserved
memory starts with these three arrays of barriers, 2 KiB in all. The buffers of operand b follow, and then those of a,
each aligned to 1 KiB.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from solvent.kernels import sm90, sm90_shared, sm90_wgmma
from solvent.runtime.device import Device
from solvent.runtime.language import VERSION, jit, tl

_MAX_STAGES = 40
_BARRIER_BYTES = 2048
_BARRIER_ARRAY_BYTES = tl.constexpr(768) if VERSION else 0


class Pipeline(NamedTuple):
    """One operand's stages. `start` and `barriers` count from the reserved memory's start."""

    start: int
    barriers: int
    stages: int
    stage_bytes: int
    load_bytes: int


class Memory(NamedTuple):
    """The reserved shared memory: one pipeline for each operand of WGMMA."""

    size: int
    a: Pipeline
    b: Pipeline


class Matrices(NamedTuple):
    """How the two operands lie in their buffers."""

    a: sm90_wgmma.Matrix
    b: sm90_wgmma.Matrix


class State(NamedTuple):
    """A warp's position in a pipeline."""

    stage: tl.tensor
    phase: tl.tensor  # the mbarriers' phase bit, which flips when the stage wraps round


def _stage_bytes(load_bytes: int) -> int:
    return load_bytes + -load_bytes % sm90.SWIZZLE_SPAN


def _room(device: Device, scratch_bytes: int) -> int:
    return device.shared_bytes - scratch_bytes - _BARRIER_BYTES - sm90.SWIZZLE_SPAN


def fits(device: Device, a_bytes: int, a_stages: int, b_bytes: int, b_stages: int, scratch_bytes: int) -> bool:
    needed = a_stages * _stage_bytes(a_bytes) + b_stages * _stage_bytes(b_bytes)
    return a_stages <= _MAX_STAGES and needed <= _room(device, scratch_bytes)


@functools.lru_cache(1024)
def memory(
    device: Device, a_bytes: int, b_bytes: int, b_steps: int, scratch_bytes: int, a_stages: int = 0, b_stages: int = 2
) -> Memory:
    """Divides the memory so that both pipelines get equally far ahead, unless `a_stages` is given.

    A load of b lasts for `b_steps`, and b has at least `b_stages`.
    """
    sizes, stages, steps = (_stage_bytes(a_bytes), _stage_bytes(b_bytes)), [a_stages or 2, b_stages], (1, b_steps)
    left = _room(device, scratch_bytes) - stages[0] * sizes[0] - stages[1] * sizes[1]
    while growable := [i for i in range(bool(a_stages), 2) if sizes[i] <= left and stages[i] < _MAX_STAGES]:
        shortest = min(growable, key=lambda i: (stages[i] - 1) * steps[i])
        stages[shortest] += 1
        left -= sizes[shortest]
    b = Pipeline(_BARRIER_BYTES, 0, stages[1], sizes[1], b_bytes)
    a = Pipeline(b.start + b.stages * b.stage_bytes, 8 * b.stages, stages[0], sizes[0], a_bytes)
    return Memory(a.start + a.stages * a.stage_bytes, a, b)


def after(pipe: Pipeline | None, load_bytes: int, stages: int) -> Pipeline:
    """The pipeline that follows `pipe`, or the first, for a kernel that lays out its memory itself."""
    start, barriers = (end(pipe), pipe.barriers + 8 * pipe.stages) if pipe else (_BARRIER_BYTES, 0)
    return Pipeline(start, barriers, stages, _stage_bytes(load_bytes), load_bytes)


def end(pipe: Pipeline) -> int:
    return pipe.start + pipe.stages * pipe.stage_bytes


def reserved_bytes(layout: Memory) -> int:
    return layout.size + sm90.SWIZZLE_SPAN


@jit
def init_barriers(
    layout: Memory, CONSUMERS: tl.constexpr, REWRITERS: tl.constexpr, MULTICAST: tl.constexpr = 1
) -> None:
    """Initializes all mbarriers. CONSUMERS warpgroups read each stage, and REWRITERS warps change those of b.

    If b is MULTICAST to several programs, its stages wait for the consumers of all.
    """
    base = sm90.shared_memory(layout.size)
    sm90.mbarrier_init(base, layout.a.stages + layout.b.stages, 1)
    sm90.mbarrier_init(base + _BARRIER_ARRAY_BYTES, layout.b.stages, 4 * CONSUMERS * MULTICAST)
    sm90.mbarrier_init(base + _BARRIER_ARRAY_BYTES + layout.a.barriers, layout.a.stages + 2, 4 * CONSUMERS)
    if REWRITERS > 0:
        sm90.mbarrier_init(base + 2 * _BARRIER_ARRAY_BYTES, layout.b.stages, REWRITERS)
    sm90.fence_proxy_async()


@jit
def init_barriers_of(base: tl.tensor, pipe: Pipeline, FILLERS: tl.constexpr, READERS: tl.constexpr) -> None:
    """Initializes the mbarriers of one pipeline, whose stages so many warps fill and read."""
    sm90.mbarrier_init(base + pipe.barriers, pipe.stages, FILLERS)
    sm90.mbarrier_init(base + pipe.barriers + _BARRIER_ARRAY_BYTES, pipe.stages, READERS)
    sm90.fence_proxy_async()


@jit
def share(pipe: Pipeline, WHICH: tl.constexpr, COUNT: tl.constexpr) -> Pipeline:
    """One of COUNT equal parts of the stages, for consumers that each have their own."""
    stages = pipe.stages // COUNT
    start, barriers = pipe.start + WHICH * stages * pipe.stage_bytes, pipe.barriers + 8 * WHICH * stages
    return Pipeline(start, barriers, stages, pipe.stage_bytes, pipe.load_bytes)


@jit
def ordering_barrier(base: tl.tensor, layout: Memory, WHICH: tl.constexpr) -> tl.tensor:
    """One of the two barriers that order ping-pong consumers. It waits for as many warps as read a stage."""
    return base + _BARRIER_ARRAY_BYTES + 8 * (layout.a.stages + layout.b.stages + WHICH)


@jit
def initial_state() -> State:
    return State(tl.program_id(0) * 0, tl.program_id(0) * 0)


@jit
def advance(pipe: Pipeline, state: State) -> State:
    wraps = state.stage + 1 == pipe.stages
    return State(tl.where(wraps, 0, state.stage + 1), state.phase ^ wraps.to(tl.int32))


@jit
def skip(pipe: Pipeline, state: State, count: tl.tensor) -> State:
    wraps = (state.stage + count) // pipe.stages
    return State(state.stage + count - wraps * pipe.stages, state.phase ^ (wraps & 1))


@jit
def stage(base: tl.tensor, pipe: Pipeline, state: State) -> tl.tuple:
    """The stage's buffer, and the barrier that its loads signal."""
    return base + pipe.start + state.stage * pipe.stage_bytes, base + pipe.barriers + 8 * state.stage


@jit
def wait_until_empty(loaded: tl.tensor, state: State) -> None:
    """Waits until the consumers have left the stage whose loads signal `loaded`."""
    sm90.mbarrier_wait(loaded + _BARRIER_ARRAY_BYTES, state.phase ^ 1)


@jit
def producer_acquire(base: tl.tensor, pipe: Pipeline, state: State, load_bytes: tl.tensor) -> tl.tuple:
    """Waits until the stage is empty. Returns its buffer, and the barrier that loads of `load_bytes` must signal."""
    buffer, loaded = stage(base, pipe, state)
    wait_until_empty(loaded, state)
    sm90.mbarrier_expect_tx(loaded, load_bytes)
    return buffer, loaded


@jit
def is_sender(state: State, PROGRAMS: tl.constexpr) -> tl.tensor:
    """Whether this program loads the stage, for all PROGRAMS of its cluster that acquire it. They take turns."""
    return (state.stage + state.phase + tl.program_id(0)) % PROGRAMS == 0


@jit
def producer_tail(base: tl.tensor, pipe: Pipeline, state: State) -> None:
    """Waits until all stages are empty. After a multicast, a program must not end while others may signal it."""
    for _ in range(pipe.stages):
        wait_until_empty(stage(base, pipe, state)[1], state)
        state = advance(pipe, state)


@jit
def rewritten_barrier(loaded: tl.tensor) -> tl.tensor:
    """What the consumers wait for in place of `loaded`, if threads write the stage."""
    return loaded + 2 * _BARRIER_ARRAY_BYTES


@jit
def consumer_wait(base: tl.tensor, pipe: Pipeline, state: State, REWRITERS: tl.constexpr) -> tl.tuple:
    """Waits until the stage is ready. Returns its buffer, and the barrier that releases it."""
    buffer, loaded = stage(base, pipe, state)
    sm90.mbarrier_wait(rewritten_barrier(loaded) if REWRITERS > 0 else loaded, state.phase)
    return buffer, loaded + _BARRIER_ARRAY_BYTES


@jit
def rewriter_release(loaded: tl.tensor) -> None:
    """Hands a rewritten stage to the consumers. `loaded` is the barrier that TMA has signalled."""
    sm90.fence_proxy_async()
    sm90.mbarrier_arrive(rewritten_barrier(loaded))


@jit
def load_nchw(
    source: tl.tensor,
    start: tl.tensor,
    rest: tl.tuple,
    buffer: tl.tensor,
    loaded: tl.tensor,
    NCHW_BOXES: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Fills a buffer with square boxes of channels by pixels. For alignment, `start & 7` pixels come before."""
    for square in tl.static_range(NCHW_BOXES):
        corner: tl.tuple = ((start & -8) + square * SIDE,)
        sm90.tma_load(source, corner + rest, (), buffer + square * 2 * SIDE * SIDE, loaded)


@jit
def transpose(base: tl.tensor, pipe: Pipeline, state: State, count: tl.tensor, SIDE: tl.constexpr) -> State:
    """Transposes the next `count` NCHW loads to channels last. It takes two warps."""
    for _ in range(count):
        buffer, loaded = stage(base, pipe, state)
        sm90.mbarrier_wait(loaded, state.phase)
        sm90_shared.transpose(buffer, pipe.load_bytes // (2 * SIDE * SIDE), 2 * SIDE)
        rewriter_release(loaded)
        state = advance(pipe, state)
    return state

"""Softmax in one kernel, with a tile of rows for each program (see `kernels.tile_iterator`).

A row that fits a program's registers is read once. A longer one is read twice: first for its online-softmax state,
the maximum and the sum of exp(x - maximum), then backwards for the result. If rows are split over programs, one launch
stores their partial states and a second combines them. The backward pass has only a sum for its state.

All warps do the same work, and the only shared memory is the compiler's, chiefly for a row's maximum and sum across
warps.
"""

from __future__ import annotations

from collections.abc import Sequence

from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.channel_io import load_partials, store_partials
from solvent.kernels.reduction import blended
from solvent.kernels.tile_iterator import (
    TileIterator,
    WorkTile,
    backwards,
    load_tiles,
    locate,
    program_work,
    reduced_indices,
    step_count,
    step_stride,
)
from solvent.kernels.tiling import Loop, Space, TileGrid, default_first
from solvent.ops.softmax.problem import SoftmaxProblem
from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl

_MAX_IN_REGISTERS = 16384
_LOOPS = Loop(2, 4, 4, 1), Loop(8, 2, 4, 1), Loop(16, 4, 2, 1), Loop(4, 8, 4, 1)
"""The configs for short rows, long ones, those too long for registers, and strided ones."""


@jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """The value to subtract before exp. A part of a row may hold only -inf, and must then add 0, not NaN."""
    return tl.where(peak == float("-inf"), 0, peak)


@jit
def _load(
    x: tl.tensor,
    dy: tl.tensor,
    views: tl.tuple,
    start: tl.tensor,
    work: WorkTile,
    iterator: TileIterator,
    EVICTS: tl.constexpr,
) -> tl.tuple:
    """One step's tiles of x and dy. Masked elements get values that change no state."""
    xs, dys = (
        load_tiles(x, views.x, start, work, iterator, EVICTS),
        load_tiles(dy, views.dy, start, work, iterator, EVICTS),
    )
    values: tl.tuple = ()
    for u in tl.static_range(iterator.UNROLL):
        value = xs[u].to(iterator.ACC_DTYPE)
        if dy is None:
            value = tl.where(reduced_indices(start + u * iterator.REDUCED, iterator)[1], value, float("-inf"))
        values += (value,)
    return values, dys


@jit
def _highest(xs: tl.tuple) -> tl.tensor:
    highest = xs[0]
    for u in tl.static_range(1, len(xs)):
        highest = tl.maximum(highest, xs[u])
    return highest


@jit
def _terms(xs: tl.tuple, dys: tl.tuple, peak: tl.tensor, LOG: tl.constexpr, IS_BACKWARD: tl.constexpr) -> tl.tensor:
    """Each lane's sum over one step's tiles."""
    total = tl.zeros_like(xs[0])
    for u in tl.static_range(len(xs)):
        if not IS_BACKWARD:
            total += tl.exp(xs[u] - _finite(peak))
        elif LOG:
            total += dys[u].to(total.dtype)
        else:
            total += dys[u].to(total.dtype) * xs[u]
    return total


@jit
def _over_lanes(peaks: tl.tensor, totals: tl.tensor) -> tl.tuple:
    peak = tl.max(peaks, 0)
    return peak, tl.sum(totals * tl.exp(peaks - _finite(peak)), 0)


@jit
def _measure(
    x: tl.tensor, dy: tl.tensor, views: tl.tuple, work: WorkTile, iterator: TileIterator, LOG: tl.constexpr
) -> tl.tuple:
    """The state of the program's split. Each lane keeps its own until the end, so no step waits for another warp."""
    totals = tl.zeros((iterator.REDUCED, iterator.KEPT), iterator.ACC_DTYPE)
    peaks = totals - (float("inf") if dy is None else 0.0)
    for start in tl.range(work.first, iterator.reduced, step_stride(iterator), num_stages=iterator.STAGES):
        xs, dys = _load(x, dy, views, start, work, iterator, False)
        if dy is None:
            highest = tl.maximum(peaks, _highest(xs))
            peaks, totals = highest, totals * tl.exp(peaks - _finite(highest))
        totals += _terms(xs, dys, peaks, LOG, dy is not None)
    return _over_lanes(peaks, totals)


@jit
def _combine(partials: tl.tensor, work: WorkTile, iterator: TileIterator) -> tl.tuple:
    totals = tl.zeros((iterator.PARTIALS, iterator.KEPT), iterator.ACC_DTYPE)
    peaks = totals - float("inf")
    for start in range(0, iterator.splits, iterator.PARTIALS):
        split = start + tl.arange(0, iterator.PARTIALS)
        others, more = load_partials(partials, 2, split, work, iterator)
        others = tl.where((split < iterator.splits)[:, None], others, float("-inf"))
        highest = tl.maximum(peaks, others)
        peaks, totals = highest, totals * tl.exp(peaks - _finite(highest)) + more * tl.exp(others - _finite(highest))
    return _over_lanes(peaks, totals)


@jit
def _write(
    old: tl.tensor,
    y: tl.tensor,
    views: tl.tuple,
    start: tl.tensor,
    xs: tl.tuple,
    dys: tl.tuple,
    terms: tl.tuple,
    work: WorkTile,
    iterator: TileIterator,
    LOG: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    peak, total, alpha, beta = terms
    for u in tl.static_range(iterator.UNROLL):
        if IS_BACKWARD:
            g = dys[u].to(iterator.ACC_DTYPE)
            value = g - tl.exp(xs[u]) * total if LOG else xs[u] * (g - total)
        else:
            lowered = xs[u] - _finite(peak)
            value = lowered - tl.log(total) if LOG else tl.exp(lowered) * (1 / total)
        offsets, mask = locate(views.y, start + u * iterator.REDUCED, work, iterator)
        tl.store(y + offsets, blended(value, old, offsets, mask, (alpha, beta)).to(y.dtype.element_ty), mask)


@jit
def softmax_rows(
    x: tl.tensor,
    dy: tl.tensor,
    old: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    iterator: TileIterator,
    views: tl.tuple,
    LOG: tl.constexpr,
    IN_REGISTERS: tl.constexpr,
) -> None:
    """With `dy`, x is the forward result and y the gradient. Without y it stores `partials`; with both, reads them."""
    IS_BACKWARD: tl.constexpr = dy is not None
    work = program_work(iterator, False)
    if IN_REGISTERS:
        xs, dys = _load(x, dy, views, work.first, work, iterator, False)
        peak = tl.zeros((iterator.KEPT,), iterator.ACC_DTYPE) if IS_BACKWARD else tl.max(_highest(xs), 0)
        total = tl.sum(_terms(xs, dys, peak, LOG, IS_BACKWARD), 0)
        _write(old, y, views, work.first, xs, dys, (peak, total, alpha, beta), work, iterator, LOG, IS_BACKWARD)
    else:
        if y is not None and partials is not None:
            peak, total = _combine(partials, work, iterator)
        else:
            peak, total = _measure(x, dy, views, work, iterator, LOG)
        if y is None:
            store_partials(partials, (peak, total), work, iterator)
        else:
            for step in range(step_count(work, iterator)):
                at = backwards(step, work, iterator)
                xs, dys = _load(x, dy, views, at, work, iterator, True)
                _write(old, y, views, at, xs, dys, (peak, total, alpha, beta), work, iterator, LOG, IS_BACKWARD)


def _space(problem: SoftmaxProblem) -> Space:
    return Space(problem.logical_shape, problem.logical_specs, problem.batch_dims, problem.dims)


class DirectSoftmax(Direct[SoftmaxProblem]):
    def configs(self, problem: SoftmaxProblem, device: Device) -> Sequence[Loop]:
        if _space(problem).is_kept_inner and problem.length > 32:
            return default_first(_LOOPS, 3)
        return default_first(_LOOPS, (problem.length > 1024) + (problem.length > _MAX_IN_REGISTERS))

    def launch(self, problem: SoftmaxProblem, config: Loop, launches: Launches) -> None:
        source, result = ("x", "y") if problem.direction == FORWARD else ("y", "dx")
        space, device = _space(problem), launches.device
        whole = space.whole(config, _MAX_IN_REGISTERS, exact=space.is_kept_inner)
        grid = TileGrid(space, device, whole) if whole else space.looping(device, config)
        constants, factors = {"LOG": problem.log, "IN_REGISTERS": bool(whole)}, ("alpha", "beta")
        if grid.splits > 1:
            launches.scratch("partials", space.acc_dtype, 2 * grid.splits * space.kept)
            launches.add(softmax_rows, grid, (source, "dy", "", "", "partials"), factors, **constants)
        launches.add(softmax_rows, grid, (source, "dy", "old", result, "partials"), factors, **constants)


SOLVERS = (DirectSoftmax("softmax.direct.fwd", FORWARD), DirectSoftmax("softmax.direct.bwd", BACKWARD))

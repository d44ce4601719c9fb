"""Softmax in one kernel. A row that fits a program's registers is read once, and a longer one twice.

A row's state is its maximum, and the sum of exp(x - maximum). The backward pass has only a sum.
"""

from __future__ import annotations

from collections.abc import Sequence

from solvent.ops.common.field_problem import BACKWARD, FORWARD
from solvent.ops.common.grids import Grid, Loop, Space
from solvent.ops.common.launches import Direct, Launches
from solvent.ops.common.reduction import blended
from solvent.ops.common.vectors import load_parts, store_parts
from solvent.ops.common.walk import (
    Share,
    Walk,
    backwards,
    load_tiles,
    locate,
    pitch_of,
    program_share,
    samples_from,
    steps_of,
)
from solvent.ops.softmax.problem import SoftmaxProblem
from solvent.runtime.device import Device
from solvent.runtime.language import jit, tl

_MOST_HELD = 16384


@jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """What comes off before exp. A part of a row may hold only -inf, and must then add 0, not NaN."""
    return tl.where(peak == float("-inf"), 0, peak)


@jit
def _load(
    x: tl.tensor, dy: tl.tensor, views: tl.tuple, start: tl.tensor, share: Share, walk: Walk, EVICTS: tl.constexpr
) -> tl.tuple:
    """Samples that do not exist change no state."""
    xs, dys = load_tiles(x, views[0], start, share, walk, EVICTS), load_tiles(dy, views[1], start, share, walk, EVICTS)
    values: tl.tuple = ()
    for u in tl.static_range(walk.UNROLL):
        value = xs[u].to(walk.SUM)
        if dy is None:
            value = tl.where(samples_from(start + u * walk.SAMPLES, walk)[1], value, float("-inf"))
        values += (value,)
    return values, dys


@jit
def _state(xs: tl.tuple, dys: tl.tuple, walk: Walk, LOG: tl.constexpr, IS_BACKWARD: tl.constexpr) -> tl.tuple:
    peak, total = tl.zeros((walk.CHANNELS,), walk.SUM), tl.zeros_like(xs[0])
    if not IS_BACKWARD:
        highest = xs[0]
        for u in tl.static_range(1, walk.UNROLL):
            highest = tl.maximum(highest, xs[u])
        peak = tl.max(highest, 0)
    for u in tl.static_range(walk.UNROLL):
        if not IS_BACKWARD:
            total += tl.exp(xs[u] - _finite(peak))
        elif LOG:
            total += dys[u].to(walk.SUM)
        else:
            total += dys[u].to(walk.SUM) * xs[u]
    return peak, tl.sum(total, 0)


@jit
def _merge(peak: tl.tensor, total: tl.tensor, other_peak: tl.tensor, other_total: tl.tensor) -> tl.tuple:
    highest = tl.maximum(peak, other_peak)
    return highest, total * tl.exp(peak - _finite(highest)) + other_total * tl.exp(other_peak - _finite(highest))


@jit
def _combine(parts: tl.tensor, share: Share, walk: Walk) -> tl.tuple:
    peak, total = tl.full((walk.CHANNELS,), float("-inf"), walk.SUM), tl.zeros((walk.CHANNELS,), walk.SUM)
    for start in range(0, walk.splits, walk.PARTS):
        split = start + tl.arange(0, walk.PARTS)
        peaks, totals = load_parts(parts, 2, split, share, walk)
        peaks = tl.where((split < walk.splits)[:, None], peaks, float("-inf"))
        highest = tl.max(peaks, 0)
        peak, total = _merge(peak, total, highest, tl.sum(totals * tl.exp(peaks - _finite(highest)), 0))
    return peak, total


@jit
def _write(
    old: tl.tensor,
    y: tl.tensor,
    views: tl.tuple,
    start: tl.tensor,
    xs: tl.tuple,
    dys: tl.tuple,
    terms: tl.tuple,
    share: Share,
    walk: Walk,
    LOG: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    peak, total, alpha, beta = terms
    for u in tl.static_range(walk.UNROLL):
        if IS_BACKWARD:
            g = dys[u].to(walk.SUM)
            value = g - tl.exp(xs[u]) * total if LOG else xs[u] * (g - total)
        else:
            lowered = xs[u] - _finite(peak)
            value = lowered - tl.log(total) if LOG else tl.exp(lowered) * (1 / total)
        offsets, mask = locate(views[3], start + u * walk.SAMPLES, share, walk)
        tl.store(y + offsets, blended(value, old, offsets, mask, (alpha, beta)).to(y.dtype.element_ty), mask)


@jit
def softmax_rows(
    x: tl.tensor,
    dy: tl.tensor,
    old: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    walk: Walk,
    views: tl.tuple,
    LOG: tl.constexpr,
    HOLDS: tl.constexpr,
) -> None:
    """With `dy`, x is the forward result and y the gradient. Without y it stores `parts`; with both it reads them."""
    IS_BACKWARD: tl.constexpr = dy is not None
    share = program_share(walk, False)
    if HOLDS:
        xs, dys = _load(x, dy, views, share.first, share, walk, False)
        peak, total = _state(xs, dys, walk, LOG, IS_BACKWARD)
        _write(old, y, views, share.first, xs, dys, (peak, total, alpha, beta), share, walk, LOG, IS_BACKWARD)
    else:
        if y is not None and parts is not None:
            peak, total = _combine(parts, share, walk)
        else:
            peak, total = tl.full((walk.CHANNELS,), float("-inf"), walk.SUM), tl.zeros((walk.CHANNELS,), walk.SUM)
            for start in tl.range(share.first, walk.samples, pitch_of(walk), num_stages=walk.STAGES):
                early, early_dys = _load(x, dy, views, start, share, walk, False)
                highest, more = _state(early, early_dys, walk, LOG, IS_BACKWARD)
                peak, total = _merge(peak, total, highest, more)
        if y is None:
            store_parts(parts, (peak, total), share, walk)
        else:
            for step in range(steps_of(share, walk)):
                at = backwards(step, share, walk)
                xs, dys = _load(x, dy, views, at, share, walk, True)
                _write(old, y, views, at, xs, dys, (peak, total, alpha, beta), share, walk, LOG, IS_BACKWARD)


class DirectSoftmax(Direct[SoftmaxProblem]):
    def configs(self, problem: SoftmaxProblem, device: Device) -> Sequence[Loop]:
        return Loop(4, 4, spread=4, stages=1), Loop(8, 2, spread=4, stages=1), Loop(16, 4, spread=2, stages=1)

    def launch(self, problem: SoftmaxProblem, config: Loop, launches: Launches) -> None:
        source, result = ("x", "y") if problem.direction == FORWARD else ("y", "dx")
        space, device = Space(problem.frame, problem.frames, problem.free_dims, problem.dims), launches.device
        whole = space.whole(config, _MOST_HELD)
        grid = Grid(space, device, whole) if whole else space.looping(device, config)
        constants, factors = {"LOG": problem.log, "HOLDS": bool(whole)}, ("alpha", "beta")
        if grid.splits > 1:
            launches.scratch("parts", space.sum_type, 2 * grid.splits * space.channels)
            launches.add(softmax_rows, grid, (source, "dy", "", "", "parts"), factors, **constants)
        launches.add(softmax_rows, grid, (source, "dy", "old", result, "parts"), factors, **constants)


SOLVERS = (DirectSoftmax("softmax.direct.fwd", FORWARD), DirectSoftmax("softmax.direct.bwd", BACKWARD))

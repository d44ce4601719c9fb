"""Pooling's forward kernel. Each element of a program's tile (see `tiling`) loops over the taps of one window.

All warps do the same work, and the only shared memory is the compiler's, if it converts a tile's layout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import FORWARD
from solvent.kernels.coordinates import coordinates, divisors
from solvent.kernels.rounding import rounded_for
from solvent.kernels.tiling import Tile
from solvent.kernels.unrolling import Unrolling
from solvent.ops.pool.problem import AROUND_NORM, PoolProblem
from solvent.ops.pool.solvers.tiling import (
    PoolGrid,
    PoolIterator,
    bounds,
    inverse_count,
    load_channels,
    program_positions,
    tiles,
)
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed

_MAX_UNROLLED, _ADAPTIVE_UNROLLED = 9, 4


@jit
def pool_windows(
    x: tl.tensor,
    y: tl.tensor,
    indices: tl.tensor,
    signs: tl.tensor,
    iterator: PoolIterator,
    spans: tl.tuple,
    strides: tl.tuple,
    steps: tl.tuple,
    groups: tl.tuple,
    chunks: tl.tensor,
    chunk_axes: tl.tuple,
    IS_MAX: tl.constexpr,
    BY_WINDOW: tl.constexpr,
    DIVISOR: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
) -> None:
    """Pools one tile. `steps` are the unrolled taps: a box of `groups`, of which `chunks` cover the window."""
    image, channel, windows, exists = program_positions(iterator)
    source, target = image * strides.x[0] + channel * strides.x[1], image * strides.y[0] + channel * strides.y[1]
    starts: tl.tuple = ()
    ends: tl.tuple = ()
    index = tl.zeros(exists.shape, tl.int64 if iterator.INDEX_64 and not BY_WINDOW else tl.int32)
    for axis in tl.static_range(len(spans)):
        start, end = bounds(windows[axis], spans[axis], iterator)
        starts += (start,)
        ends += (tl.minimum(end, spans[axis].size.value),)
        target += windows[axis] * strides.y[axis + 2]
        # A window of nothing but -inf keeps its first tap inside the image.
        first = (tl.maximum(-start, 0) + (spans[axis].DILATION - 1)) // spans[axis].DILATION
        if BY_WINDOW:
            index = index * spans[axis].TAPS + first.to(index.dtype)
        else:
            index = index * spans[axis].size.value + start + first * spans[axis].DILATION
    NOTHING: tl.constexpr = float("-inf") if IS_MAX else 0.0
    result = tl.full(exists.shape, NOTHING, iterator.ACC_DTYPE)
    if signs is not None:
        scale = load_channels(signs, channel, iterator).to(iterator.ACC_DTYPE)
        # Under a scale of 0 all values are equal, so none is larger than the first by the margin.
        sign, margin = tl.where(scale < 0, -1.0, 1.0), tl.where(scale == 0, 1e38, 0.0)
    for chunk in range(chunks):
        corner = coordinates(chunk, chunk_axes, iterator.INDEX_64)
        for s in tl.static_range(len(steps)):
            offsets, inside, number = source, exists, 0
            for axis in tl.static_range(len(spans)):
                tap = corner[axis] * groups[axis] + steps[s][axis]
                at = starts[axis] + tap * spans[axis].DILATION
                inside &= within(at, ends[axis], iterator.INDEX_64)
                offsets += at * strides.x[axis + 2]
                number = number * spans[axis].TAPS + tap if BY_WINDOW else number * spans[axis].size.value + at
            value = tl.load(x + offsets, inside, NOTHING if signs is None else float("nan")).to(iterator.ACC_DTYPE)
            if not IS_MAX:
                result += value
            elif signs is not None:
                takes = value * sign - margin > result
                result, index = tl.where(takes, value * sign, result), tl.where(takes, number, index).to(index.dtype)
            elif indices is None:
                result = tl.maximum(result, value, tl.PropagateNan.ALL)
            else:
                takes = (value > result) | (value != value)
                result, index = tl.where(takes, value, result), tl.where(takes, number, index).to(index.dtype)
    if signs is not None:
        result *= sign
    if not IS_MAX:
        result *= inverse_count(windows, spans, iterator, DIVISOR, COUNTS_PADDING)
    tl.store(y + target, rounded_for(y, result), exists)
    if indices is not None:
        tl.store(indices + target, index.to(indices.dtype.element_ty), exists)


class DirectForward(Direct[PoolProblem]):
    features = AROUND_NORM

    def configs(self, problem: PoolProblem, device: Device) -> Sequence[Tile]:
        return tiles(problem)

    def launch(self, problem: PoolProblem, config: Tile, launches: Launches) -> None:
        taps = [axis.taps for axis in problem.axes]
        # Adaptive windows change with the image, which must not cost a kernel.
        unrolled = [*[1] * (len(taps) - 1), _ADAPTIVE_UNROLLED] if problem.output else taps
        unrolling = Unrolling.of(unrolled, _MAX_UNROLLED)
        counts = list(map(ceil_div, taps, unrolling.groups))
        is_single = problem.kernel and math.prod(counts) == 1
        launches.add(
            pool_windows,
            PoolGrid(problem, launches.device, config, problem.y.shape[2:]),
            ("x", "y", "indices", "signs"),
            steps=unrolling.steps(),
            groups=tuple(map(Fixed, unrolling.groups)),
            chunks=Fixed(1) if is_single else math.prod(counts),
            chunk_axes=divisors(counts),
            IS_MAX=problem.mode == "max",
            BY_WINDOW=problem.indices == "window",
            DIVISOR=problem.divisor or 0,
            COUNTS_PADDING=problem.count_padding,
        )


SOLVERS = (DirectForward("pool.direct.fwd", FORWARD),)

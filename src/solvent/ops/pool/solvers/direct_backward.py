"""Pooling's backward kernels. Each element of dx gathers from the windows that hold it, so nothing is atomic.

For the usual small windows, each element of a program's tile (see `tiling`) takes a cell of one stride along each
axis, whose positions are its phases. All cells meet their windows in the same way, so the tap on each phase is known
when compiling, and a window is loaded once for the whole cell.

All warps do the same work, and the only shared memory is the compiler's, if it converts a tile's layout.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from solvent.activations.kernels import kind
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import BACKWARD
from solvent.kernels.coordinates import coordinates, divisors
from solvent.kernels.rounding import rounded_for
from solvent.kernels.tiling import Tile
from solvent.ops.batch_norm.problem import TERMS
from solvent.ops.batch_norm.solvers.backward import input_gradient
from solvent.ops.pool.problem import AROUND_NORM, Axis, PoolProblem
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
from solvent.runtime.indexing import ceil_div, divide, within
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed

_MAX_TAPS, _MAX_PHASES = 27, 9


@jit
def _window(
    dy: tl.tensor,
    indices: tl.tensor,
    image: tl.tensor,
    channel: tl.tensor,
    windows: tl.tuple,
    exists: tl.tensor,
    iterator: PoolIterator,
    spans: tl.tuple,
    strides: tl.tuple,
    DIVISOR: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
) -> tl.tuple:
    """A window's gradient for one tap, and its saved index. The gradient is 0 for a window that does not exist."""
    offsets, index_offsets = image * strides.dy[0] + channel * strides.dy[1], 0
    if indices is not None:
        index_offsets = image * strides.indices[0] + channel * strides.indices[1]
    for axis in tl.static_range(len(spans)):
        exists &= within(windows[axis], spans[axis].windows.value, iterator.INDEX_64)
        offsets += windows[axis] * strides.dy[axis + 2]
        if indices is not None:
            index_offsets += windows[axis] * strides.indices[axis + 2]
    g = tl.load(dy + offsets, exists, 0.0).to(iterator.ACC_DTYPE)
    if indices is None:
        g *= inverse_count(windows, spans, iterator, DIVISOR, COUNTS_PADDING)
        index = offsets
    else:
        index = tl.load(indices + index_offsets, exists, 0).to(tl.int64 if iterator.INDEX_64 else tl.int32)
    return g, index


@jit
def _load_terms(terms: tl.tuple, channel: tl.tensor, iterator: PoolIterator, spans: tl.tuple) -> tl.tuple:
    """A batch norm's terms, with level and tilt turned from means over the windows into means over the image."""
    share = tl.full((), 1, terms[0].dtype.element_ty)
    for axis in tl.static_range(len(spans)):
        share = share * spans[axis].windows.value / spans[axis].size.value
    found: tl.tuple = ()
    for i in tl.static_range(len(terms)):
        found += (load_channels(terms[i], channel, iterator) * (share if i >= 3 else 1),)
    return found


@jit
def _locate(
    origin: tl.tensor, cell: tl.tuple, phase: tl.tuple, exists: tl.tensor, spans: tl.tuple, strides: tl.tuple
) -> tl.tuple:
    """One phase of the cell: its offset in dx, its mask, and its index in the image."""
    number = 0
    for axis in tl.static_range(len(spans)):
        at = cell[axis] * spans[axis].STRIDE + phase[axis]
        exists &= at < spans[axis].size.value
        origin += at * strides.dx[axis + 2]
        number = number * spans[axis].size.value + at
    return origin, exists, number


@jit
def unpool_cells(
    dy: tl.tensor,
    indices: tl.tensor,
    dx: tl.tensor,
    x: tl.tensor,
    terms: tl.tuple,
    iterator: PoolIterator,
    spans: tl.tuple,
    strides: tl.tuple,
    shifts: tl.tuple,
    phases: tl.tuple,
    taps: tl.tuple,
    STORE_WIDTH: tl.constexpr,
    BY_WINDOW: tl.constexpr,
    DIVISOR: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    activation: tl.tuple,
) -> None:
    """Writes a tile of cells. `shifts` lead from a cell to its windows, and `taps` has their taps by phase, or -1."""
    image, channel, cell, exists = program_positions(iterator)
    origin = image * strides.dx[0] + channel * strides.dx[1]
    if x is not None:  # early, so that all loads are in flight together
        norm = _load_terms(terms, channel, iterator, spans)
        xs: tl.tuple = ()
        for p in tl.static_range(len(phases)):
            offsets, inside, _number = _locate(origin, cell, phases[p], exists, spans, strides)
            xs += (tl.load(x + offsets, inside, 0.0),)
    totals: tl.tuple = ()
    for _ in tl.static_range(len(phases)):
        totals += (tl.zeros(exists.shape, iterator.ACC_DTYPE),)
    for w in tl.static_range(len(shifts)):
        windows: tl.tuple = ()
        for axis in tl.static_range(len(spans)):
            windows += (cell[axis] + shifts[w][axis],)
        g, index = _window(
            dy, indices, image, channel, windows, exists, iterator, spans, strides, DIVISOR, COUNTS_PADDING
        )
        sums: tl.tuple = ()
        for p in tl.static_range(len(phases)):
            total = totals[p]
            if taps[w][p] >= 0:
                if indices is None:
                    total += g
                elif BY_WINDOW:
                    total = tl.where(index == taps[w][p], total + g, total)
                else:
                    total = tl.where(
                        index == _locate(origin, cell, phases[p], exists, spans, strides)[2], total + g, total
                    )
            sums += (total,)
        totals = sums
    if x is not None:
        gradients: tl.tuple = ()
        for p in tl.static_range(len(phases)):
            gradients += (input_gradient(totals[p], xs[p].to(iterator.ACC_DTYPE), xs[p], norm, activation, ""),)
        totals = gradients
    for p in tl.static_range(0, len(phases), STORE_WIDTH):
        offsets, inside, _number = _locate(origin, cell, phases[p], exists, spans, strides)
        if STORE_WIDTH > 1:  # one store, or each would fill only a part of every sector
            step = tl.arange(0, STORE_WIDTH)[None, None, :]
            fits = (STORE_WIDTH * cell[len(spans) - 1])[:, :, None] + step < spans[len(spans) - 1].size.value
            if STORE_WIDTH == 2:
                values = tl.join(totals[p], totals[p + 1])
            else:
                values = tl.join(tl.join(totals[p], totals[p + 2]), tl.join(totals[p + 1], totals[p + 3]))
                values = tl.reshape(values, (exists.shape[0], exists.shape[1], 4))
            tl.store(dx + (offsets[:, :, None] + step), rounded_for(dx, values), inside[:, :, None] & fits)
        else:
            tl.store(dx + offsets, rounded_for(dx, totals[p]), inside)


@jit
def unpool_elements(
    dy: tl.tensor,
    indices: tl.tensor,
    dx: tl.tensor,
    x: tl.tensor,
    terms: tl.tuple,
    iterator: PoolIterator,
    spans: tl.tuple,
    strides: tl.tuple,
    num_windows: tl.tensor,
    window_axes: tl.tuple,
    BY_WINDOW: tl.constexpr,
    DIVISOR: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    activation: tl.tuple,
) -> None:
    """Writes a tile of dx for any windows. An element goes back from the last window that starts at or before it."""
    image, channel, position, exists = program_positions(iterator)
    target = image * strides.dx[0] + channel * strides.dx[1]
    lasts: tl.tuple = ()
    for axis in tl.static_range(len(spans)):
        target += position[axis] * strides.dx[axis + 2]
        if spans[axis].STRIDE == 0:
            last = divide((position[axis] + 1) * spans[axis].windows.value - 1, spans[axis].size, iterator.INDEX_64)[0]
        else:
            last = (position[axis] + spans[axis].PADDING) // spans[axis].STRIDE
        lasts += (tl.minimum(last, spans[axis].windows.value - 1),)
    total = tl.zeros(exists.shape, iterator.ACC_DTYPE)
    for window in range(num_windows):
        back = coordinates(window, window_axes, iterator.INDEX_64)
        windows: tl.tuple = ()
        holds, number = exists, 0
        for axis in tl.static_range(len(spans)):
            windows += (lasts[axis] - back[axis],)
            start, end = bounds(tl.maximum(windows[axis], 0), spans[axis], iterator)
            holds &= (position[axis] < end) & ((position[axis] - start) % spans[axis].DILATION == 0)
            if BY_WINDOW:
                number = number * spans[axis].TAPS + (position[axis] - start) // spans[axis].DILATION
            else:
                number = number * spans[axis].size.value + position[axis]
        g, index = _window(
            dy, indices, image, channel, windows, holds, iterator, spans, strides, DIVISOR, COUNTS_PADDING
        )
        total += g if indices is None else tl.where(index == number, g, 0)
    if x is not None:
        own = tl.load(x + target, exists, 0.0).to(iterator.ACC_DTYPE)
        total = input_gradient(total, own, own, _load_terms(terms, channel, iterator, spans), activation, "")
    tl.store(dx + target, rounded_for(dx, total), exists)


def _taps_by_phase(axes: Sequence[Axis]) -> dict[tuple[int, ...], dict[tuple[int, ...], int]]:
    """The tap's number, by the shift from a cell to a window and by the phase in the cell."""
    found: dict[tuple[int, ...], dict[tuple[int, ...], int]] = {}
    for number, tap in enumerate(itertools.product(*(range(axis.taps) for axis in axes))):
        cells, phase = zip(
            *(divmod(t * a.dilation - a.padding, a.stride) for t, a in zip(tap, axes, strict=True)), strict=True
        )
        found.setdefault(tuple(-cell for cell in cells), {})[phase] = number
    return found


class DirectBackward(Direct[PoolProblem]):
    features = AROUND_NORM

    def configs(self, problem: PoolProblem, device: Device) -> Sequence[Tile]:
        return tiles(problem)

    def launch(self, problem: PoolProblem, config: Tile, launches: Launches) -> None:
        axes, device, tensors = problem.axes, launches.device, ("dy", "indices", "dx", "x", TERMS)
        constants = {
            "BY_WINDOW": problem.indices == "window",
            "DIVISOR": problem.divisor or 0,
            "COUNTS_PADDING": problem.count_padding,
            "activation": kind(problem.activation),
        }
        if problem.output or problem.taps > _MAX_TAPS or math.prod(axis.stride for axis in axes) > _MAX_PHASES:
            counts, grid = [axis.overlaps for axis in axes], PoolGrid(problem, device, config, problem.x.shape[2:])
            launches.add(
                unpool_elements, grid, tensors, num_windows=math.prod(counts), window_axes=divisors(counts), **constants
            )
            return
        store_width = axes[-1].stride if axes[-1].stride in (2, 4) and problem.x.strides[-1] == 1 else 1
        grid = PoolGrid(problem, device, config, [ceil_div(axis.size, axis.stride) for axis in axes], store_width)
        taps_by_phase, phases = _taps_by_phase(axes), list(itertools.product(*(range(axis.stride) for axis in axes)))
        launches.add(
            unpool_cells,
            grid,
            tensors,
            shifts=tuple(tuple(map(Fixed, shift)) for shift in taps_by_phase),
            phases=tuple(tuple(map(Fixed, phase)) for phase in phases),
            taps=tuple(tuple(Fixed(taps.get(phase, -1)) for phase in phases) for taps in taps_by_phase.values()),
            STORE_WIDTH=store_width if grid.is_nchw else 1,
            **constants,
        )


SOLVERS = (DirectBackward("pool.direct.bwd", BACKWARD),)

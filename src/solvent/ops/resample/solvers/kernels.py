"""Resampling's kernels. A program has one tile, which it slides along one axis.

A launch resamples up to three axes, each in its own way:

- The `inner` axis lies in the tile, and its taps are worked out once. A `Tiling` loads each tap from memory. With
  `Segments`, a program loads stretches of rows once, and picks the taps from them through shared memory.
- On the `outer` axis a program has one position, and loads a tile for each of its taps.
- Along the `sliding` axis, a program keeps a window of TAPS tiles in registers. So it loads each source tile once,
  however many results depend on it.

The gradient gathers too: an element finds the first result that reads it, and adds its readers in a fixed order.
A term that does not count is always left out, as its weight of 0 would spread infinities.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from solvent.kernels.coordinates import coordinates, offset_of
from solvent.kernels.rounding import rounded_for
from solvent.ops.resample.solvers.taps import (
    Rule,
    Span,
    clamped,
    first_reader,
    first_term,
    share,
    taps_of,
    terms,
)
from solvent.runtime.indexing import FastDivmod, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Integer


class Grid(NamedTuple):
    axes: tuple[FastDivmod, ...]
    """They split a program's index into a tile of rows, an outer position, a run and a tile within the rows."""
    run: Integer
    """The positions on the sliding axis that one program writes."""
    SEGMENTS: Any
    """Whether the tiles are `Segments`."""
    ACC_DTYPE: Any
    INDEX_64: Any


class Tiling(NamedTuple):
    """Tiles of ROWS by LANES, with adjacent lanes. They have one shape in the source and the target."""

    rows: Integer
    lanes: Integer
    row_axes: tuple[FastDivmod, ...]
    lane_axes: tuple[FastDivmod, ...]
    source_strides: tuple[Integer, ...]
    """The stride along each axis of the rows and lanes, or 0 along the inner one."""
    target_strides: tuple[Integer, ...]
    INNER_AXIS: Integer
    ROWS: Integer
    LANES: Integer
    VECTOR: Integer
    """The lanes in one load."""
    TRANSPOSED: Any
    """Whether the lanes are the tile's first dimension."""


class Segments(NamedTuple):
    """Flat tiles that hold a stretch of each of several rows. A row is the inner axis with the channels inside it.

    They are flat so that rows of any length fill them, and as Triton gathers from other tiles with many shuffles.
    """

    rows: Integer
    tile_rows: Integer
    row_axes: tuple[FastDivmod, ...]
    source_strides: tuple[Integer, ...]
    target_strides: tuple[Integer, ...]
    source_row: Integer
    target_row: Integer
    """The elements in a whole row."""
    segment: Integer
    """The elements of one row in a source tile."""
    positions: Integer
    """The inner positions of one row in a target tile."""
    source_axes: tuple[FastDivmod, ...]
    """They split an index in a source tile into a row and a place in its segment."""
    target_axes: tuple[FastDivmod, ...]
    """They split an index in a target tile into a row, a position and, if a row has several, a channel."""
    SOURCE: Integer
    TARGET: Integer
    """The sizes of the tiles."""
    TERMS: Integer
    """The inner axis's UNROLLED, rounded up to a power of two."""
    VECTOR: Integer


@jit
def _tile(row_tile: tl.tensor, lane_tile: tl.tensor, tiling: Tiling, INDEX_64: tl.constexpr) -> tl.tuple:
    """A tile's offsets in the source and the target, its mask, and its positions on the inner axis."""
    rows = row_tile * tiling.ROWS + tl.arange(0, tiling.ROWS)
    lanes = lane_tile * tiling.LANES + tl.arange(0, tiling.LANES)
    # Spare rows and lanes repeat earlier ones, as a masked load costs more instructions.
    kept_rows = tl.minimum(rows, tiling.rows - 1)
    kept_lanes = tl.where(lanes < tiling.lanes, lanes, lanes % tiling.VECTOR)
    if tiling.VECTOR > 1:
        kept_lanes = tl.max_contiguous(tl.multiple_of(kept_lanes, tiling.VECTOR), tiling.VECTOR)
    if tiling.TRANSPOSED:
        row, lane = kept_rows[None, :], kept_lanes[:, None]
        exists = (rows < tiling.rows)[None, :] & (lanes < tiling.lanes)[:, None]
    else:
        row, lane = kept_rows[:, None], kept_lanes[None, :]
        exists = (rows < tiling.rows)[:, None] & (lanes < tiling.lanes)[None, :]
    place = coordinates(row, tiling.row_axes, INDEX_64) + coordinates(lane, tiling.lane_axes, INDEX_64)
    source, target = place[0] * tiling.source_strides[0], place[0] * tiling.target_strides[0]
    for axis in tl.static_range(1, len(place)):
        source = source + place[axis] * tiling.source_strides[axis]
        target = target + place[axis] * tiling.target_strides[axis]
    return source, target, exists, place[tiling.INNER_AXIS]


@jit
def _segments(
    row_tile: tl.tensor, part: tl.tensor, tiling: Segments, inner: Span, rule: Rule, INDEX_64: tl.constexpr
) -> tl.tuple:
    """A tile's offsets in the source and the target, the target's mask, and the picks that `_picked` takes."""
    first_row, first_position, channels = row_tile * tiling.tile_rows, part * tiling.positions, inner.target_stride
    last_row = tl.minimum(first_row + tiling.tile_rows, tiling.rows) - 1
    start = first_term(first_position, inner, rule) * channels // tiling.VECTOR * tiling.VECTOR
    start = tl.minimum(start, tiling.source_row - tiling.segment)
    # Spare rows repeat the last one, as a masked load costs more instructions.
    row, column = coordinates(tl.arange(0, tiling.SOURCE), tiling.source_axes, False)
    rows = coordinates(tl.minimum(first_row + row, last_row), tiling.row_axes, INDEX_64)
    source = offset_of(rows, tiling.source_strides, 1) + (start + column)
    if tiling.VECTOR > 1:
        source = tl.max_contiguous(tl.multiple_of(source, tiling.VECTOR), tiling.VECTOR)

    place = coordinates(tl.arange(0, tiling.TARGET), tiling.target_axes, False)
    position = first_position + place[1]
    column = position * channels
    origin = place[0] * tiling.segment - start
    if len(place) > 2:
        column, origin = column + place[2], origin + place[2]
    exists = (first_row + place[0] <= last_row) & (column < tiling.target_row)
    target = offset_of(coordinates(first_row + place[0], tiling.row_axes, INDEX_64), tiling.target_strides, 1) + column

    later = tl.arange(0, tiling.TERMS)[:, None]
    if rule.GRADIENT:
        first = first_term(position, inner, rule)[None, :]
        weights, counts = share(position[None, :], first + later, inner, rule)
        if inner.UNROLLED < tiling.TERMS:
            later, counts = tl.minimum(later, inner.UNROLLED - 1), counts & (later < inner.UNROLLED)
        index = tl.where(exists[None, :], origin[None, :] + first * channels, 0) + later * channels
    else:
        first, taps = taps_of(position[None, :], inner, rule)
        index = tl.where(exists[None, :], origin[None, :] + clamped(first + later, inner) * channels, 0)
        weights, counts = taps[0], True
        for tap in tl.static_range(1, rule.TAPS):
            weights = tl.where(later == tap, taps[tap], weights)
    return source, target, exists, (tl.reshape(index.to(tl.int32), (tiling.TERMS * tiling.TARGET,)), weights, counts)


@jit
def _program(grid: Grid, tiling: tl.tuple, outer: Span, inner: Span, rule: Rule) -> tl.tuple:
    """The start of the program's run, its tile's offsets and mask, and what `_summed` and `_picked` take."""
    row_tile, position, run, part = coordinates(program_index(grid.INDEX_64), grid.axes, grid.INDEX_64)
    offset, outer_shares = terms(position, outer, rule)
    if grid.SEGMENTS:
        source, target, exists, picks = _segments(row_tile, part, tiling, inner, rule, grid.INDEX_64)
        inner_shares = ((1.0, True),)
    else:
        source, target, exists, places = _tile(row_tile, part, tiling, grid.INDEX_64)
        inner_offsets, inner_shares = terms(places, inner, rule)
        source, picks = source + inner_offsets, 0
    target += position * outer.target_stride
    return run * grid.run, source + offset, target, exists, (outer_shares, inner_shares), picks


@jit
def _loaded(pointers: tl.tensor, offset: tl.tensor, grid: Grid, outer: Span, inner: Span) -> tl.tuple:
    """A tile for each term of the outer axis, and with a `Tiling` of the inner one too."""
    tiles: tl.tuple = ()
    for i in tl.static_range(outer.UNROLLED):
        row = pointers + (offset + i * outer.source_stride)
        for j in tl.static_range(1 if grid.SEGMENTS else inner.UNROLLED):
            tiles += (tl.load(row + j * inner.source_stride),)
    return tiles


@jit
def _summed(tiles: tl.tuple, shares: tl.tuple, grid: Grid) -> tl.tensor:
    """The weighted sum of `_loaded` tiles. It is taken late, so that no load waits for an earlier one."""
    for i in tl.static_range(len(shares[0])):
        for j in tl.static_range(len(shares[1])):
            weight, counts = shares[1][j]
            term = weight * tiles[i * len(shares[1]) + j].to(grid.ACC_DTYPE)
            if j == 0:
                part = tl.where(counts, term, 0.0)
            else:
                part = tl.where(counts, part + term, part)
        weight, counts = shares[0][i]
        if i == 0:
            total = tl.where(counts, weight * part, 0.0)
        else:
            total = tl.where(counts, total + weight * part, total)
    return total


@jit
def _picked(values: tl.tensor, picks: tl.tuple, grid: Grid, rule: Rule) -> tl.tensor:
    """Turns a source tile into a target tile. For `Segments`, that is the weighted sums over the inner axis."""
    if grid.SEGMENTS:
        index, weights, counts = picks
        values = tl.gather(values, index, 0)
        if rule.GRADIENT:
            values = tl.sum(weights * tl.where(counts, tl.reshape(values, counts.shape), 0.0), 0)
        elif rule.TAPS > 1:
            values = tl.sum(weights * tl.reshape(values, weights.shape), 0)
    return values


@jit
def resample_taps(
    x: tl.tensor, y: tl.tensor, grid: Grid, tiling: tl.tuple, outer: Span, sliding: Span, inner: Span, rule: Rule
) -> None:
    """Writes a run of the result's tiles. The window holds the last elements that were loaded."""
    result, source, target, stores, shares, picks = _program(grid, tiling, outer, inner, rule)
    sources, targets = x + source, y + target
    if not sliding.EXISTS:
        total = _picked(_summed(_loaded(sources, 0, grid, outer, inner), shares, grid), picks, grid, rule)
        tl.store(targets, rounded_for(y, total), stores)
    else:
        window: tl.tuple = ()
        for _ in tl.static_range(rule.TAPS):
            window += (tl.zeros(target.shape, grid.ACC_DTYPE),)
        end = tl.minimum(result + grid.run, sliding.output)
        first, weights = taps_of(result, sliding, rule)
        element = first
        while result < end:
            element = tl.maximum(element, first)
            tiles: tl.tuple = ()
            for u in tl.static_range(sliding.UNROLLED):
                offset = clamped(element + u, sliding) * sliding.source_stride
                tiles += (_loaded(sources, offset, grid, outer, inner),)
            for u in tl.static_range(sliding.UNROLLED):
                values = _picked(_summed(tiles[u], shares, grid), picks, grid, rule)
                window = window[1:] + (values,)  # noqa: RUF005
                element += 1
                while (result < end) & (first + rule.TAPS <= element):
                    total = weights[0] * window[0]
                    for tap in tl.static_range(1, rule.TAPS):
                        total += weights[tap] * window[tap]
                    tl.store(targets + result * sliding.target_stride, rounded_for(y, total), stores)
                    result += 1
                    first, weights = taps_of(result, sliding, rule)


@jit
def resample_gradient(
    dy: tl.tensor, dx: tl.tensor, grid: Grid, tiling: tl.tuple, outer: Span, sliding: Span, inner: Span, rule: Rule
) -> None:
    """Writes a run of the gradient's tiles. The window holds the sums of an element and of those after it."""
    start, source, target, stores, shares, picks = _program(grid, tiling, outer, inner, rule)
    sources, targets = dy + source, dx + target
    if not sliding.EXISTS:
        total = _picked(_summed(_loaded(sources, 0, grid, outer, inner), shares, grid), picks, grid, rule)
        tl.store(targets, rounded_for(dx, total), stores)
    else:
        window: tl.tuple = ()
        for _ in tl.static_range(rule.TAPS):
            window += (tl.zeros(source.shape, grid.ACC_DTYPE),)
        result, end = first_reader(start, sliding, rule), tl.minimum(start + grid.run, sliding.size)
        element, row = start - (rule.TAPS - 1), tl.minimum(result, sliding.output - 1)
        while element < end:
            tiles: tl.tuple = ()
            firsts: tl.tuple = ()
            for u in tl.static_range(sliding.UNROLLED):
                first = clamped(taps_of(result + u, sliding, rule)[0], sliding)
                is_needed = (first < end) & (result + u < sliding.output)
                row = tl.where(is_needed, result + u, row)  # a repeated row comes from the cache
                firsts += (tl.where(is_needed, first, end),)
                tiles += (_loaded(sources, row * sliding.source_stride, grid, outer, inner),)
            for u in tl.static_range(sliding.UNROLLED):
                while element < firsts[u]:
                    if element >= start:
                        total = _picked(window[0], picks, grid, rule)
                        tl.store(targets + element * sliding.target_stride, rounded_for(dx, total), stores)
                    window = window[1:] + (tl.zeros(source.shape, grid.ACC_DTYPE),)  # noqa: RUF005
                    element += 1
                values = _summed(tiles[u], shares, grid)
                added: tl.tuple = ()
                for tap in tl.static_range(rule.TAPS):
                    weight, reads = share(element + tap, result, sliding, rule)
                    more = window[tap] + weight * values
                    # At an edge, PyTorch too reads two elements.
                    added += (more if tap < 2 else tl.where(reads, more, window[tap]),)
                window = added
                result += 1

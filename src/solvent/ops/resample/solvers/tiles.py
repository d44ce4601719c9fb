"""Chooses the tiles of one launch.

The dimensions that a launch leaves alone are merged. If the innermost is one of them and allows vector loads, as in
channels last, it makes the lanes of a `Tiling`. Otherwise the launch takes `Segments` where they apply. What remains
gets a `Tiling` whose lanes are positions, which loads one element at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.coordinates import VECTOR_BYTES, axis_sizes, divisors, merged_axes, promised, stride_argument
from solvent.ops.resample.problem import EXACT_COORDINATES, Axis, ResampleProblem
from solvent.ops.resample.solvers.kernels import Segments, Tiling
from solvent.runtime.indexing import ceil_div, power_of_two_above
from solvent.runtime.launch import Fixed
from solvent.runtime.tile_access import ALONG_ROWS

THREADS = 128
_LANES = 64
_SCALAR_LOADS = 8
"""About how many elements a thread loads for one tile, where it cannot load vectors."""
_SEGMENT_TILE = {FORWARD: 4 * THREADS, BACKWARD: 8 * THREADS}
"""The most elements in a tile of segments."""
_MAX_PICKS = 16 * THREADS
"""The most terms that a program picks from segments. Their weights and places stay in registers."""


class Tiles(NamedTuple):
    tiling: Tiling | Segments
    row_tiles: int
    parts: int
    """The tiles within a row."""
    vector: int
    loads: int
    """A thread's loads for one tile and one term of the outer axis."""


def tiles_for(
    problem: ResampleProblem, axes: Sequence[Axis], inner: Axis | None, source: TensorSpec, target: TensorSpec
) -> Tiles:
    merged = _merged(problem, source, target, {axis.dim for axis in axes}, inner)
    tiles = _tiling(problem, source, target, merged, inner)
    if inner and tiles.vector == 1:
        return _segments(problem, source, target, merged[: merged.index([inner.dim])], inner) or tiles
    return tiles


def term_count(problem: ResampleProblem, axis: Axis | None) -> int:
    """A bound on the consecutive positions of the source that count for one of the target."""
    if axis is None:
        return 1
    return axis.readers if problem.direction == BACKWARD else min(problem.taps, axis.size)


def row_channels(problem: ResampleProblem) -> int:
    """The elements at one position of a row."""
    return problem.x.shape[1] if problem.is_channels_last else 1


def _merged(
    problem: ResampleProblem, source: TensorSpec, target: TensorSpec, resampled: set[int], inner: Axis | None
) -> list[list[int]]:
    """The dimensions of each axis of a tile, outermost first. Of the resampled ones, it has only the inner.

    There are at least two axes, and the first is not the inner one, for which it may have no dimension.
    """
    spatial = range(2, len(target.shape))
    order = [0, *spatial, 1] if problem.is_channels_last else [0, 1, *spatial]
    cut = order.index(inner.dim) if inner else len(order)
    before, after = (
        merged_axes(target.shape, [source.strides, target.strides], [dim for dim in dims if dim not in resampled])
        for dims in (order[:cut], order[cut:])
    )
    merged = [*(before or [[]]), *([[inner.dim]] if inner else []), *after]
    return [[]] * (2 - len(merged)) + merged


def _strides(spec: TensorSpec, merged: list[list[int]]) -> list[int]:
    return [spec.strides[dims[-1]] if dims else 0 for dims in merged]


def _tiling(
    problem: ResampleProblem, source: TensorSpec, target: TensorSpec, merged: list[list[int]], inner: Axis | None
) -> Tiles:
    sizes, inner_axis = axis_sizes(target.shape, merged), merged.index([inner.dim]) if inner else None
    strides = [_strides(spec, merged) for spec in (source, target)]
    is_adjacent = inner_axis != len(merged) - 1 and strides[1][-1] == 1
    widest = VECTOR_BYTES // source.dtype.itemsize
    vector = next(width for width in (widest, widest // 2, 1) if sizes[-1] % width == 0) if is_adjacent else 1
    split = len(merged) - 1 if vector > 1 or inner_axis is None else inner_axis
    row_count, lane_count = math.prod(sizes[:split]), math.prod(sizes[split:])
    each = vector if vector > 1 else power_of_two_above(max(1, _SCALAR_LOADS // term_count(problem, inner)))
    # A batch may be a single sample, so rows that have no other dimension cannot fill a tile.
    has_few_rows = not any(dim for dims in merged[:split] for dim in dims)
    is_ragged = lane_count < 4 * _LANES and 0 < lane_count % _LANES <= _LANES // 2
    lanes = min(THREADS * each if has_few_rows else _LANES // (1 + is_ragged), power_of_two_above(lane_count))
    rows = THREADS * each // lanes
    source_strides, target_strides = (
        [stride_argument(stride, vector, i == len(merged) - 1) for i, stride in enumerate(each)] for each in strides
    )
    tiling = Tiling(
        row_count,
        promised(lane_count, vector),
        divisors(sizes[:split]),
        divisors(sizes[split:]),
        tuple(Fixed(0) if i == inner_axis else stride for i, stride in enumerate(source_strides)),
        tuple(target_strides),
        *map(Fixed, (inner_axis or 0, rows, lanes, vector, vector == 1 and ALONG_ROWS)),
    )
    # Four loads of one element count as one.
    loads = term_count(problem, inner) if vector > 1 else ceil_div(each * term_count(problem, inner), 4)
    return Tiles(tiling, ceil_div(row_count, rows), ceil_div(lane_count, lanes), vector, loads)


def _segments(
    problem: ResampleProblem, source: TensorSpec, target: TensorSpec, row_dims: list[list[int]], inner: Axis
) -> Tiles | None:
    """None if the source's rows have gaps, if a tile holds too few positions, or if loading each tap is faster."""
    is_gradient, channels = problem.direction == BACKWARD, row_channels(problem)
    source_size, target_size = source.shape[inner.dim], target.shape[inner.dim]
    if (source_size > 1 and source.strides[inner.dim] != channels) or (channels > 1 and source.strides[1] != 1):
        return None
    if inner.step > 1 and not is_gradient:
        return None
    terms = inner.readers if is_gradient else problem.taps
    step = 1 / inner.step if is_gradient and inner.step else inner.step
    source_row, limit = source_size * channels, _SEGMENT_TILE[problem.direction]
    target_limit = min(limit, max(THREADS, _MAX_PICKS // power_of_two_above(terms)))
    others = [source.strides[dim] for dim in range(inner.dim) if source.shape[dim] > 1 and (dim != 1 or channels == 1)]
    vector = math.gcd(VECTOR_BYTES // source.dtype.itemsize, source_row, *others)

    # A segment also holds its last position's terms, and rounding may move either end.
    halo = terms + 2 * (1 + max(source_size, target_size) // EXACT_COORDINATES)
    fitting = min(target_size, target_limit // channels)
    if source_row > limit:
        room = (limit - vector) // channels - halo
        if room < (halo if step >= 1 else 1):
            return None
        fitting = min(fitting, 1 + int(room / step)) if step else fitting
    if not fitting:
        return None
    parts = ceil_div(target_size, fitting)
    positions = ceil_div(target_size, parts)
    needed = (math.ceil((positions - 1) * step) + halo) * channels + vector - 1  # it starts at a whole vector
    segment = min(source_row, limit, ceil_div(needed, vector) * vector)
    tile_rows = min(limit // segment, target_limit // (positions * channels))
    sizes = axis_sizes(target.shape, row_dims)
    source_tile, target_tile = (
        max(THREADS, power_of_two_above(tile_rows * n)) for n in (segment, positions * channels)
    )
    tiling = Segments(
        math.prod(sizes),
        tile_rows,
        divisors(sizes),
        tuple(_strides(source, row_dims)),
        tuple(_strides(target, row_dims)),
        source_row,
        target_size * channels,
        segment,
        positions,
        divisors([tile_rows, segment]),
        divisors([tile_rows, positions, *[channels] * (channels > 1)]),
        *map(Fixed, (source_tile, target_tile, power_of_two_above(terms), vector)),
    )
    loads = ceil_div(source_tile, THREADS * vector)
    return Tiles(tiling, ceil_div(math.prod(sizes), tile_rows), parts, vector, loads)

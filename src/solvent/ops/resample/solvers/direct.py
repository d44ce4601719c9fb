"""The launches of resampling's kernels.

The dimensions that a launch leaves alone are merged. If the innermost is one of them and allows 16-byte vectors, as in
channels last, it makes the lanes, and a row's taps serve them all. Otherwise the lanes are positions, whose taps serve
all rows. Where an element has many readers, each axis of a gradient gets a launch of its own.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.coordinates import (
    VECTOR_BYTES,
    axis_sizes,
    divisors,
    kernel_acc_dtype,
    merged_axes,
    promised,
    stride_argument,
)
from solvent.kernels.reduction import Reduction, add_reduction, loops
from solvent.ops.resample.problem import EXACT_COORDINATES, Axis, ResampleProblem
from solvent.ops.resample.solvers.kernels import Grid, Segments, Tiling, resample_gradient, resample_taps
from solvent.ops.resample.solvers.taps import Rule, Span
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div, is_wide, power_of_two_above
from solvent.runtime.language import tl
from solvent.runtime.launch import Fixed
from solvent.runtime.tile_access import ALONG_ROWS

_LANES, _MAX_ELEMENTS = 64, 8
_MAX_UNROLLED = 32
"""The most terms that a gradient's inner and outer axis may have together."""
_MAX_PICKS = {FORWARD: 2, BACKWARD: 4}
"""The most terms that a thread picks from segments. Their weights and places stay in registers."""
_MAX_BATCH = 8
"""The most positions on the sliding axis that are loaded at once."""
_RUNS = {FORWARD: (8, 64), BACKWARD: (4, 32)}
"""The least and the most positions in a run. Each run also reads the TAPS - 1 elements before it."""


@dataclass(frozen=True)
class Passes(Config):
    loads: int
    """About how many loads a thread has in flight."""
    separable: bool = False
    """Whether each axis has a launch of its own."""
    each: int = 8
    warps: int = 4
    waves: int = 16
    registers: int = 128


class _Tiles(NamedTuple):
    tiling: Tiling | Segments
    row_tiles: int
    parts: int
    """The tiles within a row."""
    vector: int
    loads: int
    """A thread's loads for one tile and one outer tap."""


class DirectResample(Direct[ResampleProblem]):
    def configs(self, problem: ResampleProblem, device: Device) -> Sequence[Passes]:
        joint = [Passes(8), Passes(4)]
        if _is_plain_sum(problem):
            return joint[:1]
        if problem.direction == FORWARD or len(problem.axes) < 2:
            return joint
        separable = [Passes(8, True)]
        outer, _, inner = _roles(problem, problem.axes)
        readers = [axis.readers for axis in (outer, inner) if axis]
        if math.prod(readers) > _MAX_UNROLLED or (len(problem.axes) == 3 and not inner):
            return separable
        return [*joint, *separable] if readers else [*separable, *joint]

    def launch(self, problem: ResampleProblem, config: Passes, launches: Launches) -> None:
        ((name, source),), (result,) = problem.named_inputs.items(), problem.named_outputs.items()
        axes = problem.axes
        if _is_plain_sum(problem):
            dims = tuple(axis.dim for axis in axes)
            add_reduction(launches, dict([(name, source), result]), dims, Reduction("sum"), loops(source, dims)[0])
            return
        # The outermost axis goes first, as it reads the largest tensor in whole rows.
        while config.separable and len(axes) > 1:
            axis, axes = axes[0], axes[1:]
            shape = (*source.shape[: axis.dim], axis.size, *source.shape[axis.dim + 1 :])
            sums = TensorSpec.dense(shape, acc_dtype(source.dtype), problem.is_channels_last)
            launches.scratch(sums_name := f"sums{axis.dim}", sums.dtype, sums.numel)
            _add_pass(problem, config, launches, (axis,), {name: source, sums_name: sums})
            name, source = sums_name, sums
        _add_pass(problem, config, launches, axes, dict([(name, source), result]))


def _is_plain_sum(problem: ResampleProblem) -> bool:
    """Whether this is the gradient of a single pixel, as after global pooling. Every result's weights add up to 1."""
    return problem.direction == BACKWARD and bool(problem.axes) and all(size == 1 for size in problem.x.shape[2:])


def _roles(problem: ResampleProblem, axes: Sequence[Axis]) -> tuple[Axis | None, Axis | None, Axis | None]:
    """The outer, the sliding and the inner axis of a launch. Only the last dimension can be the inner one."""
    is_last = bool(axes) and axes[-1].dim == len(problem.x.shape) - 1
    has_inner = is_last and (problem.direction == FORWARD or axes[-1].readers <= _MAX_UNROLLED)
    outer, sliding, inner = [None, None, *axes, *[None] * (not has_inner)][-3:]
    return outer, sliding, inner


def _add_pass(
    problem: ResampleProblem, config: Passes, launches: Launches, axes: Sequence[Axis], tensors: dict[str, TensorSpec]
) -> None:
    """Adds the launch that resamples `axes`. `tensors` are its source and its dense target."""
    source, target = tensors.values()
    outer, sliding, inner = _roles(problem, axes)
    is_gradient = problem.direction == BACKWARD
    merged = _merged(problem, source, target, {axis.dim for axis in axes}, inner)
    tiles = _tiling(problem, config, source, target, merged, inner)
    if inner and tiles.vector == 1 and config.each:
        tiles = _segments(problem, config, source, target, merged, inner) or tiles
    has_segments = isinstance(tiles.tiling, Segments)

    counts = [tiles.row_tiles, target.shape[outer.dim] if outer else 1, 1, tiles.parts]
    length, (least, most) = target.shape[sliding.dim] if sliding else 1, _RUNS[problem.direction]
    run = min(most, max(least, length * math.prod(counts) // (config.waves * launches.device.num_sms)))
    counts[2] = ceil_div(length, run)
    wide = is_wide(source.span, source.numel, target.numel, *(2 * (axis.size + axis.output) for axis in axes))
    constants = has_segments, kernel_acc_dtype(source.dtype), wide
    grid = Grid(divisors(counts), ceil_div(length, counts[2]), *map(Fixed, constants))

    def span(axis: Axis | None) -> Span:
        if axis is None:
            return Span(*[Fixed(0)] * len(Span._fields))._replace(UNROLLED=Fixed(1))
        source_stride, target_stride = (
            stride_argument(spec.strides[axis.dim] * (spec.shape[axis.dim] > 1), tiles.vector, axis is inner)
            for spec in (source, target)
        )
        if axis is inner and has_segments:
            source_stride = target_stride = stride_argument(_channels(problem), 1, True)
        unrolled = _terms(problem, axis)
        if axis is sliding:
            skips = not is_gradient and axis.step > problem.taps
            unrolled = 1 if skips else min(_MAX_BATCH, max(1, config.loads // (tiles.loads * _terms(problem, outer))))
        step = struct.unpack(">ii", struct.pack(">d", axis.step))
        return Span(Fixed(1), axis.size, axis.output, source_stride, target_stride, *step, axis.slack, Fixed(unrolled))

    dtype = tl.float64 if problem.coordinate_dtype == torch.float64 else tl.float32
    rule = Rule(*map(Fixed, (problem.taps, problem.shift, dtype, is_gradient)))
    spans = {"outer": span(outer), "sliding": span(sliding), "inner": span(inner)}
    arguments = {"grid": grid, "tiling": tiles.tiling, **spans, "rule": rule}
    kernel = resample_gradient if is_gradient else resample_taps
    launches.launch(
        kernel,
        math.prod(counts),
        tuple(tensors),
        arguments,
        wide=wide,
        warps=config.warps,
        registers=config.registers or None,
    )


def _terms(problem: ResampleProblem, axis: Axis | None) -> int:
    """A bound on the consecutive positions of the source that count for one of the target."""
    if axis is None:
        return 1
    return axis.readers if problem.direction == BACKWARD else min(problem.taps, axis.size)


def _channels(problem: ResampleProblem) -> int:
    """The elements at one position of a row."""
    return problem.x.shape[1] if problem.is_channels_last else 1


def _strides(spec: TensorSpec, merged: list[list[int]]) -> list[int]:
    return [spec.strides[dims[-1]] if dims else 0 for dims in merged]


def _tiling(
    problem: ResampleProblem,
    config: Passes,
    source: TensorSpec,
    target: TensorSpec,
    merged: list[list[int]],
    inner: Axis | None,
) -> _Tiles:
    threads = 32 * config.warps
    sizes, inner_axis = axis_sizes(target.shape, merged), merged.index([inner.dim]) if inner else None
    strides = [_strides(spec, merged) for spec in (source, target)]
    is_adjacent = inner_axis != len(merged) - 1 and strides[1][-1] == 1
    widest = VECTOR_BYTES // source.dtype.itemsize
    vector = next(width for width in (widest, widest // 2, 1) if sizes[-1] % width == 0) if is_adjacent else 1
    split = len(merged) - 1 if vector > 1 or inner_axis is None else inner_axis
    row_count, lane_count = math.prod(sizes[:split]), math.prod(sizes[split:])
    each = vector if vector > 1 else power_of_two_above(max(1, _MAX_ELEMENTS // _terms(problem, inner)))
    # A batch may be a single sample, so rows that have no other dimension cannot fill a tile.
    has_few_rows = not any(dim for dims in merged[:split] for dim in dims)
    is_ragged = lane_count < 4 * _LANES and 0 < lane_count % _LANES <= _LANES // 2
    lanes = min(threads * each if has_few_rows else _LANES // (1 + is_ragged), power_of_two_above(lane_count))
    rows = threads * each // lanes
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
    loads = each // vector * _terms(problem, inner)
    return _Tiles(tiling, ceil_div(row_count, rows), ceil_div(lane_count, lanes), vector, loads)


def _segments(
    problem: ResampleProblem,
    config: Passes,
    source: TensorSpec,
    target: TensorSpec,
    merged: list[list[int]],
    inner: Axis,
) -> _Tiles | None:
    """None if the source's rows have gaps, or if most of what a segment holds would not be used."""
    threads, channels = 32 * config.warps, _channels(problem)
    terms = inner.readers if problem.direction == BACKWARD else problem.taps
    source_size, target_size = source.shape[inner.dim], target.shape[inner.dim]
    if (source_size > 1 and source.strides[inner.dim] != channels) or (channels > 1 and source.strides[1] != 1):
        return None
    step = 1 / inner.step if problem.direction == BACKWARD and inner.step else inner.step
    if step > 2 * terms:
        return None
    row_dims = merged[: merged.index([inner.dim])]
    source_row, limit = source_size * channels, threads * config.each
    others = [source.strides[dim] for dim in range(inner.dim) if source.shape[dim] > 1 and (dim != 1 or channels == 1)]
    vector = math.gcd(VECTOR_BYTES // source.dtype.itemsize, source_row, *others)

    # Rounding may move the first terms of a segment's ends apart, and its start is rounded down to a vector.
    spare = terms + 2 * (1 + max(source_size, target_size) // EXACT_COORDINATES)
    target_limit = min(limit, limit * _MAX_PICKS[problem.direction] // power_of_two_above(terms))
    fitting = min(target_size, target_limit // channels)
    if source_row > limit:
        room = (limit - vector) // channels - spare
        if room < (spare if step >= 1 else 1):
            return None
        fitting = min(fitting, 1 + int(room / step)) if step else fitting
    if not fitting:
        return None
    parts = ceil_div(target_size, fitting)
    positions = ceil_div(target_size, parts)
    needed = (math.ceil((positions - 1) * step) + spare) * channels + vector - 1
    segment = min(source_row, limit, ceil_div(needed, vector) * vector)
    tile_rows = min(limit // segment, target_limit // (positions * channels))
    sizes = axis_sizes(target.shape, row_dims)
    source_tile, target_tile = (
        max(threads, power_of_two_above(tile_rows * n)) for n in (segment, positions * channels)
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
    loads = ceil_div(source_tile, threads * vector)
    return _Tiles(tiling, ceil_div(math.prod(sizes), tile_rows), parts, vector, loads)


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


SOLVERS = (DirectResample("resample.direct.fwd", FORWARD), DirectResample("resample.direct.bwd", BACKWARD))

"""Resampling's kernels. Each program writes a tile of ROWS by LANES of a dense result, with adjacent lanes.

The dimensions that a launch leaves alone are merged. If the innermost is one of them, as in channels last, it makes
the lanes, in 16-byte vectors, and a row's coordinates serve them all. Otherwise the lanes are positions, whose
coordinates serve all rows. All warps do the same work, and taps are loaded from global memory, through the cache.

The gradient gathers: an element finds the first result that reads it, and adds its readers in order. Where they are
many, each axis gets a launch of its own, so that the loops' lengths add rather than multiply.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from solvent.core.solver import Config
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Direct, Launches
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.kernels.coordinates import (
    VECTOR_BYTES,
    axis_sizes,
    coordinates,
    divisors,
    kernel_acc_dtype,
    merged_axes,
    promised,
    stride_argument,
)
from solvent.kernels.rounding import rounded_for
from solvent.ops.resample.problem import Axis, ResampleProblem
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import FastDivmod, ceil_div, divide, divisor, is_wide, power_of_two_above, program_index
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Fixed, Integer
from solvent.runtime.tile_access import ALONG_ROWS

_WARPS, _POSITION_LANES, _MAX_UNROLLED = 4, 128, 4
_MAX_JOINT_TERMS = 36
"""Up to this many terms, one launch gathers along all axes, which saves the traffic of partial sums."""


class Tiling(NamedTuple):
    rows: Integer
    lanes: Integer
    row_axes: tuple[FastDivmod, ...]
    lane_axes: tuple[FastDivmod, ...]
    lane_tiles: FastDivmod
    strides: tuple[Integer, ...]
    """The source's stride along each merged axis, or 0 along one that is resampled."""
    ROWS: Integer
    LANES: Integer
    TRANSPOSED: Any
    """Whether the lanes are the tile's first dimension."""
    ACC_DTYPE: Any
    INDEX_64: Any


class Rule(NamedTuple):
    """How a result's index becomes taps."""

    TAPS: Integer
    SHIFT: Any
    DTYPE: Any


class Span(NamedTuple):
    """One resampled axis."""

    AXIS: Integer
    """Its place among the merged axes."""
    size: Integer
    output: Integer
    stride: Integer
    step_high: Integer
    step_low: Integer
    """The halves of the step's bits in fp64, as a launch's fixed arguments are integers."""
    slack: Integer
    chunks: FastDivmod
    """The iterations that cover an element's readers."""


@jit
def _tile(tiling: Tiling) -> tl.tuple:
    """For each element of the program's tile: its position, its offsets in the source and the result, and its mask."""
    row_tile, lane_tile = divide(program_index(tiling.INDEX_64), tiling.lane_tiles, tiling.INDEX_64)
    rows = row_tile * tiling.ROWS + tl.arange(0, tiling.ROWS)
    lanes = lane_tile * tiling.LANES + tl.arange(0, tiling.LANES)
    if tiling.TRANSPOSED:
        row, lane = rows[None, :], lanes[:, None]
    else:
        row, lane = rows[:, None], lanes[None, :]
    position = coordinates(row, tiling.row_axes, tiling.INDEX_64) + coordinates(lane, tiling.lane_axes, tiling.INDEX_64)
    source = position[0] * tiling.strides[0]
    for axis in tl.static_range(1, len(position)):
        source = source + position[axis] * tiling.strides[axis]
    return position, source, row * tiling.lanes + lane, (row < tiling.rows) & (lane < tiling.lanes)


@jit
def _step(span: Span, rule: Rule) -> tl.tensor:
    low = tl.cast(span.step_low, tl.uint32).to(tl.int64)
    return ((tl.cast(span.step_high, tl.int64) << 32) | low).to(tl.float64, bitcast=True).to(rule.DTYPE)


@jit
def _taps(result: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
    """The elements that a result reads along one axis, in ascending order, and their weights."""
    centre = result.to(rule.DTYPE) + rule.SHIFT
    weights: tl.tuple
    if rule.TAPS == 1:
        first, weights = (centre * _step(span, rule)).to(result.dtype), (1.0,)
    else:
        at = centre * _step(span, rule) - rule.SHIFT
        whole = tl.floor(at)
        first, t = whole.to(result.dtype) - (rule.TAPS // 2 - 1), at - whole
        u = 1 - t
        if rule.TAPS == 2:
            weights = u, t
        else:
            before, after = (1.25 * t - 2.25) * t * t + 1, (1.25 * u - 2.25) * u * u + 1
            weights = -0.75 * t * u * u, before, after, -0.75 * u * t * t
    elements: tl.tuple = ()
    for tap in tl.static_range(rule.TAPS):
        elements += (tl.minimum(tl.maximum(first + tap, 0), span.size - 1),)
    return elements, weights


@jit
def resample_taps(x: tl.tensor, y: tl.tensor, tiling: Tiling, spans: tl.tuple, rule: Rule) -> None:
    """Writes one tile of the result. All taps are unrolled."""
    position, source, target, exists = _tile(tiling)
    offsets: tl.tuple = (source,)
    weights: tl.tuple = (tl.full((), 1, tiling.ACC_DTYPE),)
    for s in tl.static_range(len(spans)):
        elements, factors = _taps(position[spans[s].AXIS], spans[s], rule)
        more_offsets: tl.tuple = ()
        more_weights: tl.tuple = ()
        for i in tl.static_range(len(offsets)):
            for tap in tl.static_range(rule.TAPS):
                more_offsets += (offsets[i] + elements[tap] * spans[s].stride,)
                more_weights += (weights[i] * factors[tap],)
        offsets, weights = more_offsets, more_weights
    if len(offsets) == 1:
        tl.store(y + target, tl.load(x + offsets[0], exists), exists)
    else:
        total = tl.zeros(exists.shape, tiling.ACC_DTYPE)
        for i in tl.static_range(len(offsets)):
            total += weights[i] * tl.load(x + offsets[i], exists, 0.0).to(tiling.ACC_DTYPE)
        tl.store(y + target, rounded_for(y, total), exists)


@jit
def _first_reader(element: tl.tensor, span: Span, rule: Rule) -> tl.tensor:
    """The first result whose last tap is not before the element. The forward rule corrects an estimate from below."""
    step = _step(span, rule)
    at = (element - rule.TAPS // 2).to(rule.DTYPE) + (rule.SHIFT if rule.TAPS > 1 else 0.0)
    estimate = tl.minimum(at / tl.where(step > 0, step, 1.0) - rule.SHIFT, tl.cast(span.output, rule.DTYPE))
    result = tl.maximum(tl.maximum(estimate, 0.0).to(element.dtype) - span.slack, 0)
    result = tl.where(element > 0, result, 0)
    for _ in range(2 * span.slack + 1):
        result += (_taps(result, span, rule)[0][rule.TAPS - 1] < element).to(result.dtype)
    return result


@jit
def _share(element: tl.tensor, result: tl.tensor, span: Span, rule: Rule) -> tl.tuple:
    """The element's weight in a result that is not before its first reader, and whether that reads it."""
    elements, weights = _taps(result, span, rule)
    weight = tl.zeros(result.shape, rule.DTYPE)
    for tap in tl.static_range(rule.TAPS):
        weight += tl.where(elements[tap] == element, weights[tap], 0.0)
    return weight, (elements[0] <= element) & (result < span.output)


@jit
def resample_gradient(
    dy: tl.tensor, dx: tl.tensor, tiling: Tiling, spans: tl.tuple, rule: Rule, chunks: tl.tensor, UNROLLED: tl.constexpr
) -> None:
    """Writes one tile of the gradient along `spans`. A chunk has UNROLLED readers along the last of them."""
    position, source, target, exists = _tile(tiling)
    LAST: tl.constexpr = len(spans) - 1
    firsts: tl.tuple = ()
    for s in tl.static_range(len(spans)):
        firsts += (_first_reader(position[spans[s].AXIS], spans[s], rule),)
    total = tl.zeros(exists.shape, tiling.ACC_DTYPE)
    for chunk in range(chunks):
        rest, inner = divide(chunk, spans[LAST].chunks, tiling.INDEX_64)
        offsets, mask, outer_weight = source, exists, tl.full((), 1, tiling.ACC_DTYPE)
        for s in tl.static_range(LAST):
            rest, reader = divide(rest, spans[s].chunks, tiling.INDEX_64)
            weight, reads = _share(position[spans[s].AXIS], firsts[s] + reader, spans[s], rule)
            offsets += (firsts[s] + reader) * spans[s].stride
            mask, outer_weight = mask & reads, outer_weight * weight
        part = tl.zeros(exists.shape, tiling.ACC_DTYPE)
        for u in tl.static_range(UNROLLED):
            result = firsts[LAST] + (inner * UNROLLED + u)
            weight, reads = _share(position[spans[LAST].AXIS], result, spans[LAST], rule)
            part += weight * tl.load(dy + (offsets + result * spans[LAST].stride), mask & reads, 0.0).to(part.dtype)
        total += outer_weight * part
    tl.store(dx + target, rounded_for(dx, total), exists)


@dataclass(frozen=True)
class Passes(Config):
    loads: int
    """The vectors that a thread writes."""
    separable: bool = False
    """Whether each axis has a launch of its own."""


class DirectResample(Direct[ResampleProblem]):
    def configs(self, problem: ResampleProblem, device: Device) -> Sequence[Passes]:
        if problem.direction == FORWARD or len(problem.axes) < 2:
            return Passes(1), Passes(2)
        if problem.terms > _MAX_JOINT_TERMS:
            return Passes(1, True), Passes(2, True)
        return Passes(1), Passes(2), Passes(1, True)

    def launch(self, problem: ResampleProblem, config: Passes, launches: Launches) -> None:
        ((name, source),), (result,) = problem.named_inputs.items(), problem.named_outputs.items()
        axes = problem.axes
        # The outermost axis goes first, as it reads the largest tensor in whole rows.
        while config.separable and len(axes) > 1:
            axis, axes = axes[0], axes[1:]
            shape = (*source.shape[: axis.dim], axis.size, *source.shape[axis.dim + 1 :])
            sums = TensorSpec.dense(shape, acc_dtype(source.dtype), problem.is_channels_last)
            launches.scratch(sums_name := f"sums{axis.dim}", sums.dtype, sums.numel)
            _add_pass(problem, config, launches, (axis,), {name: source, sums_name: sums})
            name, source = sums_name, sums
        _add_pass(problem, config, launches, axes, dict([(name, source), result]))


def _add_pass(
    problem: ResampleProblem, config: Passes, launches: Launches, axes: Sequence[Axis], tensors: dict[str, TensorSpec]
) -> None:
    """Adds the launch that resamples `axes`. `tensors` are its source and its dense result."""
    source, target = tensors.values()
    resampled = {axis.dim for axis in axes}
    merged = _merged(source, target, resampled, problem.is_channels_last)
    sizes = axis_sizes(target.shape, merged)
    strides = [source.strides[dims[-1]] if dims else 0 for dims in merged]
    is_resampled = [bool(resampled.intersection(dims)) for dims in merged]
    split, vector = len(merged) - 1, 1
    if is_resampled[-1]:
        while is_resampled[split - 1]:
            split -= 1
        each, lanes = 4, min(_POSITION_LANES, power_of_two_above(math.prod(sizes[split:])))
    else:
        widest = VECTOR_BYTES // problem.x.dtype.itemsize
        vector = next(width for width in (widest, widest // 2, 1) if sizes[-1] % width == 0)
        each, lanes = max(2, vector), min(64, power_of_two_above(sizes[-1]))
    rows = max(1, 32 * _WARPS * config.loads * each // lanes)
    row_count, lane_count = math.prod(sizes[:split]), math.prod(sizes[split:])
    lane_tiles = ceil_div(lane_count, lanes)
    wide = is_wide(source.span, source.numel, target.numel, *(2 * (axis.size + axis.output) for axis in axes))
    tiling = Tiling(
        row_count,
        promised(lane_count, vector),
        divisors(sizes[:split]),
        divisors(sizes[split:]),
        divisor(lane_tiles),
        tuple(
            Fixed(0) if is_resampled[i] else stride_argument(stride, vector, i == len(merged) - 1)
            for i, stride in enumerate(strides)
        ),
        *map(Fixed, (rows, lanes, is_resampled[-1] and ALONG_ROWS, kernel_acc_dtype(problem.x.dtype), wide)),
    )
    unrolled = min(_MAX_UNROLLED, power_of_two_above(axes[-1].readers)) if axes else 1
    chunks = [ceil_div(axis.readers, unrolled if axis is axes[-1] else 1) for axis in axes]
    spans = []
    for axis, count in zip(axes, chunks, strict=True):
        high, low = struct.unpack(">ii", struct.pack(">d", axis.step))
        place = Fixed(merged.index([axis.dim]))
        stride = promised(source.strides[axis.dim] if source.shape[axis.dim] > 1 else 0, vector)
        spans.append(Span(place, axis.size, axis.output, stride, high, low, axis.slack, divisor(count)))
    is_fp64 = problem.coordinate_dtype == torch.float64
    rule = Rule(Fixed(problem.taps), Fixed(problem.shift), Fixed(tl.float64 if is_fp64 else tl.float32))
    kernel, arguments = resample_taps, dict[str, Any](tiling=tiling, spans=tuple(spans), rule=rule)
    if problem.direction == BACKWARD and axes:  # without an axis, either direction is a copy
        kernel, arguments = resample_gradient, arguments | {"chunks": math.prod(chunks), "UNROLLED": unrolled}
    launches.launch(kernel, ceil_div(row_count, rows) * lane_tiles, tuple(tensors), arguments, wide=wide, warps=_WARPS)


def _merged(source: TensorSpec, target: TensorSpec, resampled: set[int], is_channels_last: bool) -> list[list[int]]:
    """The dimensions of each axis of a launch, outermost first. Each resampled dimension is an axis of its own.

    There are at least two axes, and the first is not resampled, for which it may have no dimension.
    """
    spatial = range(2, len(target.shape))
    merged: list[list[int]] = []
    kept: list[int] = []
    for dim in (0, *spatial, 1) if is_channels_last else (0, 1, *spatial):
        if dim in resampled:
            merged += [*merged_axes(target.shape, [source.strides], kept), [dim]]
            kept = []
        else:
            kept.append(dim)
    merged += merged_axes(target.shape, [source.strides], kept)
    while len(merged) < 2 or resampled.intersection(merged[0]):
        merged.insert(0, [])
    return merged


SOLVERS = (DirectResample("resample.direct.fwd", FORWARD), DirectResample("resample.direct.bwd", BACKWARD))

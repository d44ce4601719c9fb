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
from solvent.ops.resample.problem import Axis, ResampleProblem
from solvent.ops.resample.solvers.kernels import Rule, Span, Tiling, resample_gradient, resample_taps
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div, is_wide, power_of_two_above
from solvent.runtime.language import tl
from solvent.runtime.launch import Fixed
from solvent.runtime.tile_access import ALONG_ROWS

_THREADS, _LANES, _MAX_ELEMENTS = 128, 64, 8
_REGISTERS = 128
"""A thread's limit. With one, ptxas issues a tile's loads together. Without, it waits for each, to save registers."""
_MAX_UNROLLED = 25
"""The most terms that a gradient's inner and outer axis may have together."""
_MAX_JOINT_READERS = 10
"""With more readers on the inner axis, a warp's loads lie so far apart that a second launch is faster."""
_PROGRAMS_PER_SM = 32
_RUNS = {FORWARD: (8, 32), BACKWARD: (4, 16)}
"""The least and the most positions in a run. Each run also reads the TAPS - 1 elements before it."""


@dataclass(frozen=True)
class Passes(Config):
    loads: int
    """About how many loads a thread has in flight. A vector counts as four."""
    separable: bool = False
    """Whether each axis has a launch of its own."""


class DirectResample(Direct[ResampleProblem]):
    def configs(self, problem: ResampleProblem, device: Device) -> Sequence[Passes]:
        joint = [Passes(64), Passes(32), Passes(16)]
        if _is_plain_sum(problem):
            return joint[:1]
        if problem.direction == FORWARD or len(problem.axes) < 2:
            return joint
        separable = [Passes(64, True), Passes(32, True)]
        outer, _, inner = _roles(problem, problem.axes)
        readers = [axis.readers for axis in (outer, inner) if axis]
        if math.prod(readers) > _MAX_UNROLLED or (len(problem.axes) == 3 and not inner):
            return separable
        is_far_apart = not readers or max(readers) > _MAX_JOINT_READERS
        return [*separable, *joint] if is_far_apart else [*joint, *separable]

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
    sizes, inner_axis = axis_sizes(target.shape, merged), merged.index([inner.dim]) if inner else None
    strides = [[spec.strides[dims[-1]] if dims else 0 for dims in merged] for spec in (source, target)]
    is_adjacent = inner_axis != len(merged) - 1 and strides[1][-1] == 1
    widest = VECTOR_BYTES // source.dtype.itemsize
    vector = next(width for width in (widest, widest // 2, 1) if sizes[-1] % width == 0) if is_adjacent else 1
    split = len(merged) - 1 if vector > 1 or inner_axis is None else inner_axis
    row_count, lane_count = math.prod(sizes[:split]), math.prod(sizes[split:])

    reach = {axis: axis.readers if is_gradient else min(problem.taps, axis.size) for axis in (outer, inner) if axis}
    repeats = power_of_two_above(max(1, config.loads // (math.prod(reach.values()) * (4 if vector > 1 else 1))))
    each, unrolled = vector if vector > 1 else min(_MAX_ELEMENTS, repeats), 1
    if sliding and is_gradient:
        unrolled = min(repeats * vector // each, power_of_two_above(ceil_div(sliding.readers, problem.taps)))
    # A batch may be a single sample, so rows that have no other dimension cannot fill a tile.
    has_few_rows = not any(dim for dims in merged[:split] for dim in dims)
    is_ragged = lane_count < 4 * _LANES and 0 < lane_count % _LANES <= _LANES // 2
    lanes = min(_THREADS * each if has_few_rows else _LANES // (1 + is_ragged), power_of_two_above(lane_count))
    rows = _THREADS * each // lanes

    counts = [ceil_div(row_count, rows), target.shape[outer.dim] if outer else 1, 1, ceil_div(lane_count, lanes)]
    length, (least, most) = target.shape[sliding.dim] if sliding else 1, _RUNS[problem.direction]
    run = min(most, max(least, length * math.prod(counts) // (_PROGRAMS_PER_SM * launches.device.num_sms)))
    counts[2] = ceil_div(length, run)
    wide = is_wide(source.span, source.numel, target.numel, *(2 * (axis.size + axis.output) for axis in axes))
    source_strides, target_strides = (
        [stride_argument(stride, vector, i == len(merged) - 1) for i, stride in enumerate(each)] for each in strides
    )
    tiling = Tiling(
        row_count,
        promised(lane_count, vector),
        divisors(sizes[:split]),
        divisors(sizes[split:]),
        divisors(counts),
        ceil_div(length, counts[2]),
        tuple(Fixed(0) if i == inner_axis else stride for i, stride in enumerate(source_strides)),
        tuple(target_strides),
        *map(Fixed, (inner_axis or 0, rows, lanes, vector, vector == 1 and ALONG_ROWS)),
        *map(Fixed, (kernel_acc_dtype(source.dtype), wide)),
    )

    def span(axis: Axis | None) -> Span:
        if axis is None:
            return Span(*[Fixed(0)] * len(Span._fields))
        source_stride, target_stride = (
            stride_argument(spec.strides[axis.dim] * (spec.shape[axis.dim] > 1), vector, axis is inner)
            for spec in (source, target)
        )
        step_high, step_low = struct.unpack(">ii", struct.pack(">d", axis.step))
        return Span(
            Fixed(1),
            axis.size,
            axis.output,
            source_stride,
            target_stride,
            step_high,
            step_low,
            axis.slack,
            Fixed(reach.get(axis, unrolled)),
        )

    is_fp64 = problem.coordinate_dtype == torch.float64
    rule = Rule(Fixed(problem.taps), Fixed(problem.shift), Fixed(tl.float64 if is_fp64 else tl.float32))
    arguments = {"tiling": tiling, "outer": span(outer), "sliding": span(sliding), "inner": span(inner), "rule": rule}
    kernel = resample_gradient if is_gradient else resample_taps
    launches.launch(
        kernel, math.prod(counts), tuple(tensors), arguments, wide=wide, warps=_THREADS // 32, registers=_REGISTERS
    )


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

"""The launches of resampling's kernels. Where an element has many readers, a gradient has one for each axis."""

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
from solvent.kernels.coordinates import divisors, kernel_acc_dtype, stride_argument
from solvent.kernels.reduction import Reduction, add_reduction, loops
from solvent.ops.resample.problem import Axis, ResampleProblem
from solvent.ops.resample.solvers.kernels import Grid, Segments, resample_gradient, resample_taps
from solvent.ops.resample.solvers.taps import Rule, Span
from solvent.ops.resample.solvers.tiles import THREADS, row_channels, term_count, tiles_for
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.indexing import ceil_div, is_wide
from solvent.runtime.language import tl
from solvent.runtime.launch import Fixed

_REGISTERS, _FEW_REGISTERS = 128, 80
"""A thread's limits. With one, ptxas issues a tile's loads together. Without, it waits for each, to save registers."""
_MAX_UNROLLED = 25
"""The most terms that a gradient's inner and outer axis may have together."""
_MAX_JOINT_READERS = 10
"""With more readers on an axis whose taps are each loaded, a second launch is faster."""
_PROGRAMS_PER_SM = {FORWARD: 16, BACKWARD: 8}
_RUNS = {FORWARD: (8, 64), BACKWARD: (4, 32)}
"""The least and the most positions in a run. Each run also reads the TAPS - 1 elements before it."""


@dataclass(frozen=True)
class Passes(Config):
    loads: int
    """About how many loads a thread has in flight."""
    separable: bool = False
    """Whether each axis has a launch of its own."""


class DirectResample(Direct[ResampleProblem]):
    def configs(self, problem: ResampleProblem, device: Device) -> Sequence[Passes]:
        joint, separable = [Passes(8), Passes(4)], [Passes(8, True)]
        if _is_plain_sum(problem):
            return joint[:1]
        if problem.direction == FORWARD or len(problem.axes) < 2:
            return joint
        outer, _, inner = _roles(problem, problem.axes)
        if term_count(problem, outer) * term_count(problem, inner) > _MAX_UNROLLED or (
            len(problem.axes) == 3 and not inner
        ):
            return separable
        tiling = tiles_for(problem, problem.axes, inner, problem.gradient, problem.named_outputs["dx"]).tiling
        loaded = [outer] if isinstance(tiling, Segments) else [outer, inner]
        is_joint_slow = not (outer or inner) or any(term_count(problem, axis) > _MAX_JOINT_READERS for axis in loaded)
        return [*separable, *joint] if is_joint_slow else [*joint, *separable]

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
    tiles = tiles_for(problem, axes, inner, source, target)
    has_segments = isinstance(tiles.tiling, Segments)

    counts = [tiles.row_tiles, target.shape[outer.dim] if outer else 1, 1, tiles.parts]
    length, (least, most) = target.shape[sliding.dim] if sliding else 1, _RUNS[problem.direction]
    programs = _PROGRAMS_PER_SM[problem.direction] * launches.device.num_sms
    run = min(most, max(least, length * math.prod(counts) // programs))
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
            source_stride = target_stride = stride_argument(row_channels(problem), 1, True)
        unrolled = term_count(problem, axis)
        if axis is sliding:
            skips = not is_gradient and axis.step > problem.taps
            unrolled = 1 if skips else max(1, config.loads // (tiles.loads * term_count(problem, outer)))
        high, low = struct.unpack(">ii", struct.pack(">d", axis.step))
        strides = source_stride, target_stride
        return Span(Fixed(1), axis.size, axis.output, *strides, high, low, axis.slack, Fixed(unrolled))

    dtype = tl.float64 if problem.coordinate_dtype == torch.float64 else tl.float32
    rule = Rule(*map(Fixed, (problem.taps, problem.shift, dtype, is_gradient)))
    spans = {"outer": span(outer), "sliding": span(sliding), "inner": span(inner)}
    arguments = {"grid": grid, "tiling": tiles.tiling, **spans, "rule": rule}
    kernel = resample_gradient if is_gradient else resample_taps
    # These kernels fit in fewer registers, so more programs share an SM.
    is_light = has_segments and not is_gradient and problem.taps <= 2 and source.dtype != torch.float64 and not wide
    registers = _FEW_REGISTERS if is_light else _REGISTERS
    launches.launch(
        kernel, math.prod(counts), tuple(tensors), arguments, wide=wide, warps=THREADS // 32, registers=registers
    )


SOLVERS = (DirectResample("resample.direct.fwd", FORWARD), DirectResample("resample.direct.bwd", BACKWARD))

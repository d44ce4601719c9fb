"""Runs all phases of a strided dgrad with few channels, such as a stem's, as one forward layer.

A phase at a time would leave most of each WGMMA's M empty. Here a block of neighbouring output pixels becomes the
channels of one pixel. The block holds all phases, and as many rows as fit in M. The layer's filter covers all that the
block reads, with zeros where a pixel does not use a tap.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from solvent.activations.kernels import kind
from solvent.core.invoker import Plan
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.kernels import sm90_wgmma
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, ConvProblem
from solvent.ops.conv.solvers.epilogue import epilogue_names
from solvent.ops.conv.solvers.operands import unaligned
from solvent.ops.conv.solvers.sm90 import costs
from solvent.ops.conv.solvers.sm90.config import Instance
from solvent.ops.conv.solvers.sm90.few_channels.all_phases_kernels import (
    Axis,
    Digit,
    Weights,
    place_blocks,
    spread_weights,
)
from solvent.ops.conv.solvers.sm90.fprop_dgrad import instances as fprop_dgrad
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.ops.conv.solvers.sm90.staging import Staged, copied, is_readable
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div, divisor
from solvent.runtime.launch import Fixed, Multiple
from solvent.runtime.overlap import is_pdl_worthwhile, supports_pdl
from solvent.runtime.tensor_map import ALIGNMENT

_MAX_CHANNELS, _MAX_ROWS, _MAX_PIXELS_A_PHASE = 8, 1024, 4
_SPREAD_BLOCK, _PLACE_BLOCK = 256, 1024
_PLACED_SECONDS, _PLANAR_CHANNEL_SECONDS = 2.7e-12, 1.8e-13
"""An H100's time to place an element, and what each channel adds in channels first, where the loads lie apart."""


def _axis(problem: ConvProblem, dim: int, pixels: int) -> Axis:
    """The axis whose block has so many `pixels` of each phase."""
    (taps, stride, padding, _), y = problem.axes[dim - 2], problem.y
    before = max(0, (taps - 1 - padding) // stride)
    window = before + (pixels * stride - 1 + padding) // stride + 1
    filter_ = padding + before * stride, stride, taps
    strides = y.strides[dim], problem.w.strides[dim]
    return Axis(Fixed(pixels * stride), divisor(window), pixels, before, *filter_, y.shape[dim], *strides)


@functools.lru_cache(16)
def _axes(problem: ConvProblem) -> tuple[Axis, ...]:
    """The axes, innermost first. Blocks grow along the second, as patches and rows cannot stride along the first."""
    axes = [_axis(problem, dim, 1) for dim in range(problem.rank + 1, 1, -1)]
    pixels = min(_MAX_PIXELS_A_PHASE, sm90_wgmma.ROWS // (problem.x.shape[1] * math.prod(problem.stride)))
    if problem.rank > 1 and axes[1].window.value > 1 and pixels > 1:
        axes[1] = _axis(problem, problem.rank, pixels // 2 * 2)
    return tuple(axes)


def _weights(problem: ConvProblem) -> Weights:
    w, bias_stride = problem.w, problem.bias.strides[0] if problem.bias else 0
    return Weights(divisor(w.shape[1]), w.shape[0], w.strides[1], w.strides[0], bias_stride)


def _stage(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the forward layer that computes the blocks, or says why there is none."""
    x, y, dtype = problem.x, problem.y, problem.dtype
    if x.shape[1] > _MAX_CHANNELS or problem.groups > 1:
        return f"is for one group of at most {_MAX_CHANNELS} channels"
    if max(problem.stride) == 1 or max(problem.dilation) > 1 or problem.residual or problem.norm:
        return "needs a stride, and no dilation, residual or norm"
    axes, whole, launches = _axes(problem)[::-1], ALIGNMENT // dtype.itemsize, Launches(problem, device)
    rows = x.shape[1] * math.prod(axis.block.value for axis in axes)
    if rows > _MAX_ROWS:
        return f"needs at most {_MAX_ROWS} channels in all phases together"
    rows, depth = rows + -rows % whole, y.shape[1] + -y.shape[1] % whole
    w = TensorSpec.dense((rows, depth, *(axis.window.value for axis in axes)), dtype, channels_last=True)
    sizes = (ceil_div(size, axis.block.value) for size, axis in zip(x.shape[2:], axes, strict=True))
    blocks = TensorSpec.dense((x.shape[0], rows, *sizes), dtype, channels_last=True)
    bias = TensorSpec.dense((rows,), dtype) if problem.bias else None
    for name, spec in (("spread weights", w), ("spread bias", bias), ("blocks", blocks)):
        if spec:
            launches.scratch(name, dtype, spec.numel)
    launches.launch(
        spread_weights,
        ceil_div(w.numel, _SPREAD_BLOCK),
        (unaligned("w", dtype), unaligned("bias", dtype), "spread weights", "spread bias"),
        {
            "axes": axes[::-1],
            "weights": _weights(problem),
            "padded_depth": divisor(depth),
            "count": Multiple(w.numel, whole),
            "USE_PDL": supports_pdl(device),
            "BLOCK": _SPREAD_BLOCK,
        },
        overlaps=supports_pdl(device),
    )
    source = y if is_readable(y) else copied(launches, "y", y)
    launches.substitutes = {"x": launches.substitutes.get("y", "y"), "y": "blocks"}
    launches.substitutes |= {"w": "spread weights", "bias": "spread bias"}
    stride, padding = zip(*((axis.step, axis.padding) for axis in axes), strict=True)
    w = replace(w, shape=(rows, y.shape[1], *w.shape[2:]))
    inner = replace(problem, direction=FORWARD, x=source, w=w, y=blocks, stride=stride, padding=padding, bias=bias)
    return Staged(inner, launches, [w] if source is y else [w, y])


def _add_placing(launches: Launches, problem: ConvProblem, blocks: TensorSpec) -> None:
    x, dtype, pixels = problem.x, problem.dtype, range(problem.rank + 1, 1, -1)
    digits = {dim: Digit(Fixed(dim), divisor(x.shape[dim]), Fixed(1), 0, blocks.strides[dim]) for dim in (0, 1)}
    stride = x.shape[1]
    for dim, axis in zip(pixels, _axes(problem), strict=True):
        digits[dim] = Digit(Fixed(dim), divisor(x.shape[dim]), axis.block, stride, blocks.strides[dim])
        stride *= axis.block.value
    order = (1, *pixels, 0) if x.is_channels_last else (*pixels, 1, 0) if x.is_channels_first else (0, *pixels, 1)
    launches.substitutes = {}
    launches.launch(
        place_blocks,
        ceil_div(x.numel, _PLACE_BLOCK),
        ("blocks", "x", unaligned("y", dtype), unaligned("w", dtype), epilogue_names(problem)),
        {
            "activation": kind(problem.activation),
            "digits": tuple(digits[dim] for dim in order),
            "axes": _axes(problem),
            "weights": _weights(problem),
            "batch_stride": problem.y.strides[0],
            "depth_stride": problem.y.strides[1],
            "count": x.numel,
            "USE_PDL": supports_pdl(launches.device),
            "BLOCK": _PLACE_BLOCK,
        },
        registers=40,  # only the rare second computation needs more
        overlaps=is_pdl_worthwhile(launches.device, x.numel * dtype.itemsize),
    )


class AllPhases(HopperSolver):
    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.78

    def seconds(self, problem: ConvProblem, device: Device, instance: Instance) -> float:
        x = problem.x
        each = _PLACED_SECONDS + (not x.is_channels_last) * x.shape[1] * _PLANAR_CHANNEL_SECONDS
        return super().seconds(problem, device, instance) + max(costs.copy_seconds(x), x.numel * each)

    def plan(self, problem: ConvProblem, device: Device, config: Instance) -> Plan:
        staged = self._staged(problem, device)
        launches = Launches(problem, device, after=staged.launches)
        self.fitted(problem, device, config).add_launches(launches, staged.problem.y)
        _add_placing(launches, problem, staged.problem.y)
        return launches.plan()


SOLVERS = (AllPhases("conv.hopper.phases_bwd", BACKWARD_DATA, fprop_dgrad.INSTANCES, _stage),)

"""The solvers that run the sm_90 instances for wgrad in TF32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.sm90.config import Fit, Instance
from solvent.ops.conv.solvers.sm90.solver import Staging
from solvent.ops.conv.solvers.sm90.staging import Staged, copied, copies_in, is_readable, stage, with_flat_images
from solvent.ops.conv.solvers.sm90.tf32_wgrad import costs
from solvent.ops.conv.solvers.sm90.tf32_wgrad import instances as tf32_wgrad
from solvent.ops.conv.solvers.sm90.tf32_wgrad.kernel import SECTOR, SIDE
from solvent.ops.conv.solvers.sm90.thin import stage_few_channels
from solvent.ops.conv.solvers.sm90.wgrad.solver import HopperWgrad, WideWgrad
from solvent.runtime.device import Device
from solvent.runtime.indexing import is_wide
from solvent.runtime.tensor_map import ALIGNMENT


def _flattened(problem: ConvProblem) -> ConvProblem:
    """Makes each image of a 1x1 layer one row.

    Rows must be whole sectors. Where a channel is not, several make a row, and count as the taps of a dilated filter.
    """
    x, y = with_flat_images(problem.x), with_flat_images(problem.y)
    if not (operands.is_pointwise(problem) and x and y):
        return problem
    (filters, channels, *_), pixels = problem.w.shape, x.shape[2]
    taps = SECTOR // math.gcd(SECTOR, pixels)
    is_packed = x.strides[1:] == (pixels, 1) and problem.w.is_channels_first
    if not is_packed or channels % taps or pixels < SIDE or is_wide(2 * taps * pixels):
        taps = 1
    shape, strides = (x.shape[0], x.shape[1] // taps, taps * pixels), (x.strides[0], taps * x.strides[1], x.strides[2])
    x, w = replace(x, shape=shape, strides=strides), TensorSpec.dense((filters, channels // taps, taps), problem.dtype)
    return replace(problem, x=x, w=w, y=y, stride=(1,), padding=(0,), dilation=(pixels if taps > 1 else 1,))


def _interleaved(problem: ConvProblem) -> ConvProblem:
    """Sees a row of few channels in channels last as that of one channel, whose taps are the filter's row."""
    x, (filters, channels, *outer, taps) = problem.x, problem.w.shape
    is_packed = (x.strides[1], x.strides[-1]) == (1, channels) and not is_wide(2 * x.shape[-1] * channels)
    if not (is_packed and 1 < channels < 8 and problem.groups == problem.dilation[-1] == 1):
        return problem
    x = replace(x, shape=(x.shape[0], 1, *x.shape[2:-1], x.shape[-1] * channels), strides=(*x.strides[:-1], 1))
    w = TensorSpec.dense((filters, 1, *outer, taps * channels), problem.dtype)
    stride, padding = ((*values[:-1], values[-1] * channels) for values in (problem.stride, problem.padding))
    return replace(problem, x=x, w=w, stride=stride, padding=padding)


def _stage_rows(problem: ConvProblem, device: Device) -> Staged | str:
    """Stages the problem with x in place, in rows along its last axis, or says why it cannot be."""
    flat, launches = _flattened(problem), Launches(problem, device)
    inner = _interleaved(flat)
    if inner.x.shape[-1] == 1 or not is_readable(inner.x, inner.rank + 1):
        return f"needs channels first, in rows that are aligned to {ALIGNMENT} bytes"
    if not (is_readable(inner.y) or is_readable(inner.y, inner.rank + 1)):
        inner = replace(inner, y=copied(launches, "y", inner.y))
    if is_readable(inner.y) and problem.groups > 1 and problem.w.shape[0] // problem.groups % 4:
        return "needs a multiple of 4 filters in each group, or a gradient in channels first"
    return Staged(inner, launches, copies_in(problem, launches), flat.w.shape[1], nchw=True)


class Tf32Wgrad(HopperWgrad):
    def __init__(self, id: str, instances: Sequence[Instance], stage: Staging) -> None:
        super().__init__(id, BACKWARD_WEIGHTS, instances, stage)
        self.features = frozenset()

    def takes_type(self, problem: ConvProblem) -> bool:
        return problem.tf32

    def estimate(self, fit: Fit) -> float:
        assert isinstance(fit, tf32_wgrad.Tf32WgradFit)
        return costs.seconds(fit)


class WideTf32Wgrad(Tf32Wgrad, WideWgrad):
    """For the stagings whose copies also take operands of any size."""


SOLVERS = (
    WideTf32Wgrad("conv.hopper.tf32_wrw", tf32_wgrad.CHANNELS_LAST_INSTANCES, stage),
    WideTf32Wgrad("conv.hopper.planar_tf32_wrw", tf32_wgrad.NCHW_INSTANCES, _stage_rows),
    Tf32Wgrad("conv.hopper.thin_tf32_wrw", tf32_wgrad.IM2COL_INSTANCES, stage_few_channels),
)

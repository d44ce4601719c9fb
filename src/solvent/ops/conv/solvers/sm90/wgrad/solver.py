"""The sm_90 instances for wgrad in 16 bits, and the solvers that run them."""

from __future__ import annotations

from dataclasses import replace

from solvent.ops.conv.problem import BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.sm90.config import IM2COL, PATCH, ROW, Fit
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.ops.conv.solvers.sm90.staging import stage
from solvent.ops.conv.solvers.sm90.thin import stage_few_channels
from solvent.ops.conv.solvers.sm90.wgrad import bands, costs, planes
from solvent.ops.conv.solvers.sm90.wgrad.instances import WgradFit, WgradInstance
from solvent.runtime.indexing import is_wide

_MAX_LOADS = 8
"""The most loads in one step of im2col. The producer keeps each one's place in registers."""

# With three warpgroups a kernel starts on 128 registers, and the assembler refuses WGMMAs that need more.
_BY_IM2COL = [(m, n, 1) for m in (64, 128, 192, 256) for n in (64, 128, 192, 256) if m < 192 or n < 256]
_BY_IM2COL += [(64, 128, 2), (64, 192, 2), (64, 256, 2), (128, 192, 2)]
_BY_PATCH = [(64, 256, 1), (64, 256, 2), (64, 192, 3), (128, 256, 1), (192, 192, 1), (256, 192, 1)]

_INSTANCES = (
    *(
        WgradInstance(IM2COL, m, n, size, lines, 64, waves)
        for m, n, lines in _BY_IM2COL
        for size in (128, 64, 32)
        for waves in (1, 2)
        if n * lines * 2 // size <= _MAX_LOADS
    ),
    *(
        WgradInstance(load, m, n, size, lines, k, waves)
        for load, steps in ((PATCH, (64, 112, 128)), (ROW, (64, 128)))
        for m, n, lines in _BY_PATCH
        for k in steps
        for size in (128, 64, 32)
        for waves in (1, 2)
    ),
)
_CHANNELS_LAST = (
    *_INSTANCES,
    *(WgradInstance(IM2COL, m, n, 128, 1, 64, waves=0) for m, n in ((64, 64), (64, 128), (128, 64))),
    *(replace(each, swapped=1) for each in _INSTANCES if each.patch_axes and each.bytes < 128 and each.waves == 1),
)
_NCHW = (*(each for each in _INSTANCES if each.load == ROW), *bands.INSTANCES, *planes.INSTANCES)


class HopperWgrad(HopperSolver):
    def estimate(self, fit: Fit) -> float:
        assert isinstance(fit, WgradFit | planes.PlanesFit)
        return costs.seconds(fit)


class WideWgrad(HopperWgrad):
    def is_too_wide(self, problem: ConvProblem, workspace_elements: int = 0) -> bool:
        """TMA computes the operands' addresses, so they may be of any size. The kernels count pixels and weights."""
        pixels = (2 * operands.pixel_count(spec) for spec in (problem.x, problem.y))
        return is_wide(*pixels, 2 * problem.w.numel)


SOLVERS = (
    WideWgrad("conv.hopper.wrw", BACKWARD_WEIGHTS, _CHANNELS_LAST, stage),
    WideWgrad("conv.hopper.planar_wrw", BACKWARD_WEIGHTS, _NCHW, planes.stage_planes),
    HopperWgrad("conv.hopper.thin_wrw", BACKWARD_WEIGHTS, _INSTANCES, stage_few_channels),
)

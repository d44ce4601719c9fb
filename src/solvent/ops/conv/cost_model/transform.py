"""Rough times of the Winograd and FFT solvers, which do not grow with the filter as a direct sum's do."""

from __future__ import annotations

from solvent.core.cost_model import Timer, roofline
from solvent.ops.conv.problem import ConvProblem
from solvent.ops.conv.solvers.transform.fft_planes import transformed_pixels
from solvent.ops.conv.solvers.transform.schedule import Schedule
from solvent.ops.conv.solvers.transform.solver import TransformSolver
from solvent.runtime.device import Device

_FLOPS_FP32 = 3.6e13  # they compute in fp32 whatever the problem's type
_PLANES_CALL_SECONDS, _PLANES_PIXEL_SECONDS = 5e-4, 5e-9


def transform_timer(problem: ConvProblem, solver: TransformSolver, device: Device) -> Timer:
    transform, direct = solver.transform(problem), roofline(problem, device, _FLOPS_FP32)
    return lambda config: direct * Schedule(transform, config).work / problem.flops


def planes_timer(problem: ConvProblem) -> Timer:
    seconds = _PLANES_CALL_SECONDS + _PLANES_PIXEL_SECONDS * transformed_pixels(problem)
    return lambda config: seconds

"""Rough times of convolution's solvers, and which convolutions are alike. The rates are an H100's."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from solvent.core.cost_model import BYTES_PER_SECOND, FITTED_SMS, LAUNCH_SECONDS, CostModel, Timer, roofline
from solvent.core.solver import Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.ops.conv.bias_problem import BiasProblem
from solvent.ops.conv.cost_model import bf16x6
from solvent.ops.conv.cost_model.grouped import GroupedTimer
from solvent.ops.conv.cost_model.transform import planes_timer, transform_timer
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.grouped.config import GroupedLayer
from solvent.ops.conv.solvers.grouped.copies import in_one_layout
from solvent.ops.conv.solvers.grouped.solver import GroupedSolver
from solvent.ops.conv.solvers.grouped.toeplitz.solver import ToeplitzSolver
from solvent.ops.conv.solvers.igemm.fprop_dgrad import depth_and_columns, weight_vectors
from solvent.ops.conv.solvers.igemm.wgrad import WgradTiling
from solvent.ops.conv.solvers.sm90.batch_norm_stats import HopperStatistics
from solvent.ops.conv.solvers.sm90.solver import HopperSolver
from solvent.ops.conv.solvers.sm90.sums import HopperSums
from solvent.ops.conv.solvers.tiles import GemmTiling
from solvent.ops.conv.solvers.transform.fft_planes import Planes, share_inside
from solvent.ops.conv.solvers.transform.solver import TransformSolver
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.ops.conv.sums_problem import SumsProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import ceil_div

_Problem = ConvProblem | BiasProblem | StatisticsProblem | SumsProblem

# Fitted to measured times, so they are not the chip's own figures.
_FLOPS_16_BIT, _FLOPS_TF32, _FLOPS_FP32 = 1e15, 1.6e14, 3.6e13
_LOAD_RATE, _STORE_RATE = 90e9, 23e9  # bytes a second, for one SM
_START_SECONDS, _STEP_SECONDS = 1.6e-6, 0.2e-6  # latencies, which other programs on the SM hide
_NARROW_SLOWNESS = 8
_REGISTERS, _OTHER_REGISTERS = 65536, 42  # an SM's, and a thread's besides its accumulators


class ConvCostModel(CostModel[Any]):
    def kind(self, problem: _Problem) -> str:
        if isinstance(problem, StatisticsProblem | SumsProblem):
            return f"{problem.direction} {self.kind(problem.conv)}"
        if isinstance(problem, BiasProblem):
            return super().kind(problem)
        return f"{super().kind(problem)} {problem.tf32} {problem.groups > 1}"

    def position(self, problem: _Problem) -> Sequence[float]:
        if isinstance(problem, StatisticsProblem | SumsProblem):
            return self.position(problem.conv)
        if isinstance(problem, BiasProblem):
            return super().position(problem)
        filters, channels = problem.w.shape[:2]
        return (
            0.7 * math.log2(operands.pixel_count(problem.y)),
            math.log2(channels),
            math.log2(filters // problem.groups),
            math.log2(problem.taps),
            1.5 * (problem.taps > 1),
            1.5 * math.log2(max(problem.stride)),
            1.5 * math.log2(_load_width(problem, problem.inputs[0])),
            4 * problem.rank,
            *(_among_grouped(problem) if problem.groups > 1 else ()),
        )

    def layer(self, problem: _Problem) -> Hashable:
        if isinstance(problem, StatisticsProblem):
            return problem.direction, problem.running, problem.norm_groups, self.layer(problem.conv)
        if isinstance(problem, SumsProblem):
            norm = problem.activation, problem.scale, problem.norm_groups
            return tuple(problem.named_inputs), *norm, self.layer(problem.conv)
        if isinstance(problem, BiasProblem):
            return super().layer(problem)
        epilogue = problem.bias, problem.residual is None, problem.activation, problem.scaled, problem.norm
        prologue = problem.prologue and (*problem.prologue.vectors, problem.prologue.activation)
        windows = problem.stride, problem.padding, problem.dilation, problem.padding_mode, bool(problem.sources)
        return self.kind(problem), problem.w, windows, prologue, epilogue

    def timer(self, problem: _Problem, solver: Solver[Any], device: Device) -> Timer:
        if isinstance(problem, StatisticsProblem):
            if isinstance(solver, HopperStatistics):
                return lambda config: config.owner.seconds(problem.conv, device, config) + LAUNCH_SECONDS
            if problem.norm_groups:  # callers form the problem only where Hopper's kernel leads
                return lambda config: math.inf
            return self.timer(problem.conv, solver, device)
        if isinstance(problem, SumsProblem):
            if isinstance(solver, HopperSums):
                return functools.partial(solver.seconds, problem, device)
            return lambda config: math.inf  # callers form the problem only where Hopper's kernel leads
        if isinstance(problem, BiasProblem):
            return super().timer(problem, solver, device)
        if solver.family == "igemm":
            return _Tiles(problem, device, "packed" in solver.id).seconds
        if isinstance(solver, HopperSolver | ToeplitzSolver):
            return functools.partial(solver.seconds, problem, device)
        if isinstance(solver, GroupedSolver):
            return GroupedTimer(problem, device)
        if isinstance(solver, TransformSolver):
            return transform_timer(problem, solver, device)
        if isinstance(solver, Planes):
            return planes_timer(problem)
        seconds = roofline(problem, device, _rate(problem)) + _epilogue_seconds(problem, solver, device)
        if solver.family == "vendor" and not device.arch and problem.groups > 1:
            seconds *= share_inside(problem)
        if solver.id == f"conv.gemm.{problem.direction}":  # several operators write the columns, then read them
            columns = operands.pixel_count(problem.y) * problem.x.shape[1] * problem.taps
            seconds += 3 * columns * problem.dtype.itemsize / BYTES_PER_SECOND + 10 * LAUNCH_SECONDS
        return lambda config: seconds


def _epilogue_seconds(problem: ConvProblem, solver: Solver[Any], device: Device) -> float:
    """On a GPU, BLAS and the vendor make a pass for each term, which the records of a plain problem do not show."""
    if not ((problem.is_fused or problem.bias) and device.arch):
        return 0
    passes = bool(problem.bias or problem.norm) + bool(problem.residual) + bool(problem.activation)
    itemsize = problem.dtype.itemsize
    if solver.family != "vendor":  # its accumulators stay wide until a last pass rounds them
        passes, itemsize = passes + 1 + bool(problem.norm or problem.scaled), max(4, itemsize)
    return passes * (LAUNCH_SECONDS + 2 * problem.outputs[0].numel * itemsize / BYTES_PER_SECOND)


def _among_grouped(problem: ConvProblem) -> Sequence[float]:
    """Whether it is depthwise, how many groups it has, and how wide and how long a lane's accesses can be."""
    layer = GroupedLayer.of(in_one_layout(problem))
    return (
        3 * (problem.w.shape[1] == 1),
        0.5 * math.log2(problem.groups),
        1.5 * math.log2(layer.vector_width),
        layer.is_nchw * 0.5 * math.log2(problem.x.shape[-1]),
        math.log2(problem.taps),  # again, as the taps decide which configs there are
    )


def _rate(problem: ConvProblem) -> float:
    return _FLOPS_16_BIT if problem.dtype.itemsize == 2 else _FLOPS_TF32 if problem.tf32 else _FLOPS_FP32


def _load_width(problem: ConvProblem, spec: TensorSpec) -> int:
    """Elements that one load takes from the tensor in place."""
    is_shifted = spec is problem.inputs[0] and not operands.is_pointwise(problem)
    return max(1 if is_shifted else operands.pixels_per_load(spec), operands.vector_along(spec, 1, spec.shape[1]))


def _second_factor_has_k_innermost(problem: ConvProblem, packs: bool) -> bool:
    if problem.direction == BACKWARD_WEIGHTS:
        return not packs and operands.pixels_fastest(problem.x)
    return problem.direction != BACKWARD_DATA or (packs and problem.taps > 1)


def _slowness(problem: ConvProblem, spec: TensorSpec) -> float:
    """How much longer the portable kernels take to load the tensor in place than one with aligned channels."""
    size = _load_width(problem, spec) * spec.dtype.itemsize
    if size == 8 and not operands.pixels_fastest(spec):  # its pixels also straddle sectors
        return 1.5 if problem.direction == BACKWARD_WEIGHTS else 3.5
    return 1 if size >= 8 else _NARROW_SLOWNESS


class _Tiles:
    """Implicit GEMM: tiles go to SMs in waves, and a step is bound by its arithmetic or its loads."""

    def __init__(self, problem: ConvProblem, device: Device, packs: bool) -> None:
        self._problem, self._device, self._size = problem, device, problem.dtype.itemsize
        self._rate = _rate(problem) / FITTED_SMS
        if self._size == 4 and not problem.tf32:  # on CUDA cores, such a factor's reads conflict in shared memory
            self._rate *= 0.4 if _second_factor_has_k_innermost(problem, packs) else 1.13
        self._roofline = problem.bytes / BYTES_PER_SECOND
        self._copies, self._slowness = [], []
        for spec in problem.inputs[: 2 if problem.direction == BACKWARD_WEIGHTS else 1]:
            is_copied = packs and operands.vector_along(spec, 1, spec.shape[1]) * self._size < 16
            share = 1 / math.prod(problem.stride) if spec is problem.x and problem.taps == 1 else 1
            self._copies.append(is_copied * (LAUNCH_SECONDS + (1 + share) * spec.numel * self._size / BYTES_PER_SECOND))
            self._slowness.append(_slowness(problem, spec))
        self._packs = packs
        self._gathers_weights = not (packs or problem.direction == BACKWARD_WEIGHTS or max(weight_vectors(problem)) > 1)
        self._pixels = operands.pixel_count(problem.x if problem.direction == BACKWARD_DATA else problem.y)
        self._depth, self._columns = depth_and_columns(problem)
        self._taps = problem.taps
        self._phases = math.prod(problem.stride) if problem.direction == BACKWARD_DATA else 1

    def seconds(self, tiling: GemmTiling) -> float:
        if isinstance(tiling, WgradTiling):
            return self._wgrad(tiling)
        depth, taps = self._depth, self._taps
        steps = ceil_div(depth * taps, tiling.k) if depth < tiling.k else taps * ceil_div(depth, tiling.k)
        tiles = ceil_div(self._pixels, tiling.m) * ceil_div(self._columns, tiling.n) * self._problem.groups
        loaded = tiling.m * (1 if self._packs else self._slowness[0]) + tiling.n
        return sum(self._copies) + self._gemm(tiling, tiles, steps / self._phases, loaded, self._size)

    def _wgrad(self, tiling: WgradTiling) -> float:
        problem, groups = self._problem, self._problem.groups
        rows, columns = problem.w.shape[0] // groups, problem.w.shape[1] * self._taps
        tiles, steps = ceil_div(rows, tiling.m) * ceil_div(columns, tiling.n) * groups, ceil_div(self._pixels, tiling.k)
        splits = min(steps, max(1, tiling.waves * self._device.num_sms // tiles))
        copied = self._packs * (1 + (getattr(tiling, "pack", "") == "both"))
        slowness = [1] * copied + self._slowness[copied:]
        loaded = tiling.n * slowness[0] + tiling.m * slowness[1]
        summing = LAUNCH_SECONDS + 4 * splits * rows * columns * groups / BYTES_PER_SECOND
        gemm = self._gemm(tiling, tiles * splits, ceil_div(steps, splits), loaded, 4)
        return sum(self._copies[:copied]) + gemm + summing * bool(tiling.waves)

    def _gemm(self, tiling: GemmTiling, programs: int, steps: float, loaded: float, result_size: int) -> float:
        if tiling.bf16x6:
            is_narrow = loaded > tiling.m + tiling.n or self._gathers_weights
            busy = bf16x6.gemm_seconds(tiling, self._device, programs, steps, is_narrow, self._taps)
            return LAUNCH_SECONDS + math.hypot(busy, self._roofline)
        area, threads, device = tiling.m * tiling.n, 32 * tiling.warps, self._device
        shared = tiling.stages * (tiling.m + tiling.n) * tiling.k * self._size
        resident = max(1, min(device.shared_bytes // shared, _REGISTERS // (area + _OTHER_REGISTERS * threads)))
        each = ceil_div(programs, device.num_sms)
        step = math.hypot(2 * area * tiling.k / self._rate, loaded * tiling.k * self._size / _LOAD_RATE)
        busy = each * (steps * step + area * result_size / _STORE_RATE / resident)
        waiting = ceil_div(each, resident) * (_START_SECONDS + steps * _STEP_SECONDS)
        return LAUNCH_SECONDS + math.hypot(busy, waiting, self._roofline)


MODEL = ConvCostModel()

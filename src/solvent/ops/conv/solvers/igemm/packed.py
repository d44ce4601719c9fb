"""Implicit GEMM on copies of the operands that it cannot load in wide pieces.

A filter tap shifts a channels-first row by one element, which leaves only narrow, unpipelined
loads. One pass to channels last costs less. The output is still written in its own layout.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from solvent.core.invoker import Plan
from solvent.core.solver import Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.framework.kernel_solver import Launches
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.packing import packed, transposed
from solvent.ops.conv.solvers.igemm import fprop_dgrad, wgrad
from solvent.ops.conv.solvers.igemm.wgrad import WgradTiling
from solvent.ops.conv.solvers.tiles import GemmTiling, kernel_refusal
from solvent.runtime.device import Device

_NOTHING_TO_PACK = "a copy would not widen any load"


@dataclass(frozen=True)
class PackedWgradTiling(WgradTiling):
    pack: str = "both"
    """`both`, or only `x`, leaving the gradient to be read in place."""


def _padded(problem: ConvProblem, spec: TensorSpec) -> int:
    """The channel count of a copy: whole loads of 8 bytes for images, else of 16."""
    channels, full = spec.shape[1], 16 // spec.dtype.itemsize
    if problem.groups > 1:
        return channels
    return channels + -channels % (full // 2 if channels <= full // 2 else full)


def _vector_of_copy(problem: ConvProblem, spec: TensorSpec) -> int:
    return math.gcd(_padded(problem, spec) // problem.groups, 16 // spec.dtype.itemsize)


def _gains(problem: ConvProblem, spec: TensorSpec) -> bool:
    """Whether a copy of the tensor would allow wider loads."""
    return operands.vector_along(spec, 1, spec.shape[1] // problem.groups) < _vector_of_copy(problem, spec)


def _operand(launches: Launches, problem: ConvProblem, name: str) -> TensorSpec:
    spec = problem.named_inputs[name]
    return packed(launches, name, spec, _padded(problem, spec)) if _gains(problem, spec) else spec


def _weights_gain(problem: ConvProblem) -> bool:
    source = problem.inputs[0]
    grows = _padded(problem, source) != source.shape[1]
    return grows or max(fprop_dgrad.weight_vectors(problem)) < _vector_of_copy(problem, source)


@functools.lru_cache(16)
def _pack_data(problem: ConvProblem, device: Device) -> tuple[ConvProblem, Launches]:
    """The problem on the copies, whose weights have the summed channels innermost, and the launches that make them."""
    problem, launches = operands.without_stride(problem), Launches(problem, device)
    source, w, is_forward = problem.inputs[0], problem.w, problem.direction == FORWARD
    channels = _padded(problem, source) if _gains(problem, source) else source.shape[1]
    if _weights_gain(problem) and is_forward:
        w = packed(launches, "w", w, channels // problem.groups)
    elif _weights_gain(problem):
        w = transposed(packed(launches, "w", transposed(w), channels))
    # The source comes last, so that L2 still holds some of it.
    if is_forward:
        return replace(problem, x=_operand(launches, problem, "x"), w=w), launches
    return replace(problem, y=_operand(launches, problem, "y"), w=w), launches


class PackedFpropDgrad(Solver[ConvProblem]):
    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        useful = _gains(problem, problem.inputs[0]) or _weights_gain(problem)
        return kernel_refusal(problem.dtype, device) or (None if useful else _NOTHING_TO_PACK)

    def configs(self, problem: ConvProblem, device: Device) -> list[GemmTiling]:
        return fprop_dgrad.tilings(_pack_data(problem, device)[0], device)

    def search_space(self, problem: ConvProblem, device: Device) -> list[GemmTiling]:
        return fprop_dgrad.search_space(_pack_data(problem, device)[0], device)

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.6

    def plan(self, problem: ConvProblem, device: Device, config: GemmTiling) -> Plan:
        inner, copies = _pack_data(problem, device)
        launches = Launches(problem, device, after=copies)
        fprop_dgrad.add_gemm(launches, inner, config)
        return launches.plan()


class PackedWgrad(wgrad.ImplicitGemmWgrad):
    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        useful = _gains(problem, problem.x) or _gains(problem, problem.y)
        return super().refusal(problem, device) or (None if useful else _NOTHING_TO_PACK)

    def configs(self, problem: ConvProblem, device: Device) -> Sequence[PackedWgradTiling]:
        configs = []
        for which in ("both", "x"):
            inner = self._pack(problem, which, Launches(problem, device))
            if which == "both" or (
                _gains(problem, problem.x) and _gains(problem, problem.y) and wgrad.is_vectorizable(inner)
            ):
                configs += [PackedWgradTiling(**vars(t), pack=which) for t in wgrad.tilings(inner, device)]
        return configs

    def search_space(self, problem: ConvProblem, device: Device) -> Sequence[PackedWgradTiling]:
        inner = self._pack(problem, "both", Launches(problem, device))
        return [PackedWgradTiling(**vars(tiling)) for tiling in wgrad.search_space(inner, device)]

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.6

    def launch(self, problem: ConvProblem, config: PackedWgradTiling, launches: Launches) -> None:
        wgrad.add_gemm(launches, self._pack(problem, config.pack, launches), config, problem.w)

    def _pack(self, problem: ConvProblem, which: str, launches: Launches) -> ConvProblem:
        """Adds the copies, and returns the problem on them."""
        problem = operands.without_stride(problem)
        x = _operand(launches, problem, "x")
        gradient = _operand(launches, problem, "y") if which == "both" else problem.y
        shape = (gradient.shape[1], x.shape[1] // problem.groups, *problem.filter)
        bias = TensorSpec.dense(shape[:1], problem.dtype) if problem.bias else None
        return replace(problem, x=x, y=gradient, w=TensorSpec.dense(shape, problem.dtype, True), bias=bias)


SOLVERS = (
    PackedFpropDgrad("conv.igemm.packed_fwd", FORWARD),
    PackedFpropDgrad("conv.igemm.packed_bwd", BACKWARD_DATA),
    PackedWgrad("conv.igemm.packed_wrw", BACKWARD_WEIGHTS),
)

"""Implicit GEMM on copies of the operands that it cannot load in wide pieces.

A filter tap shifts a channels-first row by one element, which leaves only narrow, unpipelined
loads. One pass to channels last costs less. The output is still written in its own layout.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import torch

from solvent.core.invoker import Plan, Tensors
from solvent.core.solver import Solver
from solvent.core.tensor_spec import TensorSpec
from solvent.core.workspace import Workspace
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, ConvProblem
from solvent.ops.conv.solvers import operands
from solvent.ops.conv.solvers.common.packing import Packed, packed, transposed
from solvent.ops.conv.solvers.igemm import fprop_dgrad, wgrad
from solvent.ops.conv.solvers.igemm.wgrad import WeightsTiling
from solvent.ops.conv.solvers.tiles import GemmTiling, kernel_refusal
from solvent.runtime.device import Device

_NOTHING_TO_PACK = "a copy would not widen any load"


@dataclass(frozen=True)
class PackedWeightsTiling(WeightsTiling):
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
    return operands.vector_along(spec, 1, spec.shape[1] // problem.groups) < _vector_of_copy(problem, spec)


def _operand(problem: ConvProblem, spec: TensorSpec, device: Device, workspace: Workspace) -> Packed:
    return packed(spec, _padded(problem, spec), device, workspace) if _gains(problem, spec) else Packed(spec)


def _weights_gain(problem: ConvProblem) -> bool:
    source = problem.inputs[0]
    grows = _padded(problem, source) != source.shape[1]
    return grows or max(fprop_dgrad.weight_vectors(problem)) < _vector_of_copy(problem, source)


@functools.lru_cache(16)
def _pack_data(problem: ConvProblem, device: Device) -> tuple[ConvProblem, Packed, Packed, int]:
    """The problem on the copies, whose weights have the summed channels innermost; the copies; and their bytes."""
    problem, scratch = operands.without_stride(problem), Workspace()
    source = _operand(problem, problem.inputs[0], device, scratch)
    channels, weights = source.spec.shape[1], Packed(problem.w)
    if problem.direction == FORWARD:
        if _weights_gain(problem):
            weights = packed(problem.w, channels // problem.groups, device, scratch)
        return replace(problem, x=source.spec, w=weights.spec), source, weights, scratch.size
    if _weights_gain(problem):
        weights = packed(transposed(problem.w), channels, device, scratch)
        weights = replace(weights, spec=transposed(weights.spec))
    return replace(problem, y=source.spec, w=weights.spec), source, weights, scratch.size


class PackedData(Solver[ConvProblem]):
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
        inner, source, weights, size = _pack_data(problem, device)
        product = fprop_dgrad.data_launch(inner, device, config, source.offset, weights.offset)
        pack_source, pack_weights = source.launch, weights.launch
        multiply = fprop_dgrad.data_run(problem, product)

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            source, weights = inputs[0], inputs[1]
            if pack_weights:
                pack_weights(weights, workspace)
                weights = workspace
            if pack_source:
                pack_source(source, workspace)
                source = workspace
            multiply((source, weights, *inputs[2:]), outputs, None)

        return Plan(run, size, [launch for launch in (pack_weights, pack_source, product) if launch])


class PackedWeights(Solver[ConvProblem]):
    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        useful = _gains(problem, problem.x) or _gains(problem, problem.y)
        return kernel_refusal(problem.dtype, device) or (None if useful else _NOTHING_TO_PACK)

    def configs(self, problem: ConvProblem, device: Device) -> list[PackedWeightsTiling]:
        configs = []
        for which in ("both", "x"):
            inner = self._pack(problem, device, Workspace(), which)[0]
            if which == "both" or (
                _gains(problem, problem.x) and _gains(problem, problem.y) and wgrad.reads_wide(inner)
            ):
                configs += [PackedWeightsTiling(**vars(t), pack=which) for t in wgrad.tilings(inner, device)]
        return configs

    def search_space(self, problem: ConvProblem, device: Device) -> list[PackedWeightsTiling]:
        inner = self._pack(problem, device, Workspace(), "both")[0]
        return [PackedWeightsTiling(**vars(tiling)) for tiling in wgrad.search_space(inner, device)]

    def preference(self, problem: ConvProblem, device: Device) -> float:
        return 0.6

    def plan(self, problem: ConvProblem, device: Device, config: PackedWeightsTiling) -> Plan:
        scratch = Workspace()
        inner, x, gradient = self._pack(problem, device, scratch, config.pack)
        product, total = wgrad.weights_launches(inner, device, config, scratch, problem.w, x.offset, gradient.offset)
        pack_x, pack_gradient = x.launch, gradient.launch

        def run(inputs: Tensors, outputs: Tensors, workspace: torch.Tensor) -> None:
            x, gradient = inputs
            if pack_x:
                pack_x(x, workspace)
                x = workspace
            if pack_gradient:
                pack_gradient(gradient, workspace)
                gradient = workspace
            product(x, gradient, workspace if total else outputs[0])
            if total:
                total(workspace, outputs[0], None, None)

        return Plan(run, scratch.size, [launch for launch in (pack_x, pack_gradient, product, total) if launch])

    def _pack(
        self, problem: ConvProblem, device: Device, scratch: Workspace, which: str
    ) -> tuple[ConvProblem, Packed, Packed]:
        problem = operands.without_stride(problem)
        x = _operand(problem, problem.x, device, scratch)
        gradient = _operand(problem, problem.y, device, scratch) if which == "both" else Packed(problem.y)
        shape = (gradient.spec.shape[1], x.spec.shape[1] // problem.groups, *problem.filter)
        inner = replace(problem, x=x.spec, y=gradient.spec, w=TensorSpec.dense(shape, problem.dtype, True))
        return inner, x, gradient


SOLVERS = (
    PackedData("conv.igemm.packed_fwd", FORWARD),
    PackedData("conv.igemm.packed_bwd", BACKWARD_DATA),
    PackedWeights("conv.igemm.packed_wrw", BACKWARD_WEIGHTS),
)

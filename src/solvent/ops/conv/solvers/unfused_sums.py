"""Dgrad with a norm's backward sums on any device: the solutions that are selected for the two, in turn."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from solvent.core.invoker import Plan, Tensors
from solvent.core.problem import Problem
from solvent.core.solver import Config
from solvent.framework.parts import Delegating, Selections
from solvent.ops.batch_norm.arguments import stage_statistics
from solvent.ops.batch_norm.problem import BatchNormProblem
from solvent.ops.conv.solvers.vendor import vendor_allowance
from solvent.ops.conv.sums_problem import SUMS, SumsProblem, of_norm
from solvent.runtime.device import Device


class _Passes(Selections):
    def __init__(self, problem: SumsProblem, device: Device) -> None:
        super().__init__([problem.conv, problem.norm], device)
        self._problem = problem

    def __call__(self, inputs: Tensors, outputs: Tensors, workspace: Tensor) -> Tensors:
        (dgrad, gather), norm, named = self.choices(), self._problem.norm, self._problem.by_name(inputs)
        (dy,) = dgrad.run(inputs[: len(self._problem.conv.inputs)])
        sums = list[Tensor]()
        for names in self._problem.norm_names:
            given = {"dy": dy, **of_norm(names, named), **norm.scalars}
            if isinstance(norm, BatchNormProblem):
                given |= stage_statistics(given["saved_mean"], norm.samples)
            results = gather.run([given[name] for name in (*norm.named_inputs, *norm.scalars)])
            found = dict(zip(norm.named_outputs, results, strict=True))
            sums += (result for name, result in found.items() if name in names)
        return found.get("dresidual", dy), *sums


class UnfusedSums(Delegating[SumsProblem]):
    def preference(self, problem: SumsProblem, device: Device) -> float:
        return 0.5

    def parts(self, problem: SumsProblem) -> Sequence[Problem]:
        return [problem.conv, problem.norm]

    def error_allowance(self, problem: SumsProblem) -> float:
        """The vendor's, which the convolution may get."""
        return vendor_allowance(problem.dtype)

    def plan(self, problem: SumsProblem, device: Device, config: Config) -> Plan:
        return Plan(_Passes(problem, device), 0)


SOLVERS = (UnfusedSums("conv.unfused.sums", SUMS),)

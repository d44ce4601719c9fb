"""A convolution with a group norm's statistics on any device: the solutions that are selected for the two, in turn."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from solvent.core.invoker import Plan, Tensors
from solvent.core.problem import Problem
from solvent.core.solver import Config
from solvent.framework.parts import Delegating, Selections
from solvent.ops.conv.problem import FORWARD, STATISTICS
from solvent.ops.conv.solvers.vendor import vendor_allowance
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.ops.norm.problem import NormProblem
from solvent.runtime.device import Device


class _Passes(Selections):
    def __call__(self, inputs: Tensors, outputs: Tensors, workspace: Tensor) -> Tensors:
        (convolve, measure), (*operands, eps) = self.choices(), inputs
        (y,) = convolve.run(operands)
        return y, *(each.flatten(1) for each in measure.run((y, eps)))


class UnfusedGroupStatistics(Delegating[StatisticsProblem]):
    def refusal(self, problem: StatisticsProblem, device: Device) -> str | None:
        return None if problem.norm_groups else "needs norm_groups="

    def preference(self, problem: StatisticsProblem, device: Device) -> float:
        return 0.5

    def parts(self, problem: StatisticsProblem) -> Sequence[Problem]:
        if not (groups := problem.norm_groups):
            return []
        norm = NormProblem(
            FORWARD, problem.result, groups=groups, statistics_only=True, deterministic=problem.deterministic
        )
        return [problem.conv, norm]

    def error_allowance(self, problem: StatisticsProblem) -> float:
        """The vendor's, which the convolution may get."""
        return vendor_allowance(problem.dtype)

    def plan(self, problem: StatisticsProblem, device: Device, config: Config) -> Plan:
        return Plan(_Passes(self.parts(problem), device), 0)


SOLVERS = (UnfusedGroupStatistics("conv.unfused.group_stats", STATISTICS),)

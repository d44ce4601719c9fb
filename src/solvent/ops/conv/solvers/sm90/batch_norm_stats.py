"""The sm_90 fprop instances, with batch norm's statistics gathered in their epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from solvent.core.invoker import Plan
from solvent.core.solver import Config, Solution, Solver
from solvent.framework.kernel_solver import Launches
from solvent.kernels import sm90
from solvent.kernels.tiling import Space, TileGrid, TileShape
from solvent.ops.conv.problem import FORWARD, STATISTICS, StatisticsProblem
from solvent.ops.conv.solvers.sm90 import solver as plain
from solvent.ops.conv.solvers.sm90.fprop_dgrad import INSTANCES, FpropDgradFit, FpropDgradInstance
from solvent.ops.conv.solvers.sm90.moments import PARTIAL_VALUES, combine_partials
from solvent.runtime.device import Device
from solvent.runtime.dtypes import type_name
from solvent.runtime.indexing import power_of_two_above

_OWNERS = {solver.id.rpartition(".")[2]: solver for solver in plain.SOLVERS if solver.direction == FORWARD}
_COMBINED_AT_ONCE, _COMBINING_WARPS = 1024, 8
"""The GPU waits for that launch, so a thread takes only four partial results."""


@dataclass(frozen=True)
class StatisticsInstance(FpropDgradInstance):
    solver: str = FORWARD
    """The last word in the id of the plain solver whose operands it reads."""

    @property
    def owner(self) -> plain.HopperSolver:
        return _OWNERS[self.solver]

    @property
    def plain_id(self) -> str:
        """The id of the same instance among its owner's."""
        return str(self).rpartition(",")[0]


_CONFIGS = {
    (owner, instance): StatisticsInstance(**vars(instance), solver=name)
    for name, owner in _OWNERS.items()
    for instance in INSTANCES
    if not instance.split_k
}
_NAMED = {str(config): config for config in _CONFIGS.values()}


def counterpart(solution: Solution) -> StatisticsInstance | None:
    """The config that runs as a solution of the plain problem does, if there is one."""
    return _CONFIGS.get((solution.solver, solution.config))  # type: ignore[arg-type]


def _add_combining(launches: Launches, problem: StatisticsProblem, fit: FpropDgradFit) -> None:
    y = problem.conv.y
    lanes = power_of_two_above(fit.max_partials)
    each = max(2, min(32, _COMBINED_AT_ONCE // lanes))
    space = Space(y.shape, {"y": y}, [1], [0, *range(2, len(y.shape))])
    space.without_vectors()  # so that all sizes share a kernel
    grid = TileGrid(space, fit.device, TileShape(each, lanes, 1, _COMBINING_WARPS), splits=1)
    tensors = "moments", "y", "running_mean", "running_var", "saved_mean", "saved_invstd", "eps", "momentum"
    launches.add(combine_partials, grid, tensors, count=fit.partials)


class HopperStatistics(Solver[StatisticsProblem]):
    features = _OWNERS[FORWARD].features

    def refusal(self, problem: StatisticsProblem, device: Device) -> str | None:
        if reason := sm90.why_unavailable(device):
            return reason
        if problem.conv.dtype.itemsize != 2:
            return f"has no {'tf32' if problem.conv.tf32 else type_name(problem.conv.dtype)} instance"
        if next(self._fitting(problem, device, _NAMED.values()), None):
            return None
        return _OWNERS[FORWARD].why_not(problem.conv, device) or "has no instance with split-K"

    def configs(self, problem: StatisticsProblem, device: Device) -> list[StatisticsInstance]:
        """The instance that the plain problem would get, so that its records serve this one too."""
        ranked = filter(None, map(counterpart, plain.ranked_among(_OWNERS.values(), problem.conv, device)))
        return [next(itertools.chain(ranked, self._fitting(problem, device, _NAMED.values())))]

    def search_space(self, problem: StatisticsProblem, device: Device) -> list[StatisticsInstance]:
        conv = problem.conv
        return [
            _CONFIGS[owner, instance]
            for owner in _OWNERS.values()
            if not owner.why_not(conv, device)
            for instance in (*owner.configs(conv, device), *owner.search_space(conv, device))
            if isinstance(instance, FpropDgradInstance) and not instance.split_k
        ]

    def all_configs(self, problem: StatisticsProblem, device: Device) -> dict[str, Config]:
        return super().all_configs(problem, device) | self.configs_named(problem, device, _NAMED)

    def configs_named(self, problem: StatisticsProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        known = (_NAMED[name] for name in names if name in _NAMED)
        return {str(config): config for config in self._fitting(problem, device, known)}

    def why_not_config(self, problem: StatisticsProblem, device: Device, name: str) -> str | None:
        if not (config := _NAMED.get(name)):
            return None
        conv, owner = problem.conv, config.owner
        return owner.why_not(conv, device) or owner.why_not_config(conv, device, config.plain_id)

    def preference(self, problem: StatisticsProblem, device: Device) -> float:
        return 0.75

    def plan(self, problem: StatisticsProblem, device: Device, config: StatisticsInstance) -> Plan:
        fit = config.owner.fitted(problem.conv, device, config)
        assert isinstance(fit, FpropDgradFit)
        launches = Launches(problem, device, after=fit.staged.launches)
        launches.scratch("moments", torch.float32, fit.partials * PARTIAL_VALUES * problem.conv.y.shape[1])
        fit.add_gemm(launches, gathers_moments=True)
        _add_combining(launches, problem, fit)
        return launches.plan()

    def _fitting(
        self, problem: StatisticsProblem, device: Device, configs: Iterable[StatisticsInstance]
    ) -> Iterator[StatisticsInstance]:
        conv = problem.conv
        for owner, own in itertools.groupby(configs, lambda config: config.owner):
            if not owner.why_not(conv, device):
                yield from (c for c in own if not owner.why_not_config(conv, device, c.plain_id))


SOLVER = HopperStatistics("conv.hopper.stats", STATISTICS)
SOLVERS = (SOLVER,)

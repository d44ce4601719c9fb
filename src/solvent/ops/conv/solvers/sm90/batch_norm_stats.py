"""The sm_90 fprop and dgrad instances, with a norm's statistics gathered in their epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from solvent.core.invoker import Plan
from solvent.core.solver import Config, Solution, Solver
from solvent.framework.kernel_solver import Launches
from solvent.kernels import sm90
from solvent.kernels.tiling import Space, TileGrid, TileShape
from solvent.ops.conv.problem import BACKWARD_WEIGHTS, FORWARD, STATISTICS
from solvent.ops.conv.solvers.sm90 import solver as plain
from solvent.ops.conv.solvers.sm90.fprop_dgrad.instances import INSTANCES, FpropDgradFit, FpropDgradInstance
from solvent.ops.conv.solvers.sm90.fprop_dgrad.moments import PARTIAL_VALUES, combine_groups, combine_partials
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.runtime.device import Device
from solvent.runtime.indexing import divisor, power_of_two_above

_OWNERS = {solver.id.rpartition(".")[2]: solver for solver in plain.SOLVERS if solver.direction != BACKWARD_WEIGHTS}
_COMBINED_AT_ONCE, _COMBINING_WARPS = 1024, 8
"""The GPU waits for that launch, so a thread takes only four partial results."""
_FEW_PARTIALS = 128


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


def _samples(problem: StatisticsProblem) -> int:
    """The number of samples with statistics of their own."""
    return problem.result.shape[0] if problem.norm_groups else 1


def why_not_gathering(problem: StatisticsProblem, device: Device, config: StatisticsInstance) -> str | None:
    conv, owner, result = problem.conv, config.owner, problem.result
    if reason := owner.why_not(conv, device) or owner.why_not_config(conv, device, config.plain_id):
        return reason
    if not (problem.norm_groups or conv.prologue):
        return None
    fit = owner.fitted(conv, device, config)
    assert isinstance(fit, FpropDgradFit)
    if not problem.norm_groups:  # such a tile measured up to 28% slower than its neighbours on an H100
        is_slow = fit.rewriters == 4 and config.accumulators == 128
        return "is slow with both statistics and a prologue" if is_slow else None
    if conv.direction != FORWARD and any(size % step for size, step in zip(result.shape[2:], conv.stride, strict=True)):
        return "needs a result whose sizes are multiples of the strides"
    if fit.staged.problem.outputs[0].strides[1] != result.strides[1]:
        return "would measure a copy of the result"
    return "a tile would span two samples" if spans_samples(fit) else None


def spans_samples(fit: FpropDgradFit) -> bool:
    """Whether a tile may have pixels of two samples. A patch or a row never does."""
    samples = fit.staged.problem.outputs[0].shape[0]
    pixels = fit.layer.batch * fit.layer.positions // samples
    return samples > 1 and not fit.instance.patch_axes and pixels % fit.instance.n != 0


def _add_combining_groups(launches: Launches, problem: StatisticsProblem, count: int) -> None:
    """Adds the launch that combines the `count` partial results of each sample and channel."""
    ((name, y),), (batch, groups) = problem.conv.named_outputs.items(), problem.statistics_shape
    members, (outer, step, *strides) = y.shape[1] // groups, y.strides
    view = replace(y, shape=(batch, groups, members, *y.shape[2:]), strides=(outer, members * step, step, *strides))
    space = Space(view.shape, {name: view}, [0, 1], range(2, len(view.shape)))
    space.without_vectors()
    lanes = 32 if count * members <= _FEW_PARTIALS else _COMBINED_AT_ONCE
    grid = TileGrid(space, launches.device, TileShape(8 if lanes == 32 else 1, lanes, 1, _COMBINING_WARPS), splits=1)
    tensors = "moments", name, "saved_mean", "saved_invstd", "eps"
    launches.add(combine_groups, grid, tensors, count=count, groups=divisor(groups), members=divisor(members))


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
        if next(self._fitting(problem, device, _NAMED.values()), None):
            return None
        plain_reason = _OWNERS[problem.conv.direction].why_not(problem.conv, device)
        return plain_reason or "has no instance that can gather these statistics"

    def configs(self, problem: StatisticsProblem, device: Device) -> list[StatisticsInstance]:
        """The instance that the plain problem would get, so that its records serve this one too."""
        ranked = filter(None, map(counterpart, plain.ranked_among(_OWNERS.values(), problem.conv, device)))
        return [next(self._fitting(problem, device, itertools.chain(ranked, _NAMED.values())))]

    def search_space(self, problem: StatisticsProblem, device: Device) -> list[StatisticsInstance]:
        conv = problem.conv
        configs = [
            _CONFIGS[owner, instance]
            for owner in _OWNERS.values()
            if not owner.why_not(conv, device)
            for instance in (*owner.configs(conv, device), *owner.search_space(conv, device))
            if isinstance(instance, FpropDgradInstance) and not instance.split_k
        ]
        return list(self._fitting(problem, device, configs))

    def all_configs(self, problem: StatisticsProblem, device: Device) -> dict[str, Config]:
        return super().all_configs(problem, device) | self.configs_named(problem, device, _NAMED)

    def configs_named(self, problem: StatisticsProblem, device: Device, names: Iterable[str]) -> dict[str, Config]:
        known = (_NAMED[name] for name in names if name in _NAMED)
        return {str(config): config for config in self._fitting(problem, device, known)}

    def why_not_config(self, problem: StatisticsProblem, device: Device, name: str) -> str | None:
        return why_not_gathering(problem, device, _NAMED[name]) if name in _NAMED else None

    def preference(self, problem: StatisticsProblem, device: Device) -> float:
        return 0.75

    def plan(self, problem: StatisticsProblem, device: Device, config: StatisticsInstance) -> Plan:
        fit = config.owner.fitted(problem.conv, device, config)
        assert isinstance(fit, FpropDgradFit)
        launches = Launches(problem, device, after=fit.staged.launches)
        samples = _samples(problem)
        count = fit.moments_layout(samples).partials.value * fit.phases
        launches.scratch("moments", torch.float32, samples * count * PARTIAL_VALUES * problem.result.shape[1])
        fit.add_gemm(launches, gathers_moments=True, samples=samples)
        if problem.norm_groups:
            _add_combining_groups(launches, problem, count)
        else:
            _add_combining(launches, problem, fit)
        return launches.plan()

    def _fitting(
        self, problem: StatisticsProblem, device: Device, configs: Iterable[StatisticsInstance]
    ) -> Iterator[StatisticsInstance]:
        conv = problem.conv
        for owner, own in itertools.groupby(configs, lambda config: config.owner):
            if not owner.why_not(conv, device):
                yield from (c for c in own if not why_not_gathering(problem, device, c))


SOLVER = HopperStatistics("conv.hopper.stats", STATISTICS)
SOLVERS = (SOLVER,)

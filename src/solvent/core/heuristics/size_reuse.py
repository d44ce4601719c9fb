"""Nearest-size reuse: a new size of a layer gets the solution that the heuristic chose for a close one.

Ranking takes milliseconds, and a model that gets a new image size meets dozens of new problems.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from solvent.core import registry
from solvent.core.db import database, kernel_checks, shipped
from solvent.core.heuristics import heuristic
from solvent.core.heuristics.candidates import Rules
from solvent.core.heuristics.ranking import Ranked
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solution, Solver
from solvent.core.tensor_spec import FULL_ALIGNMENT
from solvent.runtime import environment
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device

_MAX_DISTANCE = 0.5
"""How far apart two sizes may be, in the cost model's coordinates: for a convolution, a factor of 1.6 in pixels."""
_MAX_KEPT, _MAX_PLANNED = 64, 2


class _CachedChoice(NamedTuple):
    position: Sequence[float]
    alignment: Hashable
    solver: Solver[Any]
    config: Config
    correction: float
    """The estimate over the cost model's own time."""
    kernels: Hashable


_cache: BoundedCache[Hashable, tuple[_CachedChoice, ...]] = BoundedCache(8192)


def reused_choice(problem: Problem, device: Device, settings: Options, rules: Rules) -> Ranked | None:
    """A solution that the rules allow, and whose kernels are loaded and checked. None if it takes a ranking."""
    cached = None if problem.deterministic else _cache.get(_key(problem, device, settings))
    if not cached:
        return None
    line = str(problem)
    if line in shipped.problems(device, problem.primitive) or database.has_user_record(device.identity, line):
        return None
    here, alignment = registry.cost_model(problem.primitive).position(problem), _alignment(problem)
    distances = [math.dist(here, each.position) for each in cached]
    order = sorted([(cached[i].alignment != alignment, distance, i) for i, distance in enumerate(distances)])
    for solver in dict.fromkeys([cached[i].solver for _, distance, i in order if distance <= _MAX_DISTANCE]):
        own = [cached[i] for _, _, i in order if cached[i].solver is solver]
        for config in _configs(own, problem, device)[:_MAX_PLANNED]:
            solution = Solution(problem, solver, config)
            if rules.why_forbidden(solution):
                continue
            kernels = _kernels_key(solution, device)
            if any(each.kernels == kernels and each.config == config for each in own) and rules.limit.allows(solution):
                return Ranked(solution, is_reused=True)
    return None


def note(ranked: Ranked, device: Device, settings: Options) -> None:
    """Caches the outcome of a ranking for close sizes, if it rests on an estimate.

    A record speaks of its own size only, and the fixed order must not depend on what ran before.
    """
    solution, problem = ranked.solution, ranked.solution.problem
    if ranked.estimate is not None and kernel_checks.has_passed(solution, device):
        model, key = registry.cost_model(problem.primitive), _key(problem, device, settings)
        correction = ranked.estimate / model.timer(problem, solution.solver, device)(solution.config)
        place = model.position(problem), _alignment(problem)
        new = _CachedChoice(*place, solution.solver, solution.config, correction, _kernels_key(solution, device))
        _cache.put(key, (*_cache.get(key, ()), new)[-_MAX_KEPT:])


def forget() -> None:
    _cache.clear()


def _key(problem: Problem, device: Device, settings: Options) -> Hashable:
    """The cache's key. Other settings or newer records, as of a failed check, may put another solution first."""
    return heuristic.layer_key(problem, device), device.identity, settings, environment.state(), database.changes()


def _alignment(problem: Problem) -> Hashable:
    """The alignment of the first input's strides. Sizes that agree in it tend to share solvers and kernels."""
    spec = problem.inputs[0]
    return tuple([math.gcd(stride, FULL_ALIGNMENT // spec.dtype.itemsize) for stride in spec.strides])


def _configs(cached: Sequence[_CachedChoice], problem: Problem, device: Device) -> list[Config]:
    """One solver's cached configs that apply, the fastest on this size first: a few more tiles can cost a wave."""
    solver = cached[0].solver
    if solver.why_not(problem, device):
        return []
    corrections = {str(each.config): each.correction for each in reversed(cached)}  # the nearest stands
    configs = solver.configs_named(problem, device, corrections)
    if len(configs) < 2:
        return list(configs.values())
    timer = registry.cost_model(problem.primitive).timer(problem, solver, device)
    return sorted(configs.values(), key=lambda config: timer(config) * corrections[str(config)])


def _kernels_key(solution: Solution, device: Device) -> Hashable:
    """What two sizes must share: their kernels, or what stands for those."""
    problem, solver = solution.problem, solution.solver
    if solver.family == "vendor":  # whose preference drops where it is slow or wrong
        return solver.preference(problem, device)
    # A composition may have won only because its size's alignment would have needed one kernel too many.
    return tuple(solution.specializations(device)) or _alignment(problem)

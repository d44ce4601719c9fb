"""Gives a new size of a layer the solution that the heuristic chose for a size close to it.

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

_REACH = 0.5
"""In the cost model's coordinates. For a convolution, it is a factor of 1.6 in pixels."""
_MAX_KEPT, _MAX_PLANNED = 64, 2


class _Precedent(NamedTuple):
    position: Sequence[float]
    alignment: Hashable
    solver: Solver[Any]
    config: Config
    correction: float
    """The estimate over the cost model's own time."""
    code: Hashable


_precedents: BoundedCache[Hashable, tuple[_Precedent, ...]] = BoundedCache(8192)


def reused_choice(problem: Problem, device: Device, settings: Options, rules: Rules) -> Ranked | None:
    """A solution that the rules allow, and whose kernels are loaded and checked. None if it takes a ranking."""
    precedents = None if problem.deterministic else _precedents.get(_key(problem, device, settings))
    if not precedents:
        return None
    line = str(problem)
    if line in shipped.problems(device, problem.primitive) or database.has_user_record(device.identity, line):
        return None
    here, alignment = registry.cost_model(problem.primitive).position(problem), _alignment(problem)
    distances = [math.dist(here, precedent.position) for precedent in precedents]
    order = sorted([(precedents[i].alignment != alignment, distance, i) for i, distance in enumerate(distances)])
    for solver in dict.fromkeys([precedents[i].solver for _, distance, i in order if distance <= _REACH]):
        own = [precedents[i] for _, _, i in order if precedents[i].solver is solver]
        for config in _configs(own, problem, device)[:_MAX_PLANNED]:
            solution = Solution(problem, solver, config)
            if rules.why_forbidden(solution):
                continue
            code = _code(solution, device)
            if any(each.code == code and each.config == config for each in own) and rules.limit.allows(solution):
                return Ranked(solution, is_reused=True)
    return None


def note(ranked: Ranked, device: Device, settings: Options) -> None:
    """Takes the outcome of a ranking as a precedent, if it rests on an estimate.

    A record speaks of its own size only, and the fixed order must not depend on what ran before.
    """
    solution, problem = ranked.solution, ranked.solution.problem
    if ranked.estimate is not None and kernel_checks.has_passed(solution, device):
        model, key = registry.cost_model(problem.primitive), _key(problem, device, settings)
        correction = ranked.estimate / model.timer(problem, solution.solver, device)(solution.config)
        place = model.position(problem), _alignment(problem)
        new = _Precedent(*place, solution.solver, solution.config, correction, _code(solution, device))
        _precedents.put(key, (*_precedents.get(key, ()), new)[-_MAX_KEPT:])


def forget() -> None:
    _precedents.clear()


def _key(problem: Problem, device: Device, settings: Options) -> Hashable:
    """Other settings or newer records, a failed check's among them, may put another solution first."""
    return heuristic.layer_key(problem, device), device.identity, settings, environment.state(), database.changes()


def _alignment(problem: Problem) -> Hashable:
    """Sizes that agree in this tend to have the same solvers and kernels."""
    spec = problem.inputs[0]
    return tuple([math.gcd(stride, FULL_ALIGNMENT // spec.dtype.itemsize) for stride in spec.strides])


def _configs(precedents: Sequence[_Precedent], problem: Problem, device: Device) -> list[Config]:
    """Those of one solver's precedents that apply, the fastest first. A few more tiles can cost a whole wave."""
    solver = precedents[0].solver
    if solver.why_not(problem, device):
        return []
    corrections = {str(each.config): each.correction for each in reversed(precedents)}  # the nearest stands
    configs = solver.configs_named(problem, device, corrections)
    if len(configs) < 2:
        return list(configs.values())
    timer = registry.cost_model(problem.primitive).timer(problem, solver, device)
    return sorted(configs.values(), key=lambda config: timer(config) * corrections[str(config)])


def _code(solution: Solution, device: Device) -> Hashable:
    """What two sizes must share: their kernels, or what stands for those."""
    problem, solver = solution.problem, solution.solver
    if solver.family == "vendor":  # which tells where it steps back
        return solver.preference(problem, device)
    # A composition may have won only because its size's alignment would have needed one kernel too many.
    return tuple(solution.specializations(device)) or _alignment(problem)

"""Gives a new size of a layer the solution that the heuristic chose for a size close to it.

Ranking takes milliseconds, and a model that gets a new image size meets dozens of new problems.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from solvent.core import database, heuristic, proofs, registry
from solvent.core.candidates import Rules
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.ranking import Ranked
from solvent.core.solver import Config, Solution, Solver
from solvent.runtime import environment
from solvent.runtime.cache import BoundedCache
from solvent.runtime.compiler import Variant
from solvent.runtime.device import Device

_REACH = 0.35
"""In the cost model's coordinates. For a convolution, it is a factor of 1.4 in pixels."""
_MOST_KEPT, _MOST_TRIED = 64, 3


@dataclass(frozen=True)
class _Precedent:
    position: Sequence[float]
    solver: Solver[Any]
    config: Config
    variants: Sequence[Variant]
    preference: float | None


_precedents: BoundedCache[Hashable, tuple[_Precedent, ...]] = BoundedCache(8192)


def inherited(problem: Problem, device: Device, settings: Options, rules: Rules) -> Ranked | None:
    """A solution that the rules allow and whose kernels are loaded and checked; or None, if it takes a ranking."""
    precedents = () if problem.deterministic else _precedents.get(_key(problem, device, settings))
    if not precedents or database.has_record(device.identity, str(problem)):
        return None
    here = registry.cost_model(problem.primitive).position(problem)
    near = sorted((d, i) for i, each in enumerate(precedents) if (d := math.dist(here, each.position)) <= _REACH)
    for _, i in near[:_MOST_TRIED]:
        if solution := _follow(precedents[i], problem, device, rules):
            return Ranked(solution, is_inherited=True)
    return None


def note(ranked: Ranked, device: Device, settings: Options) -> None:
    """Takes the outcome of a ranking as a precedent, if it rests on an estimate.

    A record speaks of its own size only, and the fixed order must not depend on what ran before.
    """
    if ranked.estimate is None or not proofs.has_passed(ranked.solution, device):
        return
    problem, solver, config = ranked.solution.problem, ranked.solution.solver, ranked.solution.config
    position, key = registry.cost_model(problem.primitive).position(problem), _key(problem, device, settings)
    precedent = _Precedent(
        position, solver, config, ranked.solution.variants(device), _preference(ranked.solution, device)
    )
    _precedents.put(key, (*_precedents.get(key, ()), precedent)[-_MOST_KEPT:])


def forget() -> None:
    _precedents.clear()


def _key(problem: Problem, device: Device, settings: Options) -> Hashable:
    """Other settings or newer records may put another solution first."""
    return heuristic.layer_key(problem, device), device.identity, settings, environment.state(), database.changes()


def _preference(solution: Solution, device: Device) -> float | None:
    """A vendor steps back where it is slow or wrong, however close the size."""
    return solution.solver.preference(solution.problem, device) if solution.solver.family == "vendor" else None


def _follow(precedent: _Precedent, problem: Problem, device: Device, rules: Rules) -> Solution | None:
    solver = precedent.solver
    solution = Solution(problem, solver, precedent.config)
    is_usable = (
        not solver.why_not(problem, device)
        and solver.configs_named(problem, device, [str(solution.config)])
        and not rules.why_forbidden(solution)
        and solution.variants(device) == precedent.variants
        and _preference(solution, device) == precedent.preference
        and rules.limit.allows(solution)
    )
    return solution if is_usable else None

"""Chooses the solution for a problem: from what Find has measured, or else by heuristic."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch

from solvent.core import registry
from solvent.core.find import Outcome, Trial, find, ranked
from solvent.core.invoker import Invoker
from solvent.core.options import Options, find_mode, switched_off
from solvent.core.problem import Problem
from solvent.core.solver import Solution, Solver
from solvent.errors import NotApplicableError
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device

log = logging.getLogger("solvent")

_SPARE_BYTES = 64 * 2**20
"""The heuristic avoids a workspace that exceeds the problem's own tensors by more than this."""

_INCONCLUSIVE = (Outcome.DROPPED, Outcome.OUT_OF_MEMORY)
"""Half checked, or short of memory perhaps only then: tried again when no verified solution is left."""

CALLS: BoundedCache[Any, Any] = BoundedCache(8192)
"""What each primitive's functions need for a warm call, under a key of their arguments."""

_trials: BoundedCache[tuple[Problem, Device], dict[Solution, Trial]] = BoundedCache(4096)


def why_excluded(solver: Solver[Any], problem: Problem, device: Device, settings: Options) -> str | None:
    """Why the solver cannot be chosen under these settings, or None."""
    if reason := switched_off(solver, settings) or solver.why_not(problem, device):
        return reason
    if settings.workspace_limit is not None and not any(_solutions(solver, problem, device, settings)):
        return f"needs more workspace than the limit of {settings.workspace_limit} bytes"
    return None


def candidates(problem: Problem, device: Device, settings: Options) -> list[Solution]:
    """Every solution that may be chosen, in the heuristic's order."""
    solvers = registry.solvers_for(problem)
    reasons = {solver: why_excluded(solver, problem, device, settings) for solver in solvers}
    usable = sorted((s for s in solvers if not reasons[s]), key=lambda s: -s.preference(problem, device))
    if not usable:
        details = "".join(f"\n  {solver}: {reason}" for solver, reason in reasons.items())
        raise NotApplicableError(f"no solver is left for '{problem}':{details}")
    solutions = [solution for solver in usable for solution in _solutions(solver, problem, device, settings)]
    modest = next((s for s in solutions if _fits(s, device, problem.memory_bytes + _SPARE_BYTES)), solutions[0])
    return [modest, *(solution for solution in solutions if solution is not modest)]


def _solutions(solver: Solver[Any], problem: Problem, device: Device, settings: Options) -> Iterator[Solution]:
    solutions = (Solution(problem, solver, config) for config in solver.configs(problem, device))
    return (solution for solution in solutions if _fits(solution, device, settings.workspace_limit))


def _fits(solution: Solution, device: Device, limit: int | None) -> bool:
    try:
        return limit is None or solution.plan(device).workspace_bytes <= limit
    except Exception:  # reported when the solution is built
        return True


def select(problem: Problem, device: Device, settings: Options) -> tuple[Invoker, bool]:
    """Builds the best solution. Also tells whether the choice is final, and so may be cached."""
    solutions = candidates(problem, device, settings)
    trials = _trials.get((problem, device), {})
    known = [trials[solution] for solution in solutions if solution in trials]
    if not any(trial.outcome is Outcome.VERIFIED for trial in known):
        known = [trial for trial in known if trial.outcome not in _INCONCLUSIVE]
    untried = [solution for solution in solutions if solution not in {trial.solution for trial in known}]
    wants_find = bool(untried) and find_mode(settings) != "fast"
    capturing = device.is_gpu and torch.cuda.is_current_stream_capturing()
    if wants_find and not capturing:
        found = _search(untried, device)
        known += found.values()
        _trials.put((problem, device), trials | found)

    verified = [trial.solution for trial in ranked(known) if trial.outcome is Outcome.VERIFIED]
    bad = {trial.solution: trial for trial in known if trial.is_bad and trial.outcome not in _INCONCLUSIVE}
    order = verified + [solution for solution in solutions if solution not in verified and solution not in bad]
    failures = [f"\n  {solution.solver}: {trial.reason}" for solution, trial in bad.items()]
    for solution in order:
        try:
            invoker = solution.build(device)
        except Exception as error:  # a kernel that does not compile must not end the user's job
            log.warning("%s (%s) could not be built: %s", solution.solver, solution.config, error)
            failures.append(f"\n  {solution.solver}: {error}")
            continue
        source = "find" if solution in verified else "heuristic"
        log.info("%s: %s (%s) by %s", problem, solution.solver, solution.config, source)
        return invoker, not (wants_find and capturing)
    raise NotApplicableError(f"every solver failed on '{problem}':{''.join(failures)}")


def _search(solutions: list[Solution], device: Device) -> dict[Solution, Trial]:
    try:
        trials = find(solutions, device)
    except RuntimeError as error:  # typically no memory for Find's own tensors
        log.warning("Find could not run on '%s', so the heuristic chooses: %s", solutions[0].problem, error)
        return {}
    if any(trial.outcome not in _INCONCLUSIVE for trial in trials):
        CALLS.clear()  # a call cached earlier may hold a solution now known to be slower, or wrong
    return {trial.solution: trial for trial in trials}


def forget() -> None:
    """Drops all choices and measurements."""
    CALLS.clear()
    _trials.clear()

"""Which solutions may be chosen, given the switches, the workarounds and the workspace limit."""

from __future__ import annotations

from typing import Any

from solvent.core import registry, switches
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import Solution, Solver
from solvent.core.workarounds import workarounds
from solvent.errors import NotApplicableError
from solvent.runtime.device import Device

_SPARE_BYTES = 64 * 2**20
"""The heuristic avoids a workspace that exceeds the problem's own tensors by more than this."""


def why_excluded(solver: Solver[Any], problem: Problem, device: Device, settings: Options) -> str | None:
    """Why the solver cannot be chosen under these settings, or None."""
    usable, reason = _usable(solver, problem, device, settings, whole_space=False)
    return None if usable else reason


def why_forbidden(solution: Solution, device: Device, settings: Options) -> str | None:
    """Why the settings rule out a solution that its solver offers, or None."""
    switch = switches.deciding(solution.solver, settings.switches)
    if switch and not switch.on:
        return f"switched off by {switch.origin}"
    for workaround in () if switch else workarounds():
        if workaround.covers(solution, device):
            cancel = switches.variable(solution.solver.id)
            return f"switched off by the workaround {workaround.name!r} ({workaround.reason}); {cancel}=1 cancels it"
    if not _fits(solution, device, settings.workspace_limit):
        return f"needs more workspace than the limit of {settings.workspace_limit} bytes"
    return None


def candidates(problem: Problem, device: Device, settings: Options, whole_space: bool = False) -> list[Solution]:
    """The solutions that Find tries, in the heuristic's order. With `whole_space`, then tuning's."""
    offers = {s: _usable(s, problem, device, settings, whole_space=False) for s in registry.solvers_for(problem)}
    usable = sorted((s for s in offers if offers[s][0]), key=lambda s: -s.preference(problem, device))
    if not usable:
        details = "".join(f"\n  {solver}: {reason}" for solver, (_, reason) in offers.items())
        raise NotApplicableError(f"no solver is left for '{problem}':{details}")
    solutions = [solution for solver in usable for solution in offers[solver][0]]
    modest = next((s for s in solutions if _fits(s, device, problem.memory_bytes + _SPARE_BYTES)), solutions[0])
    for solver in usable if whole_space else ():
        solutions += _usable(solver, problem, device, settings, whole_space=True)[0]
    return list(dict.fromkeys([modest, *solutions]))


def _usable(
    solver: Solver[Any], problem: Problem, device: Device, settings: Options, whole_space: bool
) -> tuple[list[Solution], str | None]:
    """The solver's allowed solutions, and the reason that counts if there are none."""
    switch = switches.deciding(solver, settings.switches)
    if switch and not switch.on:
        return [], f"switched off by {switch.origin}"
    if reason := solver.why_not(problem, device):
        return [], reason
    configs = solver.all_configs(problem, device).values() if whole_space else solver.configs(problem, device)
    solutions = [Solution(problem, solver, config) for config in configs]
    reasons = [why_forbidden(solution, device, settings) for solution in solutions]
    return [solution for solution, reason in zip(solutions, reasons, strict=True) if not reason], reasons[0]


def _fits(solution: Solution, device: Device, limit: int | None) -> bool:
    try:
        return limit is None or solution.plan(device).workspace_bytes <= limit
    except Exception:  # reported when the solution is built
        return True

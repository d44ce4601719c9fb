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


class Rules:
    """The settings that bear on one problem, read once."""

    def __init__(self, problem: Problem, device: Device, settings: Options) -> None:
        self._problem, self._device, self._limit = problem, device, settings.workspace_limit
        self._switches = switches.deciding(registry.solvers_for(problem), settings.switches)
        self._workarounds = [workaround for workaround in workarounds() if workaround.is_active(device)]
        self._offers: dict[tuple[Solver[Any], bool], tuple[list[Solution], str | None]] = {}

    def why_forbidden(self, solution: Solution) -> str | None:
        """Why the settings rule out a solution that its solver offers, or None."""
        if reason := self._why_off(solution.solver):
            return reason
        for workaround in () if solution.solver in self._switches else self._workarounds:
            if workaround.covers(solution, self._device):
                cancel = f"{switches.variable(solution.solver.id)}=1 cancels it"
                return f"switched off by the workaround {workaround.name!r} ({workaround.reason}); {cancel}"
        if not _fits(solution, self._device, self._limit):
            return f"needs more workspace than the limit of {self._limit} bytes"
        return None

    def offer(self, solver: Solver[Any], further: bool = False) -> tuple[list[Solution], str | None]:
        """The solver's allowed solutions, or the `further` ones of tuning. If there are none, the reason why."""
        if (solver, further) not in self._offers:
            self._offers[solver, further] = self._offer(solver, further)
        return self._offers[solver, further]

    def _offer(self, solver: Solver[Any], further: bool) -> tuple[list[Solution], str | None]:
        problem, device = self._problem, self._device
        if reason := self._why_off(solver) or solver.why_not(problem, device):
            return [], reason
        configs = (solver.search_space if further else solver.configs)(problem, device)
        judged = [(s, self.why_forbidden(s)) for s in (Solution(problem, solver, config) for config in configs)]
        allowed = [solution for solution, reason in judged if not reason]
        return allowed, judged[0][1] if judged and not allowed else None

    def candidates(self, whole_space: bool = False) -> list[Solution]:
        """The solutions that Find tries, by their solvers' preferences. With `whole_space`, tuning's too."""
        problem, device = self._problem, self._device
        offers = {solver: self.offer(solver) for solver in registry.solvers_for(problem)}
        usable = sorted((s for s in offers if offers[s][0]), key=lambda s: -s.preference(problem, device))
        if not usable:
            details = "".join(f"\n  {solver}: {reason}" for solver, (_, reason) in offers.items())
            raise NotApplicableError(f"no solver is left for '{problem}':{details}")
        solutions = [solution for solver in usable for solution in offers[solver][0]]
        modest = next((s for s in solutions if is_modest(s, device)), solutions[0])
        for solver in usable if whole_space else ():
            solutions += self.offer(solver, further=True)[0]
        return list(dict.fromkeys([modest, *solutions]))

    def _why_off(self, solver: Solver[Any]) -> str | None:
        switch = self._switches.get(solver)
        return f"switched off by {switch.origin}" if switch and not switch.on else None


def why_excluded(solver: Solver[Any], problem: Problem, device: Device, settings: Options) -> str | None:
    """Why the solver cannot be chosen under these settings, or None."""
    return Rules(problem, device, settings).offer(solver)[1]


def candidates(problem: Problem, device: Device, settings: Options, whole_space: bool = False) -> list[Solution]:
    return Rules(problem, device, settings).candidates(whole_space)


def is_modest(solution: Solution, device: Device) -> bool:
    return _fits(solution, device, solution.problem.memory_bytes + _SPARE_BYTES)


def _fits(solution: Solution, device: Device, limit: int | None) -> bool:
    try:
        return limit is None or solution.plan(device).workspace_bytes <= limit
    except Exception:  # reported when the solution is built
        return True

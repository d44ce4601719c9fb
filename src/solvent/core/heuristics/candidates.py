"""Which solutions may be chosen, given the switches, the workarounds and the workspace limit."""

from __future__ import annotations

from typing import Any

from solvent.core import registry, switches
from solvent.core.db import shipped
from solvent.core.heuristics.workspace_limit import WorkspaceLimit
from solvent.core.options import Options
from solvent.core.problem import Problem
from solvent.core.solver import UNTRUSTED, Solution, Solver
from solvent.core.workarounds import workarounds
from solvent.errors import NotApplicableError
from solvent.runtime.device import Device


class Rules:
    """The settings that bear on one problem, read once."""

    def __init__(self, problem: Problem, device: Device, settings: Options) -> None:
        self._problem, self._device, self._settings = problem, device, settings
        self.limit = WorkspaceLimit(problem, device, settings)
        self._options, self._workarounds = settings.switches, workarounds()
        self._offers: dict[tuple[Solver[Any], bool], tuple[list[Solution], str | None]] = {}
        self._unsolved_parts: dict[Solver[Any], str | None] = {}

    def why_forbidden(self, solution: Solution) -> str | None:
        """Why a switch, a workaround or one of its parts rules out a solution that its solver offers, or None."""
        if reason := self._why_off(solution.solver) or self._why_part_unsolved(solution.solver):
            return reason
        for workaround in self._workarounds:
            if workaround.covers(solution, self._device) and not switches.switch(solution.solver, self._options):
                cancel = f"{switches.variable(solution.solver.id)}=1 cancels it"
                return f"switched off by the workaround {workaround.name!r} ({workaround.reason}); {cancel}"
        return None

    def why_excluded(self, solver: Solver[Any]) -> str | None:
        solutions, reason = self._offer(solver)
        return (
            reason if not solutions or any(map(self.limit.allows, solutions)) else self.limit.why_exceeded(solutions[0])
        )

    def _offer(self, solver: Solver[Any], further: bool = False) -> tuple[list[Solution], str | None]:
        """The solutions that are switched on, or the `further` ones of tuning. If there are none, the reason why."""
        if (solver, further) not in self._offers:
            self._offers[solver, further] = self._judge(solver, further)
        return self._offers[solver, further]

    def _judge(self, solver: Solver[Any], further: bool) -> tuple[list[Solution], str | None]:
        problem, device = self._problem, self._device
        if reason := self._why_off(solver) or solver.why_not(problem, device):
            return [], reason
        configs = (solver.search_space if further else solver.configs)(problem, device)
        judged = [(s, self.why_forbidden(s)) for s in (Solution(problem, solver, config) for config in configs)]
        allowed = [solution for solution, reason in judged if not reason]
        return allowed, judged[0][1] if judged and not allowed else None

    def offered(self, whole_space: bool = False) -> list[Solution]:
        """The allowed solutions by preference. To spare planning, only the first is held to the workspace limit."""
        solvers = registry.solvers_for(self._problem)
        usable = sorted((s for s in solvers if self._offer(s)[0]), key=self._preference, reverse=True)
        solutions = [solution for solver in usable for solution in self._offer(solver)[0]]
        first = next(filter(self.limit.allows, solutions), None)
        if first is None:
            raise NotApplicableError(self._why_unsolved())
        for solver in usable if whole_space else ():
            solutions += self._offer(solver, further=True)[0]
        return list(dict.fromkeys([first, *solutions]))

    def _preference(self, solver: Solver[Any]) -> float:
        """The solver's preference. On a GPU without shipped records the vendor leads, unless it may be wrong."""
        value = solver.preference(self._problem, self._device)
        is_untimed = solver.family == "vendor" and self._device.is_gpu and not shipped.covers(self._device)
        return value + (is_untimed and value > UNTRUSTED)

    def _why_off(self, solver: Solver[Any]) -> str | None:
        switch = switches.switch(solver, self._options)
        return f"switched off by {switch.origin}" if switch and not switch.on else None

    def _why_part_unsolved(self, solver: Solver[Any]) -> str | None:
        """Why a part of the solver has no solver. Left to Find, that would be recorded, and outlast the settings."""
        if solver not in self._unsolved_parts:
            reasons = (
                Rules(part, self._device, self._settings)._why_unsolved() for part in solver.parts(self._problem)
            )
            reason = next(filter(None, reasons), None)
            self._unsolved_parts[solver] = reason and reason.replace("\n", "\n  ")
        return self._unsolved_parts[solver]

    def _why_unsolved(self) -> str | None:
        details = ""
        for solver in registry.solvers_for(self._problem):
            if not (reason := self.why_excluded(solver)):
                return None
            details += f"\n  {solver}: {reason}"
        return f"no solver is left for '{self._problem}':{details}"


def why_excluded(solver: Solver[Any], problem: Problem, device: Device, settings: Options) -> str | None:
    """Why the solver cannot be chosen under these settings, or None."""
    return Rules(problem, device, settings).why_excluded(solver)


def candidates(problem: Problem, device: Device, settings: Options, whole_space: bool = False) -> list[Solution]:
    """The solutions that Find tries, by their solvers' preferences. With `whole_space`, tuning's too."""
    rules = Rules(problem, device, settings)
    return list(filter(rules.limit.allows, rules.offered(whole_space)))

"""How much workspace a solution may use."""

from __future__ import annotations

import functools
import sys

from solvent.core import registry
from solvent.core.options import Options, workspace_limit
from solvent.core.problem import Problem
from solvent.core.solver import Solution
from solvent.runtime.device import Device

_SPARE_BYTES = 64 * 2**20


def default_limit(problem: Problem) -> int:
    """The size of the problem's tensors plus 64 MiB."""
    return problem.data_bytes + _SPARE_BYTES


def without_default(settings: Options) -> Options:
    """The settings without the default limit, for a user who names a solution. A limit that they set holds."""
    return settings if workspace_limit(settings) is not None else settings._replace(workspace_limit=sys.maxsize)


class WorkspaceLimit:
    """The user's limit, or else the default.

    A solution must be planned to be judged. That is slow, so ask only about those that matter.
    """

    def __init__(self, problem: Problem, device: Device, settings: Options) -> None:
        self._problem, self._device = problem, device
        self._chosen = workspace_limit(settings)
        self.is_default = self._chosen is None

    @functools.cached_property
    def bytes(self) -> int:
        return default_limit(self._problem) if self._chosen is None else self._chosen

    def allows(self, solution: Solution) -> bool:
        need = solution.workspace_bytes(self._device)
        return not need or need <= self.bytes or (self.is_default and self._is_unavoidable(need))

    def why_exceeded(self, solution: Solution) -> str | None:
        if self.allows(solution):
            return None
        need = solution.workspace_bytes(self._device)
        return (
            f"needs more workspace than the {'default ' * self.is_default}limit of {self.bytes} bytes; "
            f"SOLVENT_WORKSPACE_LIMIT={need}, or the option workspace_limit, allows it"
        )

    def _is_unavoidable(self, need: int) -> bool:
        """Whether no own solution is leaner. A problem must run even if its smallest piece exceeds the default."""
        return all(solution.workspace_bytes(self._device) >= need for solution in self._own)

    @functools.cached_property
    def _own(self) -> list[Solution]:
        """Solvent's own solutions, kept so that each is planned once however many exceed the limit."""
        problem, device = self._problem, self._device
        return [
            Solution(problem, solver, config)
            for solver in registry.solvers_for(problem)
            if solver.family != "vendor" and not solver.why_not(problem, device)
            for config in solver.configs(problem, device)
        ]

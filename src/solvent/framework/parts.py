"""The base of the solvers that hand parts of a problem on to the solutions selected for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch

from solvent.core.dispatch.choice import Choice
from solvent.core.dispatch.selection import select
from solvent.core.invoker import Invoker, Plan
from solvent.core.options import CURRENT, Options, resolved
from solvent.core.problem import Problem
from solvent.core.solver import Config, Solver
from solvent.runtime.device import Device

P = TypeVar("P", bound=Problem)


class Selections:
    """The base of such a solver's `run`. Solutions are selected under the options that held at construction."""

    def __init__(self, parts: Sequence[Problem], device: Device) -> None:
        self._problems, self._device, self._settings = parts, device, CURRENT.get()
        self._choices: list[Choice] = []
        self._cacheable = False

    def choices(self) -> Sequence[Choice]:
        """The selected solution of each part."""
        if not self._cacheable:  # they are not made yet, or a graph capture put off a check
            settings = _for_parts(self._settings)
            self._choices = [select(problem, self._device, settings) for problem in self._problems]
            self._cacheable = all(choice.cacheable for choice in self._choices)
        return self._choices


def _for_parts(settings: Options) -> Options:
    """The parts' options. A call is logged and checked once, as a whole, and tuning it has tuned its parts."""
    settings = resolved(settings)._replace(log_calls=False, check_numerics="off")
    is_tuned = settings.find_enforce in ("search", "search_update")
    return settings._replace(find_mode="fast", find_enforce="none") if is_tuned else settings


class Delegating(Solver[P]):
    """A solver whose plan runs `Selections`, and returns their outputs."""

    allocates_outputs = True

    def error_allowance(self, problem: P) -> float:
        """The allowance is not 0, as a vendor's part need not repeat bit for bit."""
        return torch.finfo(torch.float64).eps

    def build(self, problem: P, device: Device, config: Config | None = None, plan: Plan | None = None) -> Invoker:
        invoker = super().build(problem, device, config, plan)
        assert isinstance(invoker.run, Selections)
        invoker.run.choices()
        return invoker

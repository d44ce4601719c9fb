"""Solvers, their configs and plans, and solutions."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar

from solvent.core.invoker import Invoker, Plan
from solvent.core.problem import Problem
from solvent.errors import NotApplicableError
from solvent.runtime.compiler import Specialization
from solvent.runtime.device import Device

UNTRUSTED = 0.1
"""The preference of a vendor solver for a problem that it may get wrong."""


@dataclass(frozen=True)
class Config:
    """A solver's tuning parameters: subclass it and add fields. This one has none."""

    def __str__(self) -> str:
        """The config's id. It spells out the parameters, so it survives any change to a list."""
        return _config_id(self)


def stored_as(word: str) -> dict[str, str]:
    """Metadata for a renamed config field, whose ids keep the old word: `field(metadata=stored_as("turns"))`."""
    return {"stored_as": word}


OPTIONAL = {"optional": True}
"""Metadata for a config field that ids leave out at its default, so that those from before the field stay valid."""


@functools.lru_cache(4096)
def _config_id(config: Config) -> str:
    shown = (f for f in fields(config) if not f.metadata.get("optional") or getattr(config, f.name) != f.default)
    words = (f"{each.metadata.get('stored_as', each.name)}={getattr(config, each.name)}" for each in shown)
    return ",".join(words) or "default"


P = TypeVar("P", bound=Problem)


class Solver(ABC, Generic[P]):
    """One way to compute one direction of a primitive. It holds no state."""

    deterministic = True
    """Whether equal inputs always give equal bits, at least when the problem asks for that."""
    keeps_zeros = True
    """Whether a sum of zeros is exactly 0. If not, it leads only by the user's own search or switch."""
    allocates_outputs = False
    """Whether the plan returns tensors of its own instead of filling those it is given."""
    features: frozenset[str] = frozenset()
    """Those of a problem's `features` that the solver knows of."""

    def __init__(self, id: str, direction: str) -> None:
        self.id = id
        self.direction = direction

    def __repr__(self) -> str:
        return self.id

    @functools.cached_property
    def family(self) -> str:
        return self.id.split(".")[1]

    def why_not(self, problem: Problem, device: Device) -> str | None:
        """Why this solver does not apply, or None."""
        if problem.primitive != self.id.split(".")[0] or problem.direction != self.direction:
            return f"solves {self.direction} problems, not {problem.primitive} {problem.direction}"
        if problem.deterministic and not self.deterministic:
            return "is not deterministic"
        if unknown := problem.features - self.features:
            return f"takes no {min(unknown)}"
        return self.refusal(problem, device)  # type: ignore[arg-type]

    def refusal(self, problem: P, device: Device) -> str | None:
        """The solver's own part of `why_not`, asked only about its own direction."""
        return None

    def configs(self, problem: P, device: Device) -> Sequence[Config]:
        """The configs worth timing on this problem, the default first."""
        return [Config()]

    def search_space(self, problem: P, device: Device) -> Iterable[Config]:
        """Further configs, which only tuning tries."""
        return ()

    def all_configs(self, problem: P, device: Device) -> dict[str, Config]:
        """Every config by its id, the default first."""
        return {str(c): c for c in (*self.configs(problem, device), *self.search_space(problem, device))}

    def configs_named(self, problem: P, device: Device, names: Iterable[str]) -> dict[str, Config]:
        """The configs that have these ids. A solver with many configs can override this to spare listing them all."""
        names, configs = list(names), {str(config): config for config in self.configs(problem, device)}
        if not all(name in configs for name in names):
            configs |= {str(config): config for config in self.search_space(problem, device)}
        return {name: configs[name] for name in names if name in configs}

    def why_not_config(self, problem: P, device: Device, name: str) -> str | None:
        """Why a config of this solver does not apply to the problem, if the solver can tell."""
        return None

    def preference(self, problem: P, device: Device) -> float:
        """The solver's rank where nothing similar is measured, from 0 to 1. The heuristic takes the highest."""
        return 0.0

    def parts(self, problem: P) -> Sequence[Problem]:
        """The problems that the solver hands on to the solutions selected for them. Tuning takes those first."""
        return ()

    def error_allowance(self, problem: P) -> float:
        """Error of the algorithm itself, relative to a typical output. 0 means exact on integers."""
        return 0.0

    @abstractmethod
    def plan(self, problem: P, device: Device, config: Any) -> Plan:
        """Decides all that can be decided without tensors. It compiles and allocates nothing."""

    def workspace_bytes(self, problem: P, device: Device, config: Config) -> int:
        return self.plan(problem, device, config).workspace_bytes

    def build(self, problem: P, device: Device, config: Config | None = None, plan: Plan | None = None) -> Invoker:
        """Compiles the plan for `config`, or for the default one. Whoever gives the `plan` has asked `why_not`."""
        if plan is None:
            if reason := self.why_not(problem, device):
                raise NotApplicableError(f"{self.id} does not apply to '{problem}': {reason}")
            plan = Solution(problem, self, config or self.configs(problem, device)[0]).plan(device)
        return Invoker(problem, device, plan, self.allocates_outputs)


@dataclass(frozen=True)
class Solution:
    """A solver and one of its configs, for one problem."""

    problem: Problem
    solver: Solver[Any]
    config: Config
    _plans: dict[Device, Plan | None] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The plan for each device. Planning is slow, and one choice asks several times."""

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """The hash, cached because a ranking looks each solution up many times and a problem is slow to hash."""
        return hash((self.problem, self.solver, self.config))

    def __str__(self) -> str:
        return f"{self.solver} ({self.config}) on '{self.problem}'"

    def plan(self, device: Device) -> Plan:
        plan = self.solver.plan(self.problem, device, self.config)
        if plan.launches and not device.is_nvidia:
            spans = [spec.span * spec.dtype.itemsize for spec in self.problem.inputs + self.problem.outputs]
            for launch in plan.launches:
                launch.promise_extent(max(plan.workspace_bytes, *spans))
        return plan

    def specializations(self, device: Device) -> list[Specialization]:
        """The kernel of each launch."""
        plan = self._planned(device)
        return [launch.specialization for launch in plan.launches] if plan else []

    def workspace_bytes(self, device: Device) -> int:
        plan = self._planned(device)
        return plan.workspace_bytes if plan else 0

    def _planned(self, device: Device) -> Plan | None:
        """The cached plan, or None if planning fails, which is reported when the solution is built."""
        if device not in self._plans:
            try:
                self._plans[device] = self.plan(device)
            except Exception:
                self._plans[device] = None
        return self._plans[device]

    def build(self, device: Device) -> Invoker:
        return self.solver.build(self.problem, device, self.config)

    def build_offered(self, device: Device) -> Invoker:
        """Builds a solution that is known to apply, from the plan that was made to judge it."""
        return self.solver.build(self.problem, device, self.config, self._planned(device))


def first_of_each_solver(solutions: Iterable[Solution]) -> list[Solution]:
    first: dict[Solver[Any], Solution] = {}
    for solution in solutions:
        first.setdefault(solution.solver, solution)
    return list(first.values())

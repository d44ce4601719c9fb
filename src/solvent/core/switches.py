"""Switches: every prefix of a solver's id turns it on or off."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from solvent.core import registry
from solvent.core.solver import Solver
from solvent.errors import UsageError
from solvent.runtime import environment


class Switch(NamedTuple):
    on: bool
    origin: str


def deciding(solvers: Iterable[Solver[Any]], options: Iterable[tuple[str, bool]]) -> dict[Solver[Any], Switch]:
    """The switch that decides each solver, for those that have one."""
    return {solver: found for solver in solvers if (found := switch(solver, tuple(options)))}


@environment.per_environment
def switch(solver: Solver[Any], options: tuple[tuple[str, bool], ...]) -> Switch | None:
    """The solver's most specific switch among Solvent's own settings, or else among MIOpen's aliases."""
    explicit = dict(options)
    for name in _names(solver):
        if name in explicit:
            return Switch(explicit[name], f"the option {name}={explicit[name]}")
        if setting := environment.own(variable(name)):
            return Switch(is_on(setting), setting.origin)
    setting = next(filter(None, (environment.aliases().get(variable(name)) for name in _names(solver))), None)
    return setting and Switch(is_on(setting), setting.origin)


def is_on(setting: environment.Setting) -> bool:
    value = environment.boolean(setting.value)
    if value is None:
        nearest = environment.nearest(setting.value.lower(), environment.TRUE + environment.FALSE)
        raise UsageError(f"{setting.origin} must be true or false, such as 1 or 0; the nearest is {nearest}")
    return value


def variable(name: str) -> str:
    return "SOLVENT_" + name.upper().replace(".", "_")


def all_names() -> set[str]:
    return {name for solver in registry.all_solvers() for name in _names(solver)}


def check_option(name: str, value: object) -> None:
    if name not in all_names():
        nearest = environment.nearest(str(name), all_names())
        raise UsageError(f"no solver id starts with {name!r}; the nearest is {nearest!r}")
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}")


def _names(solver: Solver[Any]) -> list[str]:
    """The names that switch a solver, the most specific first."""
    primitive, family, _ = solver.id.split(".")
    return [solver.id, f"{primitive}.{family}", *["vendor"] * (family == "vendor"), primitive]

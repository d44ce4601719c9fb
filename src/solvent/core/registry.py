"""Finds primitives and solvers by looking in their folders, so that nobody edits a shared list."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from solvent.core.cost_model import CostModel
from solvent.core.primitive import Primitive
from solvent.core.problem import Problem
from solvent.core.solver import Solution, Solver
from solvent.errors import NotApplicableError, UsageError
from solvent.runtime.device import Device
from solvent.runtime.environment import nearest

_OPS = "solvent.ops"


def _modules(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]


@functools.cache
def _packages() -> dict[str, ModuleType]:
    """Each primitive's package, by the name in its problem lines: the folder's, unless it sets `PRIMITIVE_NAME`."""
    packages = {folder: importlib.import_module(f"{_OPS}.{folder}") for folder in _modules(_OPS)}
    return {getattr(package, "PRIMITIVE_NAME", folder): package for folder, package in packages.items()}


@functools.cache
def primitive_names() -> list[str]:
    return sorted(_packages())


def primitive(name: str) -> Primitive[Any]:
    if name not in primitive_names():
        raise UsageError(f"unknown primitive {name!r}; Solvent has {', '.join(primitive_names())}")
    found: Primitive[Any] = importlib.import_module(f"{_packages()[name].__name__}.primitive").PRIMITIVE
    return found


@functools.cache
def cost_model(name: str) -> CostModel[Any]:
    package = _packages()[name].__name__
    if "cost_model" not in _modules(package):
        return CostModel()
    found: CostModel[Any] = importlib.import_module(f"{package}.cost_model").MODEL
    return found


@functools.cache
def solvers(name: str) -> list[Solver[Any]]:
    """All solvers of a primitive, by id."""
    package = importlib.import_module(f"{_packages()[name].__name__}.solvers")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return sorted((s for module in modules for s in getattr(module, "SOLVERS", ())), key=lambda s: s.id)


def all_solvers() -> list[Solver[Any]]:
    return [solver for name in primitive_names() for solver in solvers(name)]


@functools.cache
def data_file(primitive: str, name: str) -> Path | None:
    """A file shipped in the primitive's folder, if there is one."""
    path = Path(_packages()[primitive].__path__[0], name)
    return path if path.is_file() else None


def solvers_for(problem: Problem) -> list[Solver[Any]]:
    """The solvers of the problem's direction, whether or not they apply."""
    return [solver for solver in solvers(problem.primitive) if solver.direction == problem.direction]


def with_parts(problems: Iterable[Problem]) -> list[Problem]:
    """The distinct problems, each after the sub-problems that its solvers delegate to other primitives."""
    found: list[Problem] = []
    for problem in problems:
        found += [*(part for solver in solvers_for(problem) for part in solver.parts(problem)), problem]
    return list(dict.fromkeys(found))


def solution(problem: Problem, device: Device, solver_id: str, config_id: str | None = None) -> Solution:
    """The solution with these ids, by default in its solver's default config."""
    known = {solver.id: solver for solver in solvers(problem.primitive)}
    name = solver_id if config_id is None else f"{solver_id} with the config {config_id}"
    if solver_id not in known:
        raise NotApplicableError(f"{name} does not exist; the nearest solver is {nearest(solver_id, known)}")
    solver = known[solver_id]
    if reason := solver.why_not(problem, device):
        raise NotApplicableError(f"{name} does not apply to '{problem}': {reason}")
    configs = solver.all_configs(problem, device)
    if config_id is not None and config_id not in configs:
        if reason := solver.why_not_config(problem, device, config_id):
            raise NotApplicableError(f"{name} does not apply to '{problem}': {reason}")
        raise NotApplicableError(f"{name} does not exist for '{problem}'; the nearest is {nearest(config_id, configs)}")
    return Solution(problem, solver, configs[config_id or next(iter(configs))])


def parse_problem(line: str) -> Problem:
    """The inverse of `str(problem)`."""
    name, *words = line.split() or [""]
    problem: Problem = primitive(name).parse(words)
    return problem

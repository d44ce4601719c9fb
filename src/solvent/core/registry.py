"""Finds primitives and solvers by looking in their folders, so that nobody edits a shared list."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

from solvent.core.primitive import Primitive
from solvent.core.problem import Problem
from solvent.core.solver import Solver
from solvent.errors import UsageError

_OPS = "solvent.ops"


def _modules(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]


@functools.cache
def primitive_names() -> list[str]:
    return _modules(_OPS)


def primitive(name: str) -> Primitive[Any]:
    if name not in primitive_names():
        raise UsageError(f"unknown primitive {name!r}; Solvent has {', '.join(primitive_names())}")
    found: Primitive[Any] = importlib.import_module(f"{_OPS}.{name}.primitive").PRIMITIVE
    return found


@functools.cache
def solvers(name: str) -> list[Solver[Any]]:
    """All solvers of a primitive, by id."""
    package = f"{_OPS}.{name}.solvers"
    modules = [importlib.import_module(f"{package}.{module}") for module in _modules(package)]
    return sorted((s for module in modules for s in getattr(module, "SOLVERS", ())), key=lambda s: s.id)


def solvers_for(problem: Problem) -> list[Solver[Any]]:
    """The solvers of the problem's direction, whether or not they apply."""
    return [solver for solver in solvers(problem.primitive) if solver.direction == problem.direction]


def parse_problem(line: str) -> Problem:
    """The inverse of `str(problem)`."""
    name, *words = line.split() or [""]
    problem: Problem = primitive(name).parse(words)
    return problem

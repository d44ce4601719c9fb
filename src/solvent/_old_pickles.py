"""Lets what release 0.1 pickled load: fusion plans, solutions, and functions whose modules have moved since."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from solvent.core.options import Options
from solvent.ops.conv.fused.activation import convolution_activation
from solvent.ops.fusion_plan import arguments, plan
from solvent.pytorch import forward
from solvent.pytorch.accelerate import accelerate, restore

_MOVED: dict[str, dict[str, object]] = {
    "solvent.ops.chain": {},
    "solvent.ops.chain.arguments": {"Step": arguments.PlanStep},
    "solvent.ops.chain.fusion_plan": {"FusionPlan": plan.FusionPlan},
    "solvent.ops.conv.fused": {"convolution_activation": convolution_activation},
    forward.__name__: {"accelerate": accelerate, "restore": restore},
}
# A pickled `Solution` held its problem, solver and config as objects, too. These are their former homes in `ops`.
_REMOVED_MODULES = {
    "chain": "operators problem solvers.composed solvers.parts",
    "common": "activations grids",
    "conv.solvers": "chunks fft fft_planes gemm gemm_statistics igemm_data igemm_packed igemm_weights winograd",
    "conv.solvers.strips": "shapes solver",
}
_REMOVED_CLASSES = {
    "batch_norm.solvers.direct": "Direct",
    "batch_norm.solvers.layout": "Tiling",
    "conv.solvers.matmul": "MatrixProduct",
    "conv.solvers.tiles": "Tiling",
}
_OLD_OPTIONS, _KEPT_OPTIONS = 8, 6
"""How many fields `Options` had, and how many of them, from the first, it still has."""


class _Discarded:
    """Stands for an internal object of a pickled `Solution`, which is rebuilt from its ids alone."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def register() -> None:
    for module, names in _MOVED.items():
        _define(module, **names)
    _define("solvent.core.ranking", __getattr__=_first_in_solution)


def _define(module: str, **names: object) -> None:
    vars(sys.modules.setdefault(module, ModuleType(module))).update(names)


def _any_class(name: str) -> type:
    if not name[0].isupper():  # tools that scan all modules ask for names such as `__file__`
        raise AttributeError(name)
    return _Discarded


def _first_in_solution(name: str) -> type:
    """`Ranked` is the first internal class that a pickled `Solution` names, so the others can wait until then."""
    if name == "Ranked":
        _register_solution_parts()
    return _any_class(name)


@functools.cache
def _register_solution_parts() -> None:
    for package, modules in _REMOVED_MODULES.items():
        for module in modules.split():
            _define(f"solvent.ops.{package}.{module}", __getattr__=_any_class)
    for module, name in _REMOVED_CLASSES.items():
        setattr(importlib.import_module(f"solvent.ops.{module}"), name, _Discarded)
    construct: Any = Options.__new__

    def from_either_release(kind: type, *fields: Any, **named: Any) -> Any:
        return construct(kind, *(fields[:_KEPT_OPTIONS] if len(fields) == _OLD_OPTIONS else fields), **named)

    Options.__new__ = from_either_release  # type: ignore[assignment]

"""Says what runs each layer of a model, and why."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from solvent.errors import UsageError
from solvent.pytorch.forward import accelerate, modules_of
from solvent.pytorch.rehearsal import Call, Rehearsal

_SOURCES = {"user-db": "your record", "system-db": "the shipped record", "heuristic": "the heuristic"}


class Layer(NamedTuple):
    name: str
    operation: str
    runs_on: str
    """Solver ids, or "PyTorch"."""
    why: str


@dataclass(frozen=True)
class Report:
    layers: list[Layer]
    """The calls of the forward pass that Solvent looks at, in order."""
    untraced: dict[str, str]
    """The modules whose own calls are not fused, each with the reason."""

    def __str__(self) -> str:
        rows = [("layer", "operation", "runs on", "why"), *((_shown(row[0]), *row[1:]) for row in self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + [f"{_shown(name)} is not traced: {why}" for name, why in self.untraced.items()])


def _shown(name: str) -> str:
    return name or "(model)"


def rehearse(model: nn.Module, example_inputs: Any) -> Rehearsal:
    """Runs the model accelerated, on copies of its tensors. Its hooks run too."""
    args: tuple[Any, ...] = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
    args, kwargs = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (args, {})

    def forward(swap: Callable[[Tensor], Tensor]) -> Any:
        for table in tables:
            table.update({name: swap(item) for name, item in table.items() if isinstance(item, Tensor)})
        given, named = tree_map_only(Tensor, swap, (args, kwargs))
        return model(*given, **named)

    modules = modules_of(model)
    if any(map(is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        raise UsageError("model has lazy layers; run it once first")
    tables: list[dict[str, Any]] = [table for m in modules for table in (vars(m), m._parameters, m._buffers)]
    saved, rehearsal = list(map(dict, tables)), Rehearsal(model)
    try:  # the copies stay through the backward pass, in which a checkpoint runs again
        accelerate(model)
        rehearsal.run(forward)
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
    return rehearsal


def report(model: nn.Module, example_inputs: Any) -> Report:
    """What would run each layer of the accelerated model, for these inputs and the current modes and options.

    Args:
        example_inputs: A tensor, a tuple of arguments, or a dictionary of keyword arguments.
    """
    rehearsal = rehearse(model, example_inputs)
    return Report(list(map(_layer, rehearsal.calls)), rehearsal.untraced)


def _layer(call: Call) -> Layer:
    chosen = dict.fromkeys(call.chosen)
    solvers = ["PyTorch" if r.solution.solver.family == "vendor" else r.solution.solver.id for r in chosen]
    sources = " and ".join(dict.fromkeys(_SOURCES[ranked.source] for ranked in chosen))
    notes = sources and f"chosen by {sources}", "moved to channels last" * call.hides_layout, call.refusal
    why = "; ".join(filter(None, notes))
    return Layer(call.layer, call.operation, " + ".join(dict.fromkeys(solvers + ["PyTorch"] * bool(call.refusal))), why)

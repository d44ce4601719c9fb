"""Says what runs each layer of a model, and why."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from solvent.core.calls import CALLS
from solvent.core.dispatch.selection import dry_running
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, ConvProblem
from solvent.ops.conv.statistics_problem import StatisticsProblem
from solvent.pytorch.accelerate import accelerate, modules_of
from solvent.pytorch.dry_run import Call, DryRun, GraphBreak
from solvent.pytorch.snapshot import unchanged
from solvent.runtime.torch_internals import tree_map_only

_SOURCES = {"user-db": "your record", "system-db": "the shipped record", "heuristic": "the heuristic"}
_PYTORCH = "PyTorch"


class Layer(NamedTuple):
    name: str
    operation: str
    runs_on: str
    """Solver ids, or "PyTorch"."""
    why: str


class Summary(NamedTuple):
    """Totals of a report. The first four fields count the calls of convolutions in the forward pass."""

    convolutions: int
    on_solvent: int
    fused: int
    channels_last: int
    with_pytorch: dict[str, int]
    """How often each function that computes something is left to PyTorch."""

    def __str__(self) -> str:
        shares = {"on Solvent": self.on_solvent, "fused": self.fused, "in channels last": self.channels_last}
        counts = [
            f"{count} {name} ({count / self.convolutions:.0%})" for name, count in shares.items() if self.convolutions
        ]
        others = ", ".join(f"{name} ({count})" for name, count in self.with_pytorch.items()) or "nothing"
        return f"Convolutions: {', '.join([str(self.convolutions), *counts])}\nWith PyTorch: {others}"


@dataclass(frozen=True)
class Report:
    summary: Summary
    graph_breaks: list[GraphBreak]
    """The file, line and reason of each place where Dynamo could not go on."""
    layers: list[Layer]
    """The calls of the forward pass that Solvent looks at, in order."""
    untraced: dict[str, str]
    """The modules that are not captured whole, each with a reason."""

    def __str__(self) -> str:
        breaks = [f"  {each.file}:{each.line}: {each.reason}" for each in self.graph_breaks]
        rows = [("layer", "operation", "runs on", "why"), *((row[0] or "(model)", *row[1:]) for row in self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([str(self.summary), f"Graph breaks: {len(breaks)}", *breaks, "", *table])


def owner_of(function: Any) -> Any:
    """The module or pipeline that is, or has, this function. None if there is none."""
    candidates = function, getattr(function, "__self__", None)
    return next((each for each in candidates if isinstance(each, nn.Module) or hasattr(each, "components")), None)


def dry_run_of(function: Any, example_inputs: Any) -> DryRun:
    """Runs a forward pass for real on PyTorch, hooks included, and each captured graph on fake tensors on Solvent."""
    args: tuple[Any, ...] = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
    args, kwargs = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (args, {})
    model = owner_of(function)
    modules = modules_of(function if model is None else model)
    if isinstance(function, DistributedDataParallel):  # its forward pass would wait for the other ranks
        function = function.module
    dry_run = DryRun(_names(model))
    args, kwargs = tree_map_only(Tensor, _copy, (args, kwargs))
    CALLS.clear()  # a warm call on real tensors selects nothing, so the dry run would miss it
    with unchanged(modules), CALLS.temporarily(), dry_running(dry_run):
        accelerate(model)
        function(*args, **kwargs)
    return dry_run


def _copy(tensor: Tensor) -> Tensor:
    """A copy of an example input, as the model may change its arguments in place."""
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return copy if tensor.is_leaf else copy.clone()


def _names(model: Any) -> dict[int, str]:
    roots = {"": model} if isinstance(model, nn.Module) else model.components
    modules = (root.named_modules(prefix=name) for name, root in roots.items() if isinstance(root, nn.Module))
    return {id(module): name for each in modules for name, module in each}


def report(model: Any, example_inputs: Any) -> Report:
    """What would run each layer of the accelerated model, for these inputs and the current modes and options.

    Args:
        model: A module or a diffusers pipeline, or a method of one, such as `vae.decode`.
        example_inputs: A tensor, a tuple of arguments, or a dictionary of keyword arguments.
    """
    dry_run = dry_run_of(model, example_inputs)
    ours = [call for call in dry_run.calls if call.chosen or call.refusal]
    return Report(_summary(dry_run.calls), list(dry_run.breaks), list(map(_layer, ours)), dry_run.untraced)


def _runs_on(call: Call) -> list[str]:
    solvers = [_PYTORCH if r.solution.solver.family == "vendor" else r.solution.solver.id for r in call.chosen]
    return list(dict.fromkeys(solvers + [_PYTORCH] * bool(call.refusal or not call.chosen)))


def _layer(call: Call) -> Layer:
    sources = " and ".join(dict.fromkeys(_SOURCES[ranked.source] for ranked in call.chosen))
    notes = sources and f"chosen by {sources}", "moved to channels last" * call.channels_last, call.refusal
    return Layer(call.layer, call.operation, " + ".join(_runs_on(call)), "; ".join(filter(None, notes)))


def _summary(calls: list[Call]) -> Summary:
    convolutions = [call for call in calls if call.is_convolution]
    on_solvent = [call for call in convolutions if _runs_on(call)[0] != _PYTORCH]
    others = collections.Counter(call.operation for call in calls if _runs_on(call) == [_PYTORCH])
    fused = sum(" + " in call.operation and not call.refusal for call in convolutions)
    return Summary(
        len(convolutions), len(on_solvent), fused, sum(map(_is_last, convolutions)), dict(others.most_common())
    )


def _is_last(call: Call) -> bool:
    """Whether a convolution's result is in channels last, whoever has put it there."""
    problem = call.chosen[0].solution.problem if call.chosen else None
    if isinstance(problem, StatisticsProblem) or (
        isinstance(problem, ConvProblem) and problem.direction in (FORWARD, BACKWARD_DATA)
    ):
        return problem.outputs[0].is_channels_last
    return False

"""A graph's first call, which times and compiles the kernels of all its layers together."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.heuristics.ranking import Ranked
from solvent.core.measure.find import summary
from solvent.core.problem import Problem
from solvent.core.tuning import processes, shortlist
from solvent.pytorch.dry_run import DryRun
from solvent.pytorch.modes import Modes, for_graph
from solvent.pytorch.progress import waiting
from solvent.runtime import compiler
from solvent.runtime.device import Device, describe

log = logging.getLogger("solvent")


class FirstRun:
    """Calls `function`. If its first call misses a kernel, all those of `graph` and its gradients compile at once.

    On a GPU that no shipped records cover, that call first times the graph's problems.
    """

    def __init__(self, function: Callable[..., Any], graph: Callable[..., Any]) -> None:
        self._function = function
        self._graph: Callable[..., Any] | None = graph

    def __call__(self, *inputs: Any) -> Any:
        if (graph := self._graph) is None:
            return self._function(*inputs)
        self._graph, modes = None, Modes.current()
        devices = map(describe, {each.device for each in inputs if isinstance(each, Tensor)})
        if untimed := [gpu for gpu in devices if shortlist.is_due(gpu, modes.settings)]:
            with waiting("timing kernels on this GPU, once"):
                chosen = _chosen(graph, inputs, modes)
                for gpu in untimed:
                    shortlist.measure([problem for problem, where in chosen if where == gpu], gpu, modes.settings)
        token = compiler.BEFORE_COMPILING.set(functools.partial(_compile_ahead, graph, inputs, modes))
        try:
            with waiting("choosing, compiling and checking kernels"):
                return self._function(*inputs)
        finally:
            compiler.BEFORE_COMPILING.reset(token)


def _chosen(graph: Callable[..., Any], inputs: Sequence[Any], modes: Modes) -> dict[tuple[Problem, Device], Ranked]:
    """A failure loses only what would have been done ahead of the calls."""
    dry_run = DryRun()
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        try:
            dry_run.run(graph, inputs, modes._replace(settings=for_graph(modes.settings)))
        except Exception as error:
            log.info("the dry run ended early: %s", summary(error))
    return dry_run.chosen


def _compile_ahead(graph: Callable[..., Any], inputs: Sequence[Any], modes: Modes) -> None:
    chosen = _chosen(graph, inputs, modes)
    for device in {device for _, device in chosen}:
        processes.compile_ahead([ranked.solution for (_, where), ranked in chosen.items() if where == device], device)

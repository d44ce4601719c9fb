"""A graph's first call, which times and compiles the kernels of all its layers together."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvent.core.measure.find import summary
from solvent.core.tuning import processes, shortlist
from solvent.pytorch.dry_run import DryRun
from solvent.pytorch.modes import Modes, for_graph
from solvent.pytorch.progress import waiting
from solvent.runtime import compiler
from solvent.runtime.device import describe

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
        devices, dry_run = map(describe, {each.device for each in inputs if isinstance(each, Tensor)}), None
        if untimed := [gpu for gpu in devices if shortlist.is_due(gpu, modes.settings)]:
            with waiting("timing kernels on this GPU, once"):
                dry_run = _dry_run(graph, inputs, modes)
                for gpu in untimed:
                    shortlist.measure([p for p, device in dry_run.chosen if device == gpu], gpu, modes.settings)

        def compile_ahead() -> None:
            if dry_run:
                dry_run.select_again()  # the timings may have changed the choices
            _compile_ahead(dry_run or _dry_run(graph, inputs, modes))

        token = compiler.BEFORE_COMPILING.set(compile_ahead)
        try:
            with waiting("choosing, compiling and checking kernels"):
                return self._function(*inputs)
        finally:
            compiler.BEFORE_COMPILING.reset(token)


def _dry_run(graph: Callable[..., Any], inputs: Sequence[Any], modes: Modes) -> DryRun:
    """Lists the graph's problems. A failure is only logged, since the calls then compile their kernels one by one."""
    dry_run = DryRun()
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        try:
            dry_run.run(graph, inputs, modes._replace(settings=for_graph(modes.settings)))
        except Exception as error:
            log.info("the dry run ended early: %s", summary(error))
    return dry_run


def _compile_ahead(dry_run: DryRun) -> None:
    chosen = dry_run.chosen
    for device in {device for _, device in chosen}:
        processes.compile_ahead([ranked.solution for (_, where), ranked in chosen.items() if where == device], device)

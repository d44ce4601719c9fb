"""The backend of `torch.compile`: Solvent's passes, and then Inductor for all that they leave."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from solvent.core.options import CURRENT, applied
from solvent.pytorch import recurrent
from solvent.pytorch.modes import for_graph
from solvent.pytorch.passes.routing import cpu_gains_from_graphs
from solvent.runtime.torch_internals import can_register_backend, register_backend


def compile_graph(
    graph: GraphModule, inputs: list[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend's entry point. `mode` and `options` are Inductor's."""
    from solvent.framework import dynamo as tracing
    from solvent.pytorch.first_run import FirstRun
    from solvent.pytorch.passes.pipeline import optimized
    from solvent.runtime.torch_internals import dynamo

    inductor = dynamo.inductor(mode, options)
    # The operators in a graph hold the options that they were traced under, so other options need another graph.
    dynamo.guard_on(tracing, "settings")
    if not (any(isinstance(each, Tensor) and each.is_cuda for each in inputs) or cpu_gains_from_graphs()):
        return inductor(graph, inputs)
    ours = optimized(graph, for_inductor=True)
    ours.meta.update(graph.meta)
    dynamo.copy_input_sources(graph, ours)
    unchanged = GraphModule(ours, copy.deepcopy(ours.graph))  # Inductor rewrites the graph that it is given
    _declare_operators()
    with applied(for_graph(CURRENT.get())):
        return FirstRun(inductor(ours, inputs), unchanged.forward)


@functools.cache
def _declare_operators() -> None:
    """Registers Solvent's operators as Inductor's fallbacks.

    Inductor prints the inputs of an unknown operator when it first meets it, which deep in a ResNet never ends.
    """
    from solvent.runtime.torch_internals.dynamo import add_inductor_fallback

    for name in torch.ops.solvent:
        add_inductor_fallback(getattr(torch.ops.solvent, name).default)


class _Registrar:
    """An import hook that finds nothing. It registers the backend once something else has imported Dynamo."""

    def find_spec(self, *_: Any) -> None:
        if can_register_backend():
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            register_backend(compile_graph, "solvent", recurrent.routed)


def register() -> None:
    """Registers the backend where no entry point is installed, but only once Dynamo, which takes seconds, is loaded."""
    sys.meta_path.insert(0, registrar := _Registrar())
    registrar.find_spec()

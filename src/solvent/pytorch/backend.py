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
from solvent.pytorch.modes import for_graph
from solvent.pytorch.passes.routing import cpu_gains_from_graphs


def compile_graph(
    graph: GraphModule, inputs: list[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend's entry point. `mode` and `options` are Inductor's."""
    from solvent.pytorch.first_run import FirstRun
    from solvent.pytorch.passes.pipeline import optimized

    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    _guard_on_settings()
    if not (any(isinstance(each, Tensor) and each.is_cuda for each in inputs) or cpu_gains_from_graphs()):
        return inductor(graph, inputs)  # type: ignore[no-any-return]
    ours = optimized(graph, for_inductor=True)
    ours.meta.update(graph.meta)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):  # by which AOTAutograd tells parameters
        setattr(ours, name, getattr(graph, name, None))
    for new, old in zip(ours.graph.find_nodes(op="placeholder"), graph.graph.find_nodes(op="placeholder"), strict=True):
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    unchanged = GraphModule(ours, copy.deepcopy(ours.graph))  # Inductor rewrites the graph that it is given
    _declare_operators()
    with applied(for_graph(CURRENT.get())):
        return FirstRun(inductor(ours, inputs), unchanged.forward)


@functools.cache
def _declare_operators() -> None:
    """Registers Solvent's operators as Inductor's fallbacks.

    Inductor prints the inputs of an unknown operator when it first meets it, which deep in a ResNet never ends.
    """
    from torch._inductor import lowering

    for name in torch.ops.solvent:
        if (operator := getattr(torch.ops.solvent, name).default) not in lowering.lowerings:
            lowering.make_fallback(operator, layout_constraint=lowering.constrain_to_fake_tensors)


def _guard_on_settings() -> None:
    """The operators in a graph hold the options that they were traced under, so other options need another graph."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    from solvent.framework import dynamo

    source = AttrSource(InstructionTranslator.current_tx().import_source(dynamo.__name__), "settings")
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


class _Registrar:
    """An import hook that finds nothing. It registers the backend once something else has imported Dynamo."""

    def find_spec(self, *_: Any) -> None:
        registry: Any = sys.modules.get("torch._dynamo.backends.registry")
        if hasattr(registry, "register_backend"):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            if "solvent" not in registry._COMPILER_FNS:
                registry.register_backend(compile_graph, name="solvent")


def register() -> None:
    """Registers the backend where no entry point is installed, but only once Dynamo, which takes seconds, is loaded."""
    sys.meta_path.insert(0, registrar := _Registrar())
    registrar.find_spec()

"""Leaves a graph's `with` blocks when an exception passes through it.

Dynamo turns such a block, as for autocast or `no_grad`, into two plain calls, and an exception would skip the second.
A checkpoint ends its recomputation by an exception in every step.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from solvent.pytorch.passes.effects import effects, function_of


class _ModeSwitches:
    """Runs the calls that change a mode, in their order."""

    def __init__(self, calls: list[tuple[Node, Callable[..., Any], Any]]) -> None:
        self._waiting, self._results = iter(calls), dict[Node, Any]()

    def step(self) -> Any:
        return self._run(*next(self._waiting))

    def finish(self) -> None:
        """Runs the remaining calls. Blocks that were still to come are entered and left too, which changes nothing."""
        for call in self._waiting:
            self._run(*call)

    def _run(self, node: Node, function: Callable[..., Any], arguments: Any) -> Any:
        args, kwargs = map_arg(arguments, self._results.__getitem__)
        self._results[node] = function(*args, **kwargs)
        return self._results[node]


def exception_safe(module: GraphModule) -> Callable[..., Any]:
    graph = copy.deepcopy(module.graph)
    switches: dict[Node, None] = {}
    for node in graph.nodes:
        found = effects(node)
        if found.is_opaque and not found.storages and all(each in switches for each in node.all_input_nodes):
            switches[node] = None
    if not switches:
        return module.forward
    calls = [(node, function_of(node), (node.args, node.kwargs)) for node in switches]
    with graph.inserting_before(next(iter(graph.nodes))):
        state = graph.placeholder("switches")
    for node in switches:
        node.op, node.target, node.args, node.kwargs = "call_method", "step", (state,), {}
    forward = GraphModule(module, graph).forward

    def run(*inputs: Any) -> Any:
        state = _ModeSwitches(calls)
        try:
            return forward(state, *inputs)
        finally:
            state.finish()

    return run

"""Runs one graph of an accelerated model: under eager autograd, or as a CUDA graph if it would wait for the host."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from solvent.core.calls import CALLS
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.options import CURRENT, Options, applied
from solvent.errors import NotApplicableError
from solvent.pytorch.capture.contexts import exception_safe
from solvent.pytorch.cuda_graphs.cuda import GraphPool
from solvent.pytorch.cuda_graphs.policy import GraphReplayer
from solvent.pytorch.cuda_graphs.signature import signature_of
from solvent.pytorch.first_run import FirstRun
from solvent.pytorch.modes import Modes, for_graph
from solvent.pytorch.passes.effects import example, is_module_state
from solvent.pytorch.passes.pipeline import optimized
from solvent.runtime.cache import BoundedCache
from solvent.runtime.collector import COLLECTOR_PAUSED
from solvent.runtime.torch_internals import (
    CHECKPOINT_CONTEXT_KEY,
    HigherOrderOperator,
    saved_tensor_hooks,
    tag_activation_checkpoint,
)

_LAYOUT_AGNOSTIC_HOOKS = "torch.utils.checkpoint", "torch.autograd.graph"
"""PyTorch's own hooks on saved tensors, for checkpoints and for `save_on_cpu`, take any layout."""


class Replays:
    """A module's CUDA graphs. The module owns them, so that their memory goes with it, whatever Dynamo keeps."""

    def __init__(self) -> None:
        self.by_graph: weakref.WeakKeyDictionary[CapturedGraph, GraphReplayer] = weakref.WeakKeyDictionary()
        self.pools: weakref.WeakSet[GraphPool] = weakref.WeakSet()
        """The memory pools of these CUDA graphs, which the modules that this one calls share."""
        self.is_sharded = False
        """Whether FSDP manages the module. A CUDA graph would keep whole gradients, which FSDP is there to avoid."""


RUNNING: ContextVar[tuple[tuple[nn.Module, Replays], ...]] = ContextVar("solvent_running", default=())
"""The captured modules that this thread is inside, the outermost first."""


class CapturedGraph:
    def __init__(self, captured: GraphModule) -> None:
        self._captured = captured = GraphModule(captured, copy.deepcopy(captured.graph))
        self._graph = _for_eager(optimized(captured))
        for node in (*captured.graph.nodes, *self._graph.graph.nodes):
            node.meta.pop("grapharg", None)  # a weak reference, which `torch.utils.swap_tensors` would not accept
        self._signature = signature_of(self._graph.graph)
        self._run = FirstRun(forward := exception_safe(self._graph), forward)
        self._settings: BoundedCache[Options, Options] = BoundedCache(16)
        inputs = captured.graph.find_nodes(op="placeholder")
        self._sizes = [position for position, node in enumerate(inputs) if isinstance(example(node), torch.SymInt)]
        self._seen_sizes: BoundedCache[tuple[int, ...], None] = BoundedCache(8192)

    @functools.cached_property
    def _in_pytorchs_layout(self) -> tuple[GraphModule, Callable[..., Any]]:
        graph = _for_eager(optimized(self._captured, keeps_layout=True))
        return graph, exception_safe(graph)

    def run(self, *inputs: Any) -> Any:
        if (settings := self._settings.get(given := CURRENT.get())) is None:
            settings = for_graph(given)
            self._settings.put(given, settings)
        token = CURRENT.set(settings)  # `applied` takes microseconds
        try:
            if not self._sizes or (sizes := tuple([inputs[position] for position in self._sizes])) in self._seen_sizes:
                return self._run_once(inputs)
            # Most new sizes never come again. Their thousands of objects would soon start a full garbage collection.
            self._seen_sizes.put(sizes, None)
            with COLLECTOR_PAUSED, CALLS.temporarily():
                return self._run_once(inputs)
        finally:
            CURRENT.reset(token)

    def _run_once(self, inputs: tuple[Any, ...]) -> Any:
        hooks = saved_tensor_hooks()
        has_user_hooks = hooks is not None and getattr(hooks[0], "__module__", None) not in _LAYOUT_AGNOSTIC_HOOKS
        if dry_run := DRY_RUN.get():
            dry_run.visit(self._in_pytorchs_layout[0] if has_user_hooks else self._graph, inputs)
            with Modes.current().entered():  # which an exception in a `with` block would leave changed
                return self._captured.forward(*inputs)
        if has_user_hooks:
            return self._in_pytorchs_layout[1](*inputs)
        running = RUNNING.get()
        (_, outermost), (_, replays) = running[0], running[-1]
        if hooks is not None or self._signature is None or replays.is_sharded:
            return self._run(*inputs)
        if (replayer := replays.by_graph.get(self)) is None:
            replayer = replays.by_graph[self] = GraphReplayer(self._run, self._signature)
        return replayer(inputs, outermost.pools)


def _for_eager(module: GraphModule) -> GraphModule:
    """Dynamo leaves a checkpoint to the compiler that follows it. Here none does, so it becomes a real one again."""
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:
            inner = getattr(module, node.args[0].target)
            if CHECKPOINT_CONTEXT_KEY in inner.meta:
                raise NotApplicableError("a checkpoint has a context function")
            inner.run = exception_safe(_for_eager(inner))
            state = [
                position
                for position, each in enumerate(node.args[1:])
                if each.op == "placeholder" and is_module_state(each)
            ]
            node.target, node.args = _checkpoint, (node.args[0], state, *node.args[1:])
        elif isinstance(node.target, HigherOrderOperator):
            raise NotApplicableError(f"it calls {node.target.name()}")
    module.recompile()
    return module


def _checkpoint(graph: Any, state: list[int], *inputs: Any, **options: Any) -> Any:
    """Runs a graph under `checkpoint`. Parameters and buffers are not passed, or it would expect them unchanged."""
    settings, held = CURRENT.get(), {position: inputs[position] for position in state}
    count = len(inputs)

    def run(*arguments: Any) -> Any:
        given = iter(arguments)
        with applied(settings):
            return graph.run(*[held[position] if position in held else next(given) for position in range(count)])

    return checkpoint(run, *[each for position, each in enumerate(inputs) if position not in held], **options)

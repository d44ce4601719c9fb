"""Runs one graph of an accelerated model: under eager autograd, or as a CUDA graph if it would wait for the host."""

from __future__ import annotations

import functools
import weakref
from contextvars import ContextVar
from typing import Any

import torch
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from solvent.core.calls import CALLS, saved_tensor_hooks
from solvent.core.options import CURRENT, Options, applied
from solvent.errors import NotApplicableError
from solvent.pytorch.cuda_graphs.policy import Replayer
from solvent.pytorch.cuda_graphs.signature import signature_of
from solvent.pytorch.dry_run import FirstRun
from solvent.pytorch.modes import for_graph
from solvent.pytorch.passes.effects import example, is_module_state
from solvent.pytorch.passes.pipeline import optimized
from solvent.runtime.cache import BoundedCache
from solvent.runtime.collector import COLLECTOR_PAUSED

_BLIND_HOOKS = "torch.utils.checkpoint", "torch.autograd.graph"
"""PyTorch's own hooks on saved tensors, for checkpoints and for `save_on_cpu`, take any layout."""


class Replays:
    """A module's CUDA graphs. The module owns them, so that their memory goes with it, whatever Dynamo keeps."""

    def __init__(self) -> None:
        self.by_graph: weakref.WeakKeyDictionary[CapturedGraph, Replayer] = weakref.WeakKeyDictionary()
        self.is_sharded = False
        """A CUDA graph would keep whole gradients, which FSDP is there to avoid."""


REPLAYS: ContextVar[Replays] = ContextVar("solvent_replays")


class CapturedGraph:
    def __init__(self, captured: GraphModule) -> None:
        self._captured = captured
        self._graph = _for_eager(optimized(captured))
        self._signature = signature_of(self._graph.graph)
        self._run = FirstRun(self._graph.forward, self._graph.forward)
        self._settings: BoundedCache[Options, Options] = BoundedCache(16)
        inputs = captured.graph.find_nodes(op="placeholder")
        self._sizes = [place for place, node in enumerate(inputs) if isinstance(example(node), torch.SymInt)]
        self._seen_sizes: BoundedCache[tuple[int, ...], None] = BoundedCache(8192)

    @functools.cached_property
    def _in_pytorchs_layout(self) -> GraphModule:
        return _for_eager(optimized(self._captured, keeps_layout=True))

    def run(self, *inputs: Any) -> Any:
        if (settings := self._settings.get(given := CURRENT.get())) is None:
            settings = for_graph(given)
            if not given.dry_run:
                self._settings.put(given, settings)
        token = CURRENT.set(settings)  # `applied` takes microseconds
        try:
            if not self._sizes or (sizes := tuple([inputs[place] for place in self._sizes])) in self._seen_sizes:
                return self._run_with(settings, inputs)
            # Most new sizes never come again. Their thousands of objects would soon start a full garbage collection.
            self._seen_sizes.put(sizes, None)
            with COLLECTOR_PAUSED, CALLS.temporarily():
                return self._run_with(settings, inputs)
        finally:
            CURRENT.reset(token)

    def _run_with(self, settings: Options, inputs: tuple[Any, ...]) -> Any:
        hooks = saved_tensor_hooks()
        is_seen = hooks is not None and getattr(hooks[0], "__module__", None) not in _BLIND_HOOKS
        if settings.dry_run:
            settings.dry_run.visit(self._in_pytorchs_layout if is_seen else self._graph, inputs)
            return self._captured.forward(*inputs)
        if is_seen:
            return self._in_pytorchs_layout.forward(*inputs)
        replays = REPLAYS.get()
        if hooks is not None or self._signature is None or replays.is_sharded:
            return self._run(*inputs)
        if (replayer := replays.by_graph.get(self)) is None:
            replayer = replays.by_graph[self] = Replayer(self._run, self._signature)
        return replayer(inputs)


def _for_eager(module: GraphModule) -> GraphModule:
    """Dynamo leaves a checkpoint to the compiler that follows it. Here none does, so it becomes a real one again."""
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:
            inner = getattr(module, node.args[0].target)
            if "_checkpoint_context_fn" in inner.meta:
                raise NotApplicableError("a checkpoint has a context function")
            _for_eager(inner)
            state = [
                place for place, each in enumerate(node.args[1:]) if each.op == "placeholder" and is_module_state(each)
            ]
            node.target, node.args = _checkpoint, (node.args[0], state, *node.args[1:])
        elif isinstance(node.target, HigherOrderOperator):
            raise NotApplicableError(f"it calls {node.target.name()}")
    module.recompile()
    return module


def _checkpoint(graph: GraphModule, state: list[int], *inputs: Any, **options: Any) -> Any:
    """Parameters and buffers are not its arguments, which it would save and expect to stay unchanged."""
    settings, held = CURRENT.get(), {place: inputs[place] for place in state}
    count = len(inputs)

    def run(*arguments: Any) -> Any:
        given = iter(arguments)
        with applied(settings):
            return graph.forward(*[held[place] if place in held else next(given) for place in range(count)])

    return checkpoint(run, *[each for place, each in enumerate(inputs) if place not in held], **options)

"""Whether a graph can be replayed, and what a replay must know of its inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from solvent.pytorch.cuda_graphs import cuda
from solvent.pytorch.passes.conversions import is_dense
from solvent.pytorch.passes.effects import (
    Usage,
    changes_metadata,
    effects,
    example,
    is_call,
    is_module_state,
    tensor_of,
)

_MIN_CALLS = 4
"""With fewer, the copies in and out cost the host as much as the calls."""
_HARMLESS = _enter_autocast, _exit_autocast, torch._C._set_grad_enabled, torch._assert, torch._check


@dataclass(frozen=True)
class Signature:
    """Each tuple has places among the graph's inputs."""

    device: torch.device
    state: tuple[int, ...]
    """Parameters and buffers, which a CUDA graph uses where they are."""
    arguments: tuple[int, ...]
    """Other tensors, which each replay copies in."""
    sizes: tuple[int, ...]
    written: tuple[int, ...]
    trained: tuple[int, ...]
    """The inputs that some result's gradient reaches."""
    sources: tuple[frozenset[int], ...]
    """For each result, the inputs that its value depends on."""
    is_random: bool


def signature_of(graph: Graph) -> Signature | None:
    """None if a replay could behave otherwise than the calls."""
    nodes, usage = list(graph.nodes), Usage(graph)
    inputs, results = graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes
    devices = {each.device for node in nodes for each in tree_leaves(example(node)) if isinstance(each, torch.Tensor)}
    calls = [node for node in nodes if is_call(node)]
    if len(devices) != 1 or not cuda.has_graphs(device := devices.pop()) or len(calls) < _MIN_CALLS:
        return None
    if not all(map(_is_replayable, calls)) or not _are_separate(results, usage):
        return None
    tensors = [place for place, node in enumerate(inputs) if tensor_of(node) is not None]
    state = tuple(place for place in tensors if is_module_state(inputs[place]))
    arguments = tuple(place for place in tensors if place not in set(state))
    written = tuple(place for place in tensors if usage.is_written(inputs[place]))
    if any(place in arguments or example(inputs[place]).requires_grad for place in written):
        return None
    if (trained := _trained(results, [inputs[place] for place in arguments])) is None:
        return None
    places = {node: place for place, node in enumerate(inputs)}
    returned: Any = graph.output_node().args[0]
    return Signature(
        device,
        state,
        arguments,
        tuple(place for place, node in enumerate(inputs) if tensor_of(node) is None),
        written,
        tuple(place for place in tensors if inputs[place] in trained),
        tuple(frozenset(places[each] for each in _ancestors(node, False) & places.keys()) for node in returned),
        any(effects(node).has(torch.Tag.nondeterministic_seeded) for node in calls),
    )


def _is_replayable(node: Node) -> bool:
    found = effects(node)
    if found.is_opaque:
        return node.target in _HARMLESS
    if changes_metadata(node) or found.needs_host:
        return False
    # Another library's operator may have effects on the host, and PyTorch may free an FFT's plan.
    return all(op.namespace in ("aten", "prims", "solvent") and "fft" not in op.name() for op in found.operators)


def _are_separate(results: list[Node], usage: Usage) -> bool:
    """The caller gets a copy of each, so none may be a slice, or share memory with another or with an input."""
    storages = [storage for node in results for storage in effects(node).storages]
    are_dense = all(is_dense(tensor) for node in results if (tensor := tensor_of(node)) is not None)
    return are_dense and len(set(storages)) == len(storages) and not usage.inputs & usage.outputs


def _trained(results: list[Node], arguments: list[Node]) -> set[Node] | None:
    """The nodes that gradients reach, or None if one node of autograd's graph cannot stand for them all.

    So it is if one result is computed from another, as a hook on that one must see both shares of its gradient; and if
    an argument serves only some results, as the others' backward pass must leave that argument's graph alone.
    """
    reached = [_ancestors(node, True) for node in results if _requires_grad(node)]
    trained = set().union(*reached)
    if not trained.isdisjoint(results) or any(
        each in trained and each not in one for each in arguments for one in reached
    ):
        return None
    return trained


def _requires_grad(node: Node) -> bool:
    return any(getattr(value, "requires_grad", False) for value in tree_leaves(example(node)))


def _ancestors(node: Node, by_gradients: bool) -> set[Node]:
    found: set[Node] = set()
    waiting = [node]
    while waiting:
        for each in waiting.pop().all_input_nodes:
            if each not in found and (not by_gradients or _requires_grad(each)):
                found.add(each)
                waiting.append(each)
    return found

"""Whether a graph can be replayed, and what a replay must know of its inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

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
from solvent.runtime.torch_internals import ASSERTIONS, enter_autocast, exit_autocast, set_grad_enabled, tree_leaves

_MIN_CALLS = 4
"""With fewer calls in a graph, a replay's copies in and out cost the host as much as the calls."""
_REPLAYABLE_SWITCHES = enter_autocast, exit_autocast, set_grad_enabled, *ASSERTIONS


@dataclass(frozen=True)
class Signature:
    """A graph's inputs, sorted by their role in a replay. Each tuple has positions among the inputs."""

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
    """The graph's signature, or None if a replay could behave otherwise than the calls."""
    nodes, usage = list(graph.nodes), Usage(graph)
    inputs, results = graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes
    devices = {each.device for node in nodes for each in tree_leaves(example(node)) if isinstance(each, torch.Tensor)}
    calls = [node for node in nodes if is_call(node)]
    if len(devices) != 1 or not cuda.has_graphs(device := devices.pop()) or len(calls) < _MIN_CALLS:
        return None
    if not all(map(_is_replayable, calls)) or not _are_separate(results, usage):
        return None
    tensors = [position for position, node in enumerate(inputs) if tensor_of(node) is not None]
    state = tuple(position for position in tensors if is_module_state(inputs[position]))
    arguments = tuple(position for position in tensors if position not in set(state))
    written = tuple(position for position in tensors if usage.is_written(inputs[position]))
    if any(position in arguments or example(inputs[position]).requires_grad for position in written):
        return None
    if (trained := _trained(results, [inputs[position] for position in arguments])) is None:
        return None
    positions = {node: position for position, node in enumerate(inputs)}
    returned: Any = graph.output_node().args[0]
    return Signature(
        device,
        state,
        arguments,
        tuple(position for position, node in enumerate(inputs) if tensor_of(node) is None),
        written,
        tuple(position for position in tensors if inputs[position] in trained),
        tuple(frozenset(positions[each] for each in _ancestors(node, False) & positions.keys()) for node in returned),
        any(effects(node).has(torch.Tag.nondeterministic_seeded) for node in calls),
    )


def _is_replayable(node: Node) -> bool:
    found = effects(node)
    if found.is_opaque:
        return node.target in _REPLAYABLE_SWITCHES
    if changes_metadata(node) or found.needs_host:
        return False
    # Another library's operator may have effects on the host, and PyTorch may free an FFT's plan.
    return all(op.namespace in ("aten", "prims", "solvent") and "fft" not in op.name() for op in found.operators)


def _are_separate(results: list[Node], usage: Usage) -> bool:
    """The caller gets a copy of each result, so none may be a slice, or share memory with another or an input."""
    storages = [storage for node in results for storage in effects(node).storages]
    are_dense = all(is_dense(tensor) for node in results if (tensor := tensor_of(node)) is not None)
    return are_dense and len(set(storages)) == len(storages) and not usage.inputs & usage.outputs


def _trained(results: list[Node], arguments: list[Node]) -> set[Node] | None:
    """The nodes that gradients reach, or None if one node of autograd's graph cannot stand for them all.

    One node cannot if a result is computed from another, as a hook on that one must see both shares of its gradient;
    nor if an argument serves only some results, as the others' backward pass must leave its graph alone.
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

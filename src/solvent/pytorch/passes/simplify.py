"""Brings a graph into the form that the patterns expect.

Floats that never change become constants, calls that do nothing go, the graph's edges order the in-place calls, and
batch counters are updated together.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from solvent.pytorch.passes.effects import (
    Effects,
    Usage,
    arguments_of,
    concrete,
    effects,
    example,
    is_call,
    name_of,
    set_effects,
    strides_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import is_supported
from solvent.runtime.torch_internals import foreach_add_, log_api_usage, no_fake_mode

_DROPOUTS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout
CASTS = "to", "type_as", "float", "half", "bfloat16", "double", "type", "cuda"
_SCALINGS = operator.mul, operator.truediv


def simplify(graph: Graph) -> None:
    _specialize_floats(graph)
    for node in graph.nodes:
        if _returns_its_input(node):
            _skip(node)
        elif node.target is log_api_usage:
            graph.erase_node(node)
    _follow_writes(graph)
    usage = Usage(graph)
    for node in graph.nodes:
        if _is_unit_scaling(node, usage):
            _skip(node)
    drop_unused(graph)
    _count_together(graph)


def drop_unused(graph: Graph) -> None:
    graph.eliminate_dead_code(_is_impure)


def _specialize_floats(graph: Graph) -> None:
    """With `dynamic=True` each float is an input of the graph, even a norm's eps. Only those that change need be."""
    from solvent.runtime.torch_internals.dynamo import is_steady_float  # it imports Dynamo

    for node in graph.nodes:
        if not is_call(node) or not isinstance(example(node), torch.SymFloat) or concrete(example(node)) is None:
            continue
        with no_fake_mode():
            if not all(map(is_steady_float, node.all_input_nodes)):
                continue
        constant = functools.partial(_replaced, node, float(example(node)))  # `float` adds a guard
        for user in [user for user in node.users if is_call(user) and not effects(user).is_opaque]:
            user.args, user.kwargs = map_arg((user.args, user.kwargs), constant)


def _replaced(old: Node, new: float, value: Node) -> Node | float:
    return new if value is old else value


def is_cast(node: Any) -> bool:
    """Whether the call casts between floating-point types, on one device."""
    if not (isinstance(node, Node) and node.op == "call_method" and node.target in CASTS):
        return False
    is_float = is_supported(node) and is_supported(node.args[0])
    return is_float and bool(example(node).device == example(node.args[0]).device)


def _returns_its_input(node: Node) -> bool:
    if not is_call(node) or not node.args or tensor_of(node.args[0]) is None:
        return False
    if node.target in _DROPOUTS:  # Dynamo's fake result is a copy, but the real one is not
        given = arguments_of(node)
        return bool(given) and (given["training"] is False or given["p"] == 0)
    converts = node.op == "call_method" and name_of(node) in CASTS and "memory_format" not in node.kwargs
    return converts and example(node) is example(node.args[0])


def _is_unit_scaling(node: Node, usage: Usage) -> bool:
    """Whether the call scales by 1, like the division by `output_scale_factor` that ends a diffusion model's block."""
    if node.target not in _SCALINGS or type(node.args[1]) not in (int, float) or node.args[1] != 1:
        return False
    source, x, y = node.args[0], tensor_of(node.args[0]), tensor_of(node)
    if not isinstance(source, Node) or x is None or y is None:
        return False
    is_alike = (x.dtype, x.requires_grad, strides_of(x)) == (y.dtype, y.requires_grad, strides_of(y))
    return is_alike and not usage.may_change(source, node) and not usage.may_change(node, node)


def _skip(node: Node) -> None:
    """Removes the node. Its users get its first input, whose storage then stands for that of its result."""
    source = node.all_input_nodes[0]
    old, new, later = effects(node).storages, effects(source).storages, node.next
    while old != new and later.op != "root":
        found = effects(later)
        if old & (found.storages | found.writes):
            storages, writes = (each - old | new if each & old else each for each in (found.storages, found.writes))
            set_effects(later, replace(found, storages=storages, writes=writes))
            if example(later) is example(node):
                later.meta["example_value"] = example(source)
        later = later.next
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _follow_writes(graph: Graph) -> None:
    """After `x.relu_()`, the later users of x become users of that call."""
    positions = Usage(graph).positions
    for node in graph.nodes:
        for source in node.all_input_nodes if effects(node).writes and tensor_of(node) is not None else ():
            if example(source) is example(node):
                for user in [user for user in source.users if positions[user] > positions[node]]:
                    user.replace_input_with(source, node)


def _is_impure(node: Node) -> bool:
    """A call whose result is unused still counts if it draws random numbers, or may have effects of its own."""
    found = effects(node)
    is_foreign = any(each.namespace not in ("aten", "prims") for each in found.operators)
    is_random = found.has(torch.Tag.nondeterministic_seeded)
    return not is_call(node) or found.is_opaque or bool(found.writes) or is_foreign or is_random


def _count_together(graph: Graph) -> None:
    """Batch norms count their batches in one launch, if nothing else looks at the counts."""
    calls = [node for node in graph.find_nodes(op="call_method", target="add_") if _only_counts(node)]
    if len(calls) > 1:
        first, *others = sorted(calls)
        set_effects(first, Effects(writes=frozenset().union(*(effects(node).writes for node in calls))))
        first.op, first.target, first.args = "call_function", count_batches, tuple(node.args[0] for node in calls)
        first.meta["example_value"] = None
        for node in others:
            graph.erase_node(node)


def _only_counts(node: Node) -> bool:
    counter = node.all_input_nodes[0]
    is_private = counter.op == "placeholder" and len(counter.users) == len(effects(counter).storages) == 1
    is_scalar = example(counter).dtype == torch.int64 and example(counter).dim() == 0
    return is_private and is_scalar and node.args[1:] == (1,) and not node.kwargs and not node.users


def count_batches(*counters: Tensor) -> None:
    """Adds 1 to each counter, in one launch."""
    foreach_add_(counters, 1)

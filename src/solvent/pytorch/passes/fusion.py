"""Replaces each match of a fusable pattern by one call, where nothing else in the graph can tell the difference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.framework.fusion_patterns import PATTERNS, Kind, Match, Trait, longest_match
from solvent.pytorch.passes.effects import Effects, Usage, effects, example, name_of, set_effects, tensor_of
from solvent.pytorch.passes.fused_ops import (
    BatchNorm,
    Convolution,
    FusedOp,
    GroupNorm,
    LayerNorm,
    count_batches,
    view_or_input,
)
from solvent.pytorch.passes.patterns import GraphOperator, operators_from
from solvent.pytorch.routes import CONVOLUTIONS


def fuse(graph: Graph, for_inductor: bool) -> None:
    _count_together(graph)
    patterns = [pattern for pattern in PATTERNS if pattern.before_inductor or not for_inductor]
    usage, taken = Usage(graph), set()
    for node in list(graph.nodes):
        if node not in taken and (match := longest_match(operators_from(node, usage), patterns)):
            taken.update(each.node for each in match.operators.values())
            _replace(match, usage)


def _replace(match: Match[GraphOperator], usage: Usage) -> None:
    """The last node becomes the whole pattern, so that its users need no change."""
    operators = list(match.operators.values())
    *earlier, last = nodes = [each.node for each in operators]
    fused_op = _fused_op(match, usage)
    own = frozenset().union(*(effects(node).storages for node in nodes))
    writes = frozenset().union(*(effects(node).writes for node in nodes)) - own
    dispatched = frozenset().union(*(effects(node).operators for node in nodes))
    needs_host = any(effects(node).needs_host for node in nodes)
    set_effects(last, replace(effects(last), writes=writes, operators=dispatched, needs_host=needs_host))
    last.meta["nn_module_stack"] = match.anchor.node.meta.get("nn_module_stack", {})
    last.op, last.target = "call_function", fused_op
    last.args, last.kwargs = (operators[0].x,), {key: each.argument for key, each in match.operators.items()}
    for node in reversed(earlier):
        node.graph.erase_node(node)


def _fused_op(match: Match[GraphOperator], usage: Usage) -> FusedOp:
    anchor, operators = match.anchor, list(match.operators.values())
    fields: dict[str, Any] = {
        "name": " + ".join(each.name or name_of(each.node) for each in operators),
        "unfused": {key: each.unfused for key, each in match.operators.items()},
        "layout": next((each.layout for each in reversed(operators) if each.layout), None),
    }
    if anchor.kind is Kind.CONVOLUTION:
        trains_norm = any(Trait.TRAINING in each.traits for each in operators)
        return Convolution(**fields, dtype=example(anchor.node).dtype, trains_norm=trains_norm)
    if anchor.kind is Kind.BATCH_NORM:
        return BatchNorm(**fields)
    norm = {Kind.GROUP_NORM: GroupNorm, Kind.LAYER_NORM: LayerNorm}[anchor.kind]
    return norm(**fields, keeps_type=_keeps_type(anchor, operators[-1].node, usage))


def _keeps_type(norm: GraphOperator, result: Node, usage: Usage) -> bool:
    """Under autocast a norm runs in fp32. It need not, if one convolution or linear layer narrows its result."""
    users, dtype = list(_users_behind_permutations(result)), example(norm.x).dtype
    if example(norm.node).dtype == dtype:
        return True
    if len(users) != 1 or not (users[0].target in CONVOLUTIONS or users[0].target is F.linear):
        return False
    # PyTorch saves the widened copy, so the input may change before the backward pass.
    may_change = example(result).requires_grad and usage.may_change(norm.x, norm.node)
    return example(users[0]).dtype == dtype and not may_change


def _users_behind_permutations(node: Node) -> Iterator[Node]:
    for user in node.users:
        if name_of(user) == "permute":
            yield from _users_behind_permutations(user)
        else:
            yield user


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


def add_residual_gradients(graph: Graph) -> None:
    """Gives a block's shortcut its input through the first layer, whose backward kernel then adds that gradient."""
    usage = Usage(graph)
    for node in list(graph.nodes):
        if not (isinstance(node.target, Convolution) and node.target.trains_norm):
            continue
        x = node.args[0]
        assert isinstance(x, Node)
        if not (example(x).requires_grad and example(node).requires_grad):
            continue
        later = [user for user in x.users if isinstance(user.target, FusedOp) and user > node]
        if not later or usage.is_written(x, node) or not _share_backward_pass(node, user := min(later)):
            continue
        with graph.inserting_before(node):
            views = graph.call_function(list)
        with graph.inserting_after(node):
            view = graph.call_function(view_or_input, (views, x))
        view.meta["example_value"] = example(x)
        set_effects(views, Effects())
        set_effects(view, Effects(effects(x).storages))
        node.update_kwarg("residual_grad", views)
        user.replace_input_with(x, view)


def _share_backward_pass(first: Node, second: Node) -> bool:
    """Whether any gradient of `second` reaches `first` too.

    Otherwise the view would tie independent branches together, such as two heads with a backward pass each.
    """
    reached, joint, node = {first}, second, first
    while True:
        node = node.next
        result = tensor_of(node)
        if result is not None and result.requires_grad and reached.intersection(node.all_input_nodes):
            reached.add(node)
        if node is joint:  # all gradients of `second` come through here
            if node in reached or len(node.users) != 1:
                return node in reached
            (joint,) = node.users

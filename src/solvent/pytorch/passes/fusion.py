"""Replaces each pattern by one call, where nothing in the graph can tell."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import Effects, Usage, effects, example, name_of, reads, set_effects, tensor_of
from solvent.pytorch.passes.fused_ops import Convolution, FusedOp, SampleNorm, count_batches, view_or_input
from solvent.pytorch.passes.patterns import PATTERNS, Match, Pattern, narrow


def fuse(graph: Graph, for_inductor: bool) -> None:
    _count_together(graph)
    usage, taken = Usage(graph), set()
    for node in list(graph.nodes):
        for pattern in PATTERNS if node not in taken else ():
            if (match := _match(pattern, node, usage)) and (not for_inductor or pattern.before_inductor(match)):
                taken.update(match.nodes)
                _replace(match)
                break


def _match(pattern: Pattern, node: Node, usage: Usage) -> Match | None:
    if effects(node).is_opaque or not (match := pattern.first(node, usage)):
        return None
    match.names.append(name_of(node))
    for step in pattern.steps:
        user, *others = match.nodes[-1].users or [None]
        if user and not others and _may_wait(match.nodes, user) and (name := step(match, user, usage)):
            match.nodes.append(user)
            match.names.append(name)
    if match.op is SampleNorm:
        narrow(match, usage)
    return match


def _may_wait(nodes: list[Node], user: Node) -> bool:
    """Whether the nodes may run as late as `user`: nothing in between writes their inputs or reads their writes."""
    read = frozenset().union(*map(reads, nodes))
    written = frozenset().union(*(effects(node).writes for node in nodes))
    between = nodes[-1].next
    while between is not user:
        if effects(between).is_opaque or effects(between).writes & read or reads(between) & written:
            return False
        between = between.next
    return user.op != "output" and not effects(user).is_opaque


def _replace(match: Match) -> None:
    """The last node becomes the whole pattern, so that its users need no change."""
    *earlier, last = match.nodes
    own = frozenset().union(*(effects(node).storages for node in match.nodes))
    writes = frozenset().union(*(effects(node).writes for node in match.nodes)) - own
    operators = frozenset().union(*(effects(node).operators for node in match.nodes))
    needs_host = any(effects(node).needs_host for node in match.nodes)
    set_effects(last, replace(effects(last), writes=writes, operators=operators, needs_host=needs_host))
    last.meta["nn_module_stack"] = match.nodes[0].meta.get("nn_module_stack", {})
    last.op, last.target = "call_function", match.op(name=" + ".join(match.names), **match.fields)
    last.args, last.kwargs = (match.x, match.residual, *match.layers), {}
    for node in reversed(earlier):
        node.graph.erase_node(node)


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
        if not (isinstance(node.target, Convolution) and _trains_a_norm(node)):
            continue
        x = node.args[0]
        assert isinstance(x, Node)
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
        node.args += (views,)
        user.replace_input_with(x, view)


def _trains_a_norm(node: Node) -> bool:
    x, _, _, norm = node.args
    return bool(norm and norm[4] is True and example(x).requires_grad and example(node).requires_grad)  # type: ignore[index]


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

"""Replaces each match of a fusable pattern by one call, where nothing else in the graph can tell the difference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.framework.fusion_patterns import PATTERNS, Kind, Match, Trait, longest_match
from solvent.pytorch.passes.effects import Usage, effects, example, name_of, set_effects
from solvent.pytorch.passes.fused_ops import (
    FusedBatchNorm,
    FusedConvolution,
    FusedGroupNorm,
    FusedLayerNorm,
    FusedOp,
)
from solvent.pytorch.passes.patterns import GraphOperator, operators_from
from solvent.pytorch.passes.routing import CONVOLUTIONS


def fuse(graph: Graph, for_inductor: bool) -> None:
    patterns = [pattern for pattern in PATTERNS if pattern.before_inductor or not for_inductor]
    usage, taken = Usage(graph), set[Node]()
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
        return FusedConvolution(**fields, dtype=example(anchor.node).dtype, trains_norm=trains_norm)
    if anchor.kind is Kind.BATCH_NORM:
        return FusedBatchNorm(**fields)
    norm = {Kind.GROUP_NORM: FusedGroupNorm, Kind.LAYER_NORM: FusedLayerNorm}[anchor.kind]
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

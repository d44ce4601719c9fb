"""Keeps resampling in 16 bits where autocast or a cast widens it, and all that follows narrows it again.

The kernels sum in fp32 either way. The result may pass through concatenation, padding and a feature pyramid's sum,
which it would otherwise widen too.
"""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import Usage, arguments_of, can_move_to, example, merge
from solvent.pytorch.passes.narrow_types import Types, common_type, is_rounded_by, operands, retype, spread
from solvent.pytorch.passes.operators import is_supported
from solvent.pytorch.passes.patterns.padding import pads_with_zeros
from solvent.pytorch.passes.simplify import is_cast
from solvent.runtime.torch_internals import PAD_FUNCTIONS


def _narrow_resampling(graph: Graph, for_inductor: bool) -> None:
    if not graph.find_nodes(op="call_function", target=F.interpolate):
        return
    types = _narrowed(graph, Usage(graph))
    for node, dtype in types.items():
        for source in operands(node):
            if source not in types and example(source).dtype != dtype:
                node.replace_input_with(source, source.all_input_nodes[0])
                graph.erase_node(source)
    retype(types, lambda *_: True)
    for node in types:
        if _is_cast(cast := next(iter(node.users))):
            merge([node, cast], node.target, node.args, dict(node.kwargs))  # type: ignore[arg-type]


def _narrowed(graph: Graph, usage: Usage) -> Types:
    """The calls that can run in a 16-bit type, because all their users would round their results to it."""
    types: Types = {}

    def offered(value: Node, user: Node) -> torch.dtype:
        return types.get(value) or example(_before_cast(value, user)).dtype

    spread(graph, types, lambda node: _may_narrow(node) and bool(node.users) and not usage.is_written(node), offered)
    while stays_wide := [
        node
        for node, dtype in types.items()
        if not common_type(node, offered)
        or not all(user in types or _narrows(user, node, dtype) for user in node.users)
    ]:
        for node in stays_wide:
            del types[node]
    return types


def _may_narrow(node: Node) -> bool:
    if not is_supported(node):
        return False
    if node.target is F.interpolate:  # these two may be left to PyTorch, which computes parts in the input's type
        return not (given := arguments_of(node))["antialias"] and given["mode"] != "area"
    if node.target in PAD_FUNCTIONS:
        return pads_with_zeros(node)
    if node.target is operator.add:
        return len(operands(node)) == 2 and any(each.target is F.interpolate for each in operands(node))
    return node.target in (torch.cat, torch.concat)


def _is_cast(node: Node) -> bool:
    return is_cast(node) and "memory_format" not in node.kwargs


def _before_cast(value: Node, user: Node) -> Node:
    """The input of a cast that serves only one call of `interpolate`. Any other value stands for itself."""
    is_own = user.target is F.interpolate and _is_cast(value) and len(value.users) == 1 and can_move_to([value], user)
    return value.all_input_nodes[0] if is_own and example(value).dtype == torch.float32 else value


def _narrows(user: Node, value: Node, dtype: torch.dtype) -> bool:
    if _is_cast(user) and user.args[0] is value:
        return example(user).dtype == dtype and len(value.users) == 1 and can_move_to([value], user)
    return is_rounded_by(user, value, dtype)


SPELLINGS = (_narrow_resampling,)

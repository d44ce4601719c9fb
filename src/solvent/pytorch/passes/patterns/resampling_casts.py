"""Keeps resampling in 16 bits where autocast or a cast widens it, and all that follows narrows it again.

The kernels sum in fp32 either way. The result may pass through concatenation, padding and a feature pyramid's sum,
which it would otherwise widen too.
"""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    can_move_to,
    example,
    merge,
    name_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import is_supported
from solvent.pytorch.passes.patterns.padding import pads_with_zeros
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.torch_internals import PAD_FUNCTIONS

_CASTS = "to", "type", "type_as", "float", "half", "bfloat16"


def _narrow_resampling(graph: Graph, for_inductor: bool) -> None:
    if not graph.find_nodes(op="call_function", target=F.interpolate):
        return
    narrow = _narrowed(graph, Usage(graph))
    for node, dtype in narrow.items():
        for source in _operands(node):
            if source not in narrow and example(source).dtype != dtype:
                node.replace_input_with(source, source.all_input_nodes[0])
                graph.erase_node(source)
        if _is_cast(cast := next(iter(node.users))):
            merge([node, cast], node.target, node.args, dict(node.kwargs))  # type: ignore[arg-type]
        else:
            with torch.enable_grad():
                node.meta["example_value"] = example(node).to(dtype)


def _narrowed(graph: Graph, usage: Usage) -> dict[Node, torch.dtype]:
    """The calls with fp32 results that can run in a 16-bit type instead, in the graph's order."""
    narrow: dict[Node, torch.dtype] = {}

    def type_for(node: Node) -> torch.dtype | None:
        """The one 16-bit type that the call's operands have, or can be given."""
        types = {narrow.get(each) or example(_before_cast(each, node)).dtype for each in _operands(node)}
        return dtype if len(types) == 1 and (dtype := types.pop()).itemsize == 2 else None

    for node in graph.nodes:
        is_wide = _may_narrow(node) and is_supported(node) and example(node).dtype == torch.float32 and node.users
        if is_wide and not usage.is_written(node) and (dtype := type_for(node)) and dtype.is_floating_point:
            narrow[node] = dtype
    while stays_wide := [
        node
        for node, dtype in narrow.items()
        if not type_for(node) or not all(user in narrow or _narrows(user, node, dtype) for user in node.users)
    ]:
        for node in stays_wide:
            del narrow[node]
    return narrow


def _may_narrow(node: Node) -> bool:
    if node.target is F.interpolate:  # these two may be left to PyTorch, which computes parts in the input's type
        return not (given := arguments_of(node))["antialias"] and given["mode"] != "area"
    if node.target in PAD_FUNCTIONS:
        return pads_with_zeros(node)
    if node.target is operator.add:
        return len(_operands(node)) == 2 and any(each.target is F.interpolate for each in _operands(node))
    return node.target in (torch.cat, torch.concat) and "out" not in node.kwargs


def _operands(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if tensor_of(each) is not None]


def _is_cast(node: Node) -> bool:
    """Whether the call changes only the type."""
    if node.op != "call_method" or name_of(node) not in _CASTS or "memory_format" in node.kwargs:
        return False
    x, y = tensor_of(node.args[0]), tensor_of(node)
    return x is not None and y is not None and x.device == y.device


def _before_cast(value: Node, user: Node) -> Node:
    """The input of a cast that serves only one call of `interpolate`. Any other value stands for itself."""
    is_own = user.target is F.interpolate and _is_cast(value) and len(value.users) == 1 and can_move_to([value], user)
    return value.all_input_nodes[0] if is_own and example(value).dtype == torch.float32 else value


def _narrows(user: Node, value: Node, dtype: torch.dtype) -> bool:
    if user.args[:1] != (value,) or value in user.args[1:] or getattr(example(user), "dtype", None) != dtype:
        return False
    if _is_cast(user):
        return len(value.users) == 1 and can_move_to([value], user)
    return user.target in CONVOLUTIONS


SPELLINGS = (_narrow_resampling,)

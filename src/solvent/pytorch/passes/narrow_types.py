"""Moves calls whose results are in fp32 to a 16-bit type. `patterns/` has the rules for where that loses nothing."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import Effects, effects, example, insert_on, set_effects, tensor_of
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.torch_internals import CAST_OPERATOR

Types = dict[Node, torch.dtype]
"""The calls that give a narrower type than their fake results have, with that type."""
Offered = Callable[[Node, Node], torch.dtype | None]
"""The type in which a value can be given to one of its users."""


def operands(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if tensor_of(each) is not None]


def common_type(node: Node, offered: Offered) -> torch.dtype | None:
    """The one 16-bit type in which the call can get all its operands."""
    dtype, *others = {offered(each, node) for each in operands(node)} or {None}
    return dtype if not others and dtype and dtype.itemsize == 2 and dtype.is_floating_point else None


def spread(graph: Graph, types: Types, may_narrow: Callable[[Node], bool], offered: Offered) -> None:
    """Adds to `types`, in the graph's order, each call that may be narrowed and whose operands allow it."""
    for node in graph.nodes:
        is_wide = node not in types and getattr(example(node), "dtype", None) is torch.float32
        if is_wide and "out" not in node.kwargs and may_narrow(node) and (dtype := common_type(node, offered)):
            types[node] = dtype


def is_rounded_by(user: Node, value: Node, dtype: torch.dtype | None) -> bool:
    """Whether the user is a convolution in that type, with the value as its input only."""
    is_input = user.args[:1] == (value,) and value not in (*user.args[1:], *user.kwargs.values())
    return user.target in CONVOLUTIONS and is_input and example(user).dtype == dtype


def retype(types: Types, takes_narrow: Callable[[Node, Node], bool]) -> None:
    """Gives the calls their fake results in the new types. Users that do not take a value so get it in fp32."""
    wanting = {node: [user for user in node.users if not takes_narrow(node, user)] for node in types}
    for node, dtype in types.items():
        if users := wanting[node]:
            wide = insert_on(torch.Tensor.float, node, before=node.next)
            wide.op, wide.target = "call_method", "float"
            cast = getattr(torch.ops.aten, CAST_OPERATOR).default
            set_effects(wide, Effects(effects(node).storages, operators=frozenset([cast])))
            node.replace_all_uses_with(wide, users.__contains__)
        old = example(node)
        new = old.new_empty_strided(old.shape, old.stride(), dtype=dtype).requires_grad_(old.requires_grad)
        node.meta["example_value"] = new

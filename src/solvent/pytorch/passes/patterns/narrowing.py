"""Keeps 16 bits behind a frozen norm whose arithmetic, unlike `batch_norm`, promotes to fp32 under autocast.

The promoted type spreads through activations, sums and pools up to the next convolution, which narrows it again. Those
calls run in 16 bits, as they would behind PyTorch's own batch norm. Any other user gets the type that it would have.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import (
    Effects,
    Usage,
    effects,
    example,
    insert_on,
    requires_grad,
    set_effects,
    tensor_of,
)
from solvent.pytorch.passes.patterns.residual import ADDITIONS
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.torch_internals import CAST_OPERATOR, PAD_FUNCTIONS

_SELECTIONS = {F.relu, torch.relu, torch.relu_, "relu", "relu_", F.relu6, F.max_pool2d, *PAD_FUNCTIONS, torch.cat}
"""Calls whose rounded result is the same if their input is rounded first."""
_KEEPING_TYPES = {*_SELECTIONS, *ADDITIONS, F.leaky_relu, F.silu, F.gelu, F.hardswish, F.elu, F.avg_pool2d}
"""Sigmoid and tanh are left out: in 16 bits they reach 1 early, which a loss that takes a logarithm cannot bear."""


def may_narrow(x: Node, result: Node) -> bool:
    """Whether a norm's promoted result may have the type of its input x.

    bf16 has fp32's range, and behind a convolution one more rounding is as small as that of x.
    """
    dtype = example(x).dtype
    return (dtype == torch.bfloat16 and x.target in CONVOLUTIONS) or _is_rounded_anyway(result, dtype)


def _is_rounded_anyway(value: Node, dtype: torch.dtype) -> bool:
    """Whether the value only goes to convolutions in that type, and so its gradient has that type's range too."""
    if len(value.users) > 1 and requires_grad(value):  # their gradients are summed in fp32
        return False
    others = (user for user in value.users if user.target not in CONVOLUTIONS or example(user).dtype != dtype)
    return all(user.target in _SELECTIONS and _is_rounded_anyway(user, dtype) for user in others)


def narrow(graph: Graph, norms: Mapping[Node, torch.dtype]) -> None:
    """`norms` has the calls that now give a narrower type than their fake results have, with that type."""
    if not norms:
        return
    usage, types, output = Usage(graph), dict(norms), graph.output_node()

    def narrow_type(value: Node) -> torch.dtype | None:
        """The type in which a user may take the value, if the wide copy can then be left out of its path."""
        if value not in types:
            return example(value).dtype  # type: ignore[no-any-return]
        is_needed = usage.is_written(value, after=value) or (output in value.users and requires_grad(value))
        return None if is_needed and len(value.users) > 1 else types[value]

    takes_narrow = set(norms)
    for node in graph.nodes:
        inputs = [each for each in node.all_input_nodes if tensor_of(each) is not None]
        if node in norms or types.keys().isdisjoint(inputs):
            continue
        if node.target in CONVOLUTIONS:
            if [each for each in inputs if each in types] == [*node.args[:1]]:
                takes_narrow |= {node} if narrow_type(inputs[0]) == example(node).dtype else set()
        elif node.target in _KEEPING_TYPES and getattr(example(node), "dtype", None) is torch.float32:
            dtype, *others = {*map(narrow_type, inputs)}
            if not others and dtype and dtype.itemsize == 2 and "out" not in node.kwargs:
                types[node] = dtype
                takes_narrow.add(node)
    for node, dtype in types.items():
        if users := [user for user in node.users if user not in takes_narrow or user in norms]:
            wide = insert_on(torch.Tensor.float, node, before=node.next)
            wide.op, wide.target = "call_method", "float"
            cast = getattr(torch.ops.aten, CAST_OPERATOR).default
            set_effects(wide, Effects(effects(node).storages, operators=frozenset([cast])))
            node.replace_all_uses_with(wide, users.__contains__)
        old = example(node)
        new = old.new_empty_strided(old.shape, old.stride(), dtype=dtype).requires_grad_(old.requires_grad)
        node.meta["example_value"] = new

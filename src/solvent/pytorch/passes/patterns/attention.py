"""Attention, as PyTorch's function or written out as matmul, softmax and matmul, where Solvent's kernels are faster."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.calls import is_differentiating
from solvent.core.options import options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.ops.attention.functional import scaled_dot_product_attention
from solvent.ops.attention.problem import FORWARD, AttentionProblem
from solvent.ops.attention.solvers.selection import beats_matmuls, is_faster
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    can_move_to,
    effects,
    example,
    insert_on,
    merge,
    shape_of,
    strides_of,
)
from solvent.pytorch.passes.operators import is_supported, spellings
from solvent.pytorch.passes.simplify import is_cast
from solvent.runtime.device import Device, describe

_PRODUCTS = spellings("matmul", "bmm")
_Rule = Callable[[AttentionProblem, Device, bool], bool]


def _laid_out_like(node: Node, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The function, with the layout of the node's result. A model may go on with `view`."""
    strides = strides_of(example(node))
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    back = [order.index(dim) for dim in range(len(order))]

    @functools.wraps(function)
    def laid_out(*args: Any, **kwargs: Any) -> Tensor:
        y = function(*args, **kwargs)
        return y if (ordered := y.permute(order)).is_contiguous() else ordered.contiguous().permute(back)

    return laid_out


def _holds(rule: _Rule, node: Node, specs: list[TensorSpec], causal: bool = False) -> bool:
    try:
        problem = AttentionProblem(FORWARD, specs[0], specs[1], specs[2], causal=causal)
    except UsageError:  # such as a broadcast batch
        return False
    y = example(node)
    return rule(problem, describe(y.device), y.requires_grad)


def _route(graph: Graph, for_inductor: bool) -> None:
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given = arguments_of(node, scaled_dot_product_attention)
        if not (given and is_supported(node)) or given["attn_mask"] is not None or given["dropout_p"] != 0:
            continue
        if any(isinstance(given[name], Node) for name in ("is_causal", "scale", "enable_gqa")):
            continue
        operands = [example(given[name]) for name in ("query", "key", "value")]
        specs = [TensorSpec(shape_of(each), strides_of(each), example(node).dtype) for each in operands]
        if _holds(is_faster, node, specs, given["is_causal"]):
            node.target = _laid_out_like(node, scaled_dot_product_attention)


def written_attention(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, is_transposed: bool, copies_result: bool
) -> Tensor:
    """softmax(scale * q @ keys) @ values, or with `is_transposed` values @ softmax(scale * q @ keys).mT."""
    operands = q, keys.mT, values.mT if is_transposed else values
    q, k, v = (each if each.stride(-1) == 1 else each.contiguous() for each in operands)
    # The products have a second derivative and repeat bit for bit. PyTorch's fused backward passes do neither.
    with options(solvers={"attention.vendor": False}) if is_differentiating(q, k, v) else nullcontext():
        y = scaled_dot_product_attention(q, k, v, scale=scale)
    y = y.clone() if copies_result else y
    return y.mT if is_transposed else y


def _is_product(node: Any) -> bool:
    return isinstance(node, Node) and node.target in _PRODUCTS and len(node.args) == 2 and not node.kwargs


def _is_neutral(node: Node) -> bool:
    """Whether the call changes at most the precision."""
    if node.target is F.dropout:
        return bool(node.args) and ((given := arguments_of(node))["training"] is False or given["p"] == 0)
    return is_cast(node) and is_supported(node)


def _swaps_last_two(node: Node) -> bool:
    rank = example(node).dim()
    dims: Any = node.args[1:]
    dims = dims[0] if len(dims) == 1 and isinstance(dims[0], tuple | list) else dims
    if rank < 2 or node.kwargs or not all(type(dim) is int for dim in dims):
        return False
    order = [dim % rank for dim in dims]
    if node.target in spellings("transpose"):
        return sorted(order) == [rank - 2, rank - 1]
    return node.target in spellings("permute") and order == [*range(rank - 2), rank - 1, rank - 2]


def _scaling(node: Node) -> tuple[Node, float] | None:
    """The tensor that the call multiplies by a number, and that number."""
    if node.kwargs or len(node.args) != 2:
        return None
    for x, number in (node.args, node.args[::-1]):
        if isinstance(x, Node) and isinstance(number, int | float) and number > 0:
            if node.target in spellings("mul"):
                return x, number
            if node.target in spellings("div", "truediv") and x is node.args[0]:
                return x, 1 / number
    return None


def _chain_around(softmax: Node) -> tuple[list[Node], float, bool] | None:
    """The calls from the first product to the second, the scale, and whether the probabilities are transposed."""
    chain, scale, is_transposed = [softmax], 1.0, False
    while not _is_product(first := chain[0]):
        step = (first.args[0], 1.0) if first is softmax or _is_neutral(first) else _scaling(first)
        if not (step and isinstance(step[0], Node) and len(step[0].users) == 1):
            return None
        chain, scale = [step[0], *chain], scale * step[1]
    while len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if _is_product(user):
            is_right = [each is chain[-1] for each in user.args] == [not is_transposed, is_transposed]
            return ([*chain, user], scale, is_transposed) if is_right else None
        if not (is_supported(user) and user.args[:1] == (chain[-1],) and (_is_neutral(user) or _swaps_last_two(user))):
            return None
        chain, is_transposed = [*chain, user], is_transposed != (not _is_neutral(user))
    return None


def _is_over_keys(softmax: Node) -> bool:
    dim = softmax.args[1] if len(softmax.args) > 1 else softmax.kwargs.get("dim")
    return bool(softmax.args) and is_supported(softmax) and dim in (-1, example(softmax).dim() - 1)


def _respell(graph: Graph, for_inductor: bool) -> None:
    for node in [node for node in graph.nodes if node.target in (*spellings("softmax"), F.softmax)]:
        if not (_is_over_keys(node) and (found := _chain_around(node))):
            continue
        chain, scale, is_transposed = found
        *earlier, last = chain
        operands = *chain[0].args, last.args[not is_transposed]
        tensors, y = [example(each) for each in operands], example(last)
        if y.dim() not in (3, 4) or any((each.dim(), each.dtype) != (y.dim(), y.dtype) for each in tensors):
            continue
        specs = []
        for tensor, is_swapped in zip(tensors, (False, True, is_transposed), strict=True):
            *batch, rows, columns = (1, *shape_of(tensor))[-4:]
            specs.append(TensorSpec.dense((*batch, *((columns, rows) if is_swapped else (rows, columns))), y.dtype))
        if _holds(beats_matmuls, last, specs) and all(can_move_to([each], last, chain) for each in earlier):
            _rewrite(chain, operands, scale, is_transposed, for_inductor)


def _rewrite(chain: list[Node], operands: Sequence[Any], scale: float, is_transposed: bool, for_inductor: bool) -> None:
    """The call saves its operands and its result, so it gets copies of those that may change before the backward pass.

    A product does not save its result, and often saves a copy of an operand.
    """
    last, copies_result = chain[-1], False
    if example(last).requires_grad:
        usage = Usage(last.graph)
        if for_inductor and effects(last).storages & usage.outputs:  # it would drop the copy
            return
        if not for_inductor:
            copies_result = usage.may_change(last, last)
            operands = [insert_on(torch.clone, x, before=last) if usage.may_change(x, last) else x for x in operands]
    merge(chain, _laid_out_like(last, written_attention), (*operands, scale, is_transposed, copies_result))


SPELLINGS = (_route, _respell)

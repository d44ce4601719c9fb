"""Sums with a residual, and constant factors."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from solvent.framework.fusion_patterns import Kind, Trait
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import (
    Usage,
    can_move_to,
    effects,
    example,
    insert_call,
    merge,
    requires_grad,
    set_effects,
    shape_of,
    strides_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import Before, GraphOperator, spellings
from solvent.pytorch.passes.patterns.activation import ACTIVATION_PATTERNS
from solvent.pytorch.passes.routing import CONVOLUTIONS

ADDITIONS = spellings("add", "add_", "iadd")
SUBTRACTIONS = spellings("sub", "sub_", "isub")
MULTIPLICATIONS = spellings("mul", "mul_", "imul")
DIVISIONS = spellings("truediv", "div", "div_", "itruediv")
_MAX_FACTOR = 2**8
"""A bias is scaled in its own type, which a larger factor or divisor could take out of fp16's range."""


def _is_factor(value: Any) -> bool:
    return type(value) in (int, float) and 1 / _MAX_FACTOR <= abs(value) <= _MAX_FACTOR


def _may_scale(before: Before) -> bool:
    """Whether a convolution's result may take a factor.

    Its bias's gradient would be summed before it is scaled, and that sum can leave fp16's range.
    """
    if not before or before[0].kind is not Kind.CONVOLUTION:
        return False
    layer, bias = before[0].node, before[0].argument[1]
    return not (example(layer).dtype == torch.float16 and requires_grad(layer) and requires_grad(bias))


def _residual(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    if not before or len(node.args) != 2 or node.kwargs.keys() - {"alpha"} or [*node.args] != node.all_input_nodes:
        return None
    x, factor = before[-1].node, node.kwargs.get("alpha", 1)
    (residual,) = (each for each in node.all_input_nodes if each is not x)
    y, other, total = example(x), tensor_of(residual), example(node)
    if other is None or not _is_factor(factor):
        return None
    if effects(node).writes & effects(residual).storages and not usage.may_copy(node):
        return None
    # Dynamo guards on which sizes broadcast, so today's sizes decide. Equal ones may have different expressions.
    if (other.dtype, other.device) != (y.dtype, y.device) or shape_of(total) != shape_of(y):
        return None
    factors: Any = (1, -factor if node.target in SUBTRACTIONS else factor)  # type: ignore[operator]
    factors = factors if node.args[0] is x else factors[::-1]
    traits = Trait.NONE if shape_of(other) == shape_of(y) else Trait.BROADCAST
    if factors != (1, 1):
        # A norm's call takes no factors.
        if any(each.kind not in (Kind.CONVOLUTION, Kind.SCALE) for each in before):
            return None
        if abs(factors[0]) != 1 and not _may_scale(before):
            return None
        traits |= Trait.SCALED
    # A sum takes the layout of its first operand.
    layout = pytorchs_layout(node) if strides_of(total) != strides_of(y) else None
    name = "sub" if node.target in SUBTRACTIONS else "add"
    return GraphOperator(
        Kind.RESIDUAL, node, x, residual, functools.partial(_sum, *factors), traits, name, layout, factors
    )


def _sum(alpha: float, beta: float, x: Tensor, residual: Tensor) -> Tensor:
    return torch.add(x, residual, alpha=beta) if alpha == 1 else torch.add(residual, x, alpha=alpha)


def _scale(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    if not _may_scale(before) or len(node.args) != 2 or node.kwargs:
        return None
    x, divides = before[-1].node, node.target in DIVISIONS
    factor: Any = node.args[1] if node.args[0] is x or divides else node.args[0]
    if not _is_factor(factor):
        return None
    name, factor = ("div", 1 / factor) if divides else ("mul", factor)
    return GraphOperator(Kind.SCALE, node, x, factor, operator.mul, name=name)


def _add_residuals_first(graph: Graph, for_inductor: bool) -> None:
    """Turns `(conv + a) + b` into `conv + (a + b)`, so that the epilogue reaches what follows the sum.

    HiFi-GAN ends each stage that way. Inductor would give all that follows the first sum one kernel in any case.
    """
    usage = Usage(graph)
    for layer in () if for_inductor else [node for node in graph.nodes if node.target in CONVOLUTIONS]:
        nodes = [layer]
        while len(nodes) < 4 and len(nodes[-1].users) == 1:
            nodes += nodes[-1].users
        if len(nodes) < 4 or not _is_plain_sum(nodes[1], usage) or not _is_plain_sum(nodes[2], usage):
            continue
        _, first, second, following = nodes
        is_scale = following.target in (*MULTIPLICATIONS, *DIVISIONS) and any(map(_is_factor, following.args))
        if (is_scale or following.target in ACTIVATION_PATTERNS) and can_move_to([first], second):
            residuals = tuple(each for node in (first, second) for each in node.all_input_nodes if each not in nodes)
            total = insert_call(operator.add, residuals, example(second), before=second)
            set_effects(total, replace(effects(total), operators=effects(second).operators))
            merge([first, second], operator.add, (layer, total))


def _is_plain_sum(node: Node, usage: Usage) -> bool:
    """Whether the call adds two tensors that are like its result."""
    tensors = [tensor_of(each) for each in (node, *node.args)]
    if node.target not in ADDITIONS or node.kwargs or len(node.all_input_nodes) != 2 or not usage.may_copy(node):
        return False
    return len({each is None or (str(each.shape), strides_of(each), each.dtype) for each in tensors}) == 1


SPELLINGS = (_add_residuals_first,)
READERS = dict.fromkeys((*ADDITIONS, *SUBTRACTIONS), _residual) | dict.fromkeys((*MULTIPLICATIONS, *DIVISIONS), _scale)

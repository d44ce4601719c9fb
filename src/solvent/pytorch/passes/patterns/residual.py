"""Additions of a residual."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from solvent.framework.fusion_patterns import Kind, Trait
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import (
    Usage,
    effects,
    example,
    strides_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import Before, GraphOperator


def _residual(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    if not before or len(node.args) != 2 or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    x = before[-1].node
    (residual,) = (each for each in node.all_input_nodes if each is not x)
    y, other, total = example(x), tensor_of(residual), example(node)
    if other is None or effects(node).writes & effects(residual).storages:
        return None
    if (other.dtype, other.device) != (y.dtype, y.device) or str(total.shape) != str(y.shape):
        return None
    traits = Trait.NONE if str(other.shape) == str(y.shape) else Trait.BROADCAST
    # A sum takes the layout of its first operand.
    layout = pytorchs_layout(node) if strides_of(total) != strides_of(y) else None
    return GraphOperator(Kind.RESIDUAL, node, x, residual, operator.add, traits, "add", layout)


READERS = dict.fromkeys((operator.add, operator.iadd, torch.add, "add", "add_"), _residual)

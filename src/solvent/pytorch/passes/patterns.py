"""Describes a graph's calls as operators of the table in `framework/fusion_patterns.py`.

A reader takes a call and the operators before it in the sequence. It returns None for a call that nothing can fuse.
Which operators fuse with which is the table's business alone.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from solvent.activations.spec import Activation
from solvent.errors import UsageError
from solvent.framework.fusion_patterns import Kind, Trait
from solvent.pytorch.batch_norms import cumulative_batch_norm, synchronized_batch_norm
from solvent.pytorch.passes.conversions import Layout, pytorchs_layout
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    effects,
    example,
    function_of,
    is_call,
    reads,
    shape_of,
    strides_of,
    tensor_of,
)
from solvent.pytorch.passes.fused_ops import FusedOp
from solvent.pytorch.passes.routing import CONVOLUTIONS, ROUTES, convolution_layer
from solvent.runtime.dtypes import FLOAT_TYPES

ACTIVATION_PATTERNS: dict[Any, Callable[..., str]] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), lambda inplace=False: "relu"),
    **dict.fromkeys((F.sigmoid, torch.sigmoid, "sigmoid", "sigmoid_"), lambda: "sigmoid"),
    **dict.fromkeys((F.tanh, torch.tanh, "tanh", "tanh_"), lambda: "tanh"),
    F.relu6: lambda inplace=False: "relu6",
    F.silu: lambda inplace=False: "silu",
    F.hardswish: lambda inplace=False: "hardswish",
    F.hardtanh: lambda min_val=-1.0, max_val=1.0, inplace=False: f"clamp:{min_val}:{max_val}",
    F.leaky_relu: lambda negative_slope=0.01, inplace=False: f"leaky_relu:{negative_slope}",
    F.elu: lambda alpha=1.0, inplace=False: f"elu:{alpha}",
    F.gelu: lambda approximate="none": {"none": "gelu", "tanh": "gelu_tanh"}[approximate],
}
"""For each of PyTorch's activations, what turns the arguments after the input into Solvent's name for it."""


@dataclass(frozen=True)
class GraphOperator:
    kind: Kind
    node: Node
    x: Node
    argument: Any
    """All that the operator needs besides x. The fused call gets it as one keyword argument."""
    unfused: Callable[[Tensor, Any], Tensor]
    """Runs the operator alone, on x and the argument."""
    traits: Trait = Trait.NONE
    name: str | None = None
    """The operator's name in the report, if it is not that of the call."""
    layout: Layout | None = None
    """The layout of PyTorch's result, where Solvent's may differ."""


Before = Sequence[GraphOperator]


def operators_from(node: Node, usage: Usage) -> Iterator[GraphOperator]:
    """The operators from `node` on that could run as one call, at the place of the last: each result has one user."""
    before: list[GraphOperator] = []
    while is_call(node) and node.target in _READERS and not effects(node).is_opaque and _is_supported(node):
        if before and not _can_move_to([each.node for each in before], node):
            return
        if not (found := _READERS[node.target](node, before, usage)) or (
            before and not _is_only_input(before[-1], found)
        ):
            return
        yield found
        if len(node.users) != 1:
            return
        before.append(found)
        (node,) = node.users


def _is_supported(node: Any) -> bool:
    x = tensor_of(node)
    return x is not None and (x.is_cuda or x.is_cpu) and x.dtype in FLOAT_TYPES and 0 not in shape_of(x)


def _can_move_to(nodes: list[Node], user: Node) -> bool:
    """Whether the nodes may run as late as `user`: nothing in between writes their inputs or reads their writes."""
    read = frozenset().union(*map(reads, nodes))
    written = frozenset().union(*(effects(node).writes for node in nodes))
    between = nodes[-1].next
    while between is not user:
        if effects(between).is_opaque or effects(between).writes & read or reads(between) & written:
            return False
        between = between.next
    return True


def _is_only_input(previous: GraphOperator, following: GraphOperator) -> bool:
    """Whether the previous result is the following operator's x, and not also its weight or another argument."""
    others: list[Node] = []
    torch.fx.map_arg(following.argument, others.append)
    return following.x is previous.node and previous.node not in others


def _unpacking(function: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda x, arguments: function(x, *arguments)


def _convolution(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    """A convolution's argument is what follows the input in a call of `convolution`, its bias included."""
    rank, transposed = CONVOLUTIONS[node.target]
    x, *layer = convolution_layer(transposed)(*node.args, **node.kwargs)
    if not _is_supported(x) or example(x).dim() != rank + 2:
        return None
    return GraphOperator(Kind.CONVOLUTION, node, x, tuple(layer), functools.partial(_convolve, ROUTES[node.target]))


def _convolve(function: Callable[..., Tensor], x: Tensor, layer: tuple[Any, ...]) -> Tensor:
    weight, bias, stride, padding, dilation, transposed, output_padding, groups = layer
    last = (output_padding, groups, dilation) if transposed else (dilation, groups)
    return function(x, weight, bias, stride, padding, *last)


def _batch_norm(node: Node, before: Before, usage: Usage) -> GraphOperator:
    given = arguments_of(node)
    traits = Trait.TRAINING if given["training"] else Trait.FROZEN
    if node.target is synchronized_batch_norm:
        traits |= Trait.SYNCHRONIZED
    x, *norm = given.values()
    name = "batch_norm" if before else None
    return GraphOperator(Kind.BATCH_NORM, node, x, tuple(norm), _unpacking(function_of(node)), traits, name)


def _group_norm(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    given = arguments_of(node)
    x = given["input"]
    if node.target is F.instance_norm:
        if given["running_mean"] is not None or not given["use_input_stats"] or type(example(x).shape[1]) is not int:
            return None
        given["num_groups"] = example(x).shape[1]
    norm = tuple(given[name] for name in ("num_groups", "weight", "bias", "eps"))
    # On a GPU, PyTorch's group norm drops channels last.
    return GraphOperator(Kind.GROUP_NORM, node, x, norm, _unpacking(F.group_norm), layout=pytorchs_layout(node))


def _layer_norm(node: Node, before: Before, usage: Usage) -> GraphOperator:
    x, *norm = arguments_of(node).values()
    return GraphOperator(Kind.LAYER_NORM, node, x, tuple(norm), _unpacking(F.layer_norm))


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


def _activation(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    if node.all_input_nodes != [*node.args[:1]]:
        return None
    try:
        activation = Activation.parse(ACTIVATION_PATTERNS[node.target](*node.args[1:], **node.kwargs))
    except (TypeError, KeyError, UsageError):
        return None
    (x,), traits = node.all_input_nodes, Trait.NONE
    if example(node).requires_grad and activation.name != "relu":  # PyTorch saves ReLU's result too
        is_saved = activation.name == "leaky_relu" and bool(effects(node).writes)
        if not activation.shows_its_slope(example(x).dtype) or (not is_saved and usage.may_change(node, node)):
            traits |= Trait.NEEDS_INPUT
        if any(each.kind is Kind.RESIDUAL and _may_change_unnoticed(each.argument, x, usage) for each in before):
            traits |= Trait.RESIDUAL_MAY_CHANGE
    name = str(activation)
    return GraphOperator(Kind.ACTIVATION, node, x, name, lambda z, _: activation.value(z), traits, name)


def _may_change_unnoticed(residual: Node, after: Node, usage: Usage) -> bool:
    """Whether the residual may change before the backward pass. PyTorch complains of a change to a layer's input."""
    layers = (each for each in residual.users if each.target in CONVOLUTIONS or isinstance(each.target, FusedOp))
    if any(each.args[:1] == (residual,) for each in layers):
        return usage.is_written(residual, after)
    return usage.may_change(residual, after)


_READERS: dict[Any, Callable[[Node, Before, Usage], GraphOperator | None]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys((F.batch_norm, cumulative_batch_norm, synchronized_batch_norm), _batch_norm),
    **dict.fromkeys((F.group_norm, F.instance_norm), _group_norm),
    F.layer_norm: _layer_norm,
    **dict.fromkeys((operator.add, operator.iadd, torch.add, "add", "add_"), _residual),
    **dict.fromkeys(ACTIVATION_PATTERNS, _activation),
}

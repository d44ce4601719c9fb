"""Prepares the weights of neighbouring convolutions in one launch, and their gradients in one more.

Otherwise each layer launches its own kernels for weight norm, for autocast's casts and for channels last, and copies
its weight again in the backward pass. Nothing is kept between calls, so no weight can be stale.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.weights.autograd import prepare_weights
from solvent.ops.weights.problem import GAIN, MAX_GROUP, NORM, vector_shape
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    effects,
    empty_example,
    example,
    insert_call,
    insert_item,
    requires_grad,
    strides_of,
)
from solvent.pytorch.passes.fused_ops import FusedConvolution
from solvent.pytorch.passes.patterns.folded_norm import scale_filters
from solvent.runtime.tensor_map import ALIGNMENT
from solvent.runtime.torch_internals import weight_norm

_MAX_BYTES = 16 * 2**20
"""A group's results are alive together, and should still be in L2 when their layers run."""


class _Member(NamedTuple):
    w: Node
    g: Node | None = None
    factor: str | None = None
    channels_last: bool = False


@dataclass
class _Group:
    call: Node
    position: float
    results: dict[_Member, Node] = field(default_factory=dict)
    size: int = 0


def group_weights(graph: Graph) -> None:
    """Covers the layers that the layout pass has moved, as the others' kernels may want either layout."""
    for is_final in (False, True):
        groups, reached = _Groups(Usage(graph)), _results_reached(graph)
        for node in list(graph.nodes):
            if effects(node).is_opaque:  # it may switch gradients or autocast
                groups.close()
            elif is_final and _is_moved(node):
                _prepare_operands(node, groups, reached[node])
            elif not is_final and node.target is weight_norm and len(layers := [*filter(_is_moved, node.users)]) == 1:
                _prepare_visible(node, groups, reached[layers[0]])


def _is_moved(node: Node) -> bool:
    return isinstance(node.target, FusedConvolution) and node.target.channels_last


def _results_reached(graph: Graph) -> dict[Node, frozenset[Node]]:
    """The graph's results whose gradients reach each node.

    Weights share a node of autograd's graph only if these are the same, so that each head can have its backward pass.
    """
    reached: dict[Node, frozenset[Node]] = {}
    for node in reversed(graph.nodes):
        found = (frozenset([node]) if _is_result_for(user) else reached[user] for user in node.users)
        reached[node] = frozenset().union(*found) if requires_grad(node) else frozenset()
    return reached


def _is_result_for(user: Node) -> bool:
    """Whether the node's inputs leave the graph's edges: they are returned, or written into part of another tensor."""
    return user.op == "output" or (bool(effects(user).writes) and not user.users)


def _prepare_visible(node: Node, groups: _Groups, key: Hashable) -> None:
    """The hook of `torch.nn.utils.weight_norm` keeps its result in the module, so PyTorch's tensor must exist too."""
    member = _member_for(node)
    is_visible = len(node.users) > 1 and member.factor and not groups.usage.is_written(node)
    if (
        is_visible
        and strides_of(example(node)) == strides_of(example(member.w))
        and (result := groups.add(member, example(node).dtype, node, key))
    ):
        node.replace_all_uses_with(result)
        node.graph.erase_node(node)


def _prepare_operands(node: Any, groups: _Groups, key: Hashable) -> None:
    if "input_upsampling" in node.kwargs:  # its taps are summed before they are rounded
        return
    (weight, bias, *layer), dtype = node.kwargs["convolution"], node.target.dtype
    *_, transposed, _, filter_groups = layer
    member = _member_for(weight) if len(weight.users) == 1 and not groups.usage.is_written(weight) else _Member(weight)
    if requires_grad(node) and requires_grad(weight) != (requires_grad(member.w) or requires_grad(member.g)):
        member = _Member(weight)  # it was computed without gradients
    w = example(member.w)
    # Other weights are copied by their solver in any case: to pad the channels, or to put the filters innermost.
    moves = (
        filter_groups == 1 and w.shape[1] * dtype.itemsize % ALIGNMENT == 0 and (dtype.itemsize == 2 or not transposed)
    )
    # A mere copy would take memory until the backward pass, and a large one saves no launch.
    packs = moves and strides_of(w)[1] != 1 and not requires_grad(node) and 2 * _bytes(w, dtype) <= _MAX_BYTES
    new_weight = new_bias = None
    if member.factor or w.dtype != dtype or packs:
        new_weight = groups.add(member._replace(channels_last=moves), dtype, node, key)
    if bias is not None and example(bias).dtype != dtype:
        new_bias = groups.add(_Member(bias), dtype, node, key)
    node.update_kwarg("convolution", (new_weight or weight, new_bias or bias, *layer))
    if not weight.users:
        node.graph.erase_node(weight)


def _member_for(weight: Node) -> _Member:
    """What the weight is computed from, if that is a factor for each filter."""
    if weight.target is scale_filters:
        w, g = weight.all_input_nodes
        return _Member(w, g, GAIN)
    if weight.target is weight_norm and (given := arguments_of(weight, lambda v, g, dim=0: None)):
        v, g = example(given["v"]), example(given["g"])
        if given["dim"] == 0 and _is_fixed(v) and (tuple(g.shape), g.dtype) == (vector_shape(v.shape), v.dtype):
            return _Member(given["v"], given["g"], NORM)
    return _Member(weight)


def _is_fixed(tensor: Tensor) -> bool:
    return all(type(size) is int and size > 0 for size in (*tensor.shape, *tensor.stride()))


def _bytes(w: Tensor, dtype: torch.dtype) -> int:
    return math.prod(w.shape) * dtype.itemsize


class _Groups:
    """The calls that can take more members. Each stands before the first layer that needs it."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        self._open: dict[Hashable, _Group] = {}

    def close(self) -> None:
        self._open.clear()

    def add(self, member: _Member, dtype: torch.dtype, user: Node, key: Hashable) -> Node | None:
        """The prepared tensor, or None if it is left to the layer."""
        w, inputs, positions = example(member.w), [*filter(None, (member.w, member.g))], self.usage.positions
        if not _is_fixed(w) or any(map(self.usage.is_written, inputs)):
            return None
        if not (spec := TensorSpec(tuple(w.shape), strides_of(w), w.dtype)).is_packed:
            return None
        trains = requires_grad(user) and any(map(requires_grad, inputs))
        kind = member.factor, w.dtype, dtype, w.device, trains and key
        group = self._open.get(kind)
        if group and member in group.results:
            return group.results[member]
        if (
            not group
            or len(group.results) == MAX_GROUP
            or group.size + _bytes(w, dtype) > _MAX_BYTES
            or any(positions[each] > group.position for each in inputs if each.op != "placeholder")
        ):
            group = self._open[kind] = _Group(insert_call(prepare_weights, (), (), before=user), positions[user])
        result = empty_example(
            w, TensorSpec.dense(spec.shape, dtype, member.channels_last or not spec.is_channels_first), trains
        )
        group.results[member], group.size = insert_item(group.call, result), group.size + _bytes(w, dtype)
        ws, gs, _, channels_last = zip(*group.results, strict=True)
        group.call.args = member.factor, dtype, channels_last, *ws, *filter(None, gs)
        return group.results[member]

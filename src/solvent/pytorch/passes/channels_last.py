"""Moves the chosen nodes to channels last, and keeps PyTorch's layout wherever it can be seen.

The rewrite is right for any choice: each value whose strides may have changed is put back before a call that sees them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from solvent.framework.cat import cat_channels_last, split_channels_last
from solvent.pytorch.passes import layout_costs
from solvent.pytorch.passes.conversions import (
    GradientLayout,
    Layout,
    channels_last_order,
    is_dense,
    pad_channels_last,
    pytorchs_layout,
    stack_like_sources,
)
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    effects,
    example,
    insert_on,
    is_call,
    name_of,
    shape_of,
    tensor_of,
)
from solvent.pytorch.passes.fused_ops import FusedConvolution, FusedOp
from solvent.pytorch.passes.layout_roles import (
    CONCATENATION,
    RESHAPES,
    Role,
    has_one_layout,
    images_of,
    pinned_storages,
    role_of,
)
from solvent.pytorch.passes.layout_views import Views

_READS_STORAGE = "as_strided", "as_strided_scatter", "storage_offset", "data_ptr", "untyped_storage"


def propagate_channels_last(graph: Graph, for_inductor: bool) -> None:
    if any(name_of(node) in _READS_STORAGE for node in graph.nodes if is_call(node)):
        return
    markers = _mark_reused_results(graph)
    usage = Usage(graph)
    pinned = pinned_storages(graph, usage)
    roles = {
        n: Role.STRIDE_SENSITIVE if n in markers or effects(n).storages & pinned else role_of(n) for n in graph.nodes
    }
    views = Views(roles)
    if last := layout_costs.in_channels_last(roles, views, for_inductor):
        for node, origin in views.on_the_way.items():
            if node.target is torch.stack and origin in last:
                node.target = stack_like_sources
        _Rewriter(usage, roles, last, for_inductor).rewrite()
    for node in markers:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)


def _follow_with(node: Node, function: Callable[..., Any]) -> Node:
    """Inserts a call that changes no element between the node and all its users."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    new = insert_on(function, node, before=following)
    node.replace_all_uses_with(new, lambda user: user is not new)
    return new


def _mark_reused_results(graph: Graph) -> set[Node]:
    """Inserts a marker behind each result of the graph that later layers use too.

    Those layers must use the very tensor that is returned, or a gradient with respect to that tensor would miss them.
    """
    results = [node for node in graph.output_node().all_input_nodes if len(node.users) > 1 and is_call(node)]
    return {_follow_with(node, operator.pos) for node in results if getattr(example(node), "requires_grad", False)}


def _last(node: Node, dtype: torch.dtype | None = None) -> Layout:
    return Layout(channels_last_order(example(node).dim()), False, dtype)


class _Rewriter:
    def __init__(self, usage: Usage, roles: dict[Node, Role], last: set[Node], for_inductor: bool) -> None:
        self._usage, self._roles, self._last, self._for_inductor = usage, roles, last, for_inductor
        self._changed: set[Node] = set()
        """The values whose strides may not be PyTorch's."""
        self._copies: dict[tuple[Node, bool], Node] = {}
        """Conversions, by value and whether to channels last. One serves all users, up to a write or a mode switch."""

    def rewrite(self) -> None:
        for node, role in self._roles.items():
            if node.op == "placeholder":
                self._keep_gradient_layout(node)
            elif node in self._last:
                self._move(node)
            else:
                self._keep(node, role)
            if (found := effects(node)).is_opaque:
                self._copies.clear()
            for key in [key for key in self._copies if found.writes & effects(key[0]).storages] if found.writes else ():
                del self._copies[key]

    def _keep_gradient_layout(self, node: Node) -> None:
        """The caller can see the gradient of an argument. A convolution looks after that of its weight."""
        x, usage = tensor_of(node), self._usage
        if x is None or not x.requires_grad or x.dim() < 3 or isinstance(x, torch.nn.Parameter) or not is_dense(x):
            return
        if (
            torch.is_grad_enabled()
            and node.users
            and not usage.is_written(node)
            and not effects(node).storages & usage.outputs
        ):
            _follow_with(node, GradientLayout(pytorchs_layout(node)))

    def _move(self, node: Node) -> None:
        self._separate_copy(node)
        for image in images_of(node):
            if tensor_of(image) is not None and not has_one_layout(example(image)) and not self._gives_last(image):
                is_residual = node.kwargs.get("residual") is image
                is_operand = isinstance(node.target, FusedConvolution) and len(image.users) == 1 and not is_residual
                layout = _last(image, node.target.dtype if is_operand else None)  # type: ignore[union-attr]
                converted = self._convert(image, node, True, layout)
                if isinstance(node.target, FusedOp):  # the image may be the weight too, which keeps its layout
                    _replace_image(node, image, converted)
                else:
                    node.replace_input_with(image, converted)
        self._changed.add(node)
        if isinstance(node.target, FusedOp):
            node.target = replace(node.target, channels_last=True)
            # A kernel is fixed to the strides that a trace gives its gradient, and Inductor can make any for free.
            if self._for_inductor and example(node).requires_grad and not self._usage.may_change(node, node):
                self._adopt(_follow_with(node, GradientLayout(_last(node))), node)
        elif name_of(node) in ("split", "chunk", "split_with_sizes"):
            if not self._for_inductor and not self._usage.is_written(node):
                _join_gradients_in_channels_last(node)
        else:
            _keep_channels_last(node)

    def _gives_last(self, node: Node) -> bool:
        return node in self._last and isinstance(node.target, FusedOp | GradientLayout)

    def _keep(self, node: Node, role: Role) -> None:
        unwanted = {Role.STRIDE_SENSITIVE: self._changed, Role.PROPAGATES: self._last}.get(role, ())
        for value in [each for each in node.all_input_nodes if each in unwanted]:
            if tensor_of(value) is not None:  # several results are converted one by one, once they are taken apart
                node.replace_input_with(value, self._convert(value, node, False, pytorchs_layout(value)))
        if role is Role.FIXED_RESULT or self._changed.isdisjoint(node.all_input_nodes):
            return
        self._changed.add(node)
        self._separate_copy(node)
        if node.op == "call_method" and node.target in ("view", "view_as"):
            node.target = node.target.replace("view", "reshape")
            if "size" in node.kwargs:
                node.args, node.kwargs = (*node.args, node.kwargs["size"]), {}

    def _separate_copy(self, node: Node) -> None:
        """A reshape that copies in PyTorch's layout may be a view in another, which shows if either can change."""
        if name_of(node) in (*RESHAPES, "contiguous"):
            source, usage = node.all_input_nodes[0], self._usage
            is_copy = not effects(node).storages & effects(source).storages
            is_observable = effects(source).storages & usage.outputs or usage.is_written(source, node)
            if is_copy and (is_observable or usage.may_change(node, node)):
                self._adopt(_follow_with(node, torch.clone), node)

    def _adopt(self, new: Node, node: Node) -> None:
        self._changed.add(new)
        self._usage.positions[new] = self._usage.positions[node]
        if node in self._last:
            self._last.add(new)

    def _convert(self, value: Node, user: Node, is_last: bool, layout: Layout) -> Node:
        if (value, is_last) not in self._copies:
            self._copies[value, is_last] = insert_on(layout, value, before=user)
        return self._copies[value, is_last]


def _replace_image(node: Node, image: Node, converted: Node) -> None:
    images = {key: node.kwargs[key] for key in ("residual", CONCATENATION) if key in node.kwargs}
    node.args, images = map_arg((node.args, images), lambda each: converted if each is image else each)
    node.kwargs = {**node.kwargs, **images}


def _join_gradients_in_channels_last(split: Node) -> None:
    x = split.all_input_nodes[0]
    sizes = [part.shape[1] for part in example(split)]
    if len(sizes) > 1 and all(type(size) is int for size in sizes) and sum(sizes) == shape_of(example(x))[1]:
        split.op, split.target, split.args, split.kwargs = "call_function", split_channels_last, (x, sizes), {}


def _keep_channels_last(node: Node) -> None:
    """Replaces a call whose result would not be in channels last."""
    name, rank = name_of(node), getattr(tensor_of(node), "ndim", 0)
    if name == "contiguous":
        node.op, node.target, node.args = "call_function", _last(node), node.args[:1]
    elif name in ("cat", "concat", "concatenate") and (given := arguments_of(node, lambda tensors, dim=0: None)):
        if all(example(each).dim() == rank for each in given["tensors"]):
            node.target, node.args, node.kwargs = cat_channels_last, tuple(given.values()), {}
    elif name == "pad":
        given = arguments_of(node, lambda input, pad, mode="constant", value=None: None)
        if given.get("mode") == "constant" and len(given["pad"]) <= 2 * (rank - 2):
            node.target, node.args, node.kwargs = pad_channels_last, (given["input"], given["pad"], given["value"]), {}

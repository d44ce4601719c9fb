"""Gives the dgrad kernel of a convolution the passes that would follow it: autograd's addition, and a norm's sums."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from solvent.ops.conv.fused.batch_norm_sums import NormLink
from solvent.pytorch.passes.effects import Effects, Usage, effects, example, set_effects, tensor_of
from solvent.pytorch.passes.fused_ops import FusedConvolution, FusedOp


def add_residual_gradients(graph: Graph) -> None:
    usage = Usage(graph)
    for node in list(graph.nodes):
        if not _trains_norm(node):
            continue
        x = node.args[0]
        assert isinstance(x, Node)
        if example(x).requires_grad and not usage.is_written(x, node):
            _pass_through(x, node)
            if _trains_norm(x) and [user for user in x.users if user.target is not view_or_input] == [node]:
                link = _new(NormLink, before=x)
                x.update_kwarg("output_norm", link)
                node.update_kwarg("input_norm", link)


def _trains_norm(node: Node) -> bool:
    """Whether the call is a convolution and a batch norm that record a backward pass together."""
    target = node.target
    return (
        isinstance(target, FusedConvolution) and target.trains_norm and not target.folds and example(node).requires_grad
    )


def _new(make: Callable[[], Any], before: Node) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(make)
    set_effects(node, Effects())
    return node


def _pass_through(x: Node, node: Node) -> None:
    """Gives a block's shortcuts their input through the first layer, whose dgrad kernel then adds their gradient."""
    later = [user for user in x.users if isinstance(user.target, FusedOp) and user > node]
    if not (later := [user for user in later if _share_backward_pass(node, user)]):
        return
    views = _new(list, before=node)
    with node.graph.inserting_after(node):
        view = node.graph.call_function(view_or_input, (views, x))
    view.meta["example_value"] = example(x)
    set_effects(view, Effects(effects(x).storages))
    node.update_kwarg("residual_grad", views)
    for user in later:
        user.replace_input_with(x, view)


def _share_backward_pass(first: Node, second: Node) -> bool:
    """Whether any gradient of `second` reaches `first` too.

    Otherwise the view would tie independent branches together, such as two heads with a backward pass each.
    """
    reached, joint, node = {first}, second, first
    while True:
        node = node.next
        result = tensor_of(node)
        if result is not None and result.requires_grad and reached.intersection(node.all_input_nodes):
            reached.add(node)
        if node is joint:  # all gradients of `second` come through here
            if node in reached or len(node.users) != 1:
                return node in reached
            (joint,) = node.users


def view_or_input(views: list[Tensor], x: Tensor) -> Tensor:
    """The view of x that a fused convolution has put into the list, or else x."""
    return views.pop() if views else x

"""Lets a block's first convolution add the shortcut's gradient in its dgrad kernel, which saves autograd's addition."""

from __future__ import annotations

from torch import Tensor
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import Effects, Usage, effects, example, set_effects, tensor_of
from solvent.pytorch.passes.fused_ops import (
    FusedConvolution,
    FusedOp,
)


def add_residual_gradients(graph: Graph) -> None:
    """Gives a block's shortcut its input through the first layer, whose dgrad kernel then adds that gradient."""
    usage = Usage(graph)
    for node in list(graph.nodes):
        if not (isinstance(node.target, FusedConvolution) and node.target.trains_norm):
            continue
        x = node.args[0]
        assert isinstance(x, Node)
        if not (example(x).requires_grad and example(node).requires_grad):
            continue
        later = [user for user in x.users if isinstance(user.target, FusedOp) and user > node]
        if not later or usage.is_written(x, node) or not _share_backward_pass(node, user := min(later)):
            continue
        with graph.inserting_before(node):
            views = graph.call_function(list)
        with graph.inserting_after(node):
            view = graph.call_function(view_or_input, (views, x))
        view.meta["example_value"] = example(x)
        set_effects(views, Effects())
        set_effects(view, Effects(effects(x).storages))
        node.update_kwarg("residual_grad", views)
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

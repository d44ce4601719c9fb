"""Joins the calls of convolutions and norms in training, so that they share passes. See `batch_norm_links`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph, Node

from solvent.ops.conv.fused.batch_norm_links import DeferredInput, DeferredNorm, NormLink
from solvent.ops.conv.selection import has_hopper_kernels
from solvent.pytorch.passes.conversions import GradientLayout
from solvent.pytorch.passes.effects import Effects, Usage, effects, example, set_effects, tensor_of
from solvent.pytorch.passes.fused_ops import Arguments, FusedConvolution, FusedOp
from solvent.pytorch.passes.layout_roles import sources_of
from solvent.pytorch.passes.patterns import prologue
from solvent.pytorch.passes.patterns.batch_norm import FusedBatchNorm
from solvent.pytorch.passes.patterns.convolution import ConvolutionActivation
from solvent.pytorch.passes.patterns.sample_norms import FusedGroupNorm
from solvent.runtime.torch_internals import tree_leaves


def add_residual_gradients(graph: Graph) -> None:
    _drop_gradient_layouts(graph)
    usage = Usage(graph)
    for node in list(graph.nodes):
        if not _trains_norm(node):
            continue
        x, residual = node.args[0], node.kwargs.get("residual")
        assert isinstance(x, Node)
        if isinstance(residual, Node) and _is_shortcut(residual, node):
            _join(DeferredNorm, (residual, "deferred"), (node, "residual_norm"))
        # After a prologue, x is not what the convolution reads.
        if example(x).requires_grad and not _call(node).folds and not usage.is_written(x, node):
            _pass_through(x, node)
    for node in list(graph.nodes):
        if not _reads_norm(node, usage):
            continue
        norm = node.all_input_nodes[0]
        ends = (norm, "output_norm"), (node, "input_norm")
        if _applies_norm(node, norm, usage):
            link = _join(DeferredInput, *ends, *[(norm, "deferred")] * _trains_norm(norm))
            link.args = (norm.kwargs.get("activation"),)
        elif not isinstance(norm.target, FusedBatchNorm):
            _join(NormLink, *ends)


def _applies_norm(node: Node, norm: Node, usage: Usage) -> bool:
    """Whether the convolution should apply the norm that it reads as it loads, so that its result is never stored."""
    call, first, x = _call(node), cast(FusedOp, norm.target), cast(Node, norm.args[0])
    if len(norm.users) > 1 or {"residual", "max_pool"} & norm.kwargs.keys() or "max_pool" in node.kwargs:
        return False
    if not (call.channels_last and first.channels_last and _is_worth_linking(node)):
        return False
    if isinstance(first, FusedConvolution):
        dtype = first.dtype
    elif usage.is_written(x, norm) or (isinstance(first, FusedGroupNorm) and not first.keeps_type):
        return False
    else:
        dtype = example(x).dtype
    return dtype == call.dtype and prologue.pays_in_training(norm, node, dtype, isinstance(first, FusedGroupNorm))


def _reads_norm(node: Node, usage: Usage) -> bool:
    """Whether the call is a convolution and the only user of a norm whose backward sums its dgrad kernel can gather."""
    if not _can_gather(node) or not _offers_sums(x := node.all_input_nodes[0]) or usage.is_written(x, node):
        return False
    readers = [user for user in x.users if user.target is not view_or_input]
    return readers == [node] and x not in tree_leaves(node.kwargs)


def _can_gather(node: Node) -> bool:
    if _trains_norm(node):
        return not _call(node).folds
    if not isinstance(node.target, ConvolutionActivation) or node.target.folds:
        return False
    *_, transposed, _, _ = cast(Arguments, node.kwargs["convolution"])
    return not transposed and _is_worth_linking(node)


def _offers_sums(node: Node) -> bool:
    if isinstance(node.target, FusedGroupNorm):
        return node.kwargs.keys().isdisjoint(("residual", "modulation")) and _is_worth_linking(node)
    if isinstance(node.target, FusedBatchNorm):  # only as a `DeferredInput`
        _, _, _, _, training, _, _, *process_group = cast(Arguments, node.kwargs["batch_norm"])
        return training is True and not process_group and "residual" not in node.kwargs and _is_worth_linking(node)
    return _trains_norm(node)


def _is_worth_linking(node: Node) -> bool:
    """Such a link costs the host some time, and only Hopper's kernel gathers sums."""
    y = example(node)
    return y.requires_grad and y.dim() > 3 and has_hopper_kernels(y.device)


def _drop_gradient_layouts(graph: Graph) -> None:
    """Between two such calls in channels last, a gradient has that layout anyway. A view would keep them apart."""
    for node in list(graph.nodes):
        if not (isinstance(node.target, GradientLayout) and _offers_sums(norm := node.all_input_nodes[0])):
            continue
        if all((_trains_norm(user) or _can_gather(user)) and _call(user).channels_last for user in node.users):
            node.replace_all_uses_with(norm)
            graph.erase_node(node)


def _call(node: Node) -> FusedConvolution:
    assert isinstance(node.target, FusedConvolution)
    return node.target


def _trains_norm(node: Any) -> bool:
    """Whether the call is a convolution and a batch norm that record a backward pass together, in 2D or 3D."""
    if not (isinstance(node, Node) and isinstance(node.target, FusedConvolution) and node.target.trains_norm):
        return False
    return example(node).requires_grad and (example(node).dim() > 3 or not node.target.channels_last)


def _is_shortcut(residual: Node, block: Node) -> bool:
    """Whether the residual is a batch norm's output that nothing else reads."""
    if not _trains_norm(residual) or {"residual", "activation", "max_pool"} & residual.kwargs.keys():
        return False
    return [*residual.users] == [block] and residual not in sources_of(block)


def _join(make: Callable[..., Any], *ends: tuple[Node, str]) -> Node:
    """Gives each call, under its keyword, the same new object, and returns the node that makes it."""
    (first, _), *_ = ends
    with first.graph.inserting_before(first):
        shared = first.graph.call_function(make)
    set_effects(shared, Effects())
    for node, keyword in ends:
        node.update_kwarg(keyword, shared)
    return shared


def _pass_through(x: Node, node: Node) -> None:
    """Gives a block's shortcuts their input through the first layer, whose dgrad kernel then adds their gradient."""
    later = [user for user in x.users if isinstance(user.target, FusedOp) and user > node]
    if not (later := [user for user in later if _share_backward_pass(node, user)]):
        return
    _join(list, (node, "residual_grad"))
    with node.graph.inserting_after(node):
        view = node.graph.call_function(view_or_input, (node.kwargs["residual_grad"], x))
    view.meta["example_value"] = example(x)
    set_effects(view, Effects(effects(x).storages))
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

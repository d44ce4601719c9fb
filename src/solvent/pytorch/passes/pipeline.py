"""The passes that `accelerate` and the backend of `torch.compile` run on each graph that Dynamo captures."""

from __future__ import annotations

import copy

import torch
from torch.fx import Graph, GraphModule, Node

from solvent.pytorch.passes.annotation import annotate
from solvent.pytorch.passes.channels_last import propagate_channels_last
from solvent.pytorch.passes.effects import changes_metadata, example
from solvent.pytorch.passes.fusion import fuse
from solvent.pytorch.passes.group_statistics import share_group_statistics
from solvent.pytorch.passes.residual_grad import add_residual_gradients
from solvent.pytorch.passes.routing import route
from solvent.pytorch.passes.saved_inputs import protect_norm_vectors, protect_saved_inputs
from solvent.pytorch.passes.simplify import drop_unused, simplify
from solvent.pytorch.passes.weights import group_weights
from solvent.runtime.torch_internals import FakeTensor, tag_activation_checkpoint, tree_leaves


def optimized(captured: GraphModule, *, for_inductor: bool = False, keeps_layout: bool = False) -> GraphModule:
    """A copy of the graph that runs on Solvent.

    Args:
        for_inductor: Leaves to Inductor what it fuses better.
        keeps_layout: Every value keeps PyTorch's layout, since something may look at the inner ones.
    """
    graph = copy.deepcopy(captured.graph)
    annotate(graph)
    if _has_plain_tensors(graph):
        if not any(map(changes_metadata, graph.nodes)):
            simplify(graph)
            fuse(graph, for_inductor)
            drop_unused(graph)  # a fused call no longer counts as a write for an activation in place
            share_group_statistics(graph)
            if not keeps_layout:
                propagate_channels_last(graph, for_inductor)
            protect_norm_vectors(graph)
            add_residual_gradients(graph)
            if not for_inductor:  # AOTAutograd removes in-place changes
                protect_saved_inputs(graph)
            group_weights(graph)
        route(graph, for_inductor)
    result = GraphModule(captured, graph)
    for node in graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        name, inner = node.args[0].target, getattr(captured, node.args[0].target)
        for placeholder, given in zip(inner.graph.find_nodes(op="placeholder"), node.args[1:], strict=True):
            if isinstance(given, Node):  # Dynamo passes a float that it has specialized as it is
                placeholder.meta["tensor_dict"] = given.meta.get("tensor_dict", {})  # which marks a buffer
        setattr(result, name, optimized(inner, for_inductor=for_inductor, keeps_layout=keeps_layout))
        getattr(result, name).meta.update(inner.meta)
    return result


def _has_plain_tensors(graph: Graph) -> bool:
    """A subclass, such as a sharded or quantised tensor, has its own idea of each operator."""
    tensors = (each for node in graph.nodes for each in tree_leaves(example(node)) if isinstance(each, torch.Tensor))
    return all(type(each) is FakeTensor and each.layout is torch.strided for each in tensors)

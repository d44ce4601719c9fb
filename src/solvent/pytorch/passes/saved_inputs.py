"""Copies the inputs that Solvent would save for the backward pass, where PyTorch lets the model overwrite them."""

from __future__ import annotations

from typing import cast

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.pytorch.passes.conversions import is_dense, memory_order
from solvent.pytorch.passes.effects import Usage, example, insert_on
from solvent.pytorch.passes.fused_ops import Arguments, FusedConvolution, FusedOp
from solvent.pytorch.passes.patterns.sample_norms import FusedGroupNorm
from solvent.pytorch.passes.routing import ROUTES

_SCALE_AND_SHIFT = {"batch_norm": (2, 3), "group_norm": (1, 2)}
"""Their places in a fused call's argument for the norm."""


def protect_norm_vectors(graph: Graph) -> None:
    """Copies a scale or shift that the graph overwrites later.

    PyTorch is done with the shift when the norm returns. Here an activation's backward pass reads it again, and so
    does a later call that applies the norm.
    """
    usage = Usage(graph)
    for node in list(graph.nodes):
        if not (isinstance(node.target, FusedOp) and getattr(example(node), "requires_grad", False)):
            continue
        for key in _SCALE_AND_SHIFT.keys() & node.kwargs.keys():
            for place in _SCALE_AND_SHIFT[key]:
                vector = cast(Arguments, node.kwargs[key])[place]
                if isinstance(vector, Node) and usage.is_written(vector, node):
                    node.replace_input_with(vector, insert_on(torch.clone, vector, before=node))


def protect_saved_inputs(graph: Graph) -> None:
    """PyTorch's norms and pools save a copy of some inputs, which may therefore change before the backward pass.

    Solvent's norms and pools save the input itself, so they get a copy of one that the graph changes, or that
    PyTorch would make contiguous.
    """
    usage = Usage(graph)
    for node in list(graph.nodes):
        is_ours = isinstance(node.target, FusedOp) or node.target in ROUTES
        if (
            not is_ours
            or isinstance(node.target, FusedConvolution)
            or not getattr(example(node), "requires_grad", False)
        ):
            continue
        x = node.all_input_nodes[0]
        wants_contiguous = isinstance(node.target, FusedGroupNorm) or node.target in (F.group_norm, F.instance_norm)
        is_packed = is_dense(example(x)) and not (
            wants_contiguous and list(order := memory_order(example(x))) != sorted(order)
        )
        if usage.is_written(x, node) or (not is_packed and usage.may_change(x, node)):
            node.replace_input_with(x, insert_on(torch.clone, x, before=node))

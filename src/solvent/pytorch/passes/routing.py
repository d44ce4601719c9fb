"""Sends the calls that no pattern has taken to Solvent, one by one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.pytorch.passes.conversions import is_dense, memory_order
from solvent.pytorch.passes.effects import Usage, example, insert_on
from solvent.pytorch.passes.fused_ops import Convolution, FusedOp, GroupNorm
from solvent.pytorch.routes import CONVOLUTIONS, ROUTES

_BEFORE_INDUCTOR = {*CONVOLUTIONS, F.fold, F.unfold, F.max_pool2d, F.max_pool3d}
"""Inductor gets the rest: it fuses them with their neighbours, which an opaque operator would prevent."""


def arguments_of(node: Node, function: Callable[..., Any] | None = None) -> dict[str, Any]:
    """By the names of `function`, or else of the node's own, with the defaults. Empty if they do not fit."""
    try:
        found = inspect.signature(function or node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return {}
    found.apply_defaults()
    return dict(found.arguments)


def protect_saved_inputs(graph: Graph) -> None:
    """PyTorch's norms and pools save a copy of some inputs, which may therefore change before the backward pass.

    Solvent's save the input itself, so they get a copy of one that the graph changes, or that PyTorch would pack.
    """
    usage = Usage(graph)
    for node in list(graph.nodes):
        is_ours = isinstance(node.target, FusedOp) or node.target in ROUTES
        if not is_ours or isinstance(node.target, Convolution) or not getattr(example(node), "requires_grad", False):
            continue
        x = node.all_input_nodes[0]
        wants_contiguous = isinstance(node.target, GroupNorm) or node.target in (F.group_norm, F.instance_norm)
        is_packed = is_dense(example(x)) and not (
            wants_contiguous and list(order := memory_order(example(x))) != sorted(order)
        )
        if usage.is_written(x, node) or (not is_packed and usage.may_change(x, node)):
            node.replace_input_with(x, insert_on(torch.clone, x, before=node))


def route(graph: Graph, for_inductor: bool) -> None:
    for node in graph.nodes:
        if node.target in (_BEFORE_INDUCTOR if for_inductor else ROUTES):
            node.target = ROUTES[node.target]

"""Activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from solvent.activations.spec import Activation
from solvent.errors import UsageError
from solvent.framework.fusion_patterns import Kind, Trait
from solvent.pytorch.passes.effects import Usage, effects, example
from solvent.pytorch.passes.operators import Before, GraphOperator
from solvent.pytorch.passes.routing import CONVOLUTIONS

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
    layers = (each for each in residual.users if each.target in (*CONVOLUTIONS, F.batch_norm))
    if any(each.args[:1] == (residual,) for each in layers):
        return usage.is_written(residual, after)
    return usage.may_change(residual, after)


READERS = dict.fromkeys(ACTIVATION_PATTERNS, _activation)

"""A factor and an offset for each sample and channel after a group norm, as in a diffusion model's AdaGN."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.framework.dispatch import has_kernels
from solvent.framework.fusion_patterns import Kind
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import Usage, can_move_to, effects, example, merge, shape_of
from solvent.pytorch.passes.operators import Before, GraphOperator, is_supported, unpacking
from solvent.pytorch.passes.patterns.residual import ADDITIONS, MULTIPLICATIONS


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * scale + shift


def _term(x: Node, targets: tuple[object, ...]) -> tuple[Node, Node] | None:
    """x's only user and its other operand, if that call combines x with a number for each sample and channel."""
    user, *others = x.users or [x]
    if others or user.target not in targets or user.kwargs or effects(user).writes or len(user.all_input_nodes) != 2:
        return None
    (term,) = (each for each in user.all_input_nodes if each is not x)
    if not is_supported(term) or (example(user).dtype, example(term).device) != (example(x).dtype, example(x).device):
        return None
    batch, channels, *pixels = shape_of(example(x))
    return (user, term) if shape_of(example(term)) == (batch, channels, *[1] * len(pixels)) else None


def _respell(graph: Graph, for_inductor: bool) -> None:
    for norm in [node for node in graph.nodes if node.target in (F.group_norm, F.instance_norm) and is_supported(node)]:
        if (for_inductor and not has_kernels(example(norm).device)) or not (scaled := _term(norm, MULTIPLICATIONS)):
            continue
        if (shifted := _term(scaled[0], ADDITIONS)) and can_move_to([scaled[0]], shifted[0]):
            merge([scaled[0], shifted[0]], modulate, (norm, scaled[1], shifted[1]))


def _modulation(node: Node, before: Before, usage: Usage) -> GraphOperator:
    x, *terms = node.all_input_nodes[0], *node.args[1:]
    return GraphOperator(Kind.MODULATION, node, x, tuple(terms), unpacking(modulate), layout=pytorchs_layout(node))


SPELLINGS = (_respell,)
READERS = {modulate: _modulation}

"""SiLU written as `x * sigmoid(x)`, as the autoencoders of many diffusion models have it."""

from __future__ import annotations

import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.pytorch.passes.effects import can_move_to, merge
from solvent.pytorch.passes.operators import is_supported, spellings


def _respell(graph: Graph, for_inductor: bool) -> None:
    for node in graph.nodes:
        if node.target not in spellings("mul") or len(node.args) != 2 or node.kwargs:
            continue
        for x, gate in (node.args, node.args[::-1]):
            if not (isinstance(gate, Node) and gate.target in (*spellings("sigmoid"), F.sigmoid)):
                continue
            is_private = gate.args == (x,) and not gate.kwargs and len(gate.users) == 1
            if is_private and is_supported(x) and can_move_to([gate], node):
                merge([gate, node], F.silu, (x,))


SPELLINGS = (_respell,)

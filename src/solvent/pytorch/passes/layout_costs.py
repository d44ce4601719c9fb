"""Chooses the nodes that run in channels last: a minimum cut between what convolutions gain and what copies cost."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.fx import Node

from solvent.core.cost_model import BYTES_PER_SECOND, LAUNCH_SECONDS
from solvent.framework.fusion_patterns import Kind
from solvent.pytorch.passes.effects import bytes_of, example, name_of, shape_of, strides_of, tensor_of
from solvent.pytorch.passes.fused_ops import FusedConvolution, FusedOp
from solvent.pytorch.passes.layout_roles import RESHAPES, Role, has_one_layout, images_of, is_image, sources_of
from solvent.pytorch.passes.layout_views import Views
from solvent.runtime.device import describe
from solvent.runtime.precision import convolution_modes
from solvent.runtime.torch_internals import tree_leaves

_GAIN = 0.7
"""What channels last saves in each direction, in passes over a convolution's input and output. Fitted to ResNet-50."""
_COPY, _FUSED_COPY = 2.5, 1.0
"""Passes over a tensor: for a transposition, and for one that Inductor folds into a neighbouring kernel."""
_FIRST, _LAST = "channels first", "channels last"


def gains_from_channels_last(device: torch.device, dtype: torch.dtype) -> bool:
    """NVIDIA's tensor cores want the channels innermost, and cuDNN transposes for them too."""
    uses_tensor_cores = dtype.itemsize == 2 or (dtype == torch.float32 and convolution_modes()[0])
    return uses_tensor_cores and describe(device).capability >= 80


def _nanoseconds(passes: float, size: int, directions: int) -> int:
    return round(1e9 * directions * (LAUNCH_SECONDS + passes * size / BYTES_PER_SECOND))


def _gain(node: Node) -> int:
    y = example(node)
    if not isinstance(node.target, FusedConvolution) or not gains_from_channels_last(y.device, node.target.dtype):
        return 0
    sizes = [bytes_of(example(each)) for each in (*sources_of(node), node) if not has_one_layout(example(each))]
    return _nanoseconds(_GAIN, sum(sizes), 3 if y.requires_grad else 1) if sizes else 0


def _copy_cost(node: Node, passes: float) -> int:
    """The nanoseconds that converting the value costs; 0 if PyTorch has it in channels last too."""
    first = tree_leaves(example(node))[0]
    if has_one_layout(first) or strides_of(first)[1] == 1:
        return 0
    return _nanoseconds(passes, bytes_of(example(node)), 1 + first.requires_grad)


def _is_norm_in_channels_last(node: Node) -> bool:
    is_norm = isinstance(node.target, FusedOp) and not node.kwargs.keys().isdisjoint((Kind.BATCH_NORM, Kind.GROUP_NORM))
    return is_norm and example(node).requires_grad and len(node.users) == 1 and strides_of(example(node))[1] == 1


def _wants_pytorchs_layout(user: Node, role: Role, value: Node) -> bool:
    """A reshape that mixes channels with other dimensions is a copy in channels last."""
    if role is Role.ANY_STRIDES and name_of(user) in RESHAPES and (x := tensor_of(value)) is not None:
        return shape_of(example(user))[:2] != shape_of(x)[:2]
    return role is Role.STRIDE_SENSITIVE


def in_channels_last(roles: Mapping[Node, Role], views: Views, for_inductor: bool) -> set[Node]:
    gains = {node: gain for node, role in roles.items() if role is Role.PROPAGATES and (gain := _gain(node))}
    if not gains:
        return set()
    # A norm that is in channels last anyway moves with its convolution, as a conversion would keep the two apart.
    norms = (x for node in gains if _is_norm_in_channels_last(x := node.all_input_nodes[0]))
    gains = {x: 1 for x in norms if roles[x] is Role.PROPAGATES} | gains
    import networkx  # PyTorch needs it too, but importing it takes a while

    network = networkx.DiGraph()
    network.add_node(_FIRST)
    network.add_edges_from((node, _LAST, {"capacity": gain}) for node, gain in gains.items())
    for value in filter(is_image, roles):
        ends: set[Hashable] = {value if roles[value] is Role.PROPAGATES else views.origins.get(value, _FIRST)}
        for user in value.users:
            if roles[user] is Role.PROPAGATES and value in images_of(user):
                ends.add(user)
            elif user not in views.on_the_way and _wants_pytorchs_layout(user, roles[user], value):
                ends.add(_FIRST)
        # One copy serves all users, so the cost falls due once if the ends are not all on one side.
        cost = _copy_cost(value, _FUSED_COPY if for_inductor else _COPY)
        if len(ends) == 2:
            _join(network, ends.pop(), ends.pop(), cost)
        elif len(ends) > 2:
            network.add_edge((value, "in"), (value, "out"), capacity=cost)
            network.add_edges_from(edge for end in ends for edge in ((end, (value, "in")), ((value, "out"), end)))
    # The sink's side is the smallest possible, so a tie leaves a node as PyTorch has it.
    _, (_, last) = networkx.minimum_cut(network, _FIRST, _LAST)
    return {node for node in last if isinstance(node, Node)}


def _join(network: Any, a: Hashable, b: Hashable, cost: int) -> None:
    for edge in ((a, b), (b, a)):
        network.add_edge(*edge, capacity=cost + network.get_edge_data(*edge, {}).get("capacity", 0))

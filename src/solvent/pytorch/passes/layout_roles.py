"""What each node of a graph does with the layout of its inputs."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from solvent.framework.fusion_patterns import Kind
from solvent.pytorch.passes.conversions import is_dense
from solvent.pytorch.passes.effects import Usage, effects, example, is_call, name_of, shape_of, tensor_of
from solvent.pytorch.passes.fused_ops import FusedOp
from solvent.pytorch.passes.patterns.sample_norms import FusedLayerNorm
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.torch_internals import CAST_OPERATOR, OpOverload, tree_leaves


class Role(enum.Enum):
    PROPAGATES = enum.auto()
    """The call can run in channels last, and its result is then in channels last."""
    ANY_STRIDES = enum.auto()
    """The call's values are right for any strides, but its result's strides may depend on them."""
    FIXED_RESULT = enum.auto()
    """The call takes any strides, and its result's do not depend on them."""
    STRIDE_SENSITIVE = enum.auto()
    """The call must get PyTorch's strides. So must every call that is not known here."""


CONCATENATION = f"input_{Kind.CONCATENATION}"
_POOLS = {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in (2, 3)}
_PROPAGATING = {*_POOLS, "cat", "concat", "concatenate", "pad", "interpolate", "contiguous", "batch_norm", "prelu"}
_CHANNEL_DROPOUTS = F.dropout1d, F.dropout2d, F.dropout3d
"""Dropouts that draw one number a channel. Plain dropout draws in the order of memory, so its mask would change."""
RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten"}
_ANY_STRIDES = {*RESHAPES, "unflatten", "stack", "matmul", "bmm"}
_FIXED_RESULT = {"linear", "layer_norm", "softmax", "repeat", "size", "numel"}
_FIXED_RESULT |= {"new_empty", "new_zeros", "new_ones", "new_full"}
_SLICES = {"slice", "split", "split_with_sizes", "expand", "alias", "detach", CAST_OPERATOR, "clone", "copy_"}
_PERMUTATIONS = {"permute", "transpose", "t", "unsqueeze", "squeeze", "select", "unbind"}
_ELEMENT_WISE = {"gelu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "mish", "elu", "silu", "softplus"}
"""Activations that not every release of PyTorch tags as pointwise."""


def is_image(node: Node) -> bool:
    """Whether the node gives floating-point tensors that have channels and one to three spatial dimensions."""
    values = tree_leaves(example(node))
    return bool(values) and all(
        isinstance(v, torch.Tensor) and 3 <= v.dim() <= 5 and v.dtype in FLOAT_TYPES for v in values
    )


def has_one_layout(tensor: torch.Tensor) -> bool:
    """With one channel or one pixel, the two layouts are the same in memory."""
    shape = shape_of(tensor)
    return shape[1] == 1 or math.prod(shape[2:]) == 1


def sources_of(node: Node) -> list[Any]:
    """A fused call's input, and the tensors that it concatenates to that."""
    concatenation: Any = node.kwargs.get(CONCATENATION, [()])
    return [*node.args, *concatenation[0]]


def images_of(node: Node) -> list[Node]:
    """The inputs whose layout the call propagates. An input of lower rank, which only broadcasts, does not count."""
    if isinstance(node.target, FusedOp):
        given = [each for each in (*sources_of(node), node.kwargs.get("residual")) if isinstance(each, Node)]
    else:
        given = node.all_input_nodes
    rank = tree_leaves(example(node))[0].dim()
    return [each for each in given if is_image(each) and tree_leaves(example(each))[0].dim() == rank]


def role_of(node: Node) -> Role:
    found, name = effects(node), name_of(node)
    if not is_call(node) or found.is_opaque:
        return Role.STRIDE_SENSITIVE
    if isinstance(node.target, FusedLayerNorm):
        return Role.FIXED_RESULT
    propagating = Role.PROPAGATES if is_image(node) else Role.ANY_STRIDES
    if isinstance(node.target, FusedOp) or (node.target is operator.getitem and tensor_of(node.args[0]) is None):
        return propagating
    if any(each.namespace != "aten" or each is torch.ops.aten.view.dtype for each in found.operators):
        return Role.STRIDE_SENSITIVE
    if "out" in node.kwargs or node.kwargs.get("memory_format", torch.preserve_format) is not torch.preserve_format:
        return Role.STRIDE_SENSITIVE
    is_own = node.op == "call_method" or str(getattr(node.target, "__module__", "")).startswith(("torch", "_operator"))
    if not is_own:
        return Role.STRIDE_SENSITIVE
    if name in _PROPAGATING or node.target in _CHANNEL_DROPOUTS:
        return propagating
    if name in _ANY_STRIDES:
        return Role.ANY_STRIDES
    if name in _FIXED_RESULT:
        return Role.FIXED_RESULT
    others = {each.overloadpacket.__name__ for each in found.operators if not _is_element_wise(each)} - _SLICES
    if not found.operators or found.has(torch.Tag.nondeterministic_seeded) or others - _PERMUTATIONS:
        return Role.STRIDE_SENSITIVE
    return Role.ANY_STRIDES if others else propagating


def _is_element_wise(each: OpOverload) -> bool:
    """Whether the operator is element-wise or a reduction."""
    name = each.overloadpacket.__name__.removesuffix("_")
    return torch.Tag.pointwise in each.tags or torch.Tag.reduction in each.tags or name in _ELEMENT_WISE


def pinned_storages(graph: Graph, usage: Usage) -> set[Hashable]:
    """The storages whose aliasing can be observed, so that no copy may replace any value in them."""
    pinned: set[Hashable] = set(usage.inputs & usage.outputs)
    seen: set[Hashable] = set()
    for result in graph.output_node().all_input_nodes:
        storages, tensor = effects(result).storages, tensor_of(result)
        if storages & seen or tensor is None or not is_dense(tensor):
            pinned |= storages
        seen |= storages
    values: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        for storage in effects(node).writes:
            # An earlier value that is read later must show this write, as must the caller's tensors.
            is_shared = any(user > node for value in values.get(storage, ()) for user in value.users)
            if is_shared or storage in usage.inputs or storage not in effects(node).storages:
                pinned.add(storage)
        for storage in effects(node).storages:
            values.setdefault(storage, []).append(node)
    return pinned

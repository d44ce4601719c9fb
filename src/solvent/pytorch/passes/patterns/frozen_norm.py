"""Turns arithmetic with a factor and an offset for each channel into a frozen batch norm.

Detectors write their frozen norms that way. Any other such arithmetic behind a convolution, as a layer scale, becomes
a norm with a variance of 1.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.tensor_spec import TensorSpec
from solvent.pytorch.passes.effects import (
    Usage,
    can_move_to,
    effects,
    empty_example,
    example,
    insert_call,
    insert_item,
    is_call,
    merge,
    name_of,
    requires_grad,
    shape_of,
    strides_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import is_supported, spellings
from solvent.pytorch.passes.patterns.folded_norm import fold_frozen_norms, is_foldable
from solvent.pytorch.passes.patterns.narrowing import may_narrow, narrow
from solvent.pytorch.passes.patterns.residual import ADDITIONS, DIVISIONS, MULTIPLICATIONS, SUBTRACTIONS
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.pytorch.passes.simplify import CASTS, drop_unused
from solvent.runtime.dtypes import acc_dtype

_OPERATIONS: dict[Any, str] = {
    **dict.fromkeys(ADDITIONS, "add"),
    **dict.fromkeys(SUBTRACTIONS, "sub"),
    **dict.fromkeys(MULTIPLICATIONS, "mul"),
    **dict.fromkeys(DIVISIONS, "truediv"),
    **dict.fromkeys(spellings("rsqrt"), "rsqrt"),
    **dict.fromkeys(spellings("sqrt"), "sqrt"),
}
_COMMUTATIVE, _FACTORS = ("add", "mul"), ("mul", "truediv")
_GAINS = (
    ("mul", "scale", ("rsqrt", ("add", "var", "eps"))),
    ("truediv", "scale", ("sqrt", ("add", "var", "eps"))),
)
"""The formulas of a frozen norm's factor, as nested operations on named operands."""


class _Step(NamedTuple):
    node: Node
    operation: str
    vector: Node


def as_frozen_norm(operations: Sequence[str], dtype: torch.dtype, channels: int, *vectors: Tensor) -> list[Tensor]:
    """Zeros, and the scale and the shift that equal these operations on an image."""
    zeros = vectors[0].new_zeros(channels, dtype=dtype)
    scale, shift = zeros + 1, zeros
    for i, (operation, vector) in enumerate(zip(operations, vectors, strict=True)):
        function = getattr(operator, operation)
        if operation in _FACTORS:
            scale = function(scale, vector.flatten())
        if operation not in _FACTORS or not {*operations[:i]} <= {*_FACTORS}:
            shift = function(shift, vector.flatten())
    return [zeros, scale, shift]


def _respell(graph: Graph, for_inductor: bool) -> None:
    usage, promoted = Usage(graph), dict[Node, torch.dtype]()
    for x in [node for node in graph.nodes if _is_image(node)]:
        for user in list(x.users):
            if (steps := list(_steps(x, user, usage))) and (norm := _norm_of(x, steps, usage, for_inductor)):
                merge([step.node for step in steps], F.batch_norm, (x, *norm))
                if example(last := steps[-1].node).dtype != example(x).dtype:
                    promoted[last] = example(x).dtype
    drop_unused(graph)
    narrow(graph, promoted)
    fold_frozen_norms(graph)


def _is_image(node: Node) -> bool:
    if not is_supported(node) or not 3 <= (x := example(node)).dim() <= 5 or type(x.shape[1]) is not int:
        return False
    return TensorSpec(shape_of(x), strides_of(x), x.dtype).is_packed


def _steps(x: Node, node: Node, usage: Usage) -> Iterator[_Step]:
    """The operations from `node` on that each take the one before, or x, and a number for each channel."""
    image, nodes = example(x), list[Node]()
    while node.target in _OPERATIONS and len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs:
        operation, (first, second) = _OPERATIONS[node.target], node.all_input_nodes
        vector = second if first is x else first
        if first is not x and (operation not in _COMMUTATIVE or effects(node).writes):
            return
        if not _is_vector(vector, image) or not usage.may_copy(node) or (nodes and not can_move_to(nodes, node)):
            return
        yield _Step(node, operation, vector)
        if len(node.users) != 1:
            return
        nodes.append(x := node)
        (node,) = node.users


def _is_vector(node: Node, image: Tensor) -> bool:
    if (vector := tensor_of(node)) is None or not all(type(size) is int for size in vector.shape):
        return False
    shape = (1,) * (image.dim() - vector.dim()) + tuple(vector.shape)
    if len(shape) != image.dim() or {shape[0], *shape[2:]} != {1} or shape[1] not in (1, image.shape[1]):
        return False
    return vector.device == image.device and vector.dtype in (image.dtype, acc_dtype(image.dtype))


def _norm_of(x: Node, steps: list[_Step], usage: Usage, for_inductor: bool) -> tuple[Any, ...] | None:
    """The arguments of `batch_norm` after its input, if the steps are better run as one."""
    image, last, (_, operations, vectors) = example(x), steps[-1].node, zip(*steps, strict=True)
    promotes = example(last).dtype != image.dtype
    if strides_of(example(last)) != strides_of(image) or (promotes and not may_narrow(x, last)):
        return None
    # A norm that is not folded into a convolution saves its input and its vectors for the backward pass.
    saves = requires_grad(last) and not is_foldable(x, last, vectors)
    if operations == ("mul", "add") and not saves and (found := _running_statistics(image, steps, usage)):
        return found
    if x.target not in CONVOLUTIONS or len(x.users) != 1 or {*operations}.isdisjoint(_FACTORS):
        return None
    # A small branch, as a layer scale makes it, would be lost in a residual sum that is not promoted.
    if promotes and {*operations} <= {*_FACTORS}:
        return None
    # PyTorch saves as much only for a vector's gradient, or in the promoted type. Inductor fuses that arithmetic well.
    trains = requires_grad(last) and any(map(requires_grad, vectors))
    if saves and (for_inductor or not (trains or promotes)):
        return None
    spec = TensorSpec.dense(image.shape[1:2], acc_dtype(image.dtype))
    call = insert_call(as_frozen_norm, (operations, spec.dtype, spec.numel, *vectors), (), before=last)
    zeros, scale, shift = (insert_item(call, empty_example(image, spec, each)) for each in (False, trains, trains))
    return zeros, zeros, scale, shift, False, 0.0, 1.0


def _running_statistics(image: Tensor, steps: list[_Step], usage: Usage) -> tuple[Any, ...] | None:
    """The norm's own arguments, if the factor and the offset are computed by its formula."""
    for gain in _GAINS:
        formula = ("sub", "shift", ("mul", "mean", gain))
        for of_factor in _bindings(gain, steps[0].vector, {}, usage):
            for found in _bindings(formula, steps[1].vector, of_factor, usage):
                vectors = [found[name] for name in ("mean", "var", "scale", "shift")]
                kinds = {(str(v.shape), v.dtype, v.device) for v in map(example, vectors)}
                dtype = example(vectors[0]).dtype
                if kinds != {(str(image.shape[1:2]), dtype, image.device)}:
                    return None
                if requires_grad(steps[-1].node) and any(map(requires_grad, vectors)):  # combined under `no_grad`
                    return None
                # Pretrained detectors have an eps of 0, which PyTorch 2.11 refuses in `batch_norm`.
                eps = max(float(found["eps"]), sys.float_info.min)
                return (*vectors, False, 0.0, eps) if dtype in (image.dtype, acc_dtype(image.dtype)) else None
    return None


def _bindings(formula: Any, value: Any, known: dict[str, Any], usage: Usage) -> Iterator[dict[str, Any]]:
    """Each way in which the value is this formula: what its names stand for, in addition to the `known` ones."""
    if formula == "eps":
        if type(value) in (int, float) and value >= 0 and known.get(formula, value) == value:
            yield known | {formula: value}
        return
    while tensor_of(value) is not None and not usage.is_written(value) and _keeps_elements(value):
        value = value.args[0]
    if tensor_of(value) is None or usage.is_written(value):
        return
    if isinstance(formula, str):
        if known.get(formula, value) is value:
            yield known | {formula: value}
    elif _OPERATIONS.get(value.target) == formula[0] and len(value.args) == len(formula) - 1 and not value.kwargs:
        for first, *others in (value.args, value.args[::-1])[: 1 + (formula[0] in _COMMUTATIVE)]:
            for found in _bindings(formula[1], first, known, usage):
                yield from _bindings(formula[2], others[0], found, usage) if others else (found,)


def _keeps_elements(node: Node) -> bool:
    """Whether the call only reshapes or casts a vector."""
    source = tensor_of(node.args[0]) if is_call(node) and node.args else None
    if source is None or not (source.is_floating_point() and example(node).is_floating_point()):
        return False
    name, sizes = name_of(node), [[size for size in shape_of(each) if size != 1] for each in (source, example(node))]
    is_view = name in ("reshape", "view", "unsqueeze", "getitem") and all(op.is_view for op in effects(node).operators)
    return (is_view or (node.op == "call_method" and name in CASTS)) and sizes[0] == sizes[1] and len(sizes[0]) <= 1


SPELLINGS = (_respell,)

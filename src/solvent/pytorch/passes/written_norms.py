"""Finds layer and RMS norms over each pixel's channels that a model writes as arithmetic, or between permutations.

The search starts at the call that standardises: a norm of `torch.nn.functional`, or a product or quotient of
the data and its deviation. It goes back from there to the image, and then on through the weight and the bias.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from solvent.pytorch.passes.effects import (
    arguments_of,
    effects,
    example,
    function_of,
    reads,
    shape_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import is_supported, spellings
from solvent.pytorch.passes.simplify import is_cast

_ADD, _SUBTRACT = spellings("add"), spellings("sub", "subtract")
_MULTIPLY, _DIVIDE = spellings("mul", "multiply"), spellings("truediv", "div", "divide", "true_divide")
_POWER, _MEAN, _VARIANCE = spellings("pow"), spellings("mean"), spellings("var")
_EXPONENTS = {each: p for name, p in {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.items() for each in spellings(name)}
_PERMUTATIONS = spellings("permute", "movedim", "moveaxis", "transpose", "swapaxes", "swapdims")


class WrittenNorm(NamedTuple):
    """last = standardised(x) * factor * weight + bias, along `dim`."""

    x: Node
    dim: int
    eps: float
    rms: bool
    nodes: tuple[Node, ...]
    """The calls that the norm replaces, with the result last."""
    clamped: bool = False
    factor: float = 1.0
    weight: Node | None = None
    bias: Node | None = None


def written_norm(node: Node) -> WrittenNorm | None:
    """The norm over an image's channels that `node` standardises, if one call could take the place of its result."""
    if not is_supported(node) or not 3 <= example(node).dim() <= 5 or not (norm := _standardizing(node)):
        return None
    if shape_of(example(node))[norm.dim] == 1:
        return None
    source = _uncast(norm.x)
    order = None if norm.dim == 1 else _order(source)
    norm = norm._replace(x=source if order is None else _uncast(source.all_input_nodes[0]))
    while longer := _extended(norm):
        norm = longer
    if order:  # the result must come back, with the channels where they were
        undone = _order(user) if (user := _only_user(norm)) else None
        if not (user and undone) or order[norm.dim] != 1 or [order[dim] for dim in undone] != sorted(order):
            return None
        norm = norm._replace(dim=1, nodes=(*norm.nodes, user))
        while longer := _extended(norm):
            norm = longer
    if norm.dim != 1 or not is_supported(norm.x):
        return None
    norm = norm._replace(nodes=tuple(sorted({*_calls_behind(node, norm), *norm.nodes})))
    return norm if _is_private(norm, source) else None


def _operands(node: Any, targets: tuple[Any, ...]) -> tuple[Any, Any] | None:
    is_so = isinstance(node, Node) and node.target in targets and len(node.args) == 2 and not node.kwargs
    return (node.args[0], node.args[1]) if is_so else None


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) else None


def _holds(wide: Node, narrow: Node) -> bool:
    """Whether the first value's type holds every number of the second's."""
    return torch.promote_types(example(wide).dtype, example(narrow).dtype) is example(wide).dtype


def _uncast(node: Any) -> Any:
    """The value before any casts that widen it."""
    while is_cast(node) and _holds(node, node.args[0]):
        node = node.args[0]
    return node


def _order(node: Node) -> list[int] | None:
    """For a permutation, the dimension of its input that each of its result's is."""
    if node.target not in _PERMUTATIONS or node.all_input_nodes != [*node.args[:1]]:
        return None
    probe = torch.empty(tuple(range(example(node).dim())), device="meta")
    return list(function_of(node)(probe, *node.args[1:], **node.kwargs).shape)


def _power(node: Any) -> tuple[Any, float | None]:
    """A power's base and exponent. The exponent is None if the value is no power."""
    if isinstance(node, Node) and node.target in _EXPONENTS and len(node.args) == 1 and not node.kwargs:
        return node.args[0], _EXPONENTS[node.target]
    if (factors := _operands(node, _MULTIPLY)) and _uncast(factors[0]) is _uncast(factors[1]):
        return factors[0], 2
    base, exponent = _operands(node, _POWER) or (node, None)
    return base, exponent if isinstance(exponent, int | float) else None


def _reduced(node: Any, targets: tuple[Any, ...]) -> tuple[Node, int] | None:
    """The input and the dimension of a mean, or of a variance without Bessel's correction, that keeps its dimension."""
    if not isinstance(node, Node) or node.target not in targets:
        return None
    if targets is _MEAN:
        given = arguments_of(node, lambda input, dim, keepdim=False: None)
    else:
        given = arguments_of(node, lambda input, dim, unbiased=True, keepdim=False, *, correction=None: None)
        if given and given["unbiased"] is not False and given["correction"] != 0:
            return None
    if given.get("keepdim") is not True:
        return None
    dim, *others = given["dim"] if isinstance(given["dim"], list | tuple) and given["dim"] else [given["dim"]]
    return (_uncast(given["input"]), dim % example(node).dim()) if type(dim) is int and not others else None


def _uncentred(node: Node, dim: int) -> tuple[Node, bool]:
    """x and True for x - mean(x), and otherwise the value itself and False."""
    x, mean = _operands(node, _SUBTRACT) or (node, None)
    return (_uncast(x), True) if _reduced(mean, _MEAN) == (_uncast(x), dim) else (node, False)


def _standardizing(node: Node) -> WrittenNorm | None:
    if node.target is F.normalize:
        given = arguments_of(node)
        if given["p"] != 2 or given["out"] is not None or type(given["dim"]) is not int:
            return None
        dim, eps = given["dim"] % example(node).dim(), _number(given["eps"])
        root = math.sqrt(shape_of(example(node))[dim])
        return WrittenNorm(given["input"], dim, eps / root, True, (node,), True, 1 / root) if eps else None
    if node.target in (F.layer_norm, torch.rms_norm):  # Dynamo traces through `F.rms_norm`
        is_rms = node.target is torch.rms_norm
        given = arguments_of(node, F.rms_norm if is_rms else F.layer_norm)
        x, shape = given["input"], given["normalized_shape"]
        default = torch.finfo(torch.promote_types(example(x).dtype, torch.float32)).eps
        eps = default if given["eps"] is None else _number(given["eps"])
        if eps is None or not isinstance(shape, list | tuple) or len(shape) != 1:
            return None
        terms = {"weight": given["weight"], "bias": given.get("bias")}
        return WrittenNorm(x, example(x).dim() - 1, eps, is_rms, (node,), **terms)
    if operands := _operands(node, _DIVIDE):
        return _by_deviation(node, *operands, 0.5)
    if operands := _operands(node, _MULTIPLY):
        return _by_deviation(node, *operands, -0.5) or _by_deviation(node, operands[1], operands[0], -0.5)
    return None


def _by_deviation(node: Node, data: Any, root: Any, exponent: float) -> WrittenNorm | None:
    """The norm that combines the data with `root`, if that is (variance + eps) to the power of `exponent`."""
    if tensor_of(data := _uncast(data)) is None:
        return None
    total, found = _power(root.args[0] if is_cast(root) and _holds(root, data) else root)
    if found != exponent or not (terms := _operands(total, _ADD)):
        return None
    variance, eps = terms if tensor_of(terms[0]) is not None else terms[::-1]
    if not (reduced := _reduced(variance, _MEAN) or _reduced(variance, _VARIANCE)) or (eps := _number(eps)) is None:
        return None
    source, dim = reduced
    x, is_centred = _uncentred(data, dim)
    if variance.target in _MEAN:
        base, found = _power(source)
        is_of_data = found == 2 and _uncentred(_uncast(base), dim) == (x, is_centred)
    else:
        is_of_data = source is x and is_centred
    return WrittenNorm(x, dim, eps, not is_centred, (node,)) if is_of_data else None


def _only_user(norm: WrittenNorm) -> Node | None:
    users = list(norm.nodes[-1].users)
    return users[0] if len(users) == 1 and is_supported(users[0]) and _holds(users[0], norm.x) else None


def _is_by_channel(value: Any, norm: WrittenNorm) -> bool:
    """Whether the value is a tensor with one number for each channel, which broadcasts along the other dimensions."""
    result = example(norm.nodes[-1])
    if value in norm.nodes or not is_supported(value) or example(value).device != result.device:
        return False
    shape: tuple[int, ...] = (1,) * (result.dim() - example(value).dim()) + shape_of(example(value))
    return shape == tuple(size if dim == norm.dim else 1 for dim, size in enumerate(shape_of(result)))


def _extended(norm: WrittenNorm) -> WrittenNorm | None:
    """The norm with its next call, if that is a cast, a factor or an offset."""
    if not (user := _only_user(norm)):
        return None
    last, longer = norm.nodes[-1], norm._replace(nodes=(*norm.nodes, user))
    if is_cast(user):
        return longer if user.args[0] is last else None
    if not (operands := _operands(user, _MULTIPLY + _ADD)):
        return None
    other = operands[operands[0] is last]
    if user.target in _ADD and _number(other) == 0:
        return longer
    if norm.bias:
        return None
    if user.target in _ADD:
        return longer._replace(bias=other) if _is_by_channel(other, norm) else None
    if (factor := _number(other)) is not None:
        return longer._replace(factor=norm.factor * factor)
    return longer._replace(weight=other) if not norm.weight and _is_by_channel(other, norm) else None


def _calls_behind(node: Node, norm: WrittenNorm) -> set[Node]:
    """The node, and the calls by which it comes from the norm's input."""
    if node in (norm.x, norm.weight, norm.bias) or tensor_of(node) is None:
        return set()
    inputs = node.all_input_nodes[:1] if is_cast(node) else node.all_input_nodes
    return {node}.union(*(_calls_behind(each, norm) for each in inputs))


def _is_private(norm: WrittenNorm, source: Node) -> bool:
    """Whether nothing else uses the inner values, and nothing changes the norm's inputs on the way to its result."""
    *earlier, between = nodes = norm.nodes
    if any(not set(nodes).issuperset(each.users) for each in earlier if _uncast(each) not in (norm.x, source)):
        return False
    read = frozenset().union(*map(reads, nodes))
    while between is not nodes[0]:
        between = between.prev
        if effects(between).is_opaque or effects(between).writes & read:
            return False
    return True

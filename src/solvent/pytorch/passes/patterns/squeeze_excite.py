"""Squeeze-and-excite: an image whose only uses are its mean over the pixels, and a product with a gate.

The two become calls of `_squeeze` and `_excite` in a row, so that the table can fuse each with its neighbours. A list
carries the mean to the layers that make the gate, which stay as they are.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.tensor_spec import Shape
from solvent.errors import UsageError
from solvent.framework.dispatch import kernels_lead
from solvent.framework.fusion_patterns import Kind, Match
from solvent.ops.batch_norm.arguments import number
from solvent.ops.batch_norm.statistics import batch_statistics
from solvent.ops.conv.fused.activation import fuse
from solvent.ops.conv.fused.statistics_alone import measured_convolution
from solvent.ops.squeeze_excite.autograd import Norm, Squeezed, squeeze
from solvent.pytorch.batch_norms import cumulative_batch_norm, momentum_of
from solvent.pytorch.passes.conversions import Layout, channels_last_order, memory_order, pytorchs_layout
from solvent.pytorch.passes.effects import (
    Effects,
    Usage,
    arguments_of,
    effects,
    example,
    insert_on,
    is_call,
    merge,
    name_of,
    set_effects,
    tensor_of,
)
from solvent.pytorch.passes.fused_ops import Arguments, FusedConvolution, FusedOp, with_height
from solvent.pytorch.passes.operators import Before, GraphOperator, is_supported, unpacking
from solvent.pytorch.passes.patterns.activation import ACTIVATION_PATTERNS
from solvent.pytorch.passes.routing import CONVOLUTIONS
from solvent.runtime.dtypes import acc_dtype

_PRODUCTS = operator.mul, torch.mul, torch.multiply, "mul", "multiply"
_RESHAPES = torch.flatten, torch.reshape, "flatten", "reshape", "view"
_ADAPTIVE_POOLS = F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d
_POOLS = F.avg_pool1d, F.avg_pool2d, F.avg_pool3d


def _squeeze(x: Tensor, found: list[Any]) -> Tensor:
    found.append(x.mean(tuple(range(2, x.dim())), keepdim=True))
    return x


def _pooled(found: list[Any], order: Shape) -> Tensor:
    """The mean, with the dimensions and the strides that PyTorch gives it."""
    pooled = found[0].pooled if isinstance(found[0], Squeezed) else found[0]
    if pooled.dim() != len(order):
        pooled = pooled.view(*pooled.shape[:2], *[1] * (len(order) - 2))
    return Layout(order, True)(pooled)


def _excite(x: Tensor, gate: Tensor, found: list[Any]) -> Tensor:
    return found[0].excite(x, gate, None, None) if isinstance(found[0], Squeezed) else x * gate


def _keeps_the_mean(node: Node, source: Node) -> bool:
    """Whether the call reshapes or averages the source's pixels, so that each image's mean stays what it was."""
    x, y = example(source), tensor_of(node)
    if y is None or node.args[:1] != (source,) or (str(y.shape[:2]), y.dtype) != (str(x.shape[:2]), x.dtype):
        return False
    if node.target in (torch.mean, "mean"):
        dims = arguments_of(node, lambda input, dim=None, keepdim=False, keepdims=False: None).get("dim")
        dims = dims if isinstance(dims, list | tuple) else [dims]
        return bool(dims) and all(type(dim) is int and dim % x.dim() >= 2 for dim in dims)
    if node.target in _POOLS and (given := arguments_of(node, lambda input, kernel_size, stride=None: None)):
        sizes = given["kernel_size"]
        sizes = sizes if isinstance(sizes, list | tuple) else example(sizes)
        sizes = sizes if isinstance(sizes, list | tuple) else [sizes] * (_POOLS.index(node.target) + 1)
        return [str(example(size)) for size in sizes] == list(map(str, x.shape[2:]))
    return node.target in _RESHAPES or (node.target in _ADAPTIVE_POOLS and _has_one_pixel(y))


def _has_one_pixel(tensor: Tensor) -> bool:
    return all(str(size) == "1" for size in tensor.shape[2:])


def _pooling(node: Node, x: Node) -> list[Node]:
    """The calls from `node` on that make x's mean over each image, or none."""
    calls: list[Node] = []
    while _keeps_the_mean(node, calls[-1] if calls else x):
        calls.append(node)
        if _has_one_pixel(example(node)):
            return calls
        if len(node.users) != 1:
            break
        (node,) = node.users
    return []


def _gate(product: Node, x: Node) -> list[Node]:
    """The factor of x with a number for each sample and channel, and then any call that only expands it. Or none."""
    if len(product.args) != 2 or product.kwargs or len(product.all_input_nodes) != 2:
        return []
    calls = [each for each in product.all_input_nodes if each is not x]
    if calls[0].target in ("expand", "expand_as") and len(calls[0].users) == 1:
        calls.insert(0, calls[0].all_input_nodes[0])
    gate, image = tensor_of(calls[0]), example(x)
    if gate is None or not _has_one_pixel(gate) or (image.requires_grad and not gate.requires_grad):
        return []
    alike = {(str(each.shape[:2]), each.dim(), each.dtype, each.device) for each in (gate, image, example(product))}
    return calls if len(alike) == 1 and str(example(product).shape) == str(image.shape) else []


def _depends_on(node: Node, source: Node) -> bool:
    reached, each = {source}, source
    while each < node:
        each = each.next
        if reached.intersection(each.all_input_nodes):
            reached.add(each)
    return node in reached


def _norm_input(x: Node) -> Node | None:
    """The input of the batch norm in training whose result only x uses, with or without an activation."""
    if is_call(x) and x.target in ACTIVATION_PATTERNS and len(x.all_input_nodes[0].users) == 1:
        x = x.all_input_nodes[0]
    is_norm = x.target in (F.batch_norm, cumulative_batch_norm) and arguments_of(x)["training"]
    return x.all_input_nodes[0] if is_norm else None


def _has_usual_layout(image: Tensor) -> bool:
    order, rank = memory_order(image), image.dim()
    return order == tuple(range(rank)) or (rank > 3 and order == channels_last_order(rank))


def _is_worth_it(x: Node, product: Node, for_inductor: bool) -> bool:
    """Without a norm, Inductor makes as few passes. Without gradients, a convolution can apply the gate as it loads."""
    if not is_supported(x) or _has_one_pixel(example(x)) or not kernels_lead(example(x).device):
        return False
    is_prologue = not example(product).requires_grad and all(user.target in CONVOLUTIONS for user in product.users)
    return _norm_input(x) is not None or not (for_inductor or is_prologue)


def _respell(graph: Graph, for_inductor: bool) -> None:
    usage = Usage(graph)
    for product in [node for node in graph.nodes if is_call(node) and node.target in _PRODUCTS]:
        for x in product.all_input_nodes:
            if tensor_of(x) is None or not (gate := _gate(product, x)) or not _is_worth_it(x, product, for_inductor):
                continue
            others = [user for user in x.users if user not in (product, *gate[1:]) and name_of(user) != "size"]
            if len(others) != 1 or not (pooling := _pooling(others[0], x)) or not _depends_on(gate[0], pooling[-1]):
                continue
            # An unused product would be dropped, and with it the call that gives the mean.
            if _depends_on(graph.output_node(), product) and _can_run_apart(x, product, usage):
                _rewrite(x, pooling, gate, product)
                usage = Usage(graph)
                break


def _can_run_apart(x: Node, product: Node, usage: Usage) -> bool:
    """Whether the two calls may both read x, or the norm's tensors in its place, and in the same modes."""
    between = x
    while between is not product:
        between = between.next
        if effects(between).is_opaque:
            return False
    read = [x]
    if source := _norm_input(x):
        if not _has_usual_layout(example(source)):  # a fake result would then not have the real one's strides
            return False
        norm = x if x.all_input_nodes[0] is source else x.all_input_nodes[0]
        read += [source, *(each for name in ("weight", "bias") if (each := arguments_of(norm)[name]))]
    return not any(usage.is_written(each, x) for each in read)


def _rewrite(x: Node, pooling: list[Node], gate: list[Node], product: Node) -> None:
    graph, following = x.graph, x.next
    while following.op == "placeholder":
        following = following.next
    with graph.inserting_before(following):
        found = graph.call_function(list)
    set_effects(found, Effects())
    squeezed = insert_on(_squeeze, x, before=following)
    x.replace_all_uses_with(squeezed, lambda user: user is not squeezed)
    squeezed.args = x, found
    squeezed.meta["nn_module_stack"] = pooling[0].meta.get("nn_module_stack", {})
    merge(pooling, _pooled, (found, pytorchs_layout(pooling[-1]).order))
    set_effects(squeezed, replace(effects(squeezed), operators=effects(pooling[-1]).operators))
    set_effects(pooling[-1], Effects(effects(pooling[-1]).storages))
    merge([*gate[1:], product], _excite, (squeezed, gate[0], found))


def _read_squeeze(node: Node, before: Before, usage: Usage) -> GraphOperator:
    x, found = node.all_input_nodes
    return GraphOperator(Kind.SQUEEZE, node, x, found, _squeeze, name="mean")


def _read_excite(node: Node, before: Before, usage: Usage) -> GraphOperator:
    x, *argument = node.all_input_nodes
    layout = pytorchs_layout(node)
    return GraphOperator(Kind.EXCITE, node, x, tuple(argument), unpacking(_excite), name="mul", layout=layout)


def _checked(batch_norm: Arguments, dtype: torch.dtype) -> tuple[float, float]:
    """The norm's eps and momentum. A refusal must come here, before running statistics have changed."""
    *vectors, _, momentum, eps = batch_norm
    if any(each.dim() != 1 or each.dtype not in (dtype, acc_dtype(dtype)) for each in vectors if each is not None):
        raise UsageError(f"a norm before squeeze-and-excite takes vectors of {dtype} or {acc_dtype(dtype)}")
    return number(eps, "eps"), number(momentum_of(momentum), "momentum")


def _statistics(x: Tensor, batch_norm: Arguments, eps: float, momentum: float) -> Sequence[Tensor]:
    image = with_height(x) if x.dim() == 3 else x  # the norms know channels last only from two axes on
    return batch_statistics(image, batch_norm[0], batch_norm[1], momentum, eps)


def _squeezed(x: Tensor, found: list[Any], norm: Norm) -> Tensor:
    found.append(squeezed := squeeze(x, norm))
    return squeezed.alias


class FusedSqueeze(FusedOp):
    def _fused(
        self, x: Tensor, squeeze: list[Any], batch_norm: Arguments | None = None, activation: str | None = None
    ) -> Tensor:
        if batch_norm is None:
            return _squeezed(x, squeeze, Norm())
        eps, momentum = _checked(batch_norm, x.dtype)
        mean, invstd = _statistics(x, batch_norm, eps, momentum)
        return _squeezed(x, squeeze, Norm(mean, invstd, batch_norm[2], batch_norm[3], activation, eps))


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvolutionSqueeze(FusedConvolution):
    @classmethod
    def fields_for(cls, match: Match[GraphOperator], usage: Usage) -> dict[str, Any]:
        """The convolution is an autograd node of its own, which takes no shortcut's gradient."""
        return super().fields_for(match, usage) | {"trains_norm": False}

    def _fused(
        self,
        x: Tensor,
        convolution: Arguments,
        batch_norm: Arguments,
        squeeze: list[Any],
        activation: str | None = None,
    ) -> Tensor:
        (weight, bias, *layer), (eps, momentum) = convolution, _checked(batch_norm, self.dtype)
        if not (found := measured_convolution(x, convolution, batch_norm[:2], eps, momentum, self.channels_last)):
            z = fuse((x, weight, bias, None), tuple(layer), None, channels_last=self.channels_last)
            found = z, *_statistics(z, batch_norm, eps, momentum)
        z, mean, invstd = found
        return _squeezed(z, squeeze, Norm(mean, invstd, batch_norm[2], batch_norm[3], activation, eps))


class FusedExcite(FusedOp):
    def _fused(
        self, x: Tensor, excite: Arguments, residual: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        gate, (found,) = excite
        if not isinstance(found, Squeezed):
            raise UsageError("the mean was left to PyTorch")
        return found.excite(x, gate, residual, activation)


SPELLINGS = (_respell,)
READERS = {_squeeze: _read_squeeze, _excite: _read_excite}
CALLS = {
    (Kind.SQUEEZE,): FusedSqueeze,
    (Kind.BATCH_NORM, Kind.SQUEEZE): FusedSqueeze,
    (Kind.CONVOLUTION, Kind.BATCH_NORM, Kind.SQUEEZE): ConvolutionSqueeze,
    (Kind.EXCITE,): FusedExcite,
}

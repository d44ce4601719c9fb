"""Small layers on pooled images in training: 1x1 convolutions of one pixel, and linear layers after a pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.errors import UsageError
from solvent.framework.dispatch import kernels_lead
from solvent.framework.fusion_patterns import Kind
from solvent.ops.small_linear import autograd
from solvent.pytorch.passes.conversions import pytorchs_layout
from solvent.pytorch.passes.effects import Usage, arguments_of, example, merge, name_of, shape_of, tensor_of
from solvent.pytorch.passes.fused_ops import Arguments, FusedOp
from solvent.pytorch.passes.operators import Before, GraphOperator, is_supported, unpacking
from solvent.pytorch.passes.routing import CONVOLUTIONS, ROUTES, convolution_layer

_MAX_SAMPLES, _MAX_WEIGHTS, _MAX_PRODUCTS = 256, 2**19, 2**25
"""Beyond these sizes, the larger tiles of cuBLAS gain more than its launches cost."""
_LAYERS: dict[int, Callable[..., Tensor]] = {2: F.linear, 3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_POOLINGS = "mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "_pooled"


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer: Callable[..., Tensor] = ROUTES.get(_LAYERS[x.dim()]) or _LAYERS[x.dim()]
    return layer(x, weight, bias)


def _is_pooled(node: Node) -> bool:
    """Whether the value comes from an image's mean, by way of calls that have no other computed input."""
    while name_of(node) not in _POOLINGS:
        inputs = [each for each in node.all_input_nodes if tensor_of(each) is not None and each.op != "placeholder"]
        if len(inputs) != 1:
            return False
        (node,) = inputs
    return True


def _operands(node: Node) -> tuple[Any, ...] | None:
    """The input, weight and bias of a call that multiplies one row for each sample by a matrix."""
    if node.target is F.linear:
        operands = (*arguments_of(node, lambda input, weight, bias=None: None).values(),)
        if not operands or (operands[2] is not None and shape_of(example(operands[2])) != shape_of(example(node))[1:]):
            return None
        return operands if example(operands[0]).dim() == 2 and _is_pooled(operands[0]) else None
    rank, transposed = CONVOLUTIONS[node.target]
    x, weight, bias, _, padding, *_, groups = convolution_layer(transposed)(*node.args, **node.kwargs)
    paddings = padding if isinstance(padding, list | tuple) else [padding]
    is_plain = not transposed and groups == 1 and all(each in (0, "same", "valid") for each in paddings)
    return (x, weight, bias) if is_plain and example(x).dim() == rank + 2 else None


def _is_worth_it(x: Tensor, weight: Tensor, y: Tensor) -> bool:
    """Without gradients, the plain layer takes few launches too."""
    is_matrix = x.dim() == weight.dim() and all(str(size) == "1" for size in (*x.shape[2:], *weight.shape[2:]))
    samples, weights = shape_of(x)[0], math.prod(shape_of(weight))
    is_small = samples <= _MAX_SAMPLES and 0 < weights <= _MAX_WEIGHTS and samples * weights <= _MAX_PRODUCTS
    trains = y.requires_grad and weight.requires_grad and x.dtype == y.dtype and x.dtype.itemsize == 2
    return is_matrix and is_small and trains and weight.dtype in (x.dtype, torch.float32) and kernels_lead(x.device)


def _respell(graph: Graph, for_inductor: bool) -> None:
    for node in graph.nodes:
        is_layer = (node.target is F.linear or node.target in CONVOLUTIONS) and is_supported(node)
        if is_layer and (operands := _operands(node)) and _is_worth_it(*map(example, (*operands[:2], node))):
            merge([node], _layer, operands)


def _read(node: Node, before: Before, usage: Usage) -> GraphOperator:
    x, name, layout = node.all_input_nodes[0], _LAYERS[example(node).dim()].__name__, pytorchs_layout(node)
    return GraphOperator(Kind.SMALL_LINEAR, node, x, node.args[1:], unpacking(_layer), name=name, layout=layout)


class FusedSmallLinear(FusedOp):
    def _fused(self, x: Tensor, small_linear: Arguments, activation: str | None = None) -> Tensor:
        if x.shape[0] > _MAX_SAMPLES:
            raise UsageError(f"a small linear layer has at most {_MAX_SAMPLES} samples")
        return autograd.small_linear(x, small_linear[0], small_linear[1], activation)


SPELLINGS = (_respell,)
READERS = {_layer: _read}
CALLS = {(Kind.SMALL_LINEAR,): FusedSmallLinear}

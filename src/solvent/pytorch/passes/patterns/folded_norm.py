"""Folds a frozen batch norm into the convolution before it, where gradients pass through the two.

The norm then costs no pass over the images in either direction, and its input need not be saved. Without gradients it
stays a norm, which the epilogue applies without touching the weights. It also stays one in fp16, whose range need not
hold the scaled weights or their gradients.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.tensor_spec import TensorSpec
from solvent.ops.weights.problem import vector_shape
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    can_move_to,
    empty_example,
    example,
    insert_call,
    insert_item,
    merge,
    requires_grad,
)
from solvent.pytorch.passes.operators import is_supported
from solvent.pytorch.passes.routing import CONVOLUTIONS, convolution_layer
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.torch_internals import foreach_add, foreach_addcmul, foreach_mul, foreach_rsqrt


def gains_and_offsets(eps: float, rank: int, dtype: torch.dtype, *vectors: Tensor) -> list[Tensor]:
    """Each norm's gain for weights of this rank and type, and its offset, from its mean, var, scale and shift."""
    means, variances, scales, shifts = ([each.to(acc_dtype(dtype)) for each in vectors[i::4]] for i in range(4))
    gains = foreach_mul(foreach_rsqrt(foreach_add(variances, eps)), scales)
    offsets = foreach_addcmul(shifts, means, gains, -1)
    pairs = ((gain.view(-1, *[1] * (rank - 1)), offset.to(dtype)) for gain, offset in zip(gains, offsets, strict=True))
    return [each for pair in pairs for each in pair]


def scale_filters(weight: Tensor, gain: Tensor) -> Tensor:
    return (weight * gain).to(weight.dtype)


def scale_bias(bias: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    return torch.addcmul(offset, bias, gain.flatten()).to(bias.dtype)


def fold_frozen_norms(graph: Graph) -> None:
    """Norms whose vectors are inputs of the graph share one call of `gains_and_offsets`."""
    usage, calls = Usage(graph), dict[Hashable, Node]()
    for node in sorted(graph.find_nodes(op="call_function", target=F.batch_norm)):
        layer, *vectors, training, _, eps = arguments_of(node).values()
        if training is not False or type(eps) is not float or None in vectors or not is_foldable(layer, node, vectors):
            continue
        x, weight, bias, stride, padding, dilation, *_, groups = convolution_layer(False)(*layer.args, **layer.kwargs)
        w = example(weight)
        is_given = all(each.op == "placeholder" and not usage.is_written(each) for each in vectors)
        key = eps, w.dim(), w.dtype, w.device, is_given or node
        if key not in calls:
            calls[key] = insert_call(gains_and_offsets, key[:3], (), before=node)
        calls[key].args += tuple(vectors)
        specs = TensorSpec.dense(vector_shape(w.shape), acc_dtype(w.dtype)), TensorSpec.dense(w.shape[:1], w.dtype)
        gain, offset = (insert_item(calls[key], empty_example(w, spec)) for spec in specs)
        weight = insert_call(scale_filters, (weight, gain), w, before=node)
        bias = offset if bias is None else insert_call(scale_bias, (bias, gain, offset), example(bias), before=node)
        node.meta["nn_module_stack"] = layer.meta.get("nn_module_stack", {})
        merge([layer, node], layer.target, (x, weight, bias, stride, padding, dilation, groups))


def is_foldable(layer: Node, norm: Node, vectors: Sequence[Node]) -> bool:
    if layer.target not in CONVOLUTIONS or len(layer.users) != 1 or not requires_grad(norm) or not is_supported(layer):
        return False
    (rank, transposed), y = CONVOLUTIONS[layer.target], example(layer)
    is_plain = not transposed and y.dim() == rank + 2 and type(y.shape[1]) is int and y.dtype != torch.float16
    return is_plain and not any(map(requires_grad, vectors)) and can_move_to([layer], norm)

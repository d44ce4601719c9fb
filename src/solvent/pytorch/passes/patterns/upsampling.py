"""Nearest upsampling, folded into the convolution after it.

Taps that read copies of one pixel are summed, which leaves a transposed convolution on the small image. For a factor
of 2 and a 3x3 filter, that has 4 products a result in place of 9.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent.core.cost_model import BYTES_PER_SECOND
from solvent.core.db import shipped
from solvent.core.tensor_spec import Shape
from solvent.framework.autocast import autocast_type
from solvent.framework.fusion_patterns import Kind, Match
from solvent.ops.conv.arguments import Geometry, geometry
from solvent.ops.resample.functional import repeats_of
from solvent.ops.tap_sum.functional import sum_taps
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    can_move_to,
    concrete,
    example,
    merge,
    shape_of,
    tensor_of,
)
from solvent.pytorch.passes.operators import Before, GraphOperator, Prologue, is_supported, unpacking
from solvent.pytorch.passes.routing import interpolation_of
from solvent.runtime.device import describe
from solvent.runtime.indexing import power_of_two_above
from solvent.runtime.precision import convolution_modes
from solvent.runtime.torch_internals import captured_value, no_fake_mode

_FLOPS_PER_SECOND = 6e14
_MIN_CHANNELS = 16
"""With fewer input channels, the plain layer has kernels for few channels, which the transposed one lacks."""


def _interpolate(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    """An upsampling's argument is what follows the input in a call of `interpolate`."""
    x, *arguments = arguments_of(node).values()
    if before or not is_supported(x):
        return None
    return GraphOperator(Kind.UPSAMPLING, node, x, tuple(arguments), unpacking(interpolation_of(node)))


def repeat_pixels(x: Tensor, factors: Shape) -> Tensor:
    """`repeat_interleave` along each spatial dimension."""
    for dim, factor in enumerate(factors, 2):
        x = x.repeat_interleave(factor, dim) if factor > 1 else x
    return x


def _join_repeats(graph: Graph, for_inductor: bool) -> None:
    """Turns `repeat_interleave` along one spatial dimension after another into one call."""
    for node in graph.nodes:
        if node.target not in (torch.repeat_interleave, "repeat_interleave"):
            continue
        given = arguments_of(node, lambda input, repeats, dim: None)
        x, repeats, dim = map(given.get, ("input", "repeats", "dim"))
        if not (isinstance(x, Node) and is_supported(x) and type(repeats) is int and type(dim) is int):
            continue
        if not 3 <= (rank := example(x).dim()) <= 5 or dim % rank < 2 or repeats < 2:
            continue
        factors = [repeats if each == dim % rank else 1 for each in range(2, rank)]
        if x.target is repeat_pixels and len(x.users) == 1 and can_move_to([x], node):
            source, earlier = arguments_of(x).values()
            merge([x, node], repeat_pixels, (source, tuple(map(operator.mul, earlier, factors))))
        else:
            merge([node], repeat_pixels, (x, tuple(factors)))


def _repeats(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    x, factors = node.args
    assert isinstance(x, Node)
    if before:
        return None
    return GraphOperator(
        Kind.UPSAMPLING, node, x, (None, factors), lambda x, given: repeat_pixels(x, given[1]), name="repeat_interleave"
    )


def _transposed(layer: Geometry, factors: Shape) -> tuple[Any, ...] | None:
    """The transposed layer's arguments from its stride on, if there is one that equals this layer after upsampling."""
    if layer.transposed or {layer.groups, *layer.stride, *layer.dilation} != {1}:
        return None
    padding = [taps - 1 - before for taps, before in zip(layer.w[2:], layer.padding, strict=True)]
    sizes = zip(layer.x[2:], layer.y[2:], layer.padding, padding, strict=True)
    extra = [int(y - (x + before - cut)) for x, y, before, cut in sizes]  # where the layer pads more at the end
    if min(padding) < 0 or not all(0 <= amount < factor for amount, factor in zip(extra, factors, strict=True)):
        return None
    return factors, tuple(padding), 1, True, tuple(extra), 1


def _suits(upsampling: GraphOperator, match: Match[GraphOperator]) -> bool:
    anchor, (weight, _, *layer) = match.anchor, match.anchor.argument
    if any(each.kind is not Kind.PADDING for each in match.prologue.values()) or tensor_of(weight) is None:
        return False
    given, layer = concrete(torch.fx.map_arg((upsampling.argument, layer), example))
    if not (factors := repeats_of(shape_of(example(upsampling.x))[2:], *given)):
        return False
    plain, y = geometry(shape_of(example(anchor.x)), shape_of(example(weight)), None, *layer), example(anchor.node)
    if not (_transposed(plain, factors) and _pays(factors, plain, y)):
        return False
    return (divisor := _divisor(factors, y.dtype)) == 1 or _may_divide(weight, divisor, match)


def _divisor(factors: Shape, dtype: torch.dtype) -> int:
    """Sums of fp16 taps are divided so that no weight makes them overflow, and the epilogue multiplies again."""
    return power_of_two_above(math.prod(factors)) if dtype == torch.float16 else 1


def _may_divide(weight: Node, divisor: int, match: Match[GraphOperator]) -> bool:
    """A gradient would be multiplied, and overflow instead. A batch norm's call has no factor in its epilogue."""
    y = example(match.anchor.node)
    if y.requires_grad or match.pattern.required_kinds != (Kind.CONVOLUTION,):
        return False
    if (values := captured_value(weight)) is None or describe(y.device).is_capturing():
        return True
    with no_fake_mode():  # a weight so small that its quotients are subnormal would lose digits
        mean = torch.linalg.vector_norm(values.detach(), 1, dtype=torch.float32).item() / values.numel()
    return not 0 < mean / divisor < torch.finfo(y.dtype).smallest_normal


def _pays(factors: Shape, layer: Geometry, y: Tensor) -> bool:
    """On a GPU, the transposed layer is known to be fast only on the tensor cores of a chip with shipped records."""
    uses_tensor_cores = y.dtype.itemsize == 2 or (y.dtype == torch.float32 and convolution_modes()[0])
    is_timed = y.is_cpu or (uses_tensor_cores and shipped.covers(describe(y.device)))
    return is_timed and saves_time(factors, layer, y.dtype)


def saves_time(factors: Shape, layer: Geometry, dtype: torch.dtype) -> bool:
    """Whether the saved products and the enlarged image's traffic outweigh that of the larger weight."""
    (k, c, *taps), pixels = layer.w, layer.y[0] * math.prod(layer.y[2:])
    summed = math.prod(size + factor - 1 for size, factor in zip(taps, factors, strict=True))
    products = k * c * pixels * (math.prod(taps) - summed / math.prod(factors))
    elements = math.prod(layer.x) - k * c * summed
    saved = products / _FLOPS_PER_SECOND + elements * dtype.itemsize / BYTES_PER_SECOND
    return saved > 0 and c >= _MIN_CHANNELS


def _fold(x: Tensor, upsampling: Sequence[Any], rest: dict[str, Any]) -> dict[str, Any] | None:
    """The sizes are read at each call, as a `size` that is a multiple of x's in one call need not be in the next."""
    weight, bias, *layer = rest["convolution"]
    if not (factors := repeats_of(tuple(x.shape[2:]), *upsampling)):
        return None
    enlarged = (x.shape[0], weight.shape[1], *map(operator.mul, x.shape[2:], factors))
    if not (transposed := _transposed(geometry(enlarged, tuple(weight.shape), None, *layer), factors)):
        return None
    divisor = _divisor(factors, autocast_type(weight))
    summed = sum_taps(weight, factors, 1 in (x.stride(1), weight.stride(1)), divisor)
    return rest | {"convolution": (summed, bias, *transposed)} | ({"weight_scale": divisor} if divisor > 1 else {})


SPELLINGS = (_join_repeats,)
READERS = {F.interpolate: _interpolate, repeat_pixels: _repeats}
PROLOGUES = {Kind.UPSAMPLING: Prologue(_suits, _fold)}

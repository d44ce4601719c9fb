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
from solvent.runtime.precision import convolution_modes

_FLOPS_PER_SECOND = 6e14
_MIN_CHANNELS = 16
"""With fewer, the plain layer has kernels for few channels, which the transposed one lacks."""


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


def _layer(x: Shape, upsampling: Sequence[Any], weight: Shape, layer: Sequence[Any]) -> tuple[Shape, Geometry] | None:
    """The factors and the convolution's geometry, if the two can be folded. `layer` begins with the stride."""
    *_, transposed, _, groups = layer
    if transposed or groups != 1 or not (factors := repeats_of(x[2:], *upsampling)):
        return None
    enlarged = (x[0], weight[1], *(size * factor for size, factor in zip(x[2:], factors, strict=True)))
    found = geometry(enlarged, weight, None, *layer)
    is_plain = {*found.stride, *found.dilation} == {1} and not found.is_uneven
    fits = all(padding < taps for padding, taps in zip(found.padding, weight[2:], strict=True))
    return (factors, found) if is_plain and fits else None


def _suits(upsampling: GraphOperator, match: Match[GraphOperator]) -> bool:
    y, (weight, _, *layer) = example(match.anchor.node), match.anchor.argument
    if match.first is not match.anchor or tensor_of(weight) is None:
        return False
    given, layer = concrete(torch.fx.map_arg((upsampling.argument, layer), example))
    found = _layer(shape_of(example(upsampling.x)), given, shape_of(example(weight)), layer)
    return found is not None and _pays(*found, y)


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
    return saved > 0 and min(k, c) >= _MIN_CHANNELS


def _fold(x: Tensor, upsampling: Sequence[Any], rest: dict[str, Any]) -> dict[str, Any] | None:
    """The sizes are read at each call, as a `size` that is a multiple of x's in one call need not be in the next."""
    weight, bias, *layer = rest["convolution"]
    if not (found := _layer(tuple(x.shape), upsampling, tuple(weight.shape), layer)):
        return None
    factors, plain = found
    summed = sum_taps(weight, factors, 1 in (x.stride(1), weight.stride(1)))
    padding = tuple(taps - 1 - amount for taps, amount in zip(plain.w[2:], plain.padding, strict=True))
    return rest | {"convolution": (summed, bias, factors, padding, 1, True, 0, 1)}


SPELLINGS = (_join_repeats,)
READERS = {F.interpolate: _interpolate, repeat_pixels: _repeats}
PROLOGUES = {Kind.UPSAMPLING: Prologue(_suits, _fold)}

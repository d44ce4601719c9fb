"""Checks a call's arguments and works out its geometry.

Messages name the argument. They also contain PyTorch's wording, which users' tests match on.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from solvent.core.tensor_spec import Shape
from solvent.errors import UsageError
from solvent.framework.arguments import integer, per_axis
from solvent.framework.windows import output_size
from solvent.ops.conv.problem import transposed_size
from solvent.runtime.torch_internals import conv_memory_format, select_conv_backend


class Ends(NamedTuple):
    """The zeros before and after an axis. It may stand for an axis's padding in a layer that is not transposed."""

    before: int
    after: int


@dataclass(frozen=True)
class Geometry:
    """A layer in the terms of `ConvProblem`: a transposed layer's input is y, and its output x."""

    x: Shape
    w: Shape
    y: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    transposed: bool
    output_padding: Shape
    is_uneven: bool = False
    """Whether "same" pads some axis by one element more after it than before."""

    @property
    def output(self) -> Shape:
        return self.x if self.transposed else self.y


def geometry(
    input: Shape,
    weight: Shape,
    bias: Shape | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Geometry:
    """Checks a layer's arguments. `input`, `weight` and `bias` are shapes; the input has a batch dimension."""
    if len(weight) < 3:
        raise UsageError(f"weight should have at least three dimensions, but has shape {list(weight)}")
    if len(input) != len(weight):
        raise UsageError(
            f"Expected {len(weight)}-dimensional input for {len(weight)}-dimensional weight {list(weight)}, "
            f"but got input of shape {list(input)}"
        )
    rank, sizes, taps = len(weight) - 2, input[2:], weight[2:]
    if rank > 3:
        raise UsageError(f"weight has {rank} spatial dimensions; at most 3 are supported")
    groups = integer(groups, "groups")
    if groups < 1:
        raise UsageError(f"non-positive groups is not supported, but got groups={groups}")
    stride = per_axis(stride, "stride", rank, 1, "non-positive stride is not supported")
    dilation = per_axis(dilation, "dilation", rank, 1, "dilation should be greater than zero")
    output_padding = per_axis(output_padding, "output_padding", rank, 0, "negative output_padding is not supported")
    same = isinstance(padding, str) and padding == "same"
    padding, excess = _without_ends(padding, rank)
    padding = _padding(padding, taps, stride, dilation, transposed)
    channels = _output_channels(input, weight, bias, groups, transposed)
    if min(taps) < 1:
        raise UsageError(f"weight must have a filter of at least one element, but has shape {list(weight)}")
    if 0 in sizes and 0 not in input[:2]:
        raise UsageError(f"Only zero batch or zero channel inputs are supported, but got input of shape {list(input)}")

    if transposed:
        if any(extra >= max(s, d) for extra, s, d in zip(output_padding, stride, dilation, strict=True)):
            raise UsageError(
                f"output padding must be smaller than either stride or dilation, but got "
                f"output_padding={output_padding}, stride={stride} and dilation={dilation}"
            )
        spatial = tuple(map(operator.add, map(transposed_size, sizes, taps, stride, padding, dilation), output_padding))
        if any(size < 1 for size in spatial) and (min(spatial) < 0 or 0 not in input):
            raise UsageError(f"Output size is too small: padding={padding} leaves {spatial} of an input of {sizes}")
    else:
        extended = map(operator.add, sizes, excess)
        spatial = sizes if same else tuple(map(output_size, extended, taps, stride, padding, dilation))
        if any(size < 1 for size in spatial) and not same:
            raise UsageError(
                f"Kernel size can't be greater than actual input size: weight has a filter of {taps} with "
                f"dilation={dilation}, and input is {sizes} with padding={padding}"
            )
    output = (input[0], channels, *spatial)
    x, y = (output, input) if transposed else (input, output)
    is_uneven = same and any(d * (r - 1) % 2 for r, d in zip(taps, dilation, strict=True))
    return Geometry(x, weight, y, stride, padding, dilation, groups, bool(transposed), output_padding, is_uneven)


def _without_ends(padding: Any, rank: int) -> tuple[Any, Shape]:
    """The padding with only the `before` of any `Ends`, and how much more each axis has after it."""
    if not isinstance(padding, tuple) or Ends not in map(type, padding):
        return padding, (0,) * rank
    pairs = [each if isinstance(each, Ends) else Ends(each, each) for each in padding]
    return tuple(each.before for each in pairs), tuple(each.after - each.before for each in pairs)


def _padding(padding: Any, taps: Shape, stride: Shape, dilation: Shape, transposed: bool) -> Shape:
    """The padding before each axis. What "same" adds after it follows from the output's size."""
    if not isinstance(padding, str):
        return per_axis(padding, "padding", len(taps), 0, "negative padding is not supported")
    if transposed or padding not in ("same", "valid"):
        words = "" if transposed else "'same', 'valid' or "
        raise UsageError(f"padding must be {words}integers, not {padding!r}")
    if padding == "same" and max(stride) > 1:
        raise UsageError(f"padding='same' is not supported for strided convolutions, but got stride={stride}")
    return tuple(d * (r - 1) // 2 if padding == "same" else 0 for r, d in zip(taps, dilation, strict=True))


def _output_channels(input: Shape, weight: Shape, bias: Sequence[int] | None, groups: int, transposed: bool) -> int:
    given = f"Given groups={groups} and weight of shape {list(weight)}"
    if weight[0] < groups:
        raise UsageError(f"{given}, expected weight to be at least {groups} at dimension 0")
    if weight[0] % groups:
        raise UsageError(f"{given}, expected weight to be divisible by {groups} at dimension 0")
    taken, made = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if input[1] != taken:
        raise UsageError(f"{given}, expected input{list(input)} to have {taken} channels, but got {input[1]} channels")
    if bias is not None and tuple(bias) != (made,):
        raise UsageError(f"{given}, expected bias to be 1-dimensional with {made} elements, but got shape {list(bias)}")
    return made if taken else 0  # as in PyTorch, no channels in give no channels out


def wants_channels_last(input: torch.Tensor, weight: torch.Tensor, layer: Geometry) -> bool:
    """Whether PyTorch would return channels last. That depends on its back end, so it is asked."""
    if 0 in input.shape or 0 in weight.shape or input.is_meta:
        return False
    padding = list(layer.padding)
    if not layer.transposed:  # there may be more padding after an axis, without which PyTorch finds the filter too long
        lacking = (d * (r - 1) - size for size, r, d in zip(layer.x[2:], layer.w[2:], layer.dilation, strict=True))
        padding = [max(amount, lack) + 1 for amount, lack in zip(padding, lacking, strict=True)]
    backend = select_conv_backend(
        input, weight, None, layer.stride, padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups
    )
    if input.dim() == 3:  # PyTorch makes a 1D input contiguous and runs it as 2D
        input, weight = (input if input.is_contiguous() else input.new_empty(1, 1, 1)).unsqueeze(2), weight.unsqueeze(2)
    return bool(conv_memory_format(input, weight, backend) != torch.contiguous_format)

"""Convolutions, with a residual and an activation behind them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from solvent.framework.fusion_patterns import Kind
from solvent.ops.conv.fused.activation import fuse
from solvent.pytorch.passes.effects import (
    Usage,
    example,
)
from solvent.pytorch.passes.fused_ops import Arguments, FusedConvolution
from solvent.pytorch.passes.operators import Before, GraphOperator, is_supported
from solvent.pytorch.passes.routing import CONVOLUTIONS, ROUTES, convolution_layer


def _convolution(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    """A convolution's argument is what follows the input in a call of `convolution`, its bias included."""
    rank, transposed = CONVOLUTIONS[node.target]
    x, *layer = convolution_layer(transposed)(*node.args, **node.kwargs)
    if not is_supported(x) or example(x).dim() != rank + 2:
        return None
    return GraphOperator(Kind.CONVOLUTION, node, x, tuple(layer), functools.partial(_convolve, ROUTES[node.target]))


def _convolve(function: Callable[..., Tensor], x: Tensor, layer: tuple[Any, ...]) -> Tensor:
    weight, bias, stride, padding, dilation, transposed, output_padding, groups = layer
    last = (output_padding, groups, dilation) if transposed else (dilation, groups)
    return function(x, weight, bias, stride, padding, *last)


class ConvolutionActivation(FusedConvolution):
    def _fused(
        self, x: Tensor, convolution: Arguments, residual: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        weight, bias, *layer = convolution
        return fuse((x, weight, bias, residual), tuple(layer), activation, None, None, self.channels_last)


READERS = dict.fromkeys(CONVOLUTIONS, _convolution)
CALLS = {(Kind.CONVOLUTION,): ConvolutionActivation}

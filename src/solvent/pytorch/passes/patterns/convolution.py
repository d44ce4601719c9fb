"""Convolutions, with a residual and an activation behind them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from solvent.framework.fusion_patterns import Kind, Match
from solvent.ops.conv.fused.activation import fuse
from solvent.ops.conv.fused.batch_norm_links import NormLink
from solvent.ops.conv.fused.group_norm_stats import GroupNorm
from solvent.pytorch.passes.effects import Usage, example
from solvent.pytorch.passes.fused_ops import Arguments, FusedConvolution
from solvent.pytorch.passes.operators import Before, GraphOperator, is_supported
from solvent.pytorch.passes.pending_source import PendingSource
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


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvolutionActivation(FusedConvolution):
    factors: tuple[float, float]
    """Those of the convolution and of the residual in their sum."""

    @classmethod
    def fields_for(cls, match: Match[GraphOperator], usage: Usage) -> dict[str, Any]:
        residual = match.operators.get(Kind.RESIDUAL)
        return super().fields_for(match, usage) | {"factors": residual.factors if residual else (1, 1)}

    def _fused(
        self,
        x: Tensor,
        convolution: Arguments,
        weight_scale: float = 1,
        scale: float = 1,
        residual: Tensor | None = None,
        sum_scale: float = 1,
        activation: str | None = None,
        source: PendingSource | None = None,
        statistics: list[Tensor] | None = None,
        measured_for: tuple[GroupNorm, list[Tensor]] | None = None,
        input_norm: NormLink | None = None,
    ) -> Tensor:
        """`statistics` may hold those of x. `measured_for` is a norm of the result, and the list for its statistics."""
        weight, bias, *layer = convolution
        alpha, beta = scale * self.factors[0] * sum_scale, self.factors[1] * sum_scale
        if alpha != 1 and bias is not None:  # the epilogue's alpha scales only the products
            bias = bias * alpha
        alpha *= weight_scale
        factors = (None, None) if alpha == beta == 1 else (alpha, beta)
        norm, gathered = measured_for or (None, [])
        changes = source.of(x, statistics) if source else input_norm and input_norm.source
        options: Any = *factors, self.channels_last, changes, norm, input_norm
        y = fuse((x, weight, bias, residual), tuple(layer), activation, *options)
        if isinstance(y, tuple):
            y, *gathered[:] = y
        return y  # type: ignore[no-any-return]


READERS = dict.fromkeys(CONVOLUTIONS, _convolution)
CALLS = {(Kind.CONVOLUTION,): ConvolutionActivation}

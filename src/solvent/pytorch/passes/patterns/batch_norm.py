"""Batch norms, alone and behind a convolution."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from solvent.framework.fusion_patterns import Kind, Trait
from solvent.ops.conv.fused.batch_norm import convolution_batch_norm
from solvent.pytorch import batch_norms
from solvent.pytorch.batch_norms import cumulative_batch_norm, synchronized_batch_norm
from solvent.pytorch.passes.effects import (
    Usage,
    arguments_of,
    function_of,
)
from solvent.pytorch.passes.fused_ops import Arguments, FusedConvolution, FusedOp, layer_with_height, with_height
from solvent.pytorch.passes.operators import Before, GraphOperator, unpacking
from solvent.pytorch.passes.pending_source import PendingSource


def _batch_norm(node: Node, before: Before, usage: Usage) -> GraphOperator:
    given = arguments_of(node)
    traits = Trait.TRAINING if given["training"] else Trait.FROZEN
    if node.target is synchronized_batch_norm:
        traits |= Trait.SYNCHRONIZED
    x, *norm = given.values()
    name = "batch_norm" if before else None
    return GraphOperator(Kind.BATCH_NORM, node, x, tuple(norm), unpacking(function_of(node)), traits, name)


class FusedBatchNorm(FusedOp):
    def _fused(
        self, x: Tensor, batch_norm: Arguments, residual: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        if self._is_1d_in_channels_last(x):
            return self._fused(with_height(x), batch_norm, with_height(residual), activation).squeeze(2)
        return batch_norms.normalize(x, batch_norm, activation, residual)


class ConvolutionBatchNorm(FusedConvolution):
    def _fused(
        self,
        x: Tensor,
        convolution: Arguments,
        batch_norm: Arguments,
        residual: Tensor | None = None,
        activation: str | None = None,
        source: PendingSource | None = None,
        **links: Any,
    ) -> Tensor:
        """`links` are the arguments that `residual_grad.py` adds."""
        if self._is_1d_in_channels_last(x):
            layer_2d = layer_with_height(convolution)
            return self._fused(with_height(x), layer_2d, batch_norm, with_height(residual), activation, source).squeeze(
                2
            )
        mean, var, scale, shift, training, momentum, eps = batch_norm
        return convolution_batch_norm(
            x,
            *convolution,
            running_mean=mean,
            running_var=var,
            scale=scale,
            shift=shift,
            training=training,
            momentum=batch_norms.momentum_of(momentum),
            eps=eps,
            activation=activation,
            residual=residual,
            channels_last=self.channels_last,
            source=source and source.of(x),
            **links,
        )


READERS = dict.fromkeys((F.batch_norm, cumulative_batch_norm, synchronized_batch_norm), _batch_norm)
CALLS = {(Kind.BATCH_NORM,): FusedBatchNorm, (Kind.CONVOLUTION, Kind.BATCH_NORM): ConvolutionBatchNorm}

"""Batch norms, alone and behind a convolution."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from solvent import functional
from solvent.framework.fusion_patterns import Kind, Trait
from solvent.ops.conv.fused.batch_norm import convolution_batch_norm
from solvent.ops.conv.fused.batch_norm_links import DeferredInput, Links
from solvent.ops.conv.fused.deferred_batch_norm import deferred_batch_norm
from solvent.pytorch import batch_norms
from solvent.pytorch.batch_norms import cumulative_batch_norm, synchronized_batch_norm
from solvent.pytorch.passes.effects import Usage, arguments_of, example, function_of
from solvent.pytorch.passes.fused_ops import Arguments, FusedConvolution, FusedOp, layer_with_height, with_height
from solvent.pytorch.passes.operators import Before, GraphOperator, Reader, unpacking
from solvent.pytorch.passes.pending_source import PendingSource


def _batch_norm(node: Node, before: Before, usage: Usage) -> GraphOperator:
    given = arguments_of(node)
    traits = Trait.TRAINING if given["training"] else Trait.FROZEN
    if node.target is synchronized_batch_norm:
        traits |= Trait.SYNCHRONIZED
    x, *norm = given.values()
    name = "batch_norm" if before else None
    return GraphOperator(Kind.BATCH_NORM, node, x, tuple(norm), unpacking(function_of(node)), traits, name)


def _max_pool(node: Node, before: Before, usage: Usage) -> GraphOperator | None:
    given = arguments_of(node, functional.max_pool2d)
    if not (before and given) or given.pop("return_indices") or len(node.all_input_nodes) > 1:
        return None
    x, *window = given.values()
    if example(x).dim() != (4 if node.target is F.max_pool2d else 5) or example(node).dtype != example(x).dtype:
        return None
    argument = tuple(tuple(sizes) if isinstance(sizes, list) else sizes for sizes in window)
    return GraphOperator(Kind.MAX_POOL, node, x, argument, unpacking(function_of(node)))


def _pool(y: Tensor, window: Arguments) -> Tensor:
    return (functional.max_pool2d if y.dim() == 4 else functional.max_pool3d)(y, *window)  # type: ignore[no-any-return]


class FusedBatchNorm(FusedOp):
    def _fused(
        self,
        x: Tensor,
        batch_norm: Arguments,
        residual: Tensor | None = None,
        activation: str | None = None,
        output_norm: DeferredInput | None = None,
    ) -> Tensor:
        if output_norm:
            *vectors, _, momentum, eps = batch_norm
            if (y := deferred_batch_norm(x, vectors, batch_norms.momentum_of(momentum), eps, output_norm)) is not None:
                return y  # type: ignore[no-any-return]
        if self._is_1d_in_channels_last(x):
            return self._fused(with_height(x), batch_norm, with_height(residual), activation).squeeze(2)
        return batch_norms.normalize(x, batch_norm, activation, residual)


class ConvolutionBatchNorm(FusedConvolution):
    residual_last: ClassVar[bool] = False

    def _fused(
        self,
        x: Tensor,
        convolution: Arguments,
        batch_norm: Arguments,
        residual: Tensor | None = None,
        activation: str | None = None,
        source: PendingSource | None = None,
        max_pool: Arguments | None = None,
        **links: Any,
    ) -> Tensor:
        """`links` are the fields of `Links`, which `residual_grad.py` adds."""
        if self._is_1d_in_channels_last(x):
            others = batch_norm, with_height(residual), activation, source and source.with_height()
            return self._fused(with_height(x), layer_with_height(convolution), *others).squeeze(2)
        mean, var, scale, shift, training, momentum, eps = batch_norm
        input_norm = links.get("input_norm")
        y = convolution_batch_norm(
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
            source=source.of(x) if source else input_norm and input_norm.source,
            links=Links(**links),
            pooling=max_pool,
            residual_last=self.residual_last and residual is not None,
        )
        if y is not None:
            return y
        # The call has declined. Each further try leaves one more operator to run apart.
        if deferred := links.pop("residual_norm", None):
            return self._fused(x, convolution, batch_norm, deferred.applied(residual), activation, source, **links)
        if max_pool:
            links.pop("output_norm", None)
            return _pool(self._fused(x, convolution, batch_norm, None, activation, source, **links), max_pool)
        assert residual is not None
        return self._fused(x, convolution, batch_norm, None, activation, source, **links) + residual

    def _one_by_one(self, x: Tensor, keys: Iterable[str], arguments: dict[str, Any]) -> Tensor:
        if "residual" in keys and (deferred := arguments.get("residual_norm")):
            arguments = arguments | {"residual": deferred.applied(arguments["residual"])}
        return super()._one_by_one(x, keys, arguments)


class _ResidualAfterActivation(ConvolutionBatchNorm):
    residual_last = True


READERS: dict[Any, Reader] = dict.fromkeys((F.batch_norm, cumulative_batch_norm, synchronized_batch_norm), _batch_norm)
READERS |= dict.fromkeys((F.max_pool2d, F.max_pool3d), _max_pool)
CALLS = {
    (Kind.BATCH_NORM,): FusedBatchNorm,
    (Kind.CONVOLUTION, Kind.BATCH_NORM): ConvolutionBatchNorm,
    (Kind.CONVOLUTION, Kind.BATCH_NORM, Kind.ACTIVATION, Kind.RESIDUAL): _ResidualAfterActivation,
    (Kind.CONVOLUTION, Kind.BATCH_NORM, Kind.MAX_POOL): ConvolutionBatchNorm,
}

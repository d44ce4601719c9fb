"""The calls that replace the matched patterns in a graph: one class for each kind of anchor.

A call takes the input, and a keyword argument for each matched operator, named by its key in the match. What Solvent
refuses runs one operator at a time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from solvent import functional
from solvent.ops.conv.fused.activation import fuse
from solvent.ops.conv.fused.batch_norm import convolution_batch_norm
from solvent.pytorch import batch_norms
from solvent.pytorch.passes.conversions import Layout
from solvent.pytorch.passes.routing import REFUSALS, note_refusal
from solvent.runtime.torch_internals import no_autocast

Arguments = tuple[Any, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedOp(ABC):
    name: str
    """The operators' names, as the report shows them."""
    unfused: Mapping[str, Callable[[Tensor, Any], Tensor]]
    """For each operator in order, by its key, the function that runs it alone."""
    channels_last: bool = False
    """Whether the layout pass has moved the call's images to channels last."""
    layout: Layout | None = None
    """The layout of PyTorch's result, where Solvent's may differ. Ignored once the layout pass has moved the call."""

    @property
    def __name__(self) -> str:
        return self.name.replace(" + ", "_").partition(":")[0]

    def __call__(self, x: Tensor, **arguments: Any) -> Any:
        try:
            y = self._fused(x, **arguments)
        except REFUSALS as error:
            note_refusal(error)
            y = x
            for key, function in self.unfused.items():
                y = function(y, arguments[key])
        return self.layout(y) if self.layout and not self.channels_last else y

    @abstractmethod
    def _fused(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Runs the pattern on Solvent. Its parameters are the keys that the table's patterns have for this anchor."""

    def _is_1d_in_channels_last(self, x: Tensor) -> bool:
        """The norms know channels last only from two spatial dimensions on, so such an image gets a height of 1."""
        return self.channels_last and x.dim() == 3


def _with_height(tensor: Any) -> Any:
    return tensor if tensor is None else tensor.unsqueeze(2)


def _layer_with_height(layer: Arguments) -> Arguments:
    def extended(sizes: Any, first: int) -> Any:
        return sizes if isinstance(sizes, str) else (first, sizes[0] if isinstance(sizes, list | tuple) else sizes)

    weight, bias, stride, padding, dilation, transposed, output_padding, groups = layer
    windows = extended(stride, 1), extended(padding, 0), extended(dilation, 1)
    return weight.unsqueeze(2), bias, *windows, transposed, extended(output_padding, 0), groups


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedConvolution(FusedOp):
    dtype: torch.dtype
    """The operands' type, after autocast."""
    trains_norm: bool

    def _fused(
        self,
        x: Tensor,
        convolution: Arguments,
        batch_norm: Arguments | None = None,
        residual: Tensor | None = None,
        activation: str | None = None,
        residual_grad: list[Tensor] | None = None,
    ) -> Tensor:
        """`residual_grad` may get a view of x, whose gradient the dgrad kernel then adds to its result."""
        if batch_norm is None:
            weight, bias, *layer = convolution
            return fuse((x, weight, bias, residual), tuple(layer), activation, None, None, self.channels_last)
        if self._is_1d_in_channels_last(x):
            layer_2d = _layer_with_height(convolution)
            return self._fused(_with_height(x), layer_2d, batch_norm, _with_height(residual), activation).squeeze(2)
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
            residual_grad=residual_grad,
            channels_last=self.channels_last,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedBatchNorm(FusedOp):
    def _fused(
        self, x: Tensor, batch_norm: Arguments, residual: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        if self._is_1d_in_channels_last(x):
            return self._fused(_with_height(x), batch_norm, _with_height(residual), activation).squeeze(2)
        return batch_norms.normalize(x, batch_norm, activation, residual)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SampleNorm(FusedOp):
    """A norm with statistics for each sample, which it accumulates in fp32 whatever the input's type."""

    keeps_type: bool
    """Whether autocast must not widen the norm: it would not widen PyTorch's, or the only user narrows the result."""

    def _autocast(self) -> AbstractContextManager[Any]:
        return no_autocast() if self.keeps_type else nullcontext()


class FusedGroupNorm(_SampleNorm):
    def _fused(self, x: Tensor, group_norm: Arguments, activation: str | None = None) -> Tensor:
        if self._is_1d_in_channels_last(x):
            return self._fused(_with_height(x), group_norm, activation).squeeze(2)
        with self._autocast():
            return functional.group_norm_activation(x, *group_norm, activation=activation)


class FusedLayerNorm(_SampleNorm):
    def _fused(self, x: Tensor, layer_norm: Arguments) -> Tensor:
        with self._autocast():
            return functional.layer_norm(x, *layer_norm)

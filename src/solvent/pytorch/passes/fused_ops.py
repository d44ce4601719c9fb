"""The calls that stand in a graph for the patterns that were found in it.

Each takes its input, its residual or None, and then its layers' arguments. What Solvent refuses runs step by step.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent import functional
from solvent.activations.spec import Activation
from solvent.ops.conv.fused.activation import fuse
from solvent.ops.conv.fused.batch_norm import convolution_batch_norm
from solvent.pytorch import batch_norms
from solvent.pytorch.passes.conversions import Layout
from solvent.pytorch.routes import REFUSALS, ROUTES, note_refusal

Arguments = tuple[Any, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedOp(ABC):
    name: str
    """Its steps, as the report shows them."""
    activation: str | None = None
    channels_last: bool = False
    """The layout pass has moved its images to channels last."""
    layout: Layout | None = None
    """That of PyTorch's result, where Solvent's may differ. It holds unless the layout pass has moved the call."""

    @property
    def __name__(self) -> str:
        return self.name.replace(" + ", "_").partition(":")[0]

    def __call__(self, x: Tensor, residual: Any, *layers: Any) -> Any:
        try:
            y = self._fused(x, residual, *layers)
        except REFUSALS as error:
            note_refusal(error)
            y = self._head(x, *layers) if residual is None else self._head(x, *layers) + residual
            y = Activation.parse(self.activation).value(y) if self.activation else y
        return self.layout(y) if self.layout and not self.channels_last else y

    @abstractmethod
    def _fused(self, x: Tensor, residual: Any, *layers: Any) -> Tensor: ...

    @abstractmethod
    def _head(self, x: Tensor, *layers: Any) -> Tensor:
        """The steps before the residual, one by one."""

    def _is_1d_in_channels_last(self, x: Tensor) -> bool:
        """The norms know that layout only from two spatial dimensions on, so such an image gets a height of 1."""
        return self.channels_last and x.dim() == 3


def _with_height(tensor: Any) -> Any:
    return tensor if tensor is None else tensor.unsqueeze(2)


def _layer_with_height(weight: Tensor, bias: Any, *rest: Any) -> Arguments:
    def extended(sizes: Any, first: int) -> Any:
        return sizes if isinstance(sizes, str) else (first, sizes[0] if isinstance(sizes, list | tuple) else sizes)

    stride, padding, dilation, transposed, output_padding, groups = rest
    windows = extended(stride, 1), extended(padding, 0), extended(dilation, 1)
    return weight.unsqueeze(2), bias, *windows, transposed, extended(output_padding, 0), groups


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(FusedOp):
    """Its layers are what follows the input in a call of `convolution`, then in one of `batch_norm`, or nothing.

    A list may come last. It gets a view of the input, whose gradient the backward data kernel then adds.
    """

    function: Callable[..., Tensor]
    dtype: torch.dtype
    """That of its operands, after autocast."""

    def _fused(self, x: Tensor, residual: Any, *layers: Any) -> Tensor:
        layer, norm, *views = layers
        if not norm:
            return fuse((x, *layer[:2], residual), layer[2:], self.activation, None, None, self.channels_last)
        if self._is_1d_in_channels_last(x):
            return self._fused(_with_height(x), _with_height(residual), _layer_with_height(*layer), norm).squeeze(2)
        mean, var, scale, shift, training, momentum, eps = norm
        return convolution_batch_norm(
            x,
            *layer,
            running_mean=mean,
            running_var=var,
            scale=scale,
            shift=shift,
            training=training,
            momentum=batch_norms.momentum_of(momentum),
            eps=eps,
            activation=self.activation,
            residual=residual,
            bypass=views[0] if views else None,
            channels_last=self.channels_last,
        )

    def _head(self, x: Tensor, *layers: Any) -> Tensor:
        (weight, bias, stride, padding, dilation, transposed, output_padding, groups), norm, *_ = layers
        rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
        y: Tensor = ROUTES[self.function](x, weight, bias, stride, padding, *rest)
        return batch_norms.cumulative_batch_norm(y, *norm) if norm else y


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchNorm(FusedOp):
    function: Callable[..., Tensor]
    """PyTorch's, or one of `batch_norms`."""

    def _fused(self, x: Tensor, residual: Any, *layers: Any) -> Tensor:
        if self._is_1d_in_channels_last(x):
            return self._fused(_with_height(x), _with_height(residual), *layers).squeeze(2)
        return batch_norms.normalize(x, layers[0], self.activation, residual)

    def _head(self, x: Tensor, *layers: Any) -> Tensor:
        return self.function(x, *layers[0])


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleNorm(FusedOp):
    """A group or layer norm. An instance norm is a group norm with a group for each channel."""

    function: Callable[..., Tensor]
    keeps_type: bool
    """Autocast must not widen it: PyTorch's would not be, or its only user would narrow the result again."""

    def _fused(self, x: Tensor, residual: Any, *layers: Any) -> Tensor:
        if self._is_1d_in_channels_last(x):
            return self._fused(_with_height(x), None, *layers).squeeze(2)
        with torch._C._DisableAutocast() if self.keeps_type else nullcontext():  # the sums are in fp32 either way
            if self.function is F.layer_norm:
                return functional.layer_norm(x, *layers[0])
            return functional.group_norm_activation(x, *layers[0], activation=self.activation)

    def _head(self, x: Tensor, *layers: Any) -> Tensor:
        return self.function(x, *layers[0])


def view_or_input(views: list[Tensor], x: Tensor) -> Tensor:
    """The view of x that a convolution has left, if it has."""
    return views.pop() if views else x


def count_batches(*counters: Tensor) -> None:
    """Adds 1 to each, in one launch."""
    torch._foreach_add_(counters, 1)

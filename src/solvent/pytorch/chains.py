"""Runs a chain of calls that `fusion` has found: as one call where the tensors allow it, and else one by one."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent import functional
from solvent.core.calls import autocast_type, is_differentiating
from solvent.core.options import CURRENT
from solvent.ops.conv.normalized import convolution_batch_norm
from solvent.pytorch.routes import CONVOLUTIONS, REFUSALS, ROUTES, note_refusal
from solvent.pytorch.synchronized import synchronized_batch_norm, train

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Addition:
    function: Callable[[Any, Any], Tensor]
    is_first: bool
    """Whether the residual is its first operand, whose layout the sum takes."""
    may_be_saved: bool
    """Whether the residual is known to stay unchanged until the backward pass."""


@dataclass(frozen=True)
class Nonlinearity:
    name: str
    function: Callable[[Tensor], Tensor]
    saves_result: bool
    """Whether PyTorch's backward pass needs its result, as that of a fused convolution does."""


def _name(activation: Nonlinearity | None) -> str | None:
    return activation.name if activation else None


@dataclass(frozen=True)
class Chain:
    """Convolution, batch norm, residual and activation, in that order. Any may be None, but not the first two."""

    convolution: Any
    norm: Any
    addition: Addition | None
    activation: Nonlinearity | None

    @property
    def __name__(self) -> str:
        names = [function and function.__name__ for function in (self.convolution, self.norm)]
        return " + ".join(filter(None, [*names, "add" * bool(self.addition), _name(self.activation)]))

    def __call__(self, x: Tensor, layer: Arguments, norm: Arguments, residual: Any, bypass: Any = None) -> Tensor:
        """`layer` has what follows the input in a call of `convolution`, and `norm` in one of `batch_norm`."""
        if self._can_fuse(x, residual):
            later = self.activation if self._leaves_activation(x, layer, residual) else None
            try:
                y = self._fused(x, layer, norm, residual, None if later else _name(self.activation), bypass)
            except REFUSALS:
                pass
            else:
                if self.addition and self.addition.is_first and _differ(residual, y):
                    y = torch.full_like(residual, -0.0) + y  # it changes the layout, and no value
                if later and CURRENT.get().rehearsal:
                    note_refusal(f"{later.name} runs apart, for the sake of the backward pass")
                return later.function(y) if later else y
        return self._apart(x, layer, norm, residual)

    def _can_fuse(self, x: Tensor, residual: Any) -> bool:
        if not isinstance(x, Tensor) or not (x.is_cuda or x.is_cpu):
            return False
        if self.convolution and x.dim() != CONVOLUTIONS[self.convolution][0] + 2:
            return False
        dtype = autocast_type(x) if self.convolution else x.dtype
        return not self.addition or (isinstance(residual, Tensor) and residual.dtype == dtype)

    def _leaves_activation(self, x: Tensor, layer: Arguments, residual: Any) -> bool:
        """Whether a backward pass would need the activation's input, and could not get it cheaply and safely."""
        if not self.activation or self.activation.name == "relu":
            return False
        if self.norm:
            return bool(self.addition and not self.addition.may_be_saved and torch.is_grad_enabled())
        return not self.activation.saves_result and is_differentiating(x, *layer[:2], residual)

    def _fused(
        self, x: Tensor, layer: Arguments, norm: Arguments, residual: Any, activation: str | None, bypass: Any
    ) -> Tensor:
        if not self.norm:
            return functional.convolution_activation(x, *layer, activation=activation, residual=residual)
        if self.norm is synchronized_batch_norm:
            return train(x, norm, activation, residual)
        if not self.convolution:
            return functional.batch_norm_activation(x, *norm, activation=activation, residual=residual)
        mean, var, scale, shift, training, momentum, eps = norm
        return convolution_batch_norm(
            x,
            *layer,
            running_mean=mean,
            running_var=var,
            scale=scale,
            shift=shift,
            training=training,
            momentum=momentum,
            eps=eps,
            activation=activation,
            residual=residual,
            bypass=bypass,
        )

    def _apart(self, x: Tensor, layer: Arguments, norm: Arguments, residual: Any) -> Tensor:
        if self.convolution:
            weight, bias, stride, padding, dilation, transposed, output_padding, groups = layer
            rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
            x = ROUTES[self.convolution](x, weight, bias, stride, padding, *rest)
        if self.norm:
            x = ROUTES.get(self.norm, self.norm)(x, *norm)
        if self.addition:
            x = self.addition.function(residual, x) if self.addition.is_first else self.addition.function(x, residual)
        return self.activation.function(x) if self.activation else x


def _differ(a: Tensor, b: Tensor) -> bool:
    """Whether a, which broadcasts to b, has its dimensions in another order in memory."""
    if a.stride() == b.stride():
        return False
    strides = sorted((a.stride(i), b.stride(i)) for i in range(-a.dim(), 0) if a.size(i) > 1 and a.stride(i))
    return any(inner[1] > outer[1] for inner, outer in itertools.pairwise(strides))


@dataclass(frozen=True)
class NormChain:
    """A group or layer norm, and its activation."""

    norm: Any
    activation: Nonlinearity | None
    is_narrowed: bool
    """Whether one convolution or product alone uses the result, so that autocast would narrow it at once."""

    @property
    def __name__(self) -> str:
        return " + ".join(filter(None, [self.norm.__name__, _name(self.activation)]))

    def __call__(self, x: Tensor, norm: Arguments, weights: Arguments) -> Tensor:
        """`weights` are those of the convolutions that use the result, if nothing else does."""
        if isinstance(x, Tensor) and (x.is_cuda or x.is_cpu):
            try:
                if self.is_narrowed and x.dtype == autocast_type(x):  # the sums are in fp32 either way
                    with torch._C._DisableAutocast():
                        return self._fused(x, norm, weights)
                return self._fused(x, norm, weights)
            except REFUSALS:
                pass
        y = ROUTES[self.norm](x, *norm)
        return self.activation.function(y) if self.activation else y

    def _fused(self, x: Tensor, norm: Arguments, weights: Arguments) -> Tensor:
        if self.norm is F.layer_norm:
            return functional.layer_norm(x, *norm)
        y = functional.group_norm_activation(x, *norm, activation=_name(self.activation))
        # PyTorch's result is contiguous on a GPU. Nobody can tell, if the next results are channels last anyway.
        is_hidden = weights and all(w.stride(1) == 1 and w.stride(-1) > 1 for w in weights)
        return y if is_hidden or not y.is_cuda else y.contiguous()


def bypassed(bypass: list[Tensor], x: Tensor) -> Tensor:
    """x, or the view of it that a convolution has left."""
    return bypass.pop() if bypass else x


def count_batches(*counters: Tensor) -> None:
    """Adds 1 to each, in one launch."""
    if len(set(map(id, counters))) == len(counters):
        torch._foreach_add_(counters, 1)
        return
    for counter in counters:
        counter.add_(1)

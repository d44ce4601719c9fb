"""Chooses the passes of a convolution and its batch norm in training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from solvent.core.db import shipped
from solvent.core.invoker import Tensors
from solvent.framework.binding import picker
from solvent.framework.dispatch import runner
from solvent.ops.batch_norm import problem as batch_norm
from solvent.ops.batch_norm.arguments import SCALARS, TENSORS
from solvent.ops.batch_norm.statistics import batch_statistics
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.fused.batch_norm_autograd import Passes, Shortcut, Training, WithShortcut
from solvent.ops.conv.fused.batch_norm_links import Links
from solvent.ops.conv.fused.batch_norm_pool import pool_of, pooled
from solvent.ops.conv.fused.batch_norm_stats import Measuring, applying, measuring
from solvent.ops.conv.problem import FORWARD
from solvent.ops.conv.prologue import Prologue
from solvent.runtime.device import describe
from solvent.runtime.precision import convolution_modes


class Extras(NamedTuple):
    """What a call in training is asked for besides its own passes."""

    is_linked: bool
    """Whether the norm is linked to the next convolution, which may use the mask of a ReLU after a residual."""
    defers: bool
    """Whether the norm is a `DeferredNorm` or, if it is linked, a `DeferredInput`."""
    residual_types: tuple[str, ...]
    """The types of the scale and the shift of a norm that is deferred in the residual."""
    pooling: tuple[Any, ...] | None
    residual_last: bool

    @property
    def are_required(self) -> bool:
        return bool(self.residual_types or self.pooling or self.residual_last)


def resolve_training(
    layer: ConvLayer, operands: Tensors, norm: batch_norm.BatchNormProblem, extras: Extras, prologue: Prologue | None
) -> tuple[Callable[..., Any], bool] | None:
    """None if the `extras`, or the `prologue` of a `DeferredInput`, cannot be part of the call."""
    x = operands[0]
    if not (found := _measured(layer, operands, norm, extras, prologue)) and (extras.are_required or prologue):
        return None
    training, cacheable = found or _separate(layer, operands, norm, extras.defers and extras.is_linked)
    run = training.__call__
    # The dgrad kernels that add a gradient are known to beat the vendor's on tensor cores, where Solvent's lead.
    is_tf32 = x.dtype == torch.float32 and x.is_cuda and convolution_modes()[0]
    if (x.dtype.itemsize == 2 or is_tf32) and (x.is_cpu or shipped.covers(describe(x.device))):
        return run, cacheable

    def without_dgrad_links(*given: Any) -> Any:
        *arguments, links = given
        return run(*arguments, Links(deferred=links.deferred, residual_norm=links.residual_norm))

    return without_dgrad_links, cacheable


def _measured(
    layer: ConvLayer, operands: Tensors, norm: batch_norm.BatchNormProblem, extras: Extras, prologue: Prologue | None
) -> tuple[Training, bool] | None:
    """The convolution with its statistics, and then a pass that only applies them. None if that does not pay."""
    device, settings = operands[0].device, layer.settings
    can_share = norm.activation in (None, batch_norm.RELU) and not extras.residual_last
    if extras.residual_types and not (can_share and extras.residual_types == (str(norm.scale), str(norm.bias))):
        return None
    if not (found := measuring(layer, operands, norm.running, prologue=prologue)):
        return None
    measure, cacheable = found
    if extras.pooling:
        if prologue or not (pool := pool_of(norm, *extras.pooling)):
            return None
        training, may_cache = pooled(layer, measure, norm, pool, device)
        return training, cacheable and may_cache
    if extras.defers:
        return (Training if extras.is_linked else Shortcut)(layer, _deferring(measure), norm, prologue), cacheable
    fields = {"residual_norm": bool(extras.residual_types), "residual_last": extras.residual_last}
    normalize, may_cache = applying(norm, device, settings, extras.is_linked, **fields)
    shares_sums = extras.residual_types and extras.is_linked and norm.activation

    def passes(x: Tensor, w: Tensor, bias: Any, residual: Any, scale: Any, shift: Any, *rest: Any) -> Sequence[Any]:
        z, mean, invstd = measure(x, w, bias, *rest[:-1])
        others: Any = rest[-1].residual_norm.vectors if extras.residual_types else ()
        y, *mask = normalize(z, residual, scale, shift, mean, invstd, *others)
        more = (residual.detach(), others[0], *others[2:]) if shares_sums else ()
        return z, y, mean, invstd, mask[0] if mask else None, *more

    norm = replace(norm, residual=None) if extras.residual_last else norm  # its gradient is the result's
    return (WithShortcut if shares_sums else Training)(layer, passes, norm, prologue), cacheable and may_cache


def _deferring(measure: Measuring) -> Passes:
    def passes(x: Tensor, w: Tensor, bias: Any, _: None, scale: Any, shift: Any, *rest: Any) -> Sequence[Any]:
        z, mean, invstd = measure(x, w, bias, *rest[:-1])
        rest[-1].deferred.vectors = scale, shift, mean, invstd
        return z, z.detach(), mean, invstd, None

    return passes


def _separate(
    layer: ConvLayer, operands: Tensors, norm: batch_norm.BatchNormProblem, defers: bool
) -> tuple[Training, bool]:
    """The plain convolution, and then the norm's own training pass, or if it `defers` only that for its statistics."""
    run, cacheable = layer.bind(FORWARD, operands)

    def convolve(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        return run((x, w) if bias is None else (x, w, bias))[0]

    def measure(x: Tensor, w: Tensor, bias: Any, mean: Any, var: Any, eps: float, momentum: float) -> Tensors:
        return (z := convolve(x, w, bias)), *batch_statistics(z, mean, var, momentum, eps)

    if defers:
        return Training(layer, _deferring(measure), norm), cacheable
    normalize, may_cache = runner(norm, operands[0].device, layer.settings)
    inputs = picker((*TENSORS, *SCALARS), (*norm.named_inputs, *norm.scalars))

    def passes(x: Tensor, w: Tensor, bias: Tensor | None, *others: Any) -> Sequence[Any]:
        return (z := convolve(x, w, bias)), *normalize(inputs((z, *others))), None

    return Training(layer, passes, norm), cacheable and may_cache

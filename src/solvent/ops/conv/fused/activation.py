"""The convolution function with a fused epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from solvent.activations.spec import Activation
from solvent.core.calls import frozen, is_differentiating, is_traced
from solvent.core.options import CURRENT, Options
from solvent.errors import UsageError
from solvent.framework.arguments import check_broadcasts, check_tensors, real
from solvent.framework.autocast import activated, autocast
from solvent.framework.dispatch import dispatch, in_graph
from solvent.ops.conv.autograd import with_own_input
from solvent.ops.conv.functional import Sizes
from solvent.ops.conv.fused.activated_input import ActivatedStep
from solvent.ops.conv.fused.batch_norm_links import NormLink
from solvent.ops.conv.fused.concatenation import ConcatenatedStep
from solvent.ops.conv.fused.group_norm_stats import GroupNorm, measuring
from solvent.ops.conv.fused.linked_input import InputNorm, LinkedStep
from solvent.ops.conv.fused.normalized_input import LinkedNormalizedStep, NormalizedStep
from solvent.ops.conv.fused.prologue import SourceChanges, joined, layer_of, source_fields, split
from solvent.ops.conv.fused_autograd import FusedStep
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.torch_internals import is_any_autocast_enabled


def convolution_activation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
    *,
    activation: str | None = "relu",
    residual: Tensor | None = None,
    alpha: float | None = None,
    beta: float | None = None,
) -> Tensor:
    """`activation(alpha * convolution(...) + bias + beta * residual)`, applied to the sums before they are stored.

    Args:
        activation: None, or a name that `activation` takes, such as "silu" or "leaky_relu:0.2".
        residual: A tensor that broadcasts to the output. It is fused if it has the output's type; else it promotes.
        alpha: The convolution's factor; None stands for 1. All numbers share one choice and one kernel.
        beta: The residual's factor, likewise.
    """
    layer = stride, padding, dilation, transposed, output_padding, groups
    return fuse((input, weight, bias, residual), layer, activation, alpha, beta)  # type: ignore[no-any-return]


def fuse(
    tensors: tuple[Any, ...],
    layer: tuple[Any, ...],
    activation: Any,
    alpha: Any = None,
    beta: Any = None,
    channels_last: bool = False,
    source: SourceChanges | None = None,
    group_norm: GroupNorm | None = None,
    input_norm: NormLink | None = None,
) -> Any:
    """`convolution_activation`, whose result is in channels last on request, whatever its operands are in.

    Where it pays to gather the statistics of a `group_norm`, the result is a tuple that ends with the mean and invstd.
    """
    others = layer, activation, alpha, beta, channels_last, source, group_norm, input_norm
    if is_dynamo_compiling():
        return in_graph((fuse,), tensors, *others)
    if has_torch_function(tensors):
        return handle_torch_function(fuse, tensors, tensors, *others)
    if is_any_autocast_enabled():
        input, weight, bias, residual = tensors
        tensors = autocast(input), autocast(weight), autocast(bias), residual
    vectors, form = split(source)
    tensors += vectors
    offers = [offer] if input_norm and (offer := InputNorm.accept(input_norm)) else []
    arguments = *layer, activation, alpha is not None or beta is not None, channels_last, form, group_norm, bool(offers)
    scalars = *offers, _factor(alpha, "alpha"), _factor(beta, "beta")
    return dispatch(_resolve, tensors, arguments, CURRENT.get(), *scalars)


def _factor(value: Any, name: str) -> float:
    return 1.0 if value is None else real(value, name)


def _check(input: Any, weight: Any, bias: Any, residual: Any) -> None:
    check_tensors({"input": input, "weight": weight} | ({} if bias is None else {"bias": bias}), same_type=True)
    typed = {"input": input} | ({} if residual is None else {"residual": residual})
    check_tensors(typed)
    for name, tensor in typed.items():
        if tensor.dtype not in FLOAT_TYPES:
            raise UsageError(f"{name} has type {tensor.dtype}; an epilogue computes in real floating-point types")


def _resolve(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    """`arguments` are the layer's, the activation, whether it is scaled and gives channels last, a form and a norm.

    That form, and any tensors after the residual, are those of `SourceChanges`. The last argument says whether an
    `InputNorm` comes before alpha.
    """
    x, w, bias, residual, *vectors = tensors
    *sizes, name, scaled, channels_last, form, norm, linked = frozen(arguments)
    _check(x, w, bias, residual)
    activation = None if name is None else Activation.parse(name)
    layer = layer_of((x, w, bias), sizes, source := joined(vectors, form), settings, channels_last)
    shapes = layer.geometry

    def again(name: str | None, *given: Any, norm: GroupNorm | None = None) -> Tensor:
        is_linked = isinstance(given[-3], InputNorm)
        changed, end = (*sizes, name, scaled, channels_last, form, norm, is_linked), -2 - is_linked
        return dispatch(_resolve, given[:end], changed, settings, *given[end:])  # type: ignore[no-any-return]

    def broadcast(x: Tensor, w: Tensor, bias: Any, residual: Tensor, *rest: Any) -> Tensor:
        return again(name, x, w, bias, residual.expand(shapes.output), *rest, norm=norm)

    def unfused(x: Tensor, w: Tensor, bias: Any, residual: Tensor, *rest: Any) -> Tensor:
        z = torch.add(again(None, x, w, bias, None, *rest), residual, alpha=rest[-1])
        return activated(activation, z)

    recomputes = activation is not None and not activation.shows_its_slope(x.dtype)
    # A trace knows whether it has a backward pass, which is quicker if the activation's input is kept.
    if activation and (not activation.can_fuse or (recomputes and is_traced() and is_differentiating(*tensors))):
        return lambda *given: activated(activation, again(None, *given)), True
    if residual is not None:
        check_broadcasts("residual", residual, shapes.output)
        if residual.dtype != x.dtype:  # before expanding, as a tensor without dimensions promotes less
            return unfused, True
        if residual.shape != shapes.output:
            return broadcast, True
    recompute = functools.partial(again, None) if recomputes else None
    measure = functools.partial(measuring, layer, (x, w, bias), norm) if norm else None
    fields = source_fields(x, source) | {"measure": measure}
    if source and source.is_activation:  # PyTorch saves no padded copy of this input
        return ActivatedStep(layer, layer.direction, tensors, activation, scaled, recompute, **fields).resolved()
    plain, with_link = (
        (NormalizedStep, LinkedNormalizedStep) if source and source.is_deferred else (FusedStep, LinkedStep)
    )
    step = ConcatenatedStep if "sources" in fields else with_link if linked else plain
    call, cacheable = step(layer, layer.direction, tensors, activation, scaled, recompute, **fields).resolved()
    return with_own_input(call, layer), cacheable

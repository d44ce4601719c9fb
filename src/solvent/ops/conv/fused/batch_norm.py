"""A convolution and the batch norm that follows it, as one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from solvent.activations.spec import Activation
from solvent.core.calls import frozen, is_differentiating, is_traced
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import layout_strides
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats
from solvent.framework.autocast import autocast, autocast_type
from solvent.framework.binding import picker
from solvent.framework.dispatch import dispatch, has_kernels
from solvent.ops.batch_norm import problem as batch_norm
from solvent.ops.batch_norm.arguments import SCALARS, check, check_running, is_plain, problem_of
from solvent.ops.batch_norm.functional import batch_norm_activation
from solvent.ops.conv.autograd import SOURCE_NAMES, ConvLayer, input_names, with_own_input
from solvent.ops.conv.functional import Sizes, convolution
from solvent.ops.conv.fused.activation import fuse
from solvent.ops.conv.fused.batch_norm_links import NO_LINKS, Links
from solvent.ops.conv.fused.batch_norm_sources import resolve_sources
from solvent.ops.conv.fused.batch_norm_training import Extras, resolve_training
from solvent.ops.conv.fused.prologue import SourceChanges, joined, layer_of, source_fields, split
from solvent.ops.conv.problem import Norm
from solvent.ops.conv.prologue import VECTORS
from solvent.runtime.torch_internals import is_any_autocast_enabled

_ARGUMENTS = ("input", "weight", "bias", "residual", "scale", "shift", *batch_norm.RUNNING, *SCALARS, "links")
_OWN = _ARGUMENTS.index("eps")
"""The number of a call's tensors, which the vectors of `SourceChanges` may follow."""
_Call = Callable[..., Tensor]
"""A resolved call, which takes the `_ARGUMENTS`."""


def convolution_batch_norm(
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
    running_mean: Tensor | None,
    running_var: Tensor | None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
    residual: Tensor | None = None,
    channels_last: bool = False,
    source: SourceChanges | None = None,
    links: Links = NO_LINKS,
    pooling: tuple[Any, ...] | None = None,
    residual_last: bool = False,
) -> Tensor | None:
    """`activation(batch_norm(convolution(...)) + residual)`. `scale` and `shift` are the norm's weight and bias.

    Where nothing is differentiated, a frozen norm is part of the convolution's epilogue. In training, that may
    gather the batch's statistics, and `links` may share passes with other calls. With `channels_last` the result has
    that layout, whatever the operands'.

    `pooling` has the kernel, stride, padding, dilation and ceiling mode of a max pool that follows, and
    `residual_last` adds the residual after the activation. If the call cannot take one of those in, or a norm that is
    deferred in its residual, it does nothing and returns None.
    """
    tensors: tuple[Any, ...] = input, weight, bias, residual, scale, shift, running_mean, running_var
    layer = stride, padding, dilation, transposed, output_padding, groups
    deferred = links.residual_norm.vectors if links.residual_norm else ()
    are_plain = type(eps) is type(momentum) is float
    # A tracer has a function mode of its own, which need not see the steps.
    if is_dynamo_compiling() or (has_torch_function(tensors) and not is_traced()) or not (are_plain and eps >= 0):
        if deferred or pooling or residual_last:
            return None
        return _composed(tensors, layer, channels_last, training, activation, eps, momentum, source)
    narrows = False
    if is_any_autocast_enabled():  # in training, a weight's cast is part of the one autograd node
        x = autocast(input)
        narrows = training and _is_narrowed(weight, x)
        operands = x, weight if narrows else autocast(weight), bias if bias is None else autocast(bias)
        tensors = *operands, residual, scale, shift, running_mean, running_var
        if x is not input:
            links = links._replace(residual_grad=None, input_norm=None)
    vectors, form = split(source)
    try:
        may_fuse = not is_differentiating(*((running_mean, running_var) if training else tensors + vectors))
    except AttributeError:  # what is no tensor is left to the checks
        may_fuse = False
    is_linked = links.output_norm is not None and torch.is_grad_enabled()
    residual_types = tuple(map(_type_of, deferred[:2])) if deferred else ()
    extras = is_linked, links.deferred is not None, residual_types, pooling, residual_last
    arguments = *layer, channels_last, training, activation, may_fuse, narrows, extras, form
    return dispatch(_resolve, tensors + vectors, arguments, CURRENT.get(), eps, momentum, links)  # type: ignore[no-any-return]


def _type_of(vector: Tensor | None) -> str:
    return str(None if vector is None else vector.dtype)


def _is_narrowed(weight: Any, x: Any) -> bool:
    """Whether autocast gives an fp32 weight the input's type. A computed weight is cast apart, so that it is freed."""
    if not (isinstance(weight, Tensor) and isinstance(x, Tensor) and weight.dtype is torch.float32):
        return False
    return weight.is_leaf and x.dtype.itemsize == 2 and autocast_type(weight) is x.dtype


def _declined(*_: Any) -> Any:
    """Stands for a call whose `Extras` cannot be part of it."""
    return None


def _composed(
    tensors: Sequence[Any],
    layer: Sequence[Any],
    channels_last: bool,
    training: bool,
    name: Any,
    eps: Any,
    momentum: Any,
    source: SourceChanges | None,
) -> Tensor:
    x, w, bias, residual, scale, shift, mean, var = tensors
    if channels_last or source:
        z = fuse((x, w, bias, None), tuple(layer), None, channels_last=channels_last, source=source)
    else:
        z = convolution(x, w, bias, *layer)
    norm = mean, var, scale, shift, training, momentum, eps
    return batch_norm_activation(z, *norm, activation=name, residual=residual)


def _problems(
    tensors: Sequence[Any],
    sizes: Sequence[Any],
    source: SourceChanges | None,
    channels_last: bool,
    training: bool,
    name: Any,
    settings: Options,
) -> tuple[ConvLayer, batch_norm.BatchNormProblem] | tuple[None, None]:
    """The layer and the norm's problem that the two functions would run. None, or an error, if either does more."""
    x, w, bias, residual, scale, shift, mean, var = tensors
    check_floats({"input": x, "weight": w, "bias": bias, "residual": residual}, same_type=True)
    if x.is_meta or not (x.numel() and w.numel() and has_kernels(x.device)):
        return None, None
    layer = layer_of((x, w, bias), sizes, source, settings, channels_last)
    shape = layer.geometry.output
    check({"input": x.new_empty(()).expand(shape), "weight": scale, "bias": shift, "mean": mean, "var": var})
    check_running(mean, var, are_needed=not training)
    z = torch.empty_strided(shape, layout_strides(shape, layer.channels_last), dtype=x.dtype, device="meta")
    if (
        not all(map(is_plain, (scale, shift, mean, var)))
        or (scale is not None and shift is not None and scale.dtype != shift.dtype)
        or (residual is not None and residual.shape != shape)
        or (training and z.numel() == shape[1])
    ):
        return None, None
    fields = {"residual": residual, "scale": scale, "bias": shift, "running": mean}
    direction = batch_norm.FORWARD if training else batch_norm.INFERENCE
    activation = None if name is None else Activation.parse(name)
    return layer, problem_of(direction, z, saved=training, activation=activation, **fields)


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[_Call, bool]:
    *sizes, channels_last, training, name, may_fuse, narrows, wanted, form = frozen(arguments)
    extras = Extras(*wanted)
    (x, w, bias, *others), vectors = tensors[:_OWN], tensors[_OWN:]
    operands, source = (x, w.to(x.dtype) if narrows else w, bias), joined(vectors, form)

    def composed(*given: Any) -> Tensor:
        *tensors, eps, momentum, _ = given
        source = joined(tensors[_OWN:], form)
        return _composed(tensors[:_OWN], sizes, channels_last, training, name, eps, momentum, source)

    fallback = _declined if extras.are_required else composed
    try:
        layer, norm = _problems((*operands, *others), sizes, source, channels_last, bool(training), name, settings)
    except (UsageError, TypeError):  # the two functions have their own words for a mistake, and take more
        return fallback, True
    if not (layer and norm and may_fuse) or (training and layer.geometry.transposed):
        return fallback, True
    present = [tensor for tensor in operands if tensor is not None]
    if training and source and not source.is_deferred:
        if extras.are_required:
            return _declined, True
        return resolve_sources(layer, present, source_fields(x, source), norm, extras.is_linked) or (composed, True)
    if training:
        if not (found := resolve_training(layer, present, norm, extras, source_fields(x, source).get("prologue"))):
            return fallback, True
        return with_own_input(found[0], layer), found[1]
    if extras.are_required:
        return _declined, True
    assert norm.running
    epilogue = {"residual": norm.residual, "activation": norm.activation, **source_fields(x, source)}
    layer = replace(layer, channels_last=norm.channels_last)
    run, cacheable = layer.bind(layer.direction, operands, norm=Norm(norm.scale, norm.bias, norm.running), **epilogue)
    names = *_ARGUMENTS[:_OWN], *(*VECTORS, *SOURCE_NAMES[1:])[: len(vectors)], *_ARGUMENTS[_OWN:]
    inputs = picker(names, (*input_names(zip(names, tensors, strict=False)), "eps"))
    return lambda *given: run(inputs(given))[0], cacheable

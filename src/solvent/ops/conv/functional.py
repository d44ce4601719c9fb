"""The convolution functions, with PyTorch's signatures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_cudnn_enabled, _get_mkldnn_enabled, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_variadic

from solvent.core.calls import CALLS, autocast, frozen, is_lazy, is_traced, keep, materialized, spelling, tensor_key
from solvent.core.dlpack import all_imported, is_array
from solvent.core.options import CURRENT
from solvent.errors import UsageError
from solvent.framework.arguments import check_tensors
from solvent.framework.dispatch import in_graph
from solvent.ops.conv.arguments import geometry
from solvent.ops.conv.autograd import ConvLayer, with_own_input
from solvent.ops.conv.problem import BACKWARD_DATA, BACKWARD_WEIGHTS, BIAS, FORWARD
from solvent.ops.conv.traced import layer_of, step_of
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.precision import convolution_modes

Sizes = int | Sequence[int]
_Call = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_Arguments = tuple[Any, ...]
"""Stride, padding, dilation, transposed, output padding and groups, as the caller gave them."""


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return _convolve(1, input, weight, bias, (stride, padding, dilation, False, 0, groups))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return _convolve(2, input, weight, bias, (stride, padding, dilation, False, 0, groups))


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    return _convolve(3, input, weight, bias, (stride, padding, dilation, False, 0, groups))


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`."""
    return _convolve(1, input, weight, bias, (stride, padding, dilation, True, output_padding, groups))


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`."""
    return _convolve(2, input, weight, bias, (stride, padding, dilation, True, output_padding, groups))


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose3d`."""
    return _convolve(3, input, weight, bias, (stride, padding, dilation, True, output_padding, groups))


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    """As `torch.ops.aten.convolution`."""
    arguments = frozen((stride, padding, dilation, transposed, output_padding, groups))
    return _convolve(None, input, weight, bias, arguments)


def convolution_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Sequence[int] | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """As `torch.ops.aten.convolution_backward`: the gradients that `output_mask` asks for, else None."""
    arguments = frozen((stride, padding, dilation, transposed, output_padding, groups))
    everything: _Arguments = (grad_output, input, weight, bias_sizes, *arguments, output_mask)
    if is_dynamo_compiling():
        return in_graph((convolution_backward,), *everything)  # type: ignore[no-any-return]
    if has_torch_function_variadic(grad_output, input, weight):
        return handle_torch_function(convolution_backward, everything[:3], *everything)
    key, layer = _look_up("backward", input, weight, grad_output, arguments)
    if layer is None:
        if any(map(is_array, everything[:3])):
            return convolution_backward(*all_imported(everything[:3]), *everything[3:])
        _check(input=input, weight=weight, grad_output=grad_output)
        if input.is_complex():
            raise UsageError("input is complex; for that, differentiate `convolution` with autograd")
        layer = _layer(input, weight, None, arguments)
        if grad_output.shape != layer.geometry.output:
            raise UsageError(
                f"grad_output must have shape {list(layer.geometry.output)}, not {list(grad_output.shape)}"
            )
        keep(key, layer)
    if len(output_mask) != 3:
        raise UsageError(f"output_mask must have three elements, not {output_mask}")
    x, y = (grad_output, input) if transposed else (input, grad_output)
    return (
        layer.run(FORWARD if transposed else BACKWARD_DATA, grad_output, weight) if output_mask[0] else None,
        layer.run(BACKWARD_WEIGHTS, x, y) if output_mask[1] else None,
        layer.run(BIAS, grad_output) if output_mask[2] else None,
    )


def _convolve(rank: int | None, input: Tensor, weight: Tensor, bias: Tensor | None, arguments: _Arguments) -> Tensor:
    if is_dynamo_compiling():
        return in_graph((_convolve,), rank, input, weight, bias, arguments)  # type: ignore[no-any-return]
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(_convolve, (input, weight, bias), rank, input, weight, bias, arguments)
    if _is_any_autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    call: _Call | None
    key, call = _look_up(rank, input, weight, bias, arguments)
    if call is None:
        if any(map(is_array, (input, weight, bias))):
            input, weight, bias = all_imported((input, weight, bias))
            return _convolve(rank, input, weight, bias, arguments)
        call, cacheable = _resolve(rank, input, weight, bias, arguments)
        if cacheable:
            keep(key, call)
    return call(input, weight, bias)


def _look_up(kind: object, a: Tensor, b: Tensor, c: Tensor | None, arguments: _Arguments) -> tuple[Any, Any]:
    """The call's key and what is cached under it. Arguments that make no key are left to the checks."""
    if is_traced():
        return None, None
    try:
        third = None if c is None else tensor_key(c)
        # The result's layout follows the library that PyTorch would use.
        switches = CURRENT.get(), convolution_modes(), _get_cudnn_enabled(), _get_mkldnn_enabled()
        key = (kind, arguments, spelling(arguments), tensor_key(a), tensor_key(b), third, switches)
    except (AttributeError, TypeError, RuntimeError):
        return None, None
    try:
        return key, CALLS.get(key)
    except TypeError:
        return _look_up(kind, a, b, c, frozen(arguments)) if list in map(type, arguments) else (None, None)


def _check(**tensors: Any) -> None:
    """All have the first one's type. A bias may be None."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None or name != "bias"}
    check_tensors(given, same_type=True)
    if given["input"].dtype not in FLOAT_TYPES and not given["input"].is_complex():
        raise UsageError(f"input has type {given['input'].dtype}; Solvent computes in floating-point and complex types")


def _layer(input: Tensor, weight: Tensor, bias: Tensor | None, arguments: _Arguments) -> ConvLayer:
    shapes = geometry(tuple(input.shape), tuple(weight.shape), None if bias is None else tuple(bias.shape), *arguments)
    return layer_of(input, weight, shapes, CURRENT.get())


def _resolve(
    rank: int | None, input: Tensor, weight: Tensor, bias: Tensor | None, arguments: _Arguments
) -> tuple[_Call, bool]:
    """Checks a new call and chooses its solver. Also tells whether the choice may be cached."""
    _check(input=input, weight=weight, bias=bias)
    arguments = frozen(arguments)

    def again(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return _convolve(rank, x, w, b, arguments)

    if rank and input.dim() == rank + 1:
        return lambda x, w, b: again(x.unsqueeze(0), w, b).squeeze(0), True
    if rank and input.dim() != rank + 2:
        raise UsageError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input, but got shape {list(input.shape)}"
        )
    if any(map(is_lazy, (input, weight, bias))):
        return lambda x, w, b: again(materialized(x), materialized(w), materialized(b)), False
    layer = _layer(input, weight, bias, arguments)
    if input.is_complex():
        return lambda x, w, b: _from_real_parts(again, x, w, b), False
    operands = (input, weight) if bias is None else (input, weight, bias)
    step = step_of(layer, BACKWARD_DATA if layer.geometry.transposed else FORWARD, operands)
    return with_own_input(step.call, layer), step.cacheable


def _from_real_parts(call: _Call, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    real_bias, imaginary_bias = (None, None) if bias is None else (bias.real, bias.imag)
    with torch.autocast(x.device.type, enabled=False):
        real = call(x.real, w.real, real_bias) - call(x.imag, w.imag, None)
        return torch.complex(real, call(x.real, w.imag, imaginary_bias) + call(x.imag, w.real, None))

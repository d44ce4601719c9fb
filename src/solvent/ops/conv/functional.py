"""The convolution functions, with PyTorch's signatures."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function_variadic

from solvent.core.calls import frozen
from solvent.core.options import CURRENT, Options
from solvent.errors import UsageError
from solvent.framework.arguments import check_tensors
from solvent.framework.autocast import autocast
from solvent.framework.dispatch import dispatch, in_graph
from solvent.ops.conv import traced  # noqa: F401 (it defines the operator)
from solvent.ops.conv.arguments import geometry
from solvent.ops.conv.autograd import OPERANDS, ConvLayer, ConvStep, with_own_input
from solvent.runtime.dtypes import FLOAT_TYPES
from solvent.runtime.torch_internals import is_any_autocast_enabled

Sizes = int | Sequence[int]
_Call = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_Arguments = tuple[Any, ...]
"""The rank or None; then stride, padding, dilation, transposed, output padding and groups, as the caller gave them."""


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
    return _convolve(input, weight, bias, (1, stride, padding, dilation, False, 0, groups))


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
    return _convolve(input, weight, bias, (2, stride, padding, dilation, False, 0, groups))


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
    return _convolve(input, weight, bias, (3, stride, padding, dilation, False, 0, groups))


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
    return _convolve(input, weight, bias, (1, stride, padding, dilation, True, output_padding, groups))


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
    return _convolve(input, weight, bias, (2, stride, padding, dilation, True, output_padding, groups))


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
    return _convolve(input, weight, bias, (3, stride, padding, dilation, True, output_padding, groups))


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
    return _convolve(input, weight, bias, frozen((None, stride, padding, dilation, transposed, output_padding, groups)))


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
    tensors: tuple[Any, ...] = grad_output, input, weight
    layer: _Arguments = frozen((stride, padding, dilation, transposed, output_padding, groups))
    everything: _Arguments = (*tensors, bias_sizes, *layer, output_mask)
    if is_dynamo_compiling():
        return in_graph((convolution_backward,), *everything)  # type: ignore[no-any-return]
    if has_torch_function_variadic(*tensors):
        return handle_torch_function(convolution_backward, tensors, *everything)
    found = dispatch(_resolve_backward, tensors, (*layer, tuple(output_mask)), CURRENT.get())
    return found.get("da"), found.get("db"), found.get("dbias")


def _resolve_backward(
    tensors: Sequence[Any], arguments: _Arguments, settings: Options
) -> tuple[Callable[..., Any], bool]:
    (grad_output, input, weight), (*sizes, output_mask) = tensors, arguments
    _check(input=input, weight=weight, grad_output=grad_output)
    if input.is_complex():
        raise UsageError("input is complex; for that, differentiate `convolution` with autograd")
    layer = _layer(input, weight, None, sizes, settings)
    if grad_output.shape != layer.geometry.output:
        raise UsageError(f"grad_output must have shape {list(layer.geometry.output)}, not {list(grad_output.shape)}")
    if len(output_mask) != 3:
        raise UsageError(f"output_mask must have three elements, not {list(output_mask)}")
    wanted = tuple(itertools.compress(OPERANDS, output_mask))
    return layer.resolve_gradients(tensors, (layer.direction, wanted), settings)


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, arguments: _Arguments) -> Tensor:
    if is_dynamo_compiling():
        return in_graph((_convolve,), input, weight, bias, arguments)  # type: ignore[no-any-return]
    if has_torch_function_variadic(input, weight, bias):
        return handle_torch_function(_convolve, (input, weight, bias), input, weight, bias, arguments)
    if is_any_autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    return dispatch(_resolve, (input, weight, bias), arguments, CURRENT.get())  # type: ignore[no-any-return]


def _check(**tensors: Any) -> None:
    """Checks that the tensors have one type and device. A bias may be None."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None or name != "bias"}
    check_tensors(given, same_type=True)
    if given["input"].dtype not in FLOAT_TYPES and not given["input"].is_complex():
        raise UsageError(f"input has type {given['input'].dtype}; Solvent computes in floating-point and complex types")


def _layer(input: Tensor, weight: Tensor, bias: Tensor | None, sizes: Sequence[Any], settings: Options) -> ConvLayer:
    shapes = geometry(tuple(input.shape), tuple(weight.shape), None if bias is None else tuple(bias.shape), *sizes)
    return ConvLayer.of(input, weight, shapes, settings)


def _resolve(tensors: Sequence[Any], arguments: _Arguments, settings: Options) -> tuple[_Call, bool]:
    (input, weight, bias), (rank, *sizes) = tensors, arguments
    _check(input=input, weight=weight, bias=bias)

    def again(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return dispatch(_resolve, (x, w, b), arguments, settings)  # type: ignore[no-any-return]

    if rank and input.dim() == rank + 1:
        return lambda x, w, b: again(x.unsqueeze(0), w, b).squeeze(0), True
    if rank and input.dim() != rank + 2:
        raise UsageError(
            f"Expected {rank + 1}D (unbatched) or {rank + 2}D (batched) input, but got shape {list(input.shape)}"
        )
    layer = _layer(input, weight, bias, sizes, settings)
    if input.is_complex():
        return lambda x, w, b: _from_real_parts(again, x, w, b), True
    call, cacheable = ConvStep(layer, layer.direction, dict(zip(OPERANDS, tensors, strict=True))).resolved()
    return with_own_input(call, layer), cacheable


def _from_real_parts(call: _Call, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    real_bias, imaginary_bias = (None, None) if bias is None else (bias.real, bias.imag)
    real = call(x.real, w.real, real_bias) - call(x.imag, w.imag, None)
    return torch.complex(real, call(x.real, w.imag, imaginary_bias) + call(x.imag, w.real, None))

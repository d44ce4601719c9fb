"""The activation functions, with PyTorch's signatures, and one that takes any by name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from solvent.activations.spec import Activation
from solvent.core.calls import is_differentiating, is_lazy, is_traced
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats, has_no_work, real
from solvent.framework.autocast import activated, autocast, in_fp32
from solvent.framework.autograd import Operation
from solvent.framework.dispatch import call, dispatch, goes_to_pytorch, in_graph, writes
from solvent.framework.memory_format import packed_like
from solvent.framework.problem import FORWARD
from solvent.framework.vendor_solver import with_strides
from solvent.ops.activation.problem import ActivationProblem
from solvent.ops.activation.solvers.vendor import as_in_pytorch
from solvent.runtime.torch_internals import forward_ad_level, is_any_autocast_enabled, is_view

_NO_THRESHOLD = 1e29
"""Stands for an infinite softplus threshold, as only a clamp takes infinite numbers."""


def activation(input: Tensor, name: str, inplace: bool = False) -> Tensor:
    """Any activation by its name and numbers, such as "silu", "leaky_relu:0.2" or "power:1:1:2"."""
    if inplace and isinstance(input, Tensor) and not is_dynamo_compiling() and is_lazy(input):
        return input.copy_(activation(input, name))
    return call(resolve_activation, (input,), (name, inplace))  # type: ignore[no-any-return]


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.relu`."""
    return activation(input, "relu", inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.relu6`."""
    return activation(input, "relu6", inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.hardtanh`."""
    low, high = real(min_val, "min_val"), real(max_val, "max_val")
    if low > high:
        raise UsageError("min_val cannot be greater than max_val")
    return _numbered(input, "clamp", (low, high), inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.leaky_relu`."""
    return _numbered(input, "leaky_relu", (real(negative_slope, "negative_slope"),), inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.elu`."""
    return _numbered(input, "elu", (real(alpha, "alpha"),), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """As `torch.nn.functional.gelu`."""
    if approximate not in ("none", "tanh"):
        raise UsageError(f"approximate argument must be either none or tanh, not {approximate!r}")
    return activation(input, "gelu" if approximate == "none" else "gelu_tanh")


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.silu`."""
    return activation(input, "silu", inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """As `torch.nn.functional.hardswish`."""
    return activation(input, "hardswish", inplace)


def sigmoid(input: Tensor) -> Tensor:
    """As `torch.nn.functional.sigmoid`."""
    return activation(input, "sigmoid")


def tanh(input: Tensor) -> Tensor:
    """As `torch.nn.functional.tanh`."""
    return activation(input, "tanh")


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """As `torch.nn.functional.softplus`."""
    numbers = real(beta, "beta"), min(real(threshold, "threshold"), _NO_THRESHOLD)
    return _numbered(in_fp32("softplus", input)[0], "softplus", numbers, False)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """As `torch.nn.functional.prelu`."""
    if is_dynamo_compiling():  # it cannot follow `autocast`
        return in_graph((prelu,), input, weight)  # type: ignore[no-any-return]
    tensors = (autocast(input), autocast(weight)) if is_any_autocast_enabled() else (input, weight)
    return call(_resolve_prelu, tensors, ())  # type: ignore[no-any-return]


def _numbered(input: Tensor, name: str, numbers: tuple[float, ...], inplace: bool) -> Tensor:
    if is_dynamo_compiling():  # it cannot print a number that varies
        return in_graph((_numbered,), input, name, numbers, inplace)  # type: ignore[no-any-return]
    return activation(input, f"{name}:{numbers[0]}:{numbers[1]}" if numbers[1:] else f"{name}:{numbers[0]}", inplace)


@writes(lambda name, inplace: {0: "input"} if inplace else {})
def resolve_activation(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    (x,), (name, inplace) = tensors, arguments
    check_floats({"input": x})
    function = Activation.parse(name)

    def out_of_place(x: Tensor) -> Tensor:
        return dispatch(resolve_activation, (x,), (name, False), settings)  # type: ignore[no-any-return]

    def by_copy(x: Tensor) -> Tensor:
        return x.copy_(out_of_place(x.clone() if is_differentiating(x) else x))

    if has_no_work(x) or is_traced():  # a compiler fuses PyTorch's operators with their neighbours
        return by_copy if inplace else functools.partial(activated, function), True
    spec = TensorSpec.of(x) if x.dim() else None
    if inplace and (spec is None or spec.strides != packed_like(spec).strides):
        return by_copy, True
    if spec is None:
        return lambda x: out_of_place(x[None]).squeeze(0), True
    problem = ActivationProblem(FORWARD, spec, function, inplace=bool(inplace))
    if _has_gradient_in_pytorch(function, problem.inplace) and goes_to_pytorch(problem, x.device, settings):
        run = as_in_pytorch(function, problem.inplace)
        return run if inplace else with_strides(run, problem.y.strides), True
    if not inplace:
        return Operation(problem, {"x": x}, settings).resolved()
    operation, needs_input = Operation(problem, {"x": x, "original": None}, settings), problem.needs_input

    def in_place(x: Tensor) -> Tensor:
        is_recorded = is_differentiating(x)
        # PyTorch forbids some of these, and must say so before anything is overwritten.
        if x.is_inference() > torch.is_inference_mode_enabled() or (
            is_recorded and (x.is_leaf or is_view(x) or forward_ad_level() >= 0)
        ):
            return by_copy(x)
        if not is_recorded:
            increment_version(x)
        return operation(x, x.clone() if is_recorded and needs_input else None)  # type: ignore[no-any-return]

    return in_place, operation.cacheable


def _has_gradient_in_pytorch(function: Activation, inplace: bool) -> bool:
    """Whether PyTorch's gradient serves. Its gelu_tanh gives NaN for a huge x, and it refuses some in-place slopes."""
    is_hidden = inplace and function.name in ("leaky_relu", "elu") and function.alpha < 0
    return not (is_hidden or function.name == "gelu_tanh")


def _resolve_prelu(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Tensor], bool]:
    x, weight = tensors
    check_floats({"input": x})
    check_floats({"weight": weight, "input": x}, same_type=True)
    channels = x.shape[1] if x.dim() > 1 else 1
    if weight.numel() != 1 and not x.dim():
        raise UsageError("Not allow zero-dim input tensor. It takes a weight of one element")
    if weight.numel() not in (1, channels):
        raise UsageError(
            "Mismatch of parameter numbers and input channel size. "
            f"Found parameter numbers = {weight.numel()} and channel size = {channels}."
        )
    if weight.dim() > 1:
        raise UsageError(f"prelu: Expected `weight` to be a scalar or 1D tensor, but got: ndim = {weight.dim()}")
    if has_no_work(x) or is_traced():
        return torch.prelu, True
    if not x.dim():
        return lambda x, weight: dispatch(_resolve_prelu, (x[None], weight), (), settings).squeeze(0), True
    if not weight.dim():
        return lambda x, weight: dispatch(_resolve_prelu, (x, weight[None]), (), settings), True
    problem = ActivationProblem(FORWARD, TensorSpec.of(x), slopes=weight.numel())
    if goes_to_pytorch(problem, x.device, settings):
        return with_strides(torch.prelu, problem.y.strides), True
    return Operation(problem, {"x": x, "weight": weight}, settings).resolved()

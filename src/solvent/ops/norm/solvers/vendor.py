"""PyTorch's own layer, RMS and group norm. An activation runs as a separate operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.tensor_spec import TensorSpec, layout_strides
from solvent.framework.named_problem import Given
from solvent.framework.norm_vendors import MAX_CONTIGUOUS_SUM, is_checked, is_trusted, lazy_fallback
from solvent.framework.pieces import piece_bytes
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.vendor_solver import Vendor, as_specified, rounds_twice, vendor_preference, with_strides
from solvent.ops.norm.problem import NormProblem
from solvent.ops.norm.solvers import composed
from solvent.runtime.device import Device
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.torch_internals import rms_norm_with_invstd

aten = torch.ops.aten
_MAX_DEVIATIONS_LAST = 4
"""The limit on |mean| / deviation in channels last, where PyTorch subtracts the squared mean from the mean square."""
_MAX_PIXELS_LAST, _MAX_ROWS = 2**14, 2**15
"""The limits on what PyTorch adds serially on the CPU: pixels in channels last, and rows of a layer norm."""


class VendorNorm(Vendor[NormProblem]):
    def refusal(self, problem: NormProblem, device: Device) -> str | None:
        is_split, is_fused = problem.given or problem.statistics_only, problem.shortcut or problem.per_sample
        is_more = problem.groups or problem.bias or problem.residual or problem.clamped or problem.direction == BACKWARD
        if is_split or is_fused or problem.order or (problem.rms and is_more):
            return "has no operator for it"
        rows = problem.logical_specs["x"]
        if all(rows.shape[dim] == 1 or not rows.strides[dim] for dim in problem.dims):
            return "does not give 0 for a row that repeats one element"
        if problem.direction == BACKWARD and not device.is_gpu and _row_length(problem) > MAX_CONTIGUOUS_SUM:
            return f"loses sums of more than {MAX_CONTIGUOUS_SUM} neighbours on the CPU"
        return None

    def preference(self, problem: NormProblem, device: Device) -> float:
        return vendor_preference(device)

    def error_allowance(self, problem: NormProblem) -> float:
        """PyTorch scales x and the mean separately, so an offset costs digits, and may round sums to 16 bits."""
        offset = 2**12 * torch.finfo(acc_dtype(problem.x.dtype)).eps
        return offset + rounds_twice(problem) * (problem.direction == BACKWARD or problem.rms)

    def function(self, problem: NormProblem, device: Device) -> Callable[..., Tensors]:
        names, outputs = [*problem.named_inputs, *problem.scalars], problem.named_outputs
        compute = _forward if problem.direction == FORWARD else _backward
        redo = lazy_fallback(composed.SOLVERS[problem.direction == BACKWARD], problem, device)
        wide, sizes = acc_dtype(problem.x.dtype), _sizes(problem)
        data_type = wide if _needs_widening(problem, device) else problem.x.dtype
        # On the CPU, only fp32 parameters get fp32 statistics.
        parameter_type = data_type if device.is_gpu or problem.rms else wide

        def function(*inputs: Any) -> Tensors:
            given = dict(zip(names, inputs, strict=True))
            x = given["x"]
            if problem.residual and problem.direction == FORWARD:
                given["sum"] = x = x + given["residual"]
            given["x"] = x.to(data_type)
            weight = given["weight"].to(parameter_type) if problem.weight else x.new_ones(sizes, dtype=parameter_type)
            bias = given["bias"].to(parameter_type) if "bias" in given else torch.zeros_like(weight)
            found = compute(problem, device, given, weight, bias)
            return [found[name].view(spec.shape) for name, spec in outputs.items()] if found else redo(inputs)

        return function


def with_autograd(problem: NormProblem, device: Device, own: Callable[..., Any]) -> Callable[..., Any]:
    """A function that leaves the forward problem to PyTorch's autograd, where its backward pass is right too.

    Like `own`, which runs the other cases, the function takes x, the residual, the weight, the bias and eps.
    """
    # PyTorch wants one type for all, and its group norm a weight with a bias.
    if {problem.weight, problem.bias} - {None, problem.x.dtype} or (
        problem.groups and problem.bias and not problem.weight
    ):
        return own
    if not (device.is_gpu or problem.rms or _is_right_on_the_cpu(problem)):
        return own
    y_spec, activation = problem.y, problem.activation

    def run(x: Tensor, residual: Any, weight: Any, bias: Any, eps: float) -> Any:
        total = x if residual is None else (x + residual).contiguous()
        y, mean, invstd = _normalized(problem, total.contiguous(), weight, bias, eps)
        if not (device.is_gpu or is_trusted(mean if mean is None else mean.detach(), invstd.detach())):
            return own(x, residual, weight, bias, eps)
        y = activation.value(y) if activation else y
        y = y if y_spec.is_channels_first else as_specified(y, y_spec)
        return y if residual is None else (y, total)

    return with_strides(run, y_spec.strides) if problem.rms else run


def _is_right_on_the_cpu(problem: NormProblem) -> bool:
    """False where PyTorch's backward would get 16-bit statistics, add long sums serially, or misread the layout."""
    if problem.x.dtype.itemsize == 2 or _row_length(problem) > MAX_CONTIGUOUS_SUM:
        return False
    if not problem.groups:
        return problem.x.numel // problem.length <= _MAX_ROWS
    # With one channel or one pixel, PyTorch goes by strides that a spec does not keep, and may crash the process.
    return problem.y.is_channels_first and 1 not in (problem.x.shape[1], _row_length(problem))


def _needs_widening(problem: NormProblem, device: Device) -> bool:
    """Whether x must be widened. On a GPU, PyTorch's parameters and group norm's statistics have x's type."""
    is_mixed = bool({problem.weight, problem.bias} - {None, problem.x.dtype})
    return bool(problem.activation or (is_mixed and problem.rms) or (device.is_gpu and (is_mixed or problem.groups)))


def _sizes(problem: NormProblem) -> tuple[int, ...]:
    return problem.x.shape[1:2] if problem.groups else problem.x.shape[len(problem.batch_dims) :]


def _row_length(problem: NormProblem) -> int:
    """The number of elements in a row, or in one channel of an image."""
    return math.prod(problem.x.shape[2:]) if problem.groups else problem.length


def _group_sizes(problem: NormProblem) -> tuple[Any, ...]:
    return *problem.x.shape[:2], _row_length(problem), problem.groups


def _packed(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor with packed strides, sizes of 1 included: PyTorch's group norm assumes them, and infers the layout."""
    spec = TensorSpec.dense(tensor.shape, tensor.dtype, channels_last)
    return as_specified(tensor, spec).as_strided(spec.shape, layout_strides(spec.shape, channels_last))


def _may_stay_last(problem: NormProblem, device: Device) -> bool:
    """Whether the data can stay in channels last, for which only the CPU has a group norm."""
    return not (device.is_gpu or problem.y.is_channels_first) and _row_length(problem) <= _MAX_PIXELS_LAST


def _normalized(problem: NormProblem, x: Tensor, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Any, Tensor]:
    """The result, the mean unless it is RMS norm, and invstd."""
    if problem.rms:
        y, invstd = rms_norm_with_invstd(x, _sizes(problem), weight, eps)
        return y, None, invstd
    if problem.groups:  # PyTorch would read strided parameters as if they were packed
        weight, bias = (each if each is None else each.contiguous() for each in (weight, bias))
        return torch.native_group_norm(x, weight, bias, *_group_sizes(problem), eps)  # type: ignore[call-arg]
    return torch.native_layer_norm(x, _sizes(problem), weight, bias, eps)


def _forward(problem: NormProblem, device: Device, given: Given, weight: Tensor, bias: Tensor) -> Given | None:
    x, eps, is_last = given["x"], given["eps"], _may_stay_last(problem, device)
    y, mean, invstd = _normalized(problem, _packed(x, is_last) if problem.groups else x, weight, bias, eps)
    if is_checked(device) and not (is_last and is_trusted(mean, invstd, _MAX_DEVIATIONS_LAST)):
        if is_last:
            y, mean, invstd = _normalized(problem, _packed(x, False), weight, bias, eps)
        if not is_trusted(mean, invstd):
            return None
    y = problem.activation.value(y) if problem.activation else y
    return {"y": y, "mean": mean, "invstd": invstd, "sum": given.get("sum")}


def _backward(problem: NormProblem, device: Device, given: Given, weight: Tensor, bias: Tensor) -> Given | None:
    x, dy, mean, invstd = given["x"], given["dy"].to(given["x"].dtype), given["mean"], given["invstd"]
    is_last = _may_stay_last(problem, device)
    if is_checked(device) and not (is_last and is_trusted(mean, invstd, _MAX_DEVIATIONS_LAST)):
        is_last = False
        if not is_trusted(mean, invstd):
            return None
    if problem.activation:
        shape = problem.logical_spec("weight", TensorSpec.dense(weight.shape, weight.dtype)).shape
        z = torch.addcmul(bias.view(shape), (x.view(problem.logical_shape) - mean).mul_(invstd), weight.view(shape))
        dy = problem.activation.gradient(z.reshape(x.shape), dy)
    mask = [name in problem.named_outputs for name in ("dx", "dweight", "dbias")]
    if problem.groups:
        tensors = _packed(dy, is_last), _packed(x, is_last), mean.flatten(1), invstd.flatten(1), weight
        found = aten.native_group_norm_backward.default(*tensors, *_group_sizes(problem), mask)
    elif is_checked(device) and any(mask[1:]) and (x.dtype.itemsize == 2 or mean.numel() > _MAX_ROWS):
        found = _by_pieces(dy, x, mean, invstd, weight, bias, piece_bytes(device))
    else:
        found = aten.native_layer_norm_backward.default(dy, x, weight.shape, mean, invstd, weight, bias, mask)
    dx, dweight, dbias = found
    return {"dx": dx.add_(given["residual"]) if problem.residual else dx, "dweight": dweight, "dbias": dbias}


def _by_pieces(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor, size: int) -> Tensors:
    """Layer norm's gradients from a few rows at a time, widened, as PyTorch adds rows serially in the data's type."""
    dx, sums = x.new_empty(x.shape), weight.new_zeros(2, *weight.shape, dtype=torch.float64)
    rows = max(1, min(_MAX_ROWS, size // 4 // weight.nbytes))
    pieces = (tensor.reshape(-1, *weight.shape).split(rows) for tensor in (dx, dy, x))
    statistics = (tensor.flatten().split(rows) for tensor in (mean, invstd))
    for out, gradient, data, *saved in zip(*pieces, *statistics, strict=True):
        tensors = gradient.to(weight.dtype), data.to(weight.dtype), weight.shape, *saved, weight, bias
        found = aten.native_layer_norm_backward.default(*tensors, [True] * 3)
        out.copy_(found[0])
        sums += torch.stack(found[1:])
    return dx, *sums


SOLVERS = (VendorNorm("norm.vendor.fwd", FORWARD), VendorNorm("norm.vendor.bwd", BACKWARD))

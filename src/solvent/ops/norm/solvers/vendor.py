"""PyTorch's own layer, RMS and group norm."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solvent.core.invoker import Tensors
from solvent.core.tensor_spec import TensorSpec, layout_strides, sum_type
from solvent.ops.common.field_problem import BACKWARD, FORWARD, Given
from solvent.ops.common.vendor import FieldVendor, as_specified, rounds_twice
from solvent.ops.norm.problem import NormProblem
from solvent.runtime.device import Device

aten = torch.ops.aten
_MOST_DEVIATIONS = 4


def as_in_pytorch(problem: NormProblem) -> Callable[..., Any]:
    """For a forward problem that the vendor takes. It is given x, the residual, the weight, the bias and eps."""
    sizes, groups = problem.x.shape[len(problem.free_dims) :], problem.groups
    if problem.rms:
        return lambda x, _, weight, bias, eps: torch.rms_norm(x, sizes, weight, eps)
    if groups and problem.contiguous:
        return lambda x, _, weight, bias, eps: torch.group_norm(x.contiguous(), groups, weight, bias, eps)
    if groups:
        return lambda x, _, weight, bias, eps: torch.group_norm(x, groups, weight, bias, eps)
    if problem.residual:
        return lambda x, residual, *rest: (torch.layer_norm(total := x + residual, sizes, *rest), total)
    return lambda x, _, weight, bias, eps: torch.layer_norm(x, sizes, weight, bias, eps)


class VendorNorm(FieldVendor[NormProblem]):
    def refusal(self, problem: NormProblem, device: Device) -> str | None:
        is_plain_rms = not (problem.groups or problem.bias or problem.residual or problem.saved)
        is_plain_rms &= problem.direction == FORWARD and problem.weight in (None, problem.x.dtype)
        if problem.activation or (problem.rms and not is_plain_rms):
            return "has no operator for it"
        rows = problem.frames["x"]
        if all(rows.shape[dim] == 1 or not rows.strides[dim] for dim in problem.dims):
            return "does not give 0 for a row that repeats one element"
        if device.is_gpu and {problem.weight, problem.bias} - {None, problem.x.dtype}:
            return "needs parameters of x's type"
        if device.is_gpu and problem.groups and problem.x.dtype.itemsize == 2:
            return "keeps its statistics in 16 bits"
        return None

    def error_allowance(self, problem: NormProblem) -> float:
        """It takes x and the mean apart, so an offset costs digits; and it may round sums to 16 bits on their way."""
        offset = 2**12 * torch.finfo(sum_type(problem.x.dtype)).eps
        return offset + rounds_twice(problem) * (problem.direction == BACKWARD or problem.rms)

    def compute(self, problem: NormProblem, given: Given) -> Tensors:
        x, shape = given["x"], problem.x.shape
        if problem.rms:
            return (as_in_pytorch(problem)(x, None, given.get("weight"), None, given["eps"]),)
        sizes = shape[1:2] if problem.groups else shape[len(problem.free_dims) :]
        # On the CPU, only fp32 parameters get fp32 statistics.
        dtype = sum_type(x.dtype) if x.is_cpu else x.dtype
        weight = given["weight"].to(dtype) if problem.weight else x.new_ones(sizes, dtype=dtype)
        bias = given["bias"].to(dtype) if "bias" in given else torch.zeros_like(weight)
        found = (_forward if problem.direction == FORWARD else _backward)(problem, given, weight, bias)
        return [found[name].view(spec.shape) for name, spec in problem.named_outputs.items()]


def _packed(tensor: Tensor, channels_last: bool) -> Tensor:
    """Group norm reads its tensors as if they were packed, and tells their layout also by the strides of sizes of 1."""
    spec = TensorSpec.dense(tensor.shape, tensor.dtype, channels_last)
    return as_specified(tensor, spec).as_strided(spec.shape, layout_strides(spec.shape, channels_last))


def _may_stay_last(problem: NormProblem, x: Tensor) -> bool:
    """Only the CPU has a group norm for channels last."""
    return x.is_cpu and not problem.outputs[0].is_channels_first


def _is_centered(mean: Tensor, invstd: Tensor) -> bool:
    """Whether group norm's form for channels last can be trusted.

    It takes the squared mean from the mean square, and so loses the variance of data that is far from zero.
    """
    return bool((mean * invstd).abs().max() <= _MOST_DEVIATIONS)


def _group_sizes(problem: NormProblem) -> tuple[Any, ...]:
    return *problem.x.shape[:2], math.prod(problem.x.shape[2:]), problem.groups


def _forward(problem: NormProblem, given: Given, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    x = given["x"] + given["residual"] if problem.residual else given["x"]
    if problem.groups:
        arguments = weight, bias, *_group_sizes(problem), given["eps"]
        is_last = _may_stay_last(problem, x)
        found = aten.native_group_norm.default(_packed(x, is_last), *arguments)
        if is_last and not _is_centered(*found[1:]):
            found = aten.native_group_norm.default(_packed(x, False), *arguments)
    else:
        found = torch.native_layer_norm(x, weight.shape, weight, bias, given["eps"])
    return dict(zip(("y", "mean", "invstd", "sum"), (*found, x), strict=True))


def _backward(problem: NormProblem, given: Given, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    x, dy, mean, invstd = (given[name] for name in ("x", "dy", "mean", "invstd"))
    mask = [name in problem.named_outputs for name in ("dx", "dweight", "dbias")]
    if problem.groups:
        is_last = _may_stay_last(problem, x) and _is_centered(mean, invstd)
        tensors = _packed(dy, is_last), _packed(x, is_last), mean.flatten(1), invstd.flatten(1), weight
        dx, dweight, dbias = aten.native_group_norm_backward.default(*tensors, *_group_sizes(problem), mask)
    else:
        dx, dweight, dbias = aten.native_layer_norm_backward.default(
            dy, x, weight.shape, mean, invstd, weight, bias, mask
        )
    return {"dx": dx.add_(given["residual"]) if problem.residual else dx, "dweight": dweight, "dbias": dbias}


SOLVERS = (VendorNorm("norm.vendor.fwd", FORWARD), VendorNorm("norm.vendor.bwd", BACKWARD))

"""A fusion plan in float64, straight from its operators' definitions. It shares no code with any solver.

An operator may be given the rounded result of the one before it. So every value carries a bound on how far a right
solver may be from it, which each operation passes on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from solvent.activations.reference import activate, slope, with_error
from solvent.activations.spec import Activation
from solvent.core import registry
from solvent.core.tensor_spec import Shape
from solvent.ops.conv.reference import data
from solvent.ops.fusion_plan.operators import (
    Activate,
    ActivateBackward,
    BatchNorm,
    BatchNormBackward,
    BatchNormOperator,
    Bias,
    Convolution,
    Residual,
)
from solvent.ops.fusion_plan.problem import INPUT, RESULT, FusionProblem, Key, PlanNode, is_backward
from solvent.runtime.device import describe
from solvent.runtime.dtypes import acc_dtype

_UNBOUNDED = 1e30
"""Finite, so that a product with 0 stays a number."""


@dataclass(frozen=True)
class Bounded:
    """A value with a bound on each element's error."""

    value: Tensor
    error: Tensor
    unit: float
    """The epsilon of the type that solvers compute in."""

    @property
    def size(self) -> Tensor:
        return self.value.abs() + self.error

    def _other(self, other: Bounded | float) -> Bounded:
        if isinstance(other, Bounded):
            return other
        return Bounded(self.value.new_tensor(other), self.value.new_zeros(()), self.unit)

    def __add__(self, other: Bounded | float) -> Bounded:
        b = self._other(other)
        return Bounded(self.value + b.value, self.error + b.error + 4 * self.unit * (self.size + b.size), self.unit)

    def __sub__(self, other: Bounded) -> Bounded:
        return self + replace(other, value=-other.value)

    def __mul__(self, other: Bounded | float) -> Bounded:
        b = self._other(other)
        error = self.error * b.size + self.value.abs() * b.error + 2 * self.unit * self.size * b.size
        return Bounded(self.value * b.value, error, self.unit)

    def sum(self, dims: Shape) -> Bounded:
        terms = math.prod(self.value.shape[dim] for dim in dims)
        error = self.error + self.unit * (16 + math.sqrt(terms)) * self.size
        return Bounded(self.value.sum(dims, keepdim=True), error.sum(dims, keepdim=True), self.unit)

    def invstd(self, eps: float) -> Bounded:
        """The inverse standard deviation, if this is a variance."""
        value, upper = (self.value + eps).rsqrt(), ((self.value - self.error).clamp(min=0) + eps).rsqrt()
        lower = (self.size + eps).rsqrt()
        return Bounded(value, torch.maximum(upper - value, value - lower) + 4 * self.unit * upper, self.unit)

    def stored(self, dtype: torch.dtype) -> Bounded:
        """The value once stored in `dtype`. The bound allows two roundings, as the vendor may round a factor too."""
        limits = torch.finfo(dtype)
        underflow = max(limits.smallest_normal * limits.eps, torch.finfo(acc_dtype(dtype)).smallest_normal)
        return replace(self, error=self.error + limits.eps * self.size + underflow)


Values = dict[Key, Bounded]


def evaluate(problem: FusionProblem, tensors: Mapping[Key, Tensor]) -> Values:
    """The outputs and the updated inputs, before they are rounded.

    Tensors have x's rank. Where the operators allow it, they may hold only some samples or some channels.
    """
    dtype = problem.x.dtype
    unit = torch.finfo(acc_dtype(dtype)).eps
    values = {key: Bounded(t.double(), t.new_zeros((), dtype=torch.float64), unit) for key, t in tensors.items()}
    result = values[INPUT]
    for nodes in problem.segments:
        if is_backward(nodes[0]):
            result = _backward(nodes, result, values)
        else:
            for node in nodes:
                result = _forward(node, result, values).stored(dtype)
    return values | {RESULT: result}


def _forward(node: PlanNode, x: Bounded, values: Values) -> Bounded:
    at, operator = node.at, node.operator
    if isinstance(operator, Convolution):
        return _convolve(node, operator, x, values[at, "weight"].value) * operator.scalars.get("alpha", 1.0)
    if isinstance(operator, Bias):
        return x + values[at, "bias"]
    if isinstance(operator, Residual):
        return x + (values[at, "residual"] * operator.scalars.get("beta", 1.0)).stored(node.x.dtype)
    if isinstance(operator, Activate | ActivateBackward):
        return _apply(activate, operator.function, x)
    if isinstance(operator, BatchNormBackward):
        mean, invstd = values[at, "saved_mean"], values[at, "saved_invstd"]
    else:
        assert isinstance(operator, BatchNorm)
        mean, invstd = _statistics(node, operator, x, values)
    return (x - mean) * invstd * values[at, "scale"] + values[at, "shift"]


def _convolve(node: PlanNode, operator: Convolution, x: Bounded, w: Tensor) -> Bounded:
    problem, device = operator.unfused(node.x), x.value.device
    index = [torch.arange(size, device=device) for size in (len(x.value), *problem.y.shape[1:])]
    terms = problem.w.shape[1] * problem.taps
    summing = x.unit * (16 + math.sqrt(terms)) + 2**-9 * problem.tf32
    value, error = data(problem, (x.value, w), index), data(problem, (x.error + summing * x.size, w.abs()), index)
    # Any solver of convolution may run it, and some have an error of their own.
    solvers = [solver for solver in registry.solvers_for(problem) if not solver.why_not(problem, describe(device))]
    allowance = max(solver.error_allowance(problem) for solver in solvers)
    typical = torch.maximum(_rms(value), _rms(x.value) * _rms(w) * math.sqrt(terms))
    return Bounded(value, error + allowance * typical, x.unit)


def _rms(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()


def _apply(function: Callable[[Activation | None, Tensor], Tensor], activation: Activation, z: Bounded) -> Bounded:
    """Applies `function`, which is `activate` or `slope`, and propagates the error bound."""
    value, roundings = with_error(function, activation, z.value, z.error / z.unit, z.unit)
    error = roundings * z.unit
    if activation.name == "power" and activation.gamma < (function is slope):  # it has a pole
        base = activation.alpha + activation.beta * z.value
        error = error.masked_fill(base.abs() <= abs(activation.beta) * (z.error + 8 * z.unit * z.size), _UNBOUNDED)
    return Bounded(value, error.clamp(max=_UNBOUNDED), z.unit)


def _statistics(node: PlanNode, operator: BatchNorm, x: Bounded, values: Values) -> tuple[Bounded, Bounded]:
    """The mean and the inverse deviation. Training leaves its other results in `values`."""
    at, eps = node.at, operator.scalars["eps"]
    if not operator.training:
        return values[at, "running_mean"], values[at, "running_var"].invstd(eps)
    norm = operator.unfused(node.x)
    mean = x.sum(norm.sample_dims) * (1 / norm.samples)
    centred = x - mean
    var = (centred * centred).sum(norm.sample_dims) * (1 / norm.samples)
    values[at, "saved_mean"], values[at, "saved_invstd"] = mean, var.invstd(eps)
    if operator.is_updating:
        momentum, unbiased = operator.scalars["momentum"], var * (norm.samples / max(1, norm.samples - 1))
        for name, new in (("running_mean", mean), ("running_var", unbiased)):
            values[at, name] = values[at, name] * (1 - momentum) + new * momentum
    return mean, values[at, "saved_invstd"]


def _backward(nodes: Sequence[PlanNode], dy: Bounded, values: Values) -> Bounded:
    dtype, inputs = nodes[0].x.dtype, [values[nodes[0].at, "forward_input"]]
    for node in nodes[:-1]:
        inputs.append(_forward(node, inputs[-1], values).stored(dtype))
    for (at, operator, spec, _), x in zip(reversed(nodes), reversed(inputs), strict=True):
        if isinstance(operator, ActivateBackward):
            dy = dy * _apply(slope, operator.function, x.stored(dtype))  # the vendor rounds the places of kinks
        else:
            assert isinstance(operator, BatchNormOperator)
            norm, invstd = operator.unfused(spec), values[at, "saved_invstd"]
            standard = (x - values[at, "saved_mean"]) * invstd
            dscale = values[at, "dscale"] = (dy * standard).sum(norm.sample_dims)
            dshift = values[at, "dshift"] = dy.sum(norm.sample_dims)
            dy = (dy - (dshift + standard * dscale) * (1 / norm.samples)) * invstd * values[at, "scale"]
        dy = dy.stored(dtype)
    return dy

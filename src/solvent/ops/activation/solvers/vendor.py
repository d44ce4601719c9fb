"""PyTorch's own activations, and their backward operators."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.activations.spec import Activation
from solvent.core.invoker import Tensors
from solvent.framework.named_problem import Given
from solvent.framework.problem import BACKWARD, FORWARD
from solvent.framework.vendor_solver import OpVendor, rounds_twice
from solvent.ops.activation.problem import ActivationProblem
from solvent.runtime.device import Device
from solvent.runtime.torch_internals import hardswish_, prelu_backward, silu_

aten = torch.ops.aten

_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "clamp": F.hardtanh_,
    "elu": F.elu_,
    "hardswish": hardswish_,
    "leaky_relu": F.leaky_relu_,
    "relu": torch.relu_,
    "silu": silu_,
}
_BACKWARD: dict[str, Callable[..., Tensor]] = {
    "abs": lambda g, x: g * x.sgn(),
    "clamp": aten.hardtanh_backward.default,
    "elu": lambda g, x, alpha: aten.elu_backward.default(g, alpha, 1, 1, False, x),
    "gelu": aten.gelu_backward.default,
    # PyTorch's square of a huge x would overflow, and give NaN. The slope is flat long before that.
    "gelu_tanh": lambda g, x: aten.gelu_backward.default(g, x.clamp(-100, 100), approximate="tanh"),
    "hardswish": aten.hardswish_backward.default,
    "leaky_relu": lambda g, x, alpha: aten.leaky_relu_backward.default(g, x, alpha, False),
    "relu": lambda g, x: aten.threshold_backward.default(g, x, 0),
    "sigmoid": aten.sigmoid_backward.default,
    "silu": aten.silu_backward.default,
    "softplus": aten.softplus_backward.default,
    "tanh": lambda g, y, *_: aten.tanh_backward.default(g, y),
}


def as_in_pytorch(function: Activation, inplace: bool) -> Callable[[Tensor], Tensor]:
    operator, numbers = _IN_PLACE[function.name] if inplace else function.operator, function.numbers
    return (lambda x: operator(x, *numbers)) if numbers else operator


class VendorActivation(OpVendor[ActivationProblem]):
    def refusal(self, problem: ActivationProblem, device: Device) -> str | None:
        function = problem.function
        if function is None:
            return None
        is_scaled = function.name == "tanh" and function.numbers != (1, 1)
        if is_scaled or function.name not in (_IN_PLACE if problem.inplace else _BACKWARD):
            return "has no operator for it"
        if problem.direction == BACKWARD and function.name in ("sigmoid", "tanh") and not problem.from_result:
            return "needs the result, not the input"
        largest = torch.finfo(problem.x.dtype).max
        if function.name == "clamp" and any(largest < abs(n) < math.inf for n in function.numbers):
            return "needs bounds within the type's range"
        if function.name == "hardswish" and problem.x.dtype == torch.float64 and device.is_gpu:
            return "rounds its constants to fp32"
        if function.name == "gelu" and problem.dy and not problem.dy.is_packed and not device.is_gpu:
            return "oneDNN fails on some strided gradients"
        return None

    def error_allowance(self, problem: ActivationProblem) -> float:
        """In 16 bits, PyTorch may round a bound or a factor before using it, and PReLU's terms before summing them."""
        return rounds_twice(problem)

    def compute(self, problem: ActivationProblem, given: Given) -> Tensors:
        x, function = given["x"], problem.function
        if function is None:
            if problem.direction == FORWARD:
                return (F.prelu(x, given["weight"]),)
            weight = given["weight"].view(problem.logical_specs["weight"].shape)
            dx, terms = prelu_backward(given["dy"], x, weight)
            return dx, terms.sum_to_size(weight.shape).view(-1)
        if problem.direction == BACKWARD:
            return (_BACKWARD[function.name](given["dy"], x, *function.numbers),)
        y = as_in_pytorch(function, problem.inplace)(x)
        return () if problem.inplace else (y,)


SOLVERS = (VendorActivation("activation.vendor.fwd", FORWARD), VendorActivation("activation.vendor.bwd", BACKWARD))

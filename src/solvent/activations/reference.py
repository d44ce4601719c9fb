"""Activations straight from their definitions, for references. No solver may use them."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from solvent.activations.spec import Activation

aten = torch.ops.aten


def activate(activation: Activation | None, z: Tensor) -> Tensor:
    if activation is None:
        return z
    a, b, c = activation.alpha, activation.beta, activation.gamma
    return {
        "abs": lambda: torch.maximum(z, -z),
        "clamp": lambda: z.clamp(a, b),
        "elu": lambda: torch.where(z > 0, z, a * z.expm1()),
        "gelu": lambda: z * (-z / math.sqrt(2)).erfc() / 2,
        "gelu_tanh": lambda: z * (1 + (math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)).tanh()) / 2,
        "hardswish": lambda: z * (z + 3).clamp(0, 6) / 6,
        "identity": lambda: z,
        "leaky_relu": lambda: torch.where(z > 0, z, a * z),
        "power": lambda: torch.where(a + b * z > 0, (a + b * z) ** c, 0),
        "relu": lambda: z.clamp(min=0),
        "sigmoid": lambda: 1 / (1 + (-z).exp()),
        "silu": lambda: z / (1 + (-z).exp()),
        "softplus": lambda: torch.where(a * z > b, z, torch.logaddexp(a * z, torch.zeros_like(z)) / a),
        "tanh": lambda: b * (a * z).tanh(),
    }[activation.name]()


def slope(activation: Activation | None, z: Tensor) -> Tensor:
    """The derivative at `z`, from PyTorch's own backward operators, which only vendor solvers use."""
    one = torch.ones_like(z)
    if activation is None:
        return one
    a, b, c = activation.alpha, activation.beta, activation.gamma
    formulas: dict[str, Callable[[], Tensor]] = {
        "abs": z.sgn,
        "clamp": lambda: aten.hardtanh_backward(one, z, a, b),
        "elu": lambda: aten.elu_backward(one, a, 1, 1, False, z),
        "gelu": lambda: aten.gelu_backward(one, z),
        "gelu_tanh": lambda: aten.gelu_backward(one, z, approximate="tanh"),
        "hardswish": lambda: aten.hardswish_backward(one, z),
        "identity": lambda: one,
        "leaky_relu": lambda: aten.leaky_relu_backward(one, z, a, False),
        "power": lambda: torch.where(a + b * z > 0, b * c * (a + b * z) ** (c - 1), 0),
        "relu": lambda: (z > 0).double(),
        "sigmoid": lambda: aten.sigmoid_backward(one, z.sigmoid()),
        "silu": lambda: aten.silu_backward(one, z),
        "softplus": lambda: aten.softplus_backward(one, z, a, b),
        "tanh": lambda: a * b * aten.tanh_backward(one, (a * z).tanh()),
    }
    return formulas[activation.name]()


def steepness(activation: Activation | None) -> float:
    """A bound on the slope of an activation that can be fused."""
    if activation is None:
        return 1.0
    if activation.name == "clamp":
        return 1.5
    if activation.name == "softplus":  # flatter ones scale the error of their logarithm instead
        return 1.5 * max(1, 1 / abs(activation.alpha))
    return 1.5 * max(1, abs(activation.alpha)) * max(1, abs(activation.beta))


def with_error(
    function: Callable[[Activation | None, Tensor], Tensor],
    activation: Activation | None,
    z: Tensor,
    roundings: Tensor | float,
    unit: float,
) -> tuple[Tensor, Tensor]:
    """`activate` or `slope` of a z that may be off by `roundings` units, and how many the result may be off by."""
    value, reach = function(activation, z), roundings + torch.zeros_like(z)
    own = value.abs()
    if activation and activation.name not in ("abs", "clamp", "identity", "leaky_relu", "relu"):
        is_power = activation.name == "power"
        reach += 8 * (z.abs() + 1 + (abs(activation.alpha / activation.beta) if is_power and activation.beta else 0))
        own = 16 * (own * (1 + abs(activation.gamma)) + (1 if is_power else steepness(activation) * (z.abs() + 1)))
    elif activation and activation.name == "clamp":  # its bounds are rounded
        reach += z.abs()
    below, above = ((function(activation, z + sign * unit * reach) - value).abs() for sign in (-1, 1))
    return value, torch.maximum(below, above) / unit + 2 * own

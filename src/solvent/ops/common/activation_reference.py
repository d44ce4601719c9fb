"""Activations straight from their definitions, for references. No solver may use them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from solvent.ops.common.activations import Activation


def activate(activation: Activation | None, z: Tensor) -> Tensor:
    if activation is None:
        return z
    a, b = activation.alpha, activation.beta
    return {
        "abs": lambda: torch.maximum(z, -z),
        "clamp": lambda: z.clamp(a, b),
        "elu": lambda: torch.where(z > 0, z, a * z.expm1()),
        "gelu": lambda: z * (-z / math.sqrt(2)).erfc() / 2,
        "hardswish": lambda: z * (z + 3).clamp(0, 6) / 6,
        "leaky_relu": lambda: torch.where(z > 0, z, a * z),
        "relu": lambda: z.clamp(min=0),
        "sigmoid": lambda: 1 / (1 + (-z).exp()),
        "silu": lambda: z / (1 + (-z).exp()),
        "softplus": lambda: torch.logaddexp(z, torch.zeros_like(z)),
        "tanh": lambda: b * (a * z).tanh(),
    }[activation.name]()

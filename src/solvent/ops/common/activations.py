"""Activations: their names and parameters, and their values and slopes in PyTorch's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from solvent.errors import UsageError
from solvent.runtime.environment import nearest

_DEFAULTS: dict[str, tuple[float, ...]] = {
    "abs": (),
    "clamp": (0.0, 6.0),
    "elu": (1.0,),
    "gelu": (),
    "hardswish": (),
    "leaky_relu": (0.01,),
    "relu": (),
    "sigmoid": (),
    "silu": (),
    "softplus": (),
    "tanh": (1.0, 1.0),
}
_ALIASES = {"relu6": "clamp:0:6"}
NAMES = tuple(_DEFAULTS)


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float = 0.0
    beta: float = 0.0

    @classmethod
    def parse(cls, text: str) -> Activation:
        """Reads `name`, `name:alpha` or `name:alpha:beta`."""
        if not isinstance(text, str):
            raise TypeError(f"activation must be a name, such as 'relu', not {text!r}")
        name, *given = _ALIASES.get(text, text).split(":")
        if name not in _DEFAULTS:
            raise UsageError(f"unknown activation {text!r}; the nearest is {nearest(name, [*NAMES, *_ALIASES])!r}")
        try:
            numbers = [*map(float, given), *_DEFAULTS[name][len(given) :]]
        except ValueError:
            numbers = [math.nan]
        if len(numbers) != len(_DEFAULTS[name]) or not all(abs(number) < 1e30 for number in numbers):
            raise UsageError(f"the activation {name} takes {len(_DEFAULTS[name])} finite numbers, but got {text!r}")
        if name == "clamp" and numbers[0] > numbers[1]:
            raise UsageError(f"the activation {text!r} has its lower bound above its upper one")
        return cls(name, *numbers)

    def __str__(self) -> str:
        numbers = (self.alpha, self.beta)[: len(_DEFAULTS[self.name])]
        given = () if numbers == _DEFAULTS[self.name] else numbers
        return ":".join([self.name, *(repr(number).removesuffix(".0") for number in given)])

    def value(self, z: Tensor) -> Tensor:
        return _FORMULAS[self.name][0](z, self.alpha, self.beta)

    def gradient(self, z: Tensor, upstream: Tensor) -> Tensor:
        """It can be differentiated again. Where the activation is flat, it is 0 even if `upstream` is not finite."""
        return _FORMULAS[self.name][1](z, upstream, self.alpha, self.beta)


def _tanh(z: Tensor, alpha: float, beta: float) -> Tensor:
    return z.tanh() if alpha == beta == 1 else beta * (alpha * z).tanh()


def _hardswish(z: Tensor, *_: float) -> Tensor:
    """On a GPU, PyTorch's own rounds its sixth to fp32."""
    return z * (z + 3).clamp(0, 6) / 6 if z.dtype == torch.float64 else F.hardswish(z)


def _gelu_slope(z: Tensor) -> Tensor:
    return (1 + (z / math.sqrt(2)).erf()) / 2 + z * (z * z / -2).exp() / math.sqrt(2 * math.pi)


_FORMULAS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "abs": (lambda z, a, b: z.abs(), lambda z, g, a, b: g * z.sign()),
    "clamp": (F.hardtanh, lambda z, g, a, b: g.masked_fill((z <= a) | (z >= b), 0)),
    "elu": (lambda z, a, b: F.elu(z, a), lambda z, g, a, b: torch.where(z > 0, g, g * a * z.clamp(max=0).exp())),
    "gelu": (lambda z, a, b: F.gelu(z), lambda z, g, a, b: g * _gelu_slope(z)),
    "hardswish": (
        _hardswish,
        lambda z, g, a, b: torch.where(z >= 3, g, g * (z / 3 + 0.5)).masked_fill(z <= -3, 0),
    ),
    "leaky_relu": (lambda z, a, b: F.leaky_relu(z, a), lambda z, g, a, b: torch.where(z > 0, g, g * a)),
    "relu": (lambda z, a, b: z.relu(), lambda z, g, a, b: torch.ops.aten.threshold_backward(g, z.to(g.dtype), 0)),
    "sigmoid": (lambda z, a, b: z.sigmoid(), lambda z, g, a, b: g * z.sigmoid() * (-z).sigmoid()),
    "silu": (lambda z, a, b: F.silu(z), lambda z, g, a, b: g * z.sigmoid() * (1 + z * (-z).sigmoid())),
    "softplus": (lambda z, a, b: F.softplus(z, threshold=40), lambda z, g, a, b: g * z.sigmoid()),
    "tanh": (_tanh, lambda z, g, a, b: g * (a * b) * (1 - (a * z).tanh().square())),
}
